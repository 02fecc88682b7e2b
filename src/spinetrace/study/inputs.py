"""Signatures of a row's options and input files, which show whether it must be tracked again.

The signatures are stored in each row's directory, so a change to what they hash makes every stored study outdated.
"""

import hashlib
from collections.abc import Callable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from spinetrace.core.errors import InputError
from spinetrace.core.image.metadata import OPTION_PREFIX
from spinetrace.io.atomic import compute_file_digest
from spinetrace.io.images import ImageSource, open_image

Options = Mapping[str, Any]


class InputUnavailableError(InputError):
    """An input file is missing, so the row cannot be updated. Its existing results are still valid."""


def find_missing_input(options: Options) -> Path | None:
    """Return the first input path that does not exist, or None.

    Parameters
    ----------
    options : mapping
        From `Row.parse_options`. An empty directory counts as missing: it may be the mount point of an absent drive.
    """
    for value in options.values():
        if isinstance(value, Path):
            is_present = any(value.iterdir()) if value.is_dir() else value.exists()
            if not is_present:
                return value
    return None


def compute_quick_signature(options: Options) -> str:
    """Hash a row's options and inputs, identifying the image by its files' names, sizes and modification times.

    Parameters
    ----------
    options : mapping
        From `Row.parse_options`.

    Returns
    -------
    str
        A SHA-256 hex digest. While it is unchanged, no pixels need to be read.
    """

    def identify_input(name: str, path: Path) -> object:
        return compute_file_digest(path) if path.is_file() and name != "image" else _list_file_stats(path)

    return _hash_options(options, identify_input)


def compute_content_signature(options: Options) -> str:
    """Hash a row's options and inputs, identifying the image by its pixels and calibration.

    Parameters
    ----------
    options : mapping
        From `Row.parse_options`.

    Returns
    -------
    str
        A SHA-256 hex digest, which does not change when the image is copied or renamed.

    Raises
    ------
    InputError
        If the image cannot be read.
    """

    def identify_input(name: str, path: Path) -> object:
        if name != "image":
            return [compute_file_digest(file) for file in _list_files(path)]
        reader_options = {field.name: options[field.name] for field in fields(ImageSource) if field.name in options}
        image = open_image(ImageSource(path, **reader_options))
        pixel_hash = hashlib.sha256()
        for channel in (image.frames, *image.other_channels.values()):
            for frame in range(len(channel)):
                pixel_hash.update(np.ascontiguousarray(channel[frame]).data)
        times = None if image.times is None else image.times.tolist()
        return pixel_hash.hexdigest(), image.frames.shape, image.pixel_size, image.z_step, times

    return _hash_options(options, identify_input)


def _hash_options(options: Options, identify_input: Callable[[str, Path], object]) -> str:
    """Hash the options that affect tracking, with each path replaced by the result of `identify_input`."""
    entries = [
        (name, identify_input(name, value) if isinstance(value, Path) else value)
        for name, value in sorted(options.items())
        if name not in ("also", "threads") and not name.startswith(OPTION_PREFIX)
    ]
    return hashlib.sha256(repr(entries).encode()).hexdigest()


def _list_file_stats(path: Path) -> list[tuple[str, int, int]]:
    """Return the name, size and modification time of each file of `_list_files`."""
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in _list_files(path)]


def _list_files(path: Path) -> list[Path]:
    """Return the file `path`, or the files under the directory `path` that are not hidden, sorted."""
    candidates = sorted(path.rglob("[!.]*")) if path.is_dir() else [path]
    return [candidate for candidate in candidates if candidate.is_file()]
