"""Recovery files, to which a project is autosaved until the user chooses a path."""

import os
import tempfile
import uuid
from contextlib import suppress
from datetime import datetime
from pathlib import Path

import platformdirs

from spinetrace.core.errors import InputError
from spinetrace.io.atomic import require_writable
from spinetrace.io.projects import PROJECT_SUFFIX

_FALLBACK_PREFIX = "spinetrace-recovery-"


def _list_recovery_directories() -> list[Path]:
    """Return the default directory, then this user's fallbacks in the temporary directory."""
    default_directory = (
        os.environ.get("SPINETRACE_RECOVERY") or platformdirs.user_data_path("spinetrace", False) / "recovery"
    )
    user_id = os.getuid() if hasattr(os, "getuid") else 0
    fallback_directories = Path(tempfile.gettempdir()).glob(f"{_FALLBACK_PREFIX}*")
    return [
        Path(default_directory),
        *(directory for directory in fallback_directories if directory.lstat().st_uid == user_id),
    ]


def make_recovery_path(name: str) -> Path:
    """Return a unique, writable path for a recovery file.

    Parameters
    ----------
    name : str
        Title of the project. Its first 60 characters start the file name.
    """
    safe_name = "".join(character if character.isalnum() else "-" for character in name[:60])
    name = f"{safe_name} {datetime.now():%Y-%m-%d %H.%M} {uuid.uuid4().hex[:4]}{PROJECT_SUFFIX}"
    for directory in _list_recovery_directories():
        with suppress(InputError):
            require_writable(directory / name)
            return directory / name
    return Path(tempfile.mkdtemp(prefix=_FALLBACK_PREFIX), name)


def is_recovery_path(path: Path) -> bool:
    """Return whether `path` is directly inside a recovery directory."""
    return path.resolve().parent in [directory.resolve() for directory in _list_recovery_directories()]


def list_recovery_files() -> list[Path]:
    """Return the existing recovery files, newest first."""
    paths = [path for directory in _list_recovery_directories() for path in directory.glob(f"[!.]*{PROJECT_SUFFIX}")]
    return sorted(paths, key=lambda path: -path.stat().st_mtime)
