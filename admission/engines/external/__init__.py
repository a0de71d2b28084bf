"""Somebody else's engines: how requests are judged for them, and following their load."""
