"""PNG and JPEG images, converted to greyscale."""

import warnings
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import PIL.Image

from spinetrace.core.numerics.compiled import Array
from spinetrace.io.readers.builders import build_from_planes
from spinetrace.io.readers.lazy_image import LazyImage, ReadOptions

open_file = nullcontext  # the file is reopened for each read


def read_image(_: Path, path: Path, options: ReadOptions) -> LazyImage:
    """Check the integrity of the file, and return it as one float32 plane.

    Parameters
    ----------
    path : Path
    options : ReadOptions
        Unused, since a single plane leaves no choice.
    """

    def read_plane(*index: int) -> Array:
        """Decode the only plane, as luma."""
        with PIL.Image.open(path) as file:
            return np.asarray(file.convert("F"))

    with warnings.catch_warnings(action="ignore"), PIL.Image.open(path) as file:
        image = build_from_planes({"Y": file.height, "X": file.width}, np.float32, read_plane)
        image.validate_size(path.name)
        if file.draft(None, (1, 1)):  # only decoding detects a truncated JPEG, and it is fast at 1/8 scale
            file.load()
        else:
            file.verify()
    return image
