"""Where a request is judged: on the event loop if that is cheap, and else in another process."""
