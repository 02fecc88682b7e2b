"""Reads the pages of a TIFF, or of a multi-file TIFF series, as the planes of an image."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from spinetrace.core.numerics.compiled import Array
from spinetrace.io.readers.builders import build_unlabelled_image, make_region_reader
from spinetrace.io.readers.lazy_image import LazyImage


def build_from_pages(
    file: tifffile.TiffFile, pages: Any, page_indices: Array, first_page: tifffile.TiffPage
) -> LazyImage:
    """Build an image with unlabelled axes from TIFF pages.

    Parameters
    ----------
    file : tifffile.TiffFile
    pages : tifffile.TiffPages or tifffile.TiffPageSeries
    page_indices : integer array
        Indices into `pages`. Its shape is that of the image's leading axes.
    first_page : tifffile.TiffPage
        It has the shape and the dtype of all pages.

    Raises
    ------
    EOFError
        If a file is truncated.
    """
    shape = page_indices.shape + first_page.shape
    dtype = np.dtype(first_page.dtype)
    # ImageJ writes a large stack as one contiguous block that only the first page describes.
    block_offset: int | None = getattr(pages, "dataoffset", None)
    last_page_by_file: dict[str, Any] = {}
    if block_offset is None:
        candidates = pages if getattr(pages, "is_multifile", False) else [pages[int(page_indices.max())]]
        last_page_by_file = {page.parent.filehandle.path: page for page in candidates}
        for page in last_page_by_file.values():
            raise_if_truncated(page)
    elif block_offset + (int(page_indices.max()) + 1) * first_page.nbytes > first_page.parent.filehandle.size:
        raise EOFError("the pixel data is truncated")

    def read_page(index: tuple[int, ...]) -> Array:
        """Decode a page, or read its bytes from the contiguous block."""
        page_index = int(page_indices[index])
        page = pages[page_index] if block_offset is None else first_page
        with open_handle(page.parent) as handle:
            if block_offset is None:
                return np.reshape(page.asarray(maxworkers=1), first_page.shape)
            offset = block_offset + page_index * first_page.nbytes
            pixels = handle.read_array(dtype.newbyteorder(file.byteorder), first_page.size, offset)
            return np.reshape(pixels, first_page.shape)

    image = build_unlabelled_image(file.filename, shape, dtype, make_region_reader(page_indices.ndim, read_page, shape))
    return replace(image, files=tuple(map(Path, last_page_by_file)))


def raise_if_truncated(page: Any) -> None:
    """Raise `EOFError` if the data of a page extends beyond the end of its file.

    Parameters
    ----------
    page : tifffile.TiffPage or tifffile.TiffFrame
        Only its offsets and byte counts are used, so no pixels are read.
    """
    data_end = max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True)))
    if data_end > page.parent.filehandle.size:
        raise EOFError("the pixel data is truncated")


@contextmanager
def open_handle(file: tifffile.TiffFile) -> Iterator[tifffile.FileHandle]:
    """Context manager that yields the open handle of a TIFF.

    Parameters
    ----------
    file : tifffile.TiffFile
        If it was closed it is closed again, since a series can have more files than a process may keep open.
    """
    handle = file.filehandle
    was_closed = handle.closed
    handle.open()
    try:
        yield handle
    finally:
        if was_closed:
            handle.close()
