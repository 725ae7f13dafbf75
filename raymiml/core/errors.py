"""The failures that reach a user as one message."""


class InputError(ValueError):
    """A mistake in data, settings or a file. The command line exits with status 2."""


class RunError(RuntimeError):
    """Work that started and could not finish, for a known cause. Exit status 1."""


class DataWarning(UserWarning):
    """Something about the data or the settings that changes what a model can learn."""
