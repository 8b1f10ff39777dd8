"""Tables at `/predict`: records and files in, and records or a file out."""
