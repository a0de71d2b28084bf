"""The HTTP APIs that engines serve, each read into the one Request."""
