"""The road of every request, from its key to its bill. road.py is the place to start reading."""
