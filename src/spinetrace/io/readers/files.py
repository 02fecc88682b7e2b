"""Selects the reader for one file by its suffix, and makes its reads thread-safe."""

import importlib
import threading
import weakref
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from spinetrace.core.errors import InputError
from spinetrace.core.numerics.compiled import Array
from spinetrace.io.readers.corruption import translate_read_errors
from spinetrace.io.readers.lazy_image import LazyImage, ReadOptions

READERS = {
    **dict.fromkeys([".tif", ".tiff", ".btf", ".tf8", ".lsm"], "tiff"),
    **dict.fromkeys([".png", ".jpg", ".jpeg"], "png_jpeg"),
    **dict.fromkeys([".oib", ".oif"], "olympus"),
    ".oir": "olympus_oir",
    ".nd2": "nikon",
    ".czi": "zeiss",
    ".lif": "leica",
    ".zarr": "ome_zarr",
    **dict.fromkeys([".h5", ".hdf5", ".hdf", ".ims"], "hdf5"),
}
"""The reader module for each suffix. It is imported on first use, and defines `open_file` and `read_image`."""


def read_file(path: Path, options: ReadOptions) -> LazyImage:
    """Read the header of one image file or Zarr directory.

    Parameters
    ----------
    path : Path
        A file with an unknown suffix is read as TIFF.
    options : ReadOptions

    Returns
    -------
    LazyImage
        Its reads are serialised by a lock. The file stays open until the image is garbage-collected.

    Raises
    ------
    InputError
        If the format's package is not installed, or the file cannot be read.
    """
    module_name = "ome_zarr" if path.is_dir() else READERS.get(path.suffix.lower(), "tiff")
    try:
        reader = importlib.import_module(f"spinetrace.io.readers.{module_name}")
    except ImportError as error:
        message = f'{path.name} needs the package {error.name}. In a clone of Spinetrace, run: pip install ".[formats]"'
        if error.name == "h5py":
            message += ". If h5py has no build for your Python, use Python 3.14."
        raise InputError(message) from error
    with translate_read_errors(path), ExitStack() as exit_stack:
        file = exit_stack.enter_context(reader.open_file(path))
        image: LazyImage = reader.read_image(file, path, options)
        weakref.finalize(image.read_region, exit_stack.pop_all().close)
    lock = threading.Lock()

    def read_region(key: tuple[Any, ...]) -> Array:
        """Read under the lock, since the format libraries are not thread-safe."""
        with lock, translate_read_errors(path):
            return image.read_region(key)

    return replace(image, read_region=read_region, files=image.files or (path,))
