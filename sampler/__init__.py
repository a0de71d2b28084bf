"""The torch worker that runs admitted requests."""
