"""`compare`: the agreement between two projects or tables of marks."""

import logging
import math
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from spinetrace.analysis.agreement import Agreement, compute_agreement
from spinetrace.analysis.mark_matching import MatchCriteria, count_coincidences
from spinetrace.analysis.results import Result
from spinetrace.analysis.scoring import Scoring
from spinetrace.api.inputs import AnyPath, TableInput, get_path, load_table
from spinetrace.core.errors import InputError
from spinetrace.core.image.series import Series
from spinetrace.core.messages import Option
from spinetrace.core.settings import MATCH_TOLERANCE_UM, SCORED_MARGIN_UM
from spinetrace.io.output_writer import Destination, InputPaths, OutputSet
from spinetrace.io.projects import PROJECT_SUFFIX, ImageUnavailableError, get_fingerprint, open_project
from spinetrace.io.spreadsheets import write_table
from spinetrace.io.tables import read_marks

AGREEMENT_OUTPUTS = OutputSet(
    "a comparison of two scorers",
    [
        "agreement.csv",
        "matched-spines.csv",
        "spine-disagreements.csv",
        "link-disagreements.csv",
        "event-disagreements.csv",
        "not-compared.csv",
    ],
)
_MAX_TOLERANCE_UM = 10.0
_PIXEL_SIZE_LIMITS_UM = (0.001, 10.0)
_Z_STEP_LIMITS_UM = (0.001, 100.0)
_CALIBRATION_TOLERANCE = 0.01  # relative: two calibrations that differ by less are the same, rounded differently
_MIN_COINCIDENCE_RATIO = 1.5  # of coinciding marks over chance, below which the marks are not of one image
_MAX_UNRELATED_FRACTION = 0.6  # of the smaller set of marks that can coincide with those of another dendrite
_MIN_COINCIDENCE_FRACTION = 0.3  # of the smaller set of marks, below which a warning is logged
_MAX_OUTSIDE_FRACTION = 0.05  # of a table's marks; a few tips may lie beyond the image's border
logger = logging.getLogger("spinetrace")


class _Input(NamedTuple):
    """A scoring, with its image if it comes from a project."""

    scoring: Scoring
    series: Series | None


def compare(
    a: Result | TableInput,
    b: Result | TableInput,
    *,
    pixel_size: float | tuple[float, float] | None = None,
    z_step: float | None = None,
    tolerance: float = MATCH_TOLERANCE_UM,
    margin: float = SCORED_MARGIN_UM,
    image: Any = None,
    out: AnyPath | None = None,
) -> Agreement:
    """Measure the agreement between two scorers of one image, on spines, links between days, gains and losses.

    Marks are matched by position, so the spine numbers may differ. Only the frames and the region that both have
    scored are compared. No input is changed.

    Parameters
    ----------
    a, b : path, DataFrame or Result
        Each a project, or a table of marks with the columns spine, frame, y, x and optionally z and state. `a` is the
        reference for precision and recall.
    pixel_size : float or (float, float), optional
        In µm, or y and x. Required for two tables. A project has its own.
    z_step : float, optional
        In µm, for two tables. Without it their depths are ignored.
    tolerance : float
        The maximum lateral distance between two marks of one spine, in µm. The default allows for tips against heads.
    margin : float
        A scorer has scored the region within this distance of their marks, in µm. `math.inf` is the whole field.
    image : path or array, optional
        The projects' image, if it has moved.
    out : path, optional
        A directory for the scores, the matches and the lists of disagreements, as CSV files.

    Returns
    -------
    Agreement
        The table `scores`, and the disagreements `spines`, `links` and `events`.

    Raises
    ------
    InputError
        If an input or an option is invalid, or `a` and `b` are not of one image.
    """
    if not 0 < tolerance <= _MAX_TOLERANCE_UM:
        raise InputError(t"{Option('tolerance', tolerance)} must be above 0 and at most {_MAX_TOLERANCE_UM:g} µm.")
    if not margin >= tolerance:
        raise InputError(t"{Option('margin', margin)} must be at least {Option('tolerance', tolerance)}.")
    input_paths = [get_path(argument) for argument in (a, b, image)]
    if out is not None:
        Destination(Path(out), AGREEMENT_OUTPUTS, input_paths).check_files(AGREEMENT_OUTPUTS.file_names)
    path_a, path_b, _ = input_paths
    has_same_name = bool(path_a and path_b and path_a.name == path_b.name)
    first = _load_input(a, "A", has_same_name, image)
    second = _load_input(b, "B", has_same_name, image)
    if image is not None and not any(path and path.suffix.lower() == PROJECT_SUFFIX for path in (path_a, path_b)):
        raise InputError(t"{Option('image')} only locates the image of a project file. Give {Option('pixel_size')}.")
    criteria = MatchCriteria(*_resolve_calibration(first, second, pixel_size, z_step), tolerance, margin)
    _check_same_image(first, second, criteria)
    agreement = compute_agreement(first.scoring, second.scoring, criteria)
    if out is not None:
        write_agreement(agreement, Path(out), input_paths)
    return agreement


