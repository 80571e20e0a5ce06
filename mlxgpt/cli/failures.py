"""Which exceptions are expected, and the one message that each gets."""

import errno
import sys

from cyclopts import CycloptsError

from mlxgpt.device_errors import explain_device_error
from mlxgpt.errors import InputError, MlxgptError

_BAD_PATH = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG, errno.EEXIST)


def explain(error: Exception) -> MlxgptError | None:
    """None for a bug, whose traceback should be seen."""
    if isinstance(error, MlxgptError):
        return error
    if isinstance(error, OSError):
        return _explain_os_error(error)
    if invalid := _invalid_option(error.__cause__ if isinstance(error, CycloptsError) else error):
        return invalid
    if isinstance(error, CycloptsError):
        return InputError(str(error))
    if "mlx.core" in sys.modules:
        return explain_device_error(error)
    return MlxgptError("Out of memory.") if isinstance(error, MemoryError) else None


def _explain_os_error(error: OSError) -> MlxgptError:
    cause = "the disk is full" if error.errno == errno.ENOSPC else error.strerror or str(error)
    message = f"{error.filename}: {cause}" if error.filename else cause
    return InputError(message) if error.errno in _BAD_PATH else MlxgptError(message)


def _invalid_option(error: BaseException | None) -> InputError | None:
    from pydantic import ValidationError

    from mlxgpt.validation import explain_invalid

    return InputError(explain_invalid(error)) if isinstance(error, ValidationError) else None
