"""Keep a stream's state in the server, from one request of its sequence to the next."""
