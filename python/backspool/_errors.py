class InputError(ValueError):
    """Bad input. The message names the file, keyword or value at fault, and the cure."""

    __module__ = "backspool"


class Error(RuntimeError):
    """A failure while running."""

    __module__ = "backspool"


class OutOfMemory(Error):
    """A device has no room for an allocation."""

    __module__ = "backspool"


class Diverged(Error):
    """Training met a number that is not finite."""

    __module__ = "backspool"
