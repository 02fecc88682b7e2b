"""File system primitives for safe writing: atomic replacement, locks, digests and error translation."""

import hashlib
import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock, Timeout

from spinetrace.core.errors import InputError


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError in the block to an InputError.

    Parameters
    ----------
    path : Path
        The file or directory to name in the message.
    """
    try:
        yield
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror or error}. Choose another path.") from error


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path to write to, and rename it to `path` if the block succeeds.

    Parameters
    ----------
    path : Path
        Replaced unconditionally: the caller checks whether that is allowed. Missing directories are created.
    """
    temporary_path = path.with_name(f".partial-{uuid.uuid4().hex[:8]}{path.suffix}")
    with translate_write_errors(path):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            yield temporary_path
            sync_file(temporary_path)
            temporary_path.replace(path)
        finally:
            if os.path.lexists(temporary_path):
                temporary_path.unlink()


def sync_file(path: Path) -> None:
    """Flush the file at `path` to the storage device."""
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def require_writable(path: Path) -> None:
    """Check that a file can be created, by a trial in a temporary directory.

    Permission bits do not reveal read-only mounts, access control lists or invalid names.

    Parameters
    ----------
    path : Path
        The file to be written. Its directories need not exist.

    Raises
    ------
    InputError
        If the trial fails.
    """
    with translate_write_errors(path):
        path = path.parent.resolve() / path.name
        existing_ancestor = next(parent for parent in path.parents if os.path.lexists(parent))
        if not existing_ancestor.is_dir():
            raise InputError(f"{existing_ancestor} is a file. Give a directory to write in.")
        with TemporaryDirectory(prefix=".partial-", dir=existing_ancestor) as temporary_directory:
            probe_path = temporary_directory / path.relative_to(existing_ancestor)
            probe_path.parent.mkdir(parents=True, exist_ok=True)
            probe_path.touch()


@contextmanager
def hold_file_lock(lock_path: Path, *, blocking: bool = True) -> Iterator[None]:
    """Hold an inter-process lock during the block. The system releases it if the process dies.

    Parameters
    ----------
    lock_path : Path
        The lock file. Missing directories are created.
    blocking : bool
        Whether to wait for another holder.

    Raises
    ------
    InputError
        If `blocking` is false and the lock is held, or if the lock file cannot be created.
    """
    with ExitStack() as stack:
        with translate_write_errors(lock_path.parent):
            lock_path.parent.mkdir(parents=True, exist_ok=True)
            try:
                stack.enter_context(FileLock(lock_path, timeout=-1 if blocking else 0))
            except Timeout as error:
                raise InputError(f"Another batch is writing to {lock_path.parent}. Wait until it ends.") from error
        yield


def compute_file_digest(path: Path) -> str:
    """Return the hexadecimal SHA-256 digest of the file at `path`."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
