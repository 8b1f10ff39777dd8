"""`Model` and what it is made of. Usable as a library, with no server."""
