"""The output directory of one row of a study. Its project file is the result; all other files are exported from it."""

import io
import json
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import pandas as pd

from spinetrace.analysis.results import Result
from spinetrace.analysis.review import list_low_confidence_keys
from spinetrace.api import tracking
from spinetrace.core.errors import InputError
from spinetrace.core.image.measurement_records import SpineMeasurement
from spinetrace.core.messages import format_log_record
from spinetrace.io.atomic import compute_file_digest, hold_file_lock, replace_atomically
from spinetrace.io.exports import RESULT_OUTPUTS, ExportPlan, export_result, plan_export
from spinetrace.io.images import ImageSource
from spinetrace.io.output_writer import InputPaths, OutputSet
from spinetrace.io.projects import PROJECT_SUFFIX, ImageUnavailableError, open_project
from spinetrace.project import edits
from spinetrace.project.project import Project
from spinetrace.study.inputs import (
    InputUnavailableError,
    Options,
    compute_content_signature,
    compute_quick_signature,
    find_missing_input,
)
from spinetrace.study.metadata import apply_nwb_options, select_nwb_options
from spinetrace.study.records import LOCK_FILE, read_record, write_record
from spinetrace.study.sheet import format_column

_TEMPORARY_PROJECT = f".partial-tracked{PROJECT_SUFFIX}"
_STATE_FILE = ".state.json"
_TABLES_FILE = ".tables.json"
_ROW_OUTPUTS = OutputSet(
    "a row of a batch", [*RESULT_OUTPUTS.file_names, _TABLES_FILE], lambda directory: (directory / _STATE_FILE).exists()
)
_TABLES_VERSION = 3
logger = logging.getLogger("spinetrace")


@dataclass
class RowState:
    """The contents of a row's .state.json. The field names are its keys.

    Attributes
    ----------
    tracked : dict of str to str
        The inputs' quick signature, by the digest of the project file as tracking wrote it.
    contents : dict of str to str
        The inputs' content signature, by their quick signature. Spinetrace 0.1 did not store this.
    warnings : list of str
        Logged during tracking, and repeated by every later batch.
    exported : str or None
        The digest of the project file that `files` were exported from. None while an export is incomplete.
    also : list of str
        The optional exports among `files`.
    nwb_options : dict of str to str
        Applied at export and not stored in the project, so that the sheet can change them after a review.
    files : list of str
        The names of the exported files.
    doubts : int
        The number of items in the project's review queue.
    photometry : int
        The version of the photometry that measured the values in `files`.
    tables_version : int
        The version of the definitions of the counts and the survival in `files`.
    is_measured_again : bool
        Whether `files` were remeasured, while the project keeps its older values because they may be published.
    """

    tracked: dict[str, str] = field(default_factory=dict)
    contents: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    exported: str | None = None
    also: list[str] = field(default_factory=list)
    nwb_options: dict[str, str] = field(default_factory=dict)
    files: list[str] = field(default_factory=list)
    doubts: int = 0
    photometry: int = 1
    tables_version: int = 1
    is_measured_again: bool = False