def write_agreement(agreement: Agreement, output_directory: Path, input_paths: InputPaths) -> None:
    """Write the files of `AGREEMENT_OUTPUTS`, all or none.

    Parameters
    ----------
    agreement : Agreement
        The tables to write.
    output_directory : Path
        Created if it is missing.
    input_paths : sequence of Path or None
        Files that must not be overwritten.
    """
    disagreements = agreement.spines, agreement.links, agreement.events
    tables = agreement.scores.reset_index(), agreement.matches, *disagreements, agreement.outside
    Destination(output_directory, AGREEMENT_OUTPUTS, input_paths).write_files(
        {name: partial(write_table, table) for name, table in zip(AGREEMENT_OUTPUTS.file_names, tables, strict=True)}
    )


def _load_input(argument: Result | TableInput, letter: str, use_full_path: bool, image: Any) -> _Input:
    """Read a project or a table. An object in memory is named by `letter`."""
    path = get_path(argument)
    if isinstance(argument, Result):
        name = argument.name or f"result {letter}"
    else:
        name = f"table {letter}" if path is None else str(path if use_full_path else path.name)
        if path is None or path.suffix.lower() != PROJECT_SUFFIX:
            return _Input(Scoring.from_table(load_table(argument, read_marks), name), None)
        try:
            argument = Result(open_project(path, get_path(image) or image)[0])
        except ImageUnavailableError as error:
            raise InputError(t"{error.message} The option is {Option('image')}.") from error
    if not argument.object_kind.is_spine:
        raise InputError(f"{name} holds objects other than spines. Only spines can be compared.")
    if not argument.state.segmentations:
        raise InputError(f"{name} has no tracked spines. Track it first.")
    return _Input(Scoring.from_result(argument, name), argument.series)


def _resolve_calibration(
    first: _Input, second: _Input, pixel_size: float | tuple[float, float] | None, z_step: float | None
) -> tuple[np.ndarray, float | None]:
    """Return the (2,) pixel sizes and the z step in µm, from a project or else from the options."""
    low, high = _PIXEL_SIZE_LIMITS_UM
    sizes_um = np.ravel(math.nan if pixel_size is None else pixel_size).astype(float)
    if pixel_size is not None and not (len(sizes_um) in (1, 2) and ((low <= sizes_um) & (sizes_um <= high)).all()):
        raise InputError(t"{Option('pixel_size', pixel_size)} must be one or two sizes from {low} to {high:g} µm.")
    low, high = _Z_STEP_LIMITS_UM
    if z_step is not None and not low <= z_step <= high:
        raise InputError(t"{Option('z_step', z_step)} must be from {low} to {high:g} µm.")
    scoring, series = second if first.series is None else first
    if series is None:
        if pixel_size is None:
            raise InputError(t"Two tables of marks do not hold the pixel size. Give {Option('pixel_size')}, in µm.")
        return np.resize(sizes_um, 2), z_step
    project_sizes_um = np.array(series.grid.pixel_sizes)
    for name, value, project_value in (("pixel_size", pixel_size, project_sizes_um), ("z_step", z_step, series.z_step)):
        if value is not None and not np.allclose(value, project_value, _CALIBRATION_TOLERANCE):
            raise InputError(t"{Option(name, value)} contradicts the calibration of {scoring.name}. Omit the option.")
    return project_sizes_um, series.z_step if series.is_stack else None


def _check_same_image(first: _Input, second: _Input, criteria: MatchCriteria) -> None:
    """Raise InputError for different images: by their pixels for two projects, and otherwise by the marks."""
    names = f"{first.scoring.name} and {second.scoring.name}"
    if first.series is not None and second.series is not None:
        if get_fingerprint(first.series) != get_fingerprint(second.series):
            raise InputError(f"{names} are of different images. Compare two projects of one image and one channel.")
        return
    for (project_scoring, series), (table_scoring, _) in ((first, second), (second, first)):
        if series is None:
            continue
        marks = table_scoring.present_marks
        limits_px = np.subtract(series.plane_shape, 0.5)
        is_outside = ((marks[["y", "x"]] < -0.5) | (marks[["y", "x"]] > limits_px)).any(axis=1)
        is_outside |= marks.frame >= len(series)
        if is_outside.mean() > _MAX_OUTSIDE_FRACTION or (marks.frame >= len(series)).any():
            raise InputError(
                f"{is_outside.sum()} marks of {table_scoring.name} are outside the image of {project_scoring.name}, "
                f"which has frames 0 to {len(series) - 1} of {series.plane_shape[0]} × {series.plane_shape[1]} pixels. "
                "Give marks of the same image, with frames counted from 0."
            )
    frames = sorted(first.scoring.scored_frames & second.scoring.scored_frames)
    marks_a, marks_b = sorted((item.scoring.select_frames(frames).present_marks for item in (first, second)), key=len)
    if marks_a.empty:
        return  # `compute_agreement` reports it
    count, chance_count, max_chance_count = count_coincidences(marks_a, marks_b, criteria)
    # Two unrelated dendrites that happen to overlap coincide no better than after a shift along them.
    if count < _MAX_UNRELATED_FRACTION * len(marks_a):
        chance_count = max_chance_count
    if count <= _MIN_COINCIDENCE_RATIO * chance_count:
        raise InputError(
            f"{names} are not marks of one image: {count} of {len(marks_a)} coincide, and {chance_count:.0f} would by "
            "chance. Check the files, that y and x are in pixels and not exchanged, and that frames count from 0."
        )
    if count < _MIN_COINCIDENCE_FRACTION * len(marks_a):
        logger.warning(
            "Only %d of %d marks of %s coincide. Check that they are of one image.", count, len(marks_a), names
        )
