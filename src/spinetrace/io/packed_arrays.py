"""Packs sparse rows and variably sized patches into the rectangular arrays of an archive."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.patch import Patch


def pack_table(rows: Sequence[Mapping[str, float]]) -> tuple[list[str], Array]:
    """Convert sparse rows to a dense table.

    Parameters
    ----------
    rows : Sequence[Mapping[str, float]]
        Values by column name.

    Returns
    -------
    tuple[list[str], ndarray]
        The sorted column names, and (row_count, column_count) float64 values, NaN where a row lacks the column.
    """
    names = sorted(set().union(*rows))
    return names, np.array([[row.get(name, math.nan) for name in names] for row in rows])


def unpack_table(names: list[str], table: Array) -> Iterator[dict[str, float]]:
    """Yield each row of a dense table by column name, without its NaNs.

    Parameters
    ----------
    names : list[str]
        Column names.
    table : ndarray
        (row_count, len(names)) values.
    """
    for row in table.tolist():
        yield {name: value for name, value in zip(names, row, strict=True) if not math.isnan(value)}


def pack_patches(name: str, patches: Sequence[Patch | None], dtype: type) -> dict[str, Array]:
    """Concatenate patches of different sizes.

    Parameters
    ----------
    name : str
        Prefix of the stored keys.
    patches : Sequence[Patch or None]
        None is stored as an empty box.
    dtype : type
        Data type of the patches' values.

    Returns
    -------
    dict[str, ndarray]
        `{name}/boxes`, (patch_count, 4) int32 top, left, height and width; and `{name}/values`, flattened row by row.
    """
    boxes = [(patch.top, patch.left, *patch.values.shape) if patch else (0, 0, 0, 0) for patch in patches]
    values = [np.empty(0, dtype), *(patch.values.ravel() for patch in patches if patch)]
    return {f"{name}/boxes": np.array(boxes, np.int32), f"{name}/values": np.concatenate(values)}


def unpack_patches(name: str, arrays: Mapping[str, Array], dtype: type) -> Iterator[Patch | None]:
    """Yield the patches that `pack_patches` stored, with None for an empty box.

    Parameters
    ----------
    name : str
        Prefix of the stored keys.
    arrays : Mapping[str, ndarray]
        Arrays by stored key.
    dtype : type
        Data type to which the values are converted.

    Raises
    ------
    ValueError
        If the boxes do not cover exactly the stored values.
    """
    values: Array = arrays[f"{name}/values"].astype(dtype, copy=False)
    start = 0
    boxes = arrays[f"{name}/boxes"].reshape(-1, 4)
    if (boxes[:, 2:] < 0).any() or boxes[:, 2:].prod(1).sum() != len(values):
        raise ValueError(f"{name}/boxes does not match the {len(values)} elements of {name}/values.")
    for top, left, height, width in boxes.astype(np.int64, casting="safe").tolist():
        yield Patch(top, left, values[start : start + height * width].reshape(height, width)) if height else None
        start += height * width
