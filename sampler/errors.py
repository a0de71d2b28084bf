"""The one kind of error that ends start-up with a line instead of a traceback."""


class StartError(Exception):
    """The message says why the sampler can't run, without a closing full stop."""
