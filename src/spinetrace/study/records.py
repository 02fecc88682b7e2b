"""Reads and writes the JSON files in which a study records its progress."""

import json
from pathlib import Path

from pydantic import TypeAdapter

from spinetrace.core.errors import InputError
from spinetrace.io.atomic import replace_atomically

LOCK_FILE = ".lock"


def read_record[T](path: Path, record_type: type[T]) -> T | None:
    """Read and validate a JSON file.

    Parameters
    ----------
    path : Path
    record_type : type
        A dataclass, or another type that pydantic can validate.

    Returns
    -------
    record_type or None
        None if the file does not exist.

    Raises
    ------
    InputError
        If the file cannot be read or does not match `record_type`.
    """
    try:
        return TypeAdapter(record_type).validate_python(json.loads(path.read_bytes()))
    except FileNotFoundError, NotADirectoryError:
        return None
    except (OSError, ValueError) as error:
        raise InputError(f"{path} is damaged, or is not Spinetrace's. Restore it, or move it away.") from error


def write_record(path: Path, record: object) -> None:
    """Replace a JSON file atomically.

    Parameters
    ----------
    path : Path
    record : dataclass instance
        Its field names become the file's keys.
    """
    with replace_atomically(path) as temporary_path:
        temporary_path.write_text(json.dumps(vars(record), indent=1), "utf-8")