@dataclass(frozen=True)
class RowDirectory:
    """Access to one row's files. Nothing is cached, because workers and the window also write them.

    Attributes
    ----------
    path : Path
        The directory, which need not exist yet.
    """

    path: Path

    @property
    def project(self) -> Path:
        """Path of the project file."""
        return self.path / f"project{PROJECT_SUFFIX}"

    @property
    def review_mark(self) -> Path:
        """Path of the empty file that exists once the user has reviewed the row."""
        return self.path / ".reviewed"

    @property
    def state(self) -> RowState:
        """The stored state, or the default one if there is none."""
        return read_record(self.path / _STATE_FILE, RowState) or RowState()

    @property
    def is_corrected(self) -> bool:
        """Whether there is a project file that the batch did not write itself."""
        return self.project.exists() and compute_file_digest(self.project) not in self.state.tracked

    def mark_reviewed(self) -> None:
        """Create the file `review_mark`."""
        with replace_atomically(self.review_mark) as temporary_path:
            temporary_path.touch()

    def is_tracked_with(self, options: Options) -> bool:
        """Return whether the quick signature of `options` is the one that the project was tracked with."""
        return self._get_tracked_signature() == compute_quick_signature(options)

    def has_image(self, options: Options) -> bool:
        """Return whether the project was made from the pixels of the image in `options`, wherever that file is."""
        try:
            _, source = open_project(self.project, options["image"])
        except InputError:
            return False
        return source is not None and (source.stage_position or 0) == options.get("stage_position", 0)

    def is_current(self, options: Options) -> bool:
        """Return whether the project and its exports match the row, so that `update` would do nothing.

        Parameters
        ----------
        options : mapping
            From `Row.parse_options`.
        """
        is_tracked = bool(self.state.contents) and self.is_tracked_with(options)
        has_same_metadata = self.state.nwb_options == _get_nwb_options(options)
        return is_tracked and has_same_metadata and self._is_exported(options.get("also", []))

    def read_tables(self) -> dict[str, pd.DataFrame]:
        """Read the tables of the last export, by name and with their dtypes. Empty if there has been no export."""
        texts = read_record(self.path / _TABLES_FILE, dict[str, str]) or {}
        return {
            name: pd.read_json(io.StringIO(text), orient="table", precise_float=True) for name, text in texts.items()
        }

    def update(self, options: Options | None = None, protected_inputs: InputPaths = ()) -> None:
        """Track the row if it has changed and has no corrections, and export it if the exports are outdated.

        Parameters
        ----------
        options : mapping, optional
            From `Row.parse_options`. If None, the existing project is only exported.
        protected_inputs : iterable of Path
            Input files of any row, which must not be overwritten.

        Raises
        ------
        InputUnavailableError
            If an input file is missing.
        InputError
            For any other failure, so that one row cannot stop the batch.
        """
        try:
            # A killed batch can leave a worker that is still running on this row.
            with hold_file_lock(self.path / LOCK_FILE):
                self._remove_temporary_files()
                extra_outputs = self.state.also if options is None else options.get("also", [])
                if options is not None:
                    nwb_options = _get_nwb_options(options)
                    if nwb_options != self.state.nwb_options:
                        self._update_state(nwb_options=nwb_options, exported=None)
                    self._track_if_changed(options, protected_inputs)
                if not self.project.exists():
                    raise InputError("It is not tracked yet.")
                if not self._is_exported(extra_outputs):
                    self._export_saved_project(options, extra_outputs, protected_inputs)
        except ImageUnavailableError as error:
            raise InputUnavailableError(error.message) from error
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"{type(error).__name__}: {error}") from error

    def _remove_temporary_files(self) -> None:
        """Delete what an interrupted batch left. Other temporary projects are kept: the window may be saving one."""
        for path in self.path.glob(".partial-*"):
            if path.is_file() and (path.name == _TEMPORARY_PROJECT or path.suffix != PROJECT_SUFFIX):
                path.unlink()

    def _export_saved_project(
        self, options: Options | None, extra_outputs: list[str], protected_inputs: InputPaths
    ) -> None:
        """Finish the project's pending work in memory, and export it. The project file is not changed."""
        paths = plan_export(self.path, extra_outputs, protected_inputs, output_set=_ROW_OUTPUTS)
        project_digest = compute_file_digest(self.project)
        project, source = self._open_project(options)
        project.configure(settings=replace(project.settings, threads=1))
        project.run_pending_jobs()
        has_old_photometry = project.state.has_legacy_measurements
        if has_old_photometry:
            edits.remeasure_spines(project)
            project.run_pending_jobs()
        result = Result(project, source.path.name if source else "")
        self._export_result(result, project_digest, paths, has_old_photometry)

    def _open_project(self, options: Options | None) -> tuple[Project, ImageSource | None]:
        """Open the project, with the row's image if the file was moved or renamed after a correction."""
        try:
            return open_project(self.project)
        except ImageUnavailableError:
            if options is None or not self.has_image(options):
                raise
            return open_project(self.project, options["image"])

    def _get_tracked_signature(self) -> str | None:
        """Return the quick signature that the project was tracked with: for a corrected one, the latest recorded."""
        signatures = self.state.tracked
        if not (signatures and self.project.exists()):
            return None
        latest_signature = list(signatures.values())[-1]
        return signatures.get(compute_file_digest(self.project), latest_signature)

    def _track_if_changed(self, options: Options, protected_inputs: InputPaths) -> None:
        """Track the row if its options or its inputs' contents have changed. Corrections are never overwritten."""
        missing_path = find_missing_input(options)
        if missing_path:
            if self.is_corrected:
                return
            raise InputUnavailableError(f"{missing_path} is not there. Put it back, or correct the sheet.")
        state = self.state
        tracked_signature = self._get_tracked_signature()
        quick_signature = compute_quick_signature(options)
        if tracked_signature == quick_signature and quick_signature in state.contents:
            return
        try:
            content_signature = compute_content_signature(options)
        except InputError:
            if self.is_corrected:
                return
            raise
        if tracked_signature:
            if tracked_signature == quick_signature or state.contents.get(tracked_signature) == content_signature:
                # At most the files' names or modification times have changed.
                signatures = {
                    project_digest: quick_signature if signature == tracked_signature else signature
                    for project_digest, signature in state.tracked.items()
                }
                self._update_state(tracked=signatures, contents={quick_signature: content_signature})
                return
            # Without a stored content signature the pixels may be unchanged, so a reviewed row is kept.
            if tracked_signature not in state.contents and self.review_mark.exists():
                return
        if not self.is_corrected:
            self._track_row(options, protected_inputs, quick_signature, content_signature)

    def _track_row(
        self, options: Options, protected_inputs: InputPaths, quick_signature: str, content_signature: str
    ) -> None:
        """Track into a temporary project, export it, and then move it into place."""
        temporary_project = self.path / _TEMPORARY_PROJECT
        state = self.state
        paths = plan_export(
            self.path,
            options.get("also", []),
            protected_inputs,
            has_stimulus="stimulus" in options,
            output_set=_ROW_OUTPUTS,
        )
        keywords = {name: value for name, value in options.items() if name not in select_nwb_options(options)}
        with _collect_warnings() as warnings:
            result = tracking.track(**{**keywords, "threads": 1, "also": ()}, project=temporary_project)
        try:
            project_digest = compute_file_digest(temporary_project)
            self._export_result(result, project_digest, paths)
            if not self.is_corrected:  # the user may have saved corrections during tracking
                # The old project stays recorded too, so that after a kill here neither appears corrected.
                self._update_state(
                    tracked=state.tracked | {project_digest: quick_signature},
                    contents=state.contents | {quick_signature: content_signature},
                    warnings=warnings,
                )
                self.review_mark.unlink(missing_ok=True)
                temporary_project.replace(self.project)
        finally:
            temporary_project.unlink(missing_ok=True)

    def _export_result(
        self, result: Result, project_digest: str, paths: ExportPlan, is_measured_again: bool = False
    ) -> None:
        """Write the exports, and record them as complete only afterwards."""
        tables = {name: table for name, table in result.tables().items() if not name.endswith("-wide")}
        tables_json = json.dumps({name: table.to_json(orient="table", index=False) for name, table in tables.items()})
        self._update_state(exported=None)
        result.series.metadata = apply_nwb_options(result.series.metadata, self.state.nwb_options)
        export_result(result, paths, {_TABLES_FILE: lambda path: path.write_text(tables_json, "utf-8")})
        files = [_TABLES_FILE, *paths.get_writers(result.experiment is not None)]
        self._update_state(
            photometry=SpineMeasurement.PHOTOMETRY_VERSION,
            tables_version=_TABLES_VERSION,
            is_measured_again=is_measured_again,
        )
        self._update_state(
            exported=project_digest,
            also=paths.extra_outputs,
            files=files,
            doubts=len(list_low_confidence_keys(result.state)),
        )

    def _is_exported(self, extra_outputs: list[str]) -> bool:
        """Return whether all exports exist, and were made from the current project by this version."""
        state = self.state
        return (
            state.exported == compute_file_digest(self.project)
            and state.also == extra_outputs
            and state.photometry == SpineMeasurement.PHOTOMETRY_VERSION
            and state.tables_version == _TABLES_VERSION
            and all((self.path / name).exists() for name in state.files)
        )

    def _update_state(self, **changes: Any) -> None:
        """Replace these fields of the stored `RowState`."""
        write_record(self.path / _STATE_FILE, replace(self.state, **changes))


def _get_nwb_options(options: Options) -> dict[str, str]:
    """Return the `nwb_*` options, or none if the row is not exported as NWB."""
    return select_nwb_options(options) if "nwb" in options.get("also", []) else {}


@contextmanager
def _collect_warnings() -> Iterator[list[str]]:
    """Yield a list that is filled on exit with this thread's warnings. A Dask worker may run several rows at once."""
    messages: list[str] = []
    thread_id = threading.get_ident()
    handler = BufferingHandler(10_000)
    handler.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield messages
    finally:
        logger.removeHandler(handler)
        records = [record for record in handler.buffer if record.thread == thread_id]
        messages += [format_log_record(record, format_column) for record in records]
