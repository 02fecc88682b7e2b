"""Reads tables of seeds, marks, stretches and landmarks, and study sheets."""

import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from spinetrace.core.errors import InputError
from spinetrace.io.readers import fiji_results
from spinetrace.io.readers.table_cells import read_cells
from spinetrace.project.seeding import LANDMARK_COLUMNS, SEED_COLUMNS, STRETCH_COLUMNS

_EMPTY_CELLS = ("", "na", "nan")
_AMBIGUOUS_NUMBER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
# As in 1 200, 1.200,5 and 1,200.5.
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d)(?:[\s']|\.(?=.*,)|,(?=.*\.))(?=\d{3}(?!\d))")


def read_sheet(path: Path, required_columns: Sequence[str], worksheet_column: str | None = None) -> pd.DataFrame:
    """Return a table's cells as text, indexed by line number. Empty unnamed columns are dropped.

    Parameters
    ----------
    path : Path
        A CSV file or a workbook.
    required_columns : Sequence[str]
        Matched in any case, and renamed to this spelling.
    worksheet_column : str or None
        If given, all matching worksheets are concatenated, with their names in this column.

    Raises
    ------
    InputError
        If a required column is missing, or a column name is duplicated.
    """
    cells = read_cells(path, [[name] for name in required_columns], worksheet_column)
    canonical_names = {name.lower(): name for name in required_columns}
    is_used = [bool(name or "".join(column).strip()) for name, column in cells.items()]
    names = [
        canonical_names.get(name.lower(), name) or f"column {number}" for number, name in enumerate(cells.columns, 1)
    ]
    cells = cells.set_axis(names, axis=1).iloc[:, np.flatnonzero(is_used)]
    _check_unique_columns(path, cells, list(cells.columns))
    return cells


def read_seeds(
    path: Path, pixel_size: float | tuple[float, float] | None = None, shape: tuple[int, ...] | None = None
) -> pd.DataFrame:
    """Read seeds from a plain table, a napari points file or a Fiji results table.

    Parameters
    ----------
    path : Path
        The table.
    pixel_size : float or tuple[float, float] or None
        Of the series, in µm. It converts Fiji's calibrated coordinates.
    shape : tuple[int, ...] or None
        Of the series, TYX or TZYX. It determines the meaning of napari's and Fiji's axes.

    Returns
    -------
    pd.DataFrame
        Columns spine, frame, y and x, and z if given. Coordinates are in pixels and slices.
    """
    original_cells = read_cells(path, [["y", "axis-0"], ["x", "axis-1"]])
    cells = original_cells.rename(columns=str.lower)
    if "axis-0" in cells and "y" not in cells:
        return _convert_napari_points(path, cells, shape)
    if "spine" not in cells and fiji_results.is_results_table(original_cells):
        cells["spine"] = cells.iloc[:, 0] if cells.columns[0] == "" else [str(index + 1) for index in range(len(cells))]
        table = parse_numbers(path, cells, [name for name in (*SEED_COLUMNS, "slice", "area") if name in cells])
        return fiji_results.convert_to_seeds(table, path.name, pixel_size, shape)
    if missing_columns := [name for name in SEED_COLUMNS if name not in cells]:
        raise InputError(
            f"{path.name} has no column {', '.join(missing_columns)}. It needs: {', '.join(SEED_COLUMNS)}."
        )
    return parse_numbers(path, cells, [*SEED_COLUMNS, *["z"] * ("z" in cells)])


def _convert_napari_points(path: Path, cells: pd.DataFrame, shape: tuple[int, ...] | None) -> pd.DataFrame:
    """Map napari's numbered axes to seed columns. A single-frame image may lack the frame axis."""
    if "shape-type" in cells:
        raise InputError(f"{path.name} holds napari's shapes. Save a points layer, with a point on each head.")
    axes = [name for name in cells.columns if re.fullmatch(r"axis-\d", name)]
    dimension_count = len(shape) if shape else len(axes)
    names = ["frame", "z", "y", "x"] if dimension_count == 4 else ["frame", "y", "x"]
    is_frame_optional = not shape or shape[0] == 1
    if not len(names) - is_frame_optional <= len(axes) <= len(names):
        raise InputError(
            f"The points in {path.name} have {len(axes)} axes, and the series has {', '.join(names)}. "
            "Place them on the whole series, or name the columns spine, frame, y and x."
        )
    table = parse_numbers(path, cells, axes + ["spine"] * ("spine" in cells))
    table = table.rename(columns=dict(zip(axes[::-1], names[::-1], strict=False)))
    table = table.assign(spine=table.get("spine", table.index + 1), frame=np.round(table.get("frame", 0)))
    return table[[*SEED_COLUMNS, *["z"] * ("z" in table)]]


def read_marks(path: Path) -> pd.DataFrame:
    """Read marks: columns spine, frame, y and x, and optionally z and state.

    Parameters
    ----------
    path : Path
        The table. Coordinates may be empty, as for an absent spine, and are then NaN.
    """
    cells = read_cells(path, [[name] for name in SEED_COLUMNS]).rename(columns=str.lower)
    table = parse_numbers(path, cells, [*SEED_COLUMNS, *["z"] * ("z" in cells)], optional_columns=("y", "x", "z"))
    _check_unique_columns(path, cells, ["state"])
    return table.assign(state=cells.state.to_numpy()) if "state" in cells else table


def read_stretches(path: Path) -> pd.DataFrame:
    """Read the end points of dendritic segments.

    Parameters
    ----------
    path : Path
        A table with `STRETCH_COLUMNS`, and optionally z.
    """
    cells = read_cells(path, [[name] for name in STRETCH_COLUMNS]).rename(columns=str.lower)
    return parse_numbers(path, cells, [*STRETCH_COLUMNS, *["z"] * ("z" in cells)])


def read_landmarks(path: Path) -> pd.DataFrame:
    """Read registration landmarks.

    Parameters
    ----------
    path : Path
        A table with `LANDMARK_COLUMNS`.
    """
    return parse_numbers(path, read_sheet(path, LANDMARK_COLUMNS), list(LANDMARK_COLUMNS))


def _check_unique_columns(path: Path, cells: pd.DataFrame, names: Sequence[str]) -> None:
    """Raise InputError if one of `names` heads more than one column."""
    if duplicates := set(cells.columns[cells.columns.duplicated()]) & set(names):
        raise InputError(f"{path.name} has two columns named {min(duplicates)}. Remove one.")


def parse_numbers(
    path: Path, cells: pd.DataFrame, names: list[str], optional_columns: Sequence[str] = ("z",)
) -> pd.DataFrame:
    """Convert columns of text to floats, accepting decimal commas and unambiguous thousands separators.

    Parameters
    ----------
    path : Path
        The file to name in error messages.
    cells : pd.DataFrame
        Text, indexed by line number.
    names : list[str]
        Columns to convert.
    optional_columns : Sequence[str]
        Columns in which an empty cell gives NaN.

    Returns
    -------
    pd.DataFrame
        The columns `names`, with a default index.

    Raises
    ------
    InputError
        If a cell is ambiguous or is not a finite number.
    """
    _check_unique_columns(path, cells, names)
    rows = [[_THOUSANDS_SEPARATOR.sub("", cell.strip()) for cell in row] for row in cells[names].to_numpy()]
    comma_cells = [cell for row in rows for cell in row if "," in cell]
    ambiguous_cells = [cell for row in rows for cell in row if _AMBIGUOUS_NUMBER.fullmatch(cell)]
    # If other cells have unambiguous decimal commas, a point may be a thousands separator.
    separator = "," if set(comma_cells) <= set(ambiguous_cells) else "."
    if cell := next((cell for cell in ambiguous_cells if separator in cell), None):
        raise InputError(
            f"In {path.name}, the '{separator}' in {cell} could mark decimals or thousands. "
            "Use decimal points, and no mark for thousands."
        )
    return pd.DataFrame(
        [
            [
                math.nan
                if name in optional_columns and cell.lower() in _EMPTY_CELLS
                else _parse_number(path, line, name, cell)
                for name, cell in zip(names, row, strict=True)
            ]
            for line, row in zip(cells.index, rows, strict=True)
        ],
        columns=names,
    )


def _parse_number(path: Path, line: int, name: str, cell: str) -> float:
    try:
        number = float(cell.replace(",", ".").replace("−", "-"))
    except ValueError:
        number = math.nan
    if not math.isfinite(number):
        raise InputError(f"Line {line} of {path.name} has {cell[:30]!r} for {name}. Give a plain number.")
    return number
