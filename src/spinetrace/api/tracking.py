"""The tracking stage, and `track`, which runs all stages. The command is a thin layer over it."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from datetime import date, timedelta
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from spinetrace.analysis.results import Result
from spinetrace.analysis.review import list_warnings
from spinetrace.api.detection import detect_seeds
from spinetrace.api.inputs import (
    AnyPath,
    ProgressCallback,
    TableInput,
    TimesInput,
    get_path,
    load_image,
    load_labels,
    load_prior,
    load_seed_table,
    load_seeds,
    load_table,
)
from spinetrace.api.saving import check_project_path, save_outputs
from spinetrace.core.errors import InputError
from spinetrace.core.frames.series_model import estimate_frame_bytes
from spinetrace.core.frames.tree_mapping import NO_DENDRITE_MESSAGE
from spinetrace.core.image.corrections.options import FramesInput, NamesInput
from spinetrace.core.image.corrections.summary import list_applied_corrections
from spinetrace.core.image.metadata import Metadata
from spinetrace.core.image.segmentation import Seed
from spinetrace.core.image.series import PixelSize, Series
from spinetrace.core.measure.experiment import Experiment
from spinetrace.core.messages import Option
from spinetrace.core.priors.shapes import ShapePrior
from spinetrace.core.settings import Settings, SettingsKeywords
from spinetrace.core.unused_options import reject_unused_options
from spinetrace.io.calibration import build_series
from spinetrace.io.exports import plan_optional_export
from spinetrace.io.kernels import compile_kernels
from spinetrace.io.segmentation_import import read_initial_seeds
from spinetrace.io.swc import read_swc
from spinetrace.io.tables import read_landmarks, read_marks, read_stretches
from spinetrace.project import edits, segment_edits, tree_edits
from spinetrace.project.duplicate_seeds import merge_duplicate_seeds
from spinetrace.project.marks import apply_marks, build_mark_segmentations, parse_mark_table
from spinetrace.project.project import Project
from spinetrace.project.seeding import parse_landmark_table, parse_position_table, parse_stretch_table
from spinetrace.project.segmentation_import import extract_map_seeds
from spinetrace.project.state import ProjectState
from spinetrace.project.validation import check_frame_not_omitted

_FRAME_CACHE_BYTES = 300_000_000  # detection leaves its analysed frames cached for tracking, if they all fit
_EXPERIMENT_OPTIONS = ("stimulus", "stimulated", "baseline", "neighbourhood", "transient", "sustained")
logger = logging.getLogger("spinetrace")


def track(
    image: Any,
    seeds: TableInput | None = None,
    *,
    pixel_size: PixelSize | None = None,
    z_step: float | None = None,
    anchors: Any = None,
    start: Any = None,
    start_frame: int = 0,
    marks: TableInput | None = None,
    stretch: TableInput | None = None,
    swc: AnyPath | None = None,
    landmarks: TableInput | None = None,
    reference_stretches: TableInput | None = None,
    prior: ShapePrior | AnyPath | None = None,
    times: TimesInput | None = None,
    frame_interval: float | str | timedelta | None = None,
    axes: str | None = None,
    channel: int | None = None,
    stage_position: int | None = None,
    skip_corrections: NamesInput = None,
    omit_frames: FramesInput = None,
    stimulus: float | str | None = None,
    stimulated: Sequence[int] | str | None = None,
    baseline: float | str | None = None,
    transient: Sequence[float] | str | None = None,
    sustained: Sequence[float] | str | None = None,
    neighbourhood: float | str | None = None,
    nwb_start_time: date | str | None = None,
    nwb_subject: str | None = None,
    nwb_species: str | None = None,
    nwb_sex: str | None = None,
    nwb_age: str | None = None,
    nwb_indicator: str | None = None,
    nwb_location: str | None = None,
    nwb_excitation_nm: float | str | None = None,
    nwb_emission_nm: float | str | None = None,
    out: AnyPath | None = None,
    also: str | Iterable[str] = (),
    project: AnyPath | None = None,
    progress: ProgressCallback | None = None,
    **settings: Unpack[SettingsKeywords],
) -> Result:
    """Detect spines if none are given, track them through a time series, and measure them.

    See `detect` and `measure` for the first and the last stage alone.

    Parameters
    ----------
    image : array, path or list of paths
        An array (numpy, dask or zarr), a file, a directory, or a list of files with one time point each.
    seeds : DataFrame or path, optional
        One point on each head, with the columns spine, frame, y, x and optionally z, in pixels and slices. With no
        `seeds`, `anchors`, `start` or `marks`, the spines are detected.
    pixel_size : float or (float, float), optional
        In µm, or (y, x). Required for spines, unless the file has it.
    z_step : float, optional
        In µm. Required for z-stacks, unless the file has it.
    anchors : array or path, optional
        Labels of the image's shape, or ImageJ ROIs. Each outline is fixed, and tracking propagates from it.
    start : array or path, optional
        Another tool's labels, probabilities or ImageJ ROIs, which initialize the curves.
    start_frame : int
        The frame that `start` belongs to.
    marks : DataFrame or path, optional
        Like `seeds`, but with a row for each spine in each frame in which it is present, and optionally a column
        state. The states are fixed, and each spine is segmented and measured at its marks.
    stretch : DataFrame or path, optional
        The ends of each dendritic segment to count on, with the columns dendrite, frame, y, x and optionally z.
    swc : path, optional
        A tracing of the dendrites in µm, as from SNT or neuTube, to use as the shaft. Only its spines are counted.
    landmarks : DataFrame or path, optional
        Corresponding points in several frames, for registration, with the columns landmark, frame, y and x.
    reference_stretches : DataFrame or path, optional
        Like `seeds`: the centre of the shaft segment whose intensity normalizes each spine's volume.
    prior : ShapePrior or path, optional
        From `train`. By default the built-in prior.
    times : sequence or path, optional
        The seconds, duration or date of each frame, or a CSV file.
    frame_interval : float, str or timedelta, optional
        Instead of `times`: in seconds, or as "2 min" or "4 d".
    axes : str, optional
        The order of the image's axes, such as "TCYX".
    channel : int, optional
        The index of the channel to track, from 0.
    stage_position : int, optional
        The index of the position, scene or series in the file, from 0.
    skip_corrections : str or iterable of str, optional
        The corrections of raw data to turn off: scan-offset, repeat-motion, slice-motion, stimulation-light, padding,
        or all. By default each is applied where there is clear evidence of its artifact.
    omit_frames : int, iterable of int or str, optional
        The frames to exclude, from 0, such as [3, 7] or "3,7-9". Spines are unobservable in them.
    stimulus, stimulated, baseline, transient, sustained, neighbourhood : optional
        A plasticity experiment. See `Experiment`.
    nwb_start_time, nwb_subject, nwb_species, nwb_sex, nwb_age, nwb_indicator, nwb_location : optional
        Metadata for the NWB export, which override those in the image's header. See `Metadata`.
    nwb_excitation_nm, nwb_emission_nm : float, optional
        The wavelengths for the NWB export, in nm.
    out : path, optional
        The directory for labels.tif and measurements.csv.
    also : str or iterable of str
        More exports for that directory: tables, xlsx, plots, report, overlay, movie, heads, necks, ome, rois, nwb,
        swc, dendrites.
    project : path, optional
        A new project file to save, for review in napari.
    progress : callable, optional
        Called with the number of completed steps and the total number of steps.
    **settings
        Any field of `Settings`, such as method, particles or random_seed.

    Returns
    -------
    Result
        The labels, the measurements and the analysis tables.

    Raises
    ------
    InputError
        If an argument is invalid or has no effect. Nothing has been written.
    """
    options = {name: value for name, value in locals().items() if value is not None}
    if not start_frame:
        options.pop("start_frame", None)
    validated_settings = Settings.from_mapping(settings)
    laser_option = {"nwb_excitation_nm": validated_settings.laser_nm} if "laser_nm" in settings else {}
    metadata = Metadata.from_options(laser_option | options)
    check_project_path(project, out)

    shape_prior = load_prior(prior)
    loaded_image, source = load_image(image, axes, channel, stage_position)
    file_arguments = (seeds, anchors, start, marks, stretch, swc, landmarks, reference_stretches, prior, times)
    input_paths = [*map(get_path, file_arguments), *loaded_image.files]
    export_plan = plan_optional_export(out, also, input_paths, has_stimulus=stimulus is not None)
    reject_unused_options(
        options, validated_settings, shape_prior.objects, export_plan.extra_outputs if export_plan else ()
    )
    tracing = None if swc is None else read_swc(Path(swc))
    series = build_series(
        loaded_image,
        pixel_size=pixel_size,
        z_step=z_step,
        times=times,
        frame_interval=frame_interval,
        zoom=shape_prior.zoom,
        skip_corrections=skip_corrections,
        omit_frames=omit_frames,
        metadata=metadata,
    )
    initial_state = _load_initial_state(series, seeds, anchors, start, start_frame, landmarks)
    active_project = Project(series, validated_settings, shape_prior, initial_state)
    series.require_signal()
    if active_project.object_kind.is_spine:
        compile_kernels()

    is_seeded = not (seeds is None and anchors is None and start is None)
    if marks is not None and is_seeded:
        raise InputError(
            t"{Option('marks')} lists all spines, so it cannot go with seeds, anchors or a start. Give one of them."
        )
    if not is_seeded and len(series) * estimate_frame_bytes(series) < _FRAME_CACHE_BYTES:
        active_project.frame_cache_bytes = _FRAME_CACHE_BYTES
    spine_marks = None if marks is None else parse_mark_table(load_table(marks, read_marks), series)
    if tracing is not None:
        tree_edits.set_tracing(active_project, tracing)
    if stretch is not None:
        segment_edits.set_stretches(active_project, parse_stretch_table(load_table(stretch, read_stretches), series))
    if spine_marks:
        apply_marks(active_project, build_mark_segmentations(active_project, spine_marks))
    elif not is_seeded:
        active_project.state.seeds = detect_seeds(active_project, progress)

    _set_experiment(active_project, options)
    if reference_stretches is not None:
        _set_references(active_project, reference_stretches)
    _track_spines(active_project, progress)
    for warning in (*list_applied_corrections(series), *list_warnings(active_project.state, series)):
        logger.warning(warning)
    if active_project.object_kind.is_spine and not tree_edits.get_tree(active_project).branches:
        logger.warning(NO_DENDRITE_MESSAGE)
    return save_outputs(active_project, source, project, export_plan)


def _load_initial_state(
    series: Series,
    seeds: TableInput | None,
    anchors: Any,
    start: Any,
    start_frame: int,
    landmarks: TableInput | None,
) -> ProjectState:
    """Return the project state that the arguments of `track` describe. Each anchored spine gets a seed."""
    if seeds is not None and start is not None:
        raise InputError(t"Both {Option('seeds')} and {Option('start')} were given. Give one of them.")
    state = ProjectState()
    if seeds is not None:
        state.seeds = load_seeds(seeds, series)
    elif start_path := get_path(start):
        state.seeds = read_initial_seeds(start_path, start_frame, series)
    elif start is not None:
        state.seeds = extract_map_seeds(np.asarray(start), start_frame, series)
    if anchors is not None:
        state.segmentations = load_labels(anchors, series)
    if landmarks is not None:
        state.landmarks = parse_landmark_table(load_table(landmarks, read_landmarks), series)
    for spine, seed in state.seeds.items():
        check_frame_not_omitted(spine, seed.frame, series)
    for (spine, frame), anchor in state.segmentations.items():
        state.seeds.setdefault(spine, Seed(frame, anchor.position))
    if not state.seeds and not (seeds is None and anchors is None):
        raise InputError("There are no seeds or anchors in what was given. Leave them out, to detect the spines.")
    return state


def _set_experiment(project: Project, options: Mapping[str, Any]) -> None:
    """Set the plasticity experiment, if `options` has any of its keywords."""
    values = {name: options[name] for name in _EXPERIMENT_OPTIONS if name in options}
    if values:
        python_values = {
            name: value.item() if isinstance(value, np.generic) else value for name, value in values.items()
        }
        edits.set_experiment(project, Experiment.from_options(**python_values))


def _set_references(project: Project, reference_stretches: TableInput) -> None:
    """Set the shaft segment that each listed spine is normalized to."""
    table = load_seed_table(reference_stretches, project.series)
    for spine, reference in parse_position_table(table, project.series).items():
        edits.set_reference(project, [spine], reference)
    project.state.pending.clear()  # tracking measures these spines anyway


def _track_spines(project: Project, progress: ProgressCallback | None) -> None:
    """Merge duplicate seeds, then track every spine. Each frame is measured when its masks are final."""
    if not project.spines:
        logger.warning("No spines were found, so the tables are empty. Check the pixel size and the channel.")
        return
    project.track_all_spines()
    for message in merge_duplicate_seeds(project):
        logger.warning(message)
    project.run_pending_jobs(progress)
