from shapeserve.cli import main

main()
