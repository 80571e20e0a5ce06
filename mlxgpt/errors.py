"""Expected failures. Each carries one message for the user and the status to exit with."""


class MlxgptError(Exception):
    """The work failed for a reason that the message explains."""

    exit_status = 1


class InputError(MlxgptError, ValueError):
    """A file, option or request is at fault."""

    exit_status = 2


class Interrupted(MlxgptError):
    """A signal stopped a run, after it had saved."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.exit_status = 128 + signal_number
