"""The one kind of error that is shown to an operator as a line, without a traceback."""


class SetupError(Exception):
    """Something that the operator supplied is unusable. The message says what and why."""
