"""Converts Fiji's Results table to seeds. It counts from 1, and has calibrated coordinates without their unit."""

import logging

import numpy as np
import pandas as pd

from spinetrace.core.errors import InputError
from spinetrace.core.numerics.compiled import Array

logger = logging.getLogger(__name__)
_SCREEN_DPI = 72


def is_results_table(cells: pd.DataFrame) -> bool:
    """Return whether a table has the columns of Fiji's Results table.

    Parameters
    ----------
    cells : pandas.DataFrame
        Text cells, with the header in its original case.
    """
    names = set(cells.columns)
    # pandas also writes an unnamed first column, but numbers it from 0.
    is_numbered = cells.columns[0] == "" and str(cells.iloc[0, 0]) != "0"
    return names >= {"X", "Y"} and "frame" not in names and (is_numbered or bool(names & {"Slice", "Area", "Mean"}))


def convert_to_seeds(
    table: pd.DataFrame, source_name: str, pixel_size: float | tuple[float, float] | None, shape: tuple[int, ...] | None
) -> pd.DataFrame:
    """Convert Fiji's measurements to a seed table.

    Parameters
    ----------
    table : pandas.DataFrame
        Columns spine, y and x, and optionally slice, frame and area, with Fiji's values.
    source_name : str
        Name of the file, for messages.
    pixel_size : float, tuple of float or None
        Of the series, in µm.
    shape : tuple of int or None
        Of the series: TYX or TZYX.

    Returns
    -------
    pandas.DataFrame
        Columns spine, frame, y and x, and z if `table` has slices. Indices count from 0, and y and x are in pixels.

    Raises
    ------
    InputError
        If the frame of a point or the unit of the coordinates cannot be determined.
    """
    frame_count = shape[0] if shape else None
    is_stack = len(shape or ()) == 4
    if "frame" not in table and "slice" in table and not is_stack:  # Fiji calls the frames of a plain stack slices
        table = table.rename(columns={"slice": "frame"})
    if "frame" not in table and frame_count != 1:
        if "slice" in table:
            raise InputError(
                f"{source_name} has a Slice but no Frame column. Measure on the hyperstack, or add the column."
            )
        logger.warning(f"{source_name} has no Frame or Slice column, so its points are put in the first frame.")
    indices = table.reindex(columns=["frame", "slice"], fill_value=1) - 1
    if (indices < 0).any(axis=None):
        raise InputError(
            f"{source_name} looks like Fiji's Results but counts from 0. Name its columns spine, frame, y and x."
        )
    points_px = _convert_to_pixels(table[["y", "x"]].to_numpy(), source_name, pixel_size, shape)
    # An area's centroid is relative to a pixel's corner, and a point to its centre. A point has area 0, or integers.
    if "area" in table:
        is_area = table[["area"]].to_numpy() > 0
    else:
        is_area = np.array(not np.allclose(points_px, points_px.round(), rtol=0, atol=0.02))
    points_px = np.where(is_area, np.maximum(points_px - 0.5, 0), points_px)
    seeds = pd.DataFrame({"spine": table.spine, "frame": indices.frame, "y": points_px[:, 0], "x": points_px[:, 1]})
    return seeds.assign(z=indices["slice"]) if "slice" in table else seeds


def _convert_to_pixels(
    points: Array, source_name: str, pixel_size: float | tuple[float, float] | None, shape: tuple[int, ...] | None
) -> Array:
    """Treat (point_count, 2) coordinates as µm if they all fit the field of view in µm, and otherwise as pixels."""
    field_size_px = np.array(shape[-2:]) if shape else None
    points_px = points
    if field_size_px is not None and pixel_size and (points <= field_size_px * pixel_size).all():
        logger.warning(f"X and Y in {source_name} are taken as µm, as Fiji writes them for a calibrated image.")
        points_px = points / pixel_size
    could_be_inches = field_size_px is None or (points <= field_size_px / _SCREEN_DPI).all()
    if could_be_inches and (points % 0.5).any():
        raise InputError(
            f"Fiji may have written X and Y in {source_name} in µm or inches. "
            "Remove the scale (Analyze > Set Scale) and measure again, or give the columns spine, frame, y and x."
        )
    return points_px
