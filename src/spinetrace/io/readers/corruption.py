"""Translates the exceptions and the log messages that a corrupt file causes into an `InputError`."""

import errno
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from spinetrace.core.errors import InputError

_CORRUPTION_MESSAGE = re.compile(
    "corrupt|invalid page|missing|failed to read|cannot read|truncated|incomplete|but file contains"
)
# Micro-Manager's optional metadata is often absent, and `build_from_plane_table` handles its missing planes.
_BENIGN_MESSAGE = re.compile("failed to read (display|comments)|MMStack (series )?is missing")
_logged_errors: ContextVar[list[str] | None] = ContextVar("logged_errors", default=None)


def _capture_log_record(record: logging.LogRecord) -> bool:
    """Record reports of corruption. The libraries log them and continue, which would silently truncate a series."""
    logged_errors = _logged_errors.get()
    if logged_errors is None:
        return True
    message = record.getMessage()
    is_corruption = record.levelno >= logging.ERROR or _CORRUPTION_MESSAGE.search(message)
    if is_corruption and not _BENIGN_MESSAGE.search(message):
        logged_errors.append(message)
    return False


for _library in ("tifffile", "czifile", "liffile", "oirfile"):
    logging.getLogger(_library).addFilter(_capture_log_record)


def raise_if_corrupt() -> None:
    """Raise `EOFError` if a library has logged corruption within the current `translate_read_errors` block.

    Call it before raising a more specific error whose condition could be a result of corruption.
    """
    if _logged_errors.get():
        raise EOFError("the reading library logged missing or corrupt data")


def dismiss_log_messages(pattern: str) -> None:
    """Discard messages that were logged within the current `translate_read_errors` block.

    Parameters
    ----------
    pattern : str
        Regular expression for the messages on a condition that the reader handles itself.
    """
    logged_errors = _logged_errors.get() or []
    logged_errors[:] = [message for message in logged_errors if not re.search(pattern, message)]


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Context manager that converts any failure to read a file into an error for the user.

    Parameters
    ----------
    path : Path
        The file to name in the message.

    Raises
    ------
    InputError
        If the block raises any exception, or a reading library logs corruption within it.
    """
    logged_errors: list[str] = []
    token = _logged_errors.set(logged_errors)
    try:
        yield
        raise_if_corrupt()
    except InputError:
        raise
    except (PermissionError, FileNotFoundError) as error:
        raise InputError(f"Cannot read {error.filename or path}: {error.strerror}.") from error
    except Exception as error:  # a decoder can raise any exception on corrupt data
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise InputError(f"No space for a temporary copy of {path.name}. Free some, or set TMPDIR.") from error
        if "not a TIFF" in str(error):
            raise InputError(f"{path.name} is not a TIFF image. Save the series as one TIFF stack.") from error
        if match := re.search("failed to read '(.+?)'", " ".join(logged_errors)):
            raise InputError(f"{match[1]}, a part of {path.name}, is missing or damaged. Copy it again.") from error
        raise InputError(
            f"{path.name} is cut off, damaged, or one part of a set of files. Copy it again, or save one stack."
        ) from error
    finally:
        _logged_errors.reset(token)
