"""`admission batch`: a client that runs a file of requests as flex."""
