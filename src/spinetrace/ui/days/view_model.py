"""View model of the Days page. Computes the table, the scoring step and the images in worker threads."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from qtpy.QtCore import QObject, Signal

from spinetrace.analysis.guided_scoring import build_next_step, list_open_spines
from spinetrace.analysis.results import Result
from spinetrace.analysis.scoring_step import Question, ScoringStep
from spinetrace.analysis.spines_by_day import SpinesByDay, align_days
from spinetrace.core.errors import InputError
from spinetrace.core.image.grid import MICRON
from spinetrace.core.numerics.compiled import Array
from spinetrace.plotting.label_placement import compute_foreground
from spinetrace.plotting.overlays import compute_contrast_limits
from spinetrace.project.aligned_days import AlignedDays, Projection
from spinetrace.project.project import Project
from spinetrace.ui.wording import format_for_window
from spinetrace.ui.workspace import Workspace

CROP_RADIUS_GRID = round(3.0 * MICRON)
CropKey = tuple[int, float, float, float]
"""The frame of a crop, and the template depth, y and x of its centre."""
_CROP_MARGIN_UM = 2.0  # projected above and below a spine
_MIN_CROP_CONTRAST = 0.2  # as a fraction of the frame's contrast, so that the noise in an empty crop stays dark
_MAX_CACHED_CROPS = 512
_MAX_CACHED_PROJECTIONS = 24


class DaysOverview(NamedTuple):
    """Snapshot of a project that the Days page displays.

    Attributes
    ----------
    registered_days : AlignedDays
        Registration of all imaging sessions to one template.
    table : SpinesByDay
        State, position and fate of each spine in each session.
    open_spines : list[dict[int, Question]]
        See `list_open_spines`.
    step : ScoringStep or None
        The next step of guided scoring. None if nothing is tracked, or work is pending.
    summary : str
        Spine counts, as text.
    """

    registered_days: AlignedDays
    table: SpinesByDay
    open_spines: list[dict[int, Question]]
    step: ScoringStep | None
    summary: str


class DisplayProjection(NamedTuple):
    """A projection of one frame, scaled for display.

    Attributes
    ----------
    grey_levels : Array
        (height, width) uint8, the square root of the normalized intensity.
    projection : Projection
        The unscaled projection on the template grid.
    foreground : Array
        (height, width) float32, from `compute_foreground`: what the markers avoid.
    """

    grey_levels: Array
    projection: Projection
    foreground: Array


class DaysViewModel(QObject):
    """Asynchronous source of the data that the Days page displays.

    Parameters
    ----------
    workspace : Workspace
        Supplies the project and the background executor.
    parent : QObject
        Qt owner.

    Attributes
    ----------
    overview
        The latest overview, or None. It can lag behind the project while a worker runs.
    unavailable_reason
        Message that explains why `overview` is None.
    """

    overview_updated = Signal()
    projections_ready = Signal()

    def __init__(self, workspace: Workspace, parent: QObject) -> None:
        super().__init__(parent)
        self._workspace = workspace
        self.overview: DaysOverview | None = None
        self.unavailable_reason = ""
        self._registered_days: AlignedDays | None = None
        self._crop_cache: dict[CropKey, DisplayProjection] = {}
        self._projection_cache: dict[tuple[int, range], DisplayProjection] = {}
        self._contrast_limits: dict[int, tuple[float, float]] = {}
        self._running_tasks: set[str] = set()
        self._pending_retries: dict[str, Callable[[], None]] = {}

    def clear_cache(self) -> None:
        """Discard the overview, the registration and all cached images, and emit `overview_updated`."""
        self.overview = None
        self._registered_days = None
        self._crop_cache = {}
        self._projection_cache = {}
        self._contrast_limits = {}
        self.overview_updated.emit()

    def refresh_overview(self) -> None:
        """Recompute the overview in a worker thread. `overview_updated` is emitted when it is ready."""
        project = self._workspace.document.project
        try:
            if project is None:
                raise InputError("Open a series first.")
            if self._registered_days is None or _is_outdated(self._registered_days, project):
                self.unavailable_reason = "Registering the days…"
                self.clear_cache()
                self._registered_days = align_days(project)
        except InputError as error:
            self.unavailable_reason = format_for_window(error)
            self.clear_cache()
            return
        if self._can_start_or_defer("table", self.refresh_overview):
            previous_table = self.overview.table if self.overview else None
            is_blind = bool(self._workspace.blinding.alias)
            compute = partial(_build_overview, Result(project), self._registered_days, previous_table, is_blind)
            self._start_task("table", compute, self._store_overview)

    def get_projections(self, slices_by_frame: Mapping[int, range]) -> dict[int, DisplayProjection]:
        """Return cached projections, and start computing those that are not cached.

        Parameters
        ----------
        slices_by_frame : Mapping[int, range]
            Slices to project, by frame index.

        Returns
        -------
        dict[int, DisplayProjection]
            By frame index. Until `projections_ready` is emitted, a frame has its most recently used projection, or
            none.
        """
        # Reinsertion keeps the cache in least-recently-used order.
        for key in self._projection_cache.keys() & slices_by_frame.items():
            self._projection_cache[key] = self._projection_cache.pop(key)
        uncached_keys = [key for key in slices_by_frame.items() if key not in self._projection_cache]
        registered_days = self._registered_days
        contrast_limits = self._contrast_limits
        if uncached_keys and registered_days and self._can_start_or_defer("projections", self.projections_ready.emit):
            self._start_task(
                "projections",
                lambda: {key: _render_projection(registered_days, contrast_limits, *key) for key in uncached_keys},
                self._store_projections,
            )
        return {
            frame: projection for (frame, _), projection in self._projection_cache.items() if frame in slices_by_frame
        }

    def get_crops(self, keys: Sequence[CropKey]) -> dict[CropKey, DisplayProjection]:
        """Return the cached crops, and start computing those of `keys` that are not cached.

        `projections_ready` is emitted when they are ready.
        """
        registered_days = self._registered_days
        is_complete = all(key in self._crop_cache for key in keys)
        if not is_complete and registered_days and self._can_start_or_defer("crops", self.projections_ready.emit):
            uncached_keys = [key for key in keys if key not in self._crop_cache]
            compute = partial(_render_crops, registered_days, self._contrast_limits, uncached_keys)
            self._start_task("crops", compute, self._store_crops)
        return self._crop_cache

    def _store_overview(self, overview: DaysOverview | str) -> None:
        """Publish `overview`, or the error message in its place."""
        if isinstance(overview, str):
            self.overview = None
            self.unavailable_reason = overview
        else:
            self.overview = overview
            self.unavailable_reason = ""
        self.overview_updated.emit()

    def _store_crops(self, crops: dict[CropKey, DisplayProjection]) -> None:
        self._crop_cache = dict(list((self._crop_cache | crops).items())[-_MAX_CACHED_CROPS:])
        self.projections_ready.emit()

    def _store_projections(self, projections: dict[tuple[int, range], DisplayProjection]) -> None:
        self._projection_cache = dict(list((self._projection_cache | projections).items())[-_MAX_CACHED_PROJECTIONS:])
        self.projections_ready.emit()

    def _can_start_or_defer(self, task_name: str, retry: Callable[[], None]) -> bool:
        """Return whether `task_name` is idle. If it is running, call `retry` when it ends, replacing earlier
        retries.
        """
        if task_name in self._running_tasks:
            self._pending_retries[task_name] = retry
        return task_name not in self._running_tasks

    def _start_task(self, task_name: str, compute: Callable[[], Any], on_result: Callable[[Any], None]) -> None:
        """Run `compute` in a worker, and pass its result to `on_result` unless the registration has been replaced."""
        registered_days = self._registered_days
        results: list[Any] = []

        def finish_task() -> None:
            self._running_tasks.discard(task_name)
            retry = self._pending_retries.pop(task_name, None)
            if results and registered_days is self._registered_days:
                on_result(results[0])
            # Retrying a projection that cannot be read would loop forever.
            if retry and (results or task_name == "table"):
                retry()

        self._running_tasks.add(task_name)
        self._workspace.background.submit(compute, results.append, self._workspace.notifier.make_slot(finish_task))


def _is_outdated(registered_days: AlignedDays, project: Project) -> bool:
    """Return whether to register again: the series model has changed, or the first tracking has supplied heads."""
    state = project.state
    has_heads = not state.pending and any(
        segmentation.state == "present" for segmentation in state.segmentations.values()
    )
    return registered_days.series_model is not project.series_model or (has_heads and not registered_days.heads)


def _build_overview(
    result: Result,
    registered_days: AlignedDays,
    previous_table: SpinesByDay | None,
    is_blind: bool,
) -> DaysOverview | str:
    """Return the overview of `result`, or the message of the `InputError` that prevents it."""
    try:
        table = SpinesByDay.from_result(result, registered_days, previous_table)
    except InputError as error:  # for example, a segment whose shaft has been redrawn elsewhere
        return format_for_window(error)
    # Running counts of gains and losses would bias a blind reviewer.
    return DaysOverview(
        registered_days,
        table,
        list_open_spines(table, registered_days),
        build_next_step(table, registered_days) if result.state.segmentations and not result.state.pending else None,
        table.format_summary(include_events=not is_blind),
    )


def _render_projection(
    registered_days: AlignedDays, contrast_limits: dict[int, tuple[float, float]], frame: int, slices: range
) -> DisplayProjection:
    """Project and scale `slices` of `frame`. Contrast limits come from the full stack, so empty slabs stay dark."""
    projection = registered_days.compute_projection(frame, slices)
    all_slices = range(registered_days.series.slice_count)
    if frame not in contrast_limits:
        full_projection = projection if slices == all_slices else registered_days.compute_projection(frame, all_slices)
        contrast_limits[frame] = compute_contrast_limits(full_projection.intensity)
    return _scale_projection(projection, *contrast_limits[frame])


def _render_crops(
    registered_days: AlignedDays, contrast_limits: dict[int, tuple[float, float]], keys: Sequence[CropKey]
) -> dict[CropKey, DisplayProjection]:
    """Project and scale crops. Each is scaled to its own shaft, so that two days of unequal brightness look alike."""
    crops = {}
    for frame in {key[0] for key in keys}:
        if frame not in contrast_limits:
            _render_projection(registered_days, contrast_limits, frame, range(registered_days.series.slice_count))
        min_contrast = _MIN_CROP_CONTRAST * float(np.ptp(contrast_limits[frame]))
        frame_keys = [key for key in keys if key[0] == frame]
        projections = registered_days.compute_crops(
            frame, np.array(frame_keys)[:, 1:], CROP_RADIUS_GRID, _CROP_MARGIN_UM
        )
        for key, projection in zip(frame_keys, projections, strict=True):
            low, high = compute_contrast_limits(projection.intensity)
            crops[key] = _scale_projection(projection, low, max(high, low + min_contrast))
    return crops


def _scale_projection(projection: Projection, low: float, high: float) -> DisplayProjection:
    grey_levels = 255 * np.sqrt(np.nan_to_num((projection.intensity - low) / (high - low)).clip(0, 1))
    return DisplayProjection(grey_levels.astype(np.uint8), projection, compute_foreground(projection.intensity))
