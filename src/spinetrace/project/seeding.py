"""Parses the tables of seeds, landmarks and dendritic segments that a run starts from."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from spinetrace.core.errors import InputError
from spinetrace.core.image.position import Position
from spinetrace.core.image.segmentation import Seed
from spinetrace.core.image.series import Series
from spinetrace.core.measure.dendritic_segments import SegmentEndpoints
from spinetrace.core.messages import Option
from spinetrace.project.validation import MAX_SPINE_COUNT, check_seed, check_stretch_ends

SEED_COLUMNS = ("spine", "frame", "y", "x")
LANDMARK_COLUMNS = ("landmark", "frame", "y", "x")
STRETCH_COLUMNS = ("dendrite", "frame", "y", "x")
_MAX_ENDPOINT_COUNT = 1000  # rows in a table of dendritic segments
_MIN_SEED_DISTANCE_UM = 0.1  # closer seeds of generic objects are duplicates


def select_columns(
    table: pd.DataFrame, required_columns: Sequence[str], optional_columns: Sequence[str], table_name: str
) -> pd.DataFrame:
    """Normalize the column names of a table, and drop its other columns and its blank rows.

    Parameters
    ----------
    table : pd.DataFrame
        Column names match regardless of case and surrounding whitespace.
    required_columns : Sequence[str]
        The lower-case names that must exist.
    optional_columns : Sequence[str]
        The lower-case names that are filled with NaN if missing.
    table_name : str
        A plural noun for the error message, such as "seeds".

    Returns
    -------
    pd.DataFrame
        The required columns, then the optional ones.

    Raises
    ------
    InputError
        If a required column is missing.
    """
    table = table.rename(columns=lambda name: str(name).strip().lower())
    if missing_columns := [name for name in required_columns if name not in table]:
        raise InputError(
            f"The {table_name} have no column {', '.join(missing_columns)}. They need: {', '.join(required_columns)}."
        )
    table = table.loc[:, ~table.columns.duplicated()]
    return table.reindex(columns=[*required_columns, *optional_columns]).dropna(
        how="all", subset=list(required_columns)
    )


def parse_seed_table(table: pd.DataFrame, series: Series) -> dict[int, Seed]:
    """Convert a table to seeds.

    Parameters
    ----------
    table : pd.DataFrame
        As for `parse_position_table`.
    series : Series
        The series that the seeds must lie in.

    Returns
    -------
    dict[int, Seed]
        By spine number, in the order of the rows.

    Raises
    ------
    InputError
        If a row is invalid, or two seeds of objects other than spines coincide.
    """
    seeds = parse_position_table(table, series)
    if series.has_physical_grid:  # duplicate seeds of spines are merged before tracking
        return seeds
    # Frames and slices are scaled so that only seeds in one plane are paired.
    coordinates = [
        (seed.frame * 1e6, seed.position.y_px, seed.position.x_px, seed.position.z_slices * 1e3)
        for seed in seeds.values()
    ]
    if coordinates and (pairs := KDTree(coordinates).query_pairs(_MIN_SEED_DISTANCE_UM / series.grid.pixel_size)):
        first_object, second_object = (list(seeds)[index] for index in min(pairs))
        raise InputError(f"The seeds of objects {first_object} and {second_object} are on the same spot. Remove one.")
    return seeds


def parse_position_table(table: pd.DataFrame, series: Series) -> dict[int, Seed]:
    """Convert a table with one position per spine.

    Parameters
    ----------
    table : pd.DataFrame
        With the columns spine, frame, y, x and optionally z, in pixels and slices. Identical rows count once.
    series : Series
        The series that the positions must lie in.

    Returns
    -------
    dict[int, Seed]
        By spine number, in the order of the rows.

    Raises
    ------
    InputError
        If a row is invalid, a spine has two rows, or there are more than `MAX_SPINE_COUNT`.
    """
    table = select_columns(table, SEED_COLUMNS, ["z"], "seeds")
    table = table.assign(z=table.z if series.is_stack else np.nan).drop_duplicates()
    if len(table) > MAX_SPINE_COUNT:
        raise InputError(f"There are {len(table)} seeds, over the limit of {MAX_SPINE_COUNT}. Track them in parts.")
    seeds = {}
    for row_number, (spine, frame, y, x, z) in enumerate(
        table.apply(pd.to_numeric, errors="coerce").to_numpy(float), 1
    ):
        if not np.isfinite([spine, frame, y, x]).all() or spine % 1 or frame % 1:
            raise InputError(
                f"Seed row {row_number} has an empty or wrong cell. Give numbers, and integers for spine and frame."
            )
        if spine in seeds:
            raise InputError(
                t"Spine {spine:.0f} has two seeds. Keep one, or give the other a new number. "
                t"For a row on every day, use {Option('marks')}."
            )
        position = Position.from_yx(float(y), float(x), None if math.isnan(z) else float(z))
        seeds[int(spine)] = Seed(int(frame), series.convert_from_source(int(frame), position))
        check_seed(int(spine), seeds[int(spine)], series)
    return seeds


def parse_stretch_table(table: pd.DataFrame, series: Series) -> dict[int, SegmentEndpoints]:
    """Convert a table of the endpoints of dendritic segments.

    Parameters
    ----------
    table : pd.DataFrame
        With the columns dendrite, frame, y, x and optionally z. The rows of a dendrite are in order along it.
    series : Series
        The series that the endpoints must lie in.

    Returns
    -------
    dict[int, SegmentEndpoints]
        By dendrite number.

    Raises
    ------
    InputError
        If the table is empty or too long, a row is invalid, or a dendrite has only one row.
    """
    table = select_columns(table, STRETCH_COLUMNS, ["z"], "stretches").drop_duplicates()
    if not 0 < len(table) <= _MAX_ENDPOINT_COUNT:
        raise InputError(
            f"The stretches have {len(table)} rows. Give from 2 to {_MAX_ENDPOINT_COUNT}: two ends for each."
        )
    stretches: dict[int, SegmentEndpoints] = {}
    for row_number, cells in enumerate(table.apply(pd.to_numeric, errors="coerce").to_numpy(float).tolist(), 1):
        dendrite, frame, y, x, z = cells
        if not math.isfinite(y + x) or dendrite % 1 or frame % 1:
            raise InputError(
                f"Stretch row {row_number} has an empty or wrong cell. "
                "Give numbers, and integers for dendrite and frame."
            )
        position = series.make_position(y, x, z if math.isfinite(z) else None)
        endpoint = Seed(int(frame), series.convert_from_source(int(frame), position))
        stretches[int(dendrite)] = *stretches.get(int(dendrite), ()), endpoint
    for dendrite, endpoints in stretches.items():
        check_stretch_ends(dendrite, endpoints, series)
    return stretches


def parse_landmark_table(table: pd.DataFrame, series: Series) -> dict[tuple[int, int], Position]:
    """Convert a table of registration landmarks.

    Parameters
    ----------
    table : pd.DataFrame
        With the columns landmark, frame, y and x, in pixels.
    series : Series
        The series that the landmarks must lie in.

    Returns
    -------
    dict[tuple[int, int], Position]
        By (landmark number, frame).

    Raises
    ------
    InputError
        If a column is missing, a row is invalid, or a landmark occurs twice in a frame.
    """
    table = table.rename(columns=lambda name: str(name).strip().lower())
    if missing_columns := [name for name in LANDMARK_COLUMNS if name not in table]:
        raise InputError(
            f"The landmarks have no column {missing_columns[0]}. They need: {', '.join(LANDMARK_COLUMNS)}."
        )
    rows = table[list(LANDMARK_COLUMNS)].apply(pd.to_numeric, errors="coerce").to_numpy(float)
    is_in_range = (rows >= -0.5) & (rows < [np.inf, len(series), *series.plane_shape])
    if not is_in_range.all() or (rows[:, :2] % 1).any():
        raise InputError("A landmark is outside the series, or has an empty cell. Give frames from 0, and pixels.")
    landmarks = {(int(number), int(frame)): Position.from_yx(y, x) for number, frame, y, x in rows.tolist()}
    if len(landmarks) < len(rows):
        raise InputError("A landmark is in one frame twice. Give each landmark a distinct number.")
    return landmarks
