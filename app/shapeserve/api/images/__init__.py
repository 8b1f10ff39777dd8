"""Photos as the body of a request, or as the files of a form."""
