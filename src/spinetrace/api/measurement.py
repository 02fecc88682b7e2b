"""The measurement stage: from an image and its segmentations to the tables."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from spinetrace.analysis.results import Result
from spinetrace.api.inputs import (
    AnyPath,
    ProgressCallback,
    TimesInput,
    get_path,
    load_image,
    load_labels,
    load_prior,
)
from spinetrace.api.saving import check_project_path, plan_project_export, save_outputs
from spinetrace.core.errors import InputError
from spinetrace.core.image.corrections.options import FramesInput, NamesInput
from spinetrace.core.image.segmentation import PresenceState, Seed, Segmentation
from spinetrace.core.image.series import PixelSize
from spinetrace.core.priors.shapes import ShapePrior
from spinetrace.core.settings import Settings
from spinetrace.io.calibration import build_series
from spinetrace.io.exports import plan_optional_export
from spinetrace.io.kernels import compile_kernels
from spinetrace.io.projects import open_project
from spinetrace.project import edits
from spinetrace.project.object_kinds import get_object_kind
from spinetrace.project.project import Project
from spinetrace.project.state import ProjectState


def measure(
    image: Any,
    labels: Any,
    *,
    pixel_size: PixelSize | None = None,
    z_step: float | None = None,
    times: TimesInput | None = None,
    frame_interval: float | str | timedelta | None = None,
    axes: str | None = None,
    channel: int | None = None,
    stage_position: int | None = None,
    skip_corrections: NamesInput = None,
    omit_frames: FramesInput = None,
    prior: ShapePrior | AnyPath | None = None,
    blur: float | None = None,
    threads: int = Settings.threads,
    out: AnyPath | None = None,
    also: str | Iterable[str] = (),
    project: AnyPath | None = None,
    progress: ProgressCallback | None = None,
) -> Result:
    """Measure spines that are already segmented, without detecting or tracking.

    A spine is absent in a frame that lacks its label. In a frame with no label at all, every spine is unobservable.

    Parameters
    ----------
    image, pixel_size, z_step, times, frame_interval, axes, channel, stage_position, prior, out, also, project, progress
        As for `track`.
    skip_corrections, omit_frames
        As for `track`.
    labels : array or path
        Integer labels of the image's shape, TYX or TZYX, in which the value is the spine's number in every frame and
        0 is background. Or a file of such labels, or of ImageJ ROIs.
    blur : float, optional
        The standard deviation of the point spread function in µm.
    threads : int
        The number of threads. 0 chooses it automatically.

    Returns
    -------
    Result
        The measurements and the analysis tables. Its labels equal `labels`.

    Raises
    ------
    InputError
        If an argument is invalid, or `labels` contains no spine. Nothing has been written.
    """
    settings = Settings(blur=blur, threads=threads)
    check_project_path(project, out)
    shape_prior = load_prior(prior)
    loaded_image, source = load_image(image, axes, channel, stage_position)
    input_paths = [*map(get_path, (labels, prior, times)), *loaded_image.files]
    export_plan = plan_optional_export(out, also, input_paths, has_stimulus=False)
    series = build_series(
        loaded_image,
        pixel_size=pixel_size,
        z_step=z_step,
        times=times,
        frame_interval=frame_interval,
        zoom=shape_prior.zoom,
        skip_corrections=skip_corrections,
        omit_frames=omit_frames,
    )
    segmentations = load_labels(labels, series)
    if not segmentations:
        raise InputError("labels contains no spine. Give each spine a non-zero label, or use track to detect them.")
    series.require_signal()
    if get_object_kind(shape_prior).is_spine:
        compile_kernels()
    active_project = Project(series, settings, shape_prior, _build_fixed_state(segmentations, len(series)))
    _measure_spines(active_project, progress)
    return save_outputs(active_project, source, project, export_plan)


def measure_again(
    file: AnyPath, *, out: AnyPath | None = None, also: str | Iterable[str] = (), project: AnyPath | None = None
) -> Result:
    """Measure a saved project with the current photometry. Its segmentations and edits are preserved.

    Parameters
    ----------
    file : path
        The project, which is not modified.
    out, also
        As for `track`.
    project : path, optional
        A new project file for the new measurements.

    Returns
    -------
    Result
        The new measurements.

    Raises
    ------
    InputError
        If the project or its image cannot be read, or a destination cannot be written.
    """
    check_project_path(project, out)
    active_project, source = open_project(Path(file))
    export_plan = plan_project_export(active_project, source, [Path(file)], out, also)
    active_project.run_pending_jobs()
    _measure_spines(active_project)
    return save_outputs(active_project, source, project, export_plan)


def _measure_spines(project: Project, progress: ProgressCallback | None = None) -> None:
    """Measure every spine in every frame, without changing a mask or a state."""
    edits.remeasure_spines(project)
    project.run_pending_jobs(progress)


def _build_fixed_state(segmentations: Mapping[tuple[int, int], Segmentation], frame_count: int) -> ProjectState:
    """Return a project state in which every spine has a user-given state in every frame, so that none is tracked."""
    frames_by_spine = defaultdict[int, list[int]](list)
    for spine, frame in sorted(segmentations):
        frames_by_spine[spine].append(frame)
    labelled_frames = {frame for _, frame in segmentations}

    state = ProjectState()
    for spine, spine_frames in frames_by_spine.items():
        first_frame = spine_frames[0]
        state.seeds[spine] = Seed(first_frame, segmentations[spine, first_frame].position)
        latest_position = state.seeds[spine].position
        for frame in range(frame_count):
            segmentation = segmentations.get((spine, frame))
            if segmentation is None:
                spine_state: PresenceState = "absent" if frame in labelled_frames else "unobservable"
                segmentation = Segmentation.from_marked_position(latest_position).apply_user_state(spine_state)
            latest_position = segmentation.position
            state.segmentations[spine, frame] = segmentation
    return state
