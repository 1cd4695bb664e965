"""The one exception that gainstage raises on purpose."""


class GainstageError(Exception):
    """Something that the caller can mend. The message names the cause and what to type."""
