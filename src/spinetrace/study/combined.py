"""Writes and reads the tables, plots and report that combine all rows of a study."""

import logging
from collections import defaultdict
from functools import partial
from pathlib import Path

import pandas as pd

from spinetrace.core.errors import InputError
from spinetrace.io.exports import DENDRITE_TABLE_NAMES, has_columns
from spinetrace.io.output_writer import Destination, FileWriter, OutputSet
from spinetrace.io.spreadsheets import check_workbook_size, unescape_cell, write_table, write_workbook
from spinetrace.study.comparisons import compute_comparisons
from spinetrace.study.design import build_design
from spinetrace.study.group_plots import PLOTTED_TABLES, make_group_plot
from spinetrace.study.manifest import Manifest
from spinetrace.study.report import render_study_report
from spinetrace.study.row_directory import RowDirectory
from spinetrace.study.schedule import compute_shared_times
from spinetrace.study.sheet import get_option_keyword
from spinetrace.study.summaries import compute_summaries

_TABLE_NAMES = (
    *("measurements", "turnover", "survival", "events", "cohorts", "fates", "change", "plasticity"),
    *DENDRITE_TABLE_NAMES,
    *("summary", "summary-units", "summary-wide", "comparisons", "comparisons-units"),
)
_STIMULUS_FILES = ("change.csv", "plasticity.csv")
_TEXT_COLUMNS = ("group", "versus_group", "unit", "role", "versus_role", "time_unit", "note")
_WORKBOOK = "measurements.xlsx"
_PLOTS = "groups.svg"
REPORT = "report.html"
logger = logging.getLogger("spinetrace")


def _has_study_tables(directory: Path) -> bool:
    """Return whether `directory` has tables with the columns that a batch writes."""
    if has_columns(directory / "measurements.csv", "series", "spine", "effective_particles"):
        return True
    return has_columns(directory / "summary-units.csv", "measure", "unit", "n_series")


STUDY_OUTPUTS = OutputSet(
    "the tables of a batch", [*(f"{name}.csv" for name in _TABLE_NAMES), _WORKBOOK, _PLOTS, REPORT], _has_study_tables
)


def check_combined_outputs(destination: Destination, has_stimulus: bool) -> None:
    """Check, before any tracking, that the combined files can be written.

    Parameters
    ----------
    destination : Destination
        The study's directory.
    has_stimulus : bool
        Whether any row has a stimulus, so that the tables of volume change will be written too.

    Raises
    ------
    InputError
        If a file would overwrite an input or a file of the user's.
    """
    destination.check_files([name for name in STUDY_OUTPUTS.file_names if has_stimulus or name not in _STIMULUS_FILES])


def write_combined_outputs(
    destination: Destination, manifest: Manifest, series_names: list[str]
) -> dict[str, pd.DataFrame]:
    """Concatenate the rows' tables, compute the statistics, and write them with the plots and the report.

    Parameters
    ----------
    destination : Destination
        The study's directory.
    manifest : Manifest
    series_names : list of str
        The row directories to include. If there are none, the existing files are left as they are.

    Returns
    -------
    dict of str to DataFrame
        The tables that were written, by name.
    """
    if not series_names:
        return {}
    sheet = pd.DataFrame([manifest.cells[name] for name in series_names], index=series_names)
    unit = manifest.unit or "series"
    row_tables = _concatenate_row_tables(destination.directory, series_names)
    design = build_design(sheet, manifest)
    tables = _join_sheet_columns(_add_time_units(row_tables), sheet)
    writers: dict[str, FileWriter] = {}
    if len(row_tables["measurements"]):
        tables |= compute_summaries(row_tables, design) | compute_comparisons(row_tables, design, unit)
        plots_svg = make_group_plot(tables).encode_figure("svg")
        writers[_PLOTS] = lambda path: path.write_bytes(plots_svg)
        writers[REPORT] = lambda path: path.write_text(
            render_study_report(tables["comparisons"], design, unit, plots_svg), "utf-8"
        )
    writers |= {f"{name}.csv": partial(write_table, table) for name, table in tables.items()}
    try:
        check_workbook_size(tables)
        writers[_WORKBOOK] = partial(write_workbook, tables)
    except InputError as error:
        logger.warning("%s was not written. %s", _WORKBOOK, error)
    destination.write_files(writers)
    return tables


def read_plotted_tables(study_directory: Path) -> dict[str, pd.DataFrame]:
    """Read the tables that the group plots need, as the last batch wrote them.

    Parameters
    ----------
    study_directory : Path

    Returns
    -------
    dict of str to DataFrame
        Each of `PLOTTED_TABLES`, by name.

    Raises
    ------
    InputError
        If a table is missing or was not written by this version.
    """
    dtypes = dict.fromkeys(_TEXT_COLUMNS, str)
    tables = {}
    for name in PLOTTED_TABLES:
        try:
            table = pd.read_csv(study_directory / f"{name}.csv", dtype=dtypes, keep_default_na=False, na_values="")
        except (OSError, ValueError) as error:
            raise InputError(
                f"{study_directory} has no {name}.csv that can be read. Run the batch, or update its tables."
            ) from error
        if "time_unit" not in table:
            raise InputError(f"{name}.csv has no column time_unit, which the batch writes. Update the tables.")
        tables[name] = table.map(unescape_cell)
    return tables


def _concatenate_row_tables(study_directory: Path, series_names: list[str]) -> dict[str, pd.DataFrame]:
    """Stack the rows' tables of the same name, with a first column `series`."""
    tables_by_name: dict[str, dict[str, pd.DataFrame]] = defaultdict(dict)
    for series_name in series_names:
        for name, table in RowDirectory(study_directory / series_name).read_tables().items():
            tables_by_name[name][series_name] = table
    combined = {}
    for name, tables_by_series in tables_by_name.items():
        # An empty table's columns have dtype object, and would convert the others' numbers to objects.
        non_empty = {series_name: table for series_name, table in tables_by_series.items() if len(table)}
        stacked = pd.concat(non_empty or tables_by_series, names=["series"])
        combined[name] = stacked.reset_index("series").reset_index(drop=True)
    return combined


def _add_time_units(tables: dict[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    """Label the rows of change and plasticity, whose times and windows are in frames if a series has no times."""
    if "change" not in tables:
        return tables
    time_units = compute_shared_times(tables).groupby("series").time_unit.first()
    return tables | {name: tables[name].join(time_units, on="series") for name in ("change", "plasticity")}


def _join_sheet_columns(tables: dict[str, pd.DataFrame], sheet: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Append the sheet's columns to every table."""
    table_columns = {column for table in tables.values() for column in table}
    names = {header: _choose_column_name(header, table_columns, set(sheet)) for header in sheet.columns}
    renamed_sheet = sheet.rename(columns=names)
    return {name: table.join(renamed_sheet, on="series") for name, table in tables.items()}


def _choose_column_name(header: str, table_columns: set[object], sheet_headers: set[object]) -> str:
    """Prefix `header` with sheet_ until it collides with no other column."""
    name = header
    while name in table_columns or (name != header and name in sheet_headers):
        name = f"sheet_{name}"
    if name != header and not get_option_keyword(header):
        logger.warning("The tables have a column %s already, so yours is named %s there.", header, name)
    return name
