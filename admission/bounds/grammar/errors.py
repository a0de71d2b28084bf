"""The one fault that a grammar can have, apart from being slow."""


class Unusable(Exception):
    """No engine could compile or satisfy a grammar. The message follows its field's name."""
