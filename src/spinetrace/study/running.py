"""Updates a study's directory from its sheet and from the corrections in its projects."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pandas as pd

from spinetrace.api.inputs import AnyPath
from spinetrace.core.errors import InputError, get_error_message
from spinetrace.core.image.measurement_records import SpineMeasurement
from spinetrace.core.messages import format_message
from spinetrace.io.atomic import compute_file_digest, hold_file_lock
from spinetrace.io.output_writer import Destination
from spinetrace.study.cluster import Task, run_tasks
from spinetrace.study.combined import STUDY_OUTPUTS, check_combined_outputs, write_combined_outputs
from spinetrace.study.design import resolve_design_columns
from spinetrace.study.inputs import InputUnavailableError, Options, find_missing_input
from spinetrace.study.manifest import Manifest
from spinetrace.study.records import LOCK_FILE
from spinetrace.study.row_directory import RowDirectory
from spinetrace.study.sheet import (
    Row,
    format_column,
    format_relative_path,
    get_option_keyword,
    get_option_texts,
    read_rows,
)

ProgressCallback = Callable[[int, int], None]
logger = logging.getLogger("spinetrace")


@dataclass(frozen=True)
class Study:
    """The result of `batch`.

    Attributes
    ----------
    tables : dict of str to DataFrame
        The combined tables that were written, by name.
    failures : dict of str to str
        For each failed row, by its directory's name, a message that names the row and the cause. These rows are in no
        table, unless the message says so.
    by : list of str
        The sheet's columns that define the groups.
    unit : str or None
        The sheet's column of the experimental unit. None if each series is a unit.
    series : list of str
        The directory names of the rows that are in the tables.
    """

    tables: dict[str, pd.DataFrame]
    failures: dict[str, str]
    by: list[str]
    unit: str | None
    series: list[str]


def batch(
    sheet: AnyPath | None,
    out: AnyPath,
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    by: str | Sequence[str] = (),
    unit: str | None = None,
    paired: bool | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Study:
    """Track each row of a sheet that is new or has changed, and write the combined tables of all rows.

    Parameters
    ----------
    sheet : path or None
        A CSV or .xlsx file with a row for each series. Its columns are image, name, any keyword of `track`, and any
        of your own. If None, nothing is tracked: the tables are updated with the corrections in the study's projects.
    out : path
        The study's directory.
    workers : int, optional
        Number of local processes. By default, one for each core.
    scheduler : str, optional
        Address of a Dask cluster to use instead. Its workers must have the same files at the same paths.
    by : str or sequence of str
        The columns that define the groups. By default, those named group, genotype or condition.
    unit : str, optional
        The column of the experimental unit, which counts once in its group. By default animal, mouse or cell, or else
        the series.
    paired : bool, optional
        Whether a unit's name means the same individual in every group. By default it does, unless the sheet gives
        them another genotype, sex, strain or line.
    progress : callable, optional
        Called with the number of finished rows and the total number of rows.

    Returns
    -------
    Study

    Raises
    ------
    InputError
        If the whole study cannot run. The failure of one row is reported in `Study.failures` instead.
    """
    if workers is not None and (scheduler or workers < 1):
        raise InputError("Give either a number of workers, from 1 up, or a scheduler.")
    study_directory = Path(out).absolute()
    if sheet is None:
        if by or unit or paired is not None:
            raise InputError("The groups and units are chosen with the sheet. Give that too.")
        return refresh_study(study_directory, progress)

    sheet_path = Path(sheet)
    rows = read_rows(sheet_path)
    group_headers, unit_header = resolve_design_columns(list(rows[0].cells), [by] if isinstance(by, str) else by, unit)
    input_paths = [sheet_path, *(file for row in rows for file in row.files.values())]
    destination = Destination(study_directory, STUDY_OUTPUTS, input_paths)
    check_combined_outputs(destination, has_stimulus=any("stimulus" in get_option_texts(row.cells) for row in rows))
    Manifest.read(study_directory)  # rejects an unrelated file of that name, before the lock file is created
    with hold_file_lock(study_directory / LOCK_FILE, blocking=False):
        manifest = Manifest.read(study_directory)
        previous_cells = {name: manifest.cells[name] for name in manifest.series}
        manifest.by = group_headers
        manifest.unit = unit_header
        manifest.paired = paired
        manifest.sheet = format_relative_path(study_directory, sheet_path)
        manifest.assign_directories(rows, study_directory)
        manifest.write(study_directory)

        rows_by_name = dict(zip(manifest.series, rows, strict=True))
        options, tasks, errors = _plan_updates(rows_by_name, study_directory, input_paths)
        errors |= _run_updates(tasks, len(rows), workers, scheduler, progress)

        titles = {name: _format_row_title(row, name) for name, row in rows_by_name.items()}
        for name in manifest.series:
            if name not in errors:
                _log_row_warnings(RowDirectory(study_directory / name), options[name], titles[name])
        for name in manifest.cells:
            if name not in rows_by_name and RowDirectory(study_directory / name).is_corrected:
                logger.warning("The folder %s holds corrections, but its row has left the sheet and the tables.", name)
        study = _combine_rows(destination, manifest, errors, titles, previous_cells)
        if study.tables:
            manifest.series = study.series
            manifest.write(study_directory)
        return study


def refresh_study(study_directory: Path, on_progress: ProgressCallback | None = None) -> Study:
    """Update a study's exports and tables with the corrections in its projects, in this process and without a sheet.

    Parameters
    ----------
    study_directory : Path
        The output directory of an earlier `batch`.
    on_progress : callable, optional
        Called with the number of finished rows and the total number of rows.

    Raises
    ------
    InputError
        If the directory has no study, or another batch is using it.
    """
    destination = Destination(study_directory, STUDY_OUTPUTS)
    if not Manifest.read(study_directory).series:
        raise InputError(f"{study_directory} holds no study. Give a sheet, or the folder that a batch wrote.")
    check_combined_outputs(destination, has_stimulus=False)
    with hold_file_lock(study_directory / LOCK_FILE, blocking=False):
        manifest = Manifest.read(study_directory)
        errors: dict[str, Exception] = {}
        for finished_count, name in enumerate(manifest.series, 1):
            try:
                RowDirectory(study_directory / name).update()
            except InputError as error:
                errors[name] = error
            if on_progress:
                on_progress(finished_count, len(manifest.series))
        titles = {name: name for name in manifest.series}
        return _combine_rows(destination, manifest, errors, titles, manifest.cells)


def is_outdated(study_directory: Path) -> bool:
    """Return whether any project in `study_directory` has changed since it was last exported."""
    rows = (RowDirectory(study_directory / name) for name in Manifest.read(study_directory).series)
    return any(row.project.exists() and compute_file_digest(row.project) != row.state.exported for row in rows)


def _plan_updates(
    rows_by_name: Mapping[str, Row], study_directory: Path, input_paths: Sequence[Path]
) -> tuple[dict[str, Options], dict[str, Task], dict[str, Exception]]:
    """Return the rows' options, a task for each outdated row, and an error for each invalid row, by directory name."""
    resolved_inputs = {path.resolve() for path in input_paths}
    options: dict[str, Options] = {}
    tasks: dict[str, Task] = {}
    errors: dict[str, Exception] = {}
    for name, row in rows_by_name.items():
        directory = RowDirectory(study_directory / name)
        try:
            options[name] = row.parse_options()
            if not directory.is_current(options[name]):
                resolved_directory = directory.path.resolve()
                protected_inputs = [path for path in resolved_inputs if path.parent == resolved_directory]
                tasks[name] = partial(directory.update, options[name], protected_inputs)
        except (InputError, OSError) as error:
            errors[name] = error
    return options, tasks, errors


