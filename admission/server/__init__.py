"""The serving process: its settings, its port, and its life from start-up to drain."""