def _run_updates(
    tasks: Mapping[str, Task],
    row_count: int,
    worker_count: int | None,
    scheduler: str | None,
    on_progress: ProgressCallback | None,
) -> dict[str, Exception]:
    """Run `tasks` and return their errors. The rows without a task count as finished."""
    errors = {}
    finished_count = row_count - len(tasks)
    if on_progress:
        on_progress(finished_count, row_count)
    for name, error in run_tasks(tasks, worker_count, scheduler):
        if error:
            errors[name] = error
        finished_count += 1
        if on_progress:
            on_progress(finished_count, row_count)
    return errors


def _format_row_title(row: Row, directory_name: str) -> str:
    """Return how messages refer to a row, such as "Line 3 (a, a.tif)"."""
    texts = get_option_texts(row.cells)
    description = ", ".join(texts[key] for key in ("name", "image") if key in texts)
    return f"Line {row.line} ({description or directory_name})"


def _combine_rows(
    destination: Destination,
    manifest: Manifest,
    errors: Mapping[str, Exception],
    titles: Mapping[str, str],
    previous_cells: Mapping[str, Mapping[str, str]],
) -> Study:
    """Write the combined outputs of the rows that have results.

    `previous_cells` has the rows that were in the last tables. Such a row stays in them while an input is missing,
    and its options in `manifest` are reset to those that produced its results.
    """
    series_names = []
    failures = {}
    for name in manifest.series:
        if name in errors:
            cause = format_message(get_error_message(errors[name]), format_column)
            failures[name] = f"{titles[name]}: {cause}"
            directory = RowDirectory(destination.directory / name)
            is_input_missing = isinstance(errors[name], InputUnavailableError)
            if not (is_input_missing and name in previous_cells and directory.read_tables()):
                continue
            if directory.state.photometry != SpineMeasurement.PHOTOMETRY_VERSION:
                failures[name] += " It is left out until it can be measured again, as the others were."
                continue
            failures[name] += " Its earlier results stay in the tables."
            manifest.cells[name] = {
                header: previous_cells[name].get(header, "") if get_option_keyword(header) else text
                for header, text in manifest.cells[name].items()
            }
        series_names.append(name)
    remeasured = [name for name in series_names if RowDirectory(destination.directory / name).state.is_measured_again]
    if remeasured:
        remainder = f" and {len(remeasured) - 10} more" if len(remeasured) > 10 else ""
        logger.warning(
            "An earlier photometry had measured %s. For these tables they were measured again, with every outline and "
            "edit kept. Their projects hold the old numbers until you press Measure again in the window.",
            ", ".join(remeasured[:10]) + remainder,
        )
    tables = write_combined_outputs(destination, manifest, series_names)
    return Study(tables, failures, manifest.by, manifest.unit, series_names)


def _log_row_warnings(directory: RowDirectory, options: Options, title: str) -> None:
    """Log the warnings from a row's tracking, and warn if its results do not match the sheet."""
    for warning in directory.state.warnings:
        logger.warning("%s: %s", title, warning)
    missing_path = find_missing_input(options)
    if missing_path:
        logger.warning("%s: %s is not there. Its results are kept.", title, missing_path)
    elif not directory.is_tracked_with(options):
        logger.warning(
            "%s: Its options or inputs have changed, but it holds corrections, so it was kept as it is. "
            "To track it again, move the folder %s away.",
            title,
            directory.path.name,
        )
