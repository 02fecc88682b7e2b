"""The user's work on one series: its state, its history and its pending tracking."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from threading import Lock
from typing import Any

import numpy as np

from spinetrace.core.detection.cache import DetectionCache
from spinetrace.core.detection.site_detections import FrameLine, SiteDetections
from spinetrace.core.errors import InputError
from spinetrace.core.frames.series_model import SeriesModel
from spinetrace.core.image.segmentation import Seed
from spinetrace.core.image.series import Series
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.priors.shapes import ShapePrior
from spinetrace.core.settings import Settings
from spinetrace.core.tracking.job import ALL_FRAMES, TrackingJob
from spinetrace.core.tracking.tracker import FrameUpdate, TrackingModel
from spinetrace.core.training.spines import TrainingSet
from spinetrace.project.change import Change
from spinetrace.project.history import Edit, History
from spinetrace.project.invalidation import invalidate_after_edit
from spinetrace.project.object_kinds import ModelInputs, ObjectKind, get_object_kind
from spinetrace.project.scheduler import Scheduler
from spinetrace.project.state import EXPERIMENT_KEY, GAINS_KEY, ProjectState

MAX_SPINE_NUMBER = 65535
"""The largest spine number: label images are uint16."""


class Project:
    """A series with its settings and prior. It coordinates a `ProjectState`, a `History` and a `Scheduler`.

    One thread edits a project. Other threads may read `series_model`, and call `detect_spines` and
    `get_site_detections`.

    Parameters
    ----------
    series : Series
        The images and their calibration. It is resampled to the working grid of `prior`.
    settings : Settings
        The settings for detection, tracking and measurement.
    prior : ShapePrior
        The shape prior, with the networks if the objects are spines.
    state : ProjectState, optional
        The state of a project that is reopened. Empty by default.
    log : iterable of (str, str)
        The time and description of its earlier edits.

    Attributes
    ----------
    training_masks : TrainingSet
        The masks that the user collected for training, which are saved with the project.
    listeners : list of callable
        Called with each change after it is applied, and with an empty change after `configure`.
    frame_cache_bytes : int
        Bytes of analysed frames to cache between jobs, which makes corrections fast.
    """

    def __init__(
        self,
        series: Series,
        settings: Settings,
        prior: ShapePrior,
        state: ProjectState | None = None,
        log: Iterable[tuple[str, str]] = (),
    ) -> None:
        self.series = series.apply_zoom(prior.zoom)
        self.settings = settings
        self.prior = prior
        self.state = state or ProjectState()
        self.training_masks: TrainingSet = ()
        self.listeners: list[Callable[[Change], None]] = []
        self.frame_cache_bytes = 0
        self._history = History(log)
        self._scheduler = Scheduler()
        self._detection_cache = DetectionCache()
        self._series_model: SeriesModel | None = None
        self._series_model_lock = Lock()

    @property
    def object_kind(self) -> ObjectKind:
        """The kind of object that the prior describes."""
        return get_object_kind(self.prior)

    @property
    def spines(self) -> list[int]:
        """The spine numbers, in ascending order."""
        return sorted(self.state.seeds)

    @property
    def log(self) -> list[tuple[str, str]]:
        """The time and description of each edit."""
        return self._history.log

    @property
    def can_undo(self) -> bool:
        """Whether there is an edit to undo."""
        return self._history.can_undo

    @property
    def can_redo(self) -> bool:
        """Whether there is an undone edit to redo."""
        return self._history.can_redo

    @property
    def series_model(self) -> SeriesModel:
        """The registered series. It is cached until the series, the user's shafts or the landmarks change."""
        with self._series_model_lock:
            series = self.series
            drawn_shafts = dict(self.state.drawn_shafts)
            added_shafts = dict(self.state.added_shafts)
            landmarks = dict(self.state.landmarks)
            series_model = self._series_model
            if (
                series_model is None
                or series_model.series is not series
                or not _has_identical_values(series_model.drawn_shafts, drawn_shafts)
                or not _has_identical_values(series_model.added_shafts, added_shafts)
                or series_model.landmarks != landmarks
            ):
                series_model = SeriesModel(
                    series, drawn_shafts, landmarks, self.frame_cache_bytes, self.settings.threads, added_shafts
                )
                self._series_model = series_model
            return series_model

    def get_next_spine_number(self) -> int:
        """Return the number for a new spine."""
        return next(self.iter_unused_spine_numbers())

    def iter_unused_spine_numbers(self) -> Iterator[int]:
        """Yield numbers for new spines: those above the largest, up to `MAX_SPINE_NUMBER`, then the gaps below it."""
        max_number = max(self.state.seeds, default=0)
        yield from range(max_number + 1, MAX_SPINE_NUMBER + 1)
        yield from (number for number in range(1, max_number) if number not in self.state.seeds)

    def configure(
        self, *, series: Series | None = None, settings: Settings | None = None, prior: ShapePrior | None = None
    ) -> None:
        """Replace the inputs of later jobs. Existing results do not change, and this is not an undo step.

        Parameters
        ----------
        series : Series, optional
            The same frames with another calibration. If their times differ, the stimulus stays in its frame.
        settings : Settings, optional
            New settings.
        prior : ShapePrior, optional
            A new prior.
        """
        prior = prior or self.prior
        if series and not np.array_equal(series.frame_times, self.series.frame_times):
            self._convert_stimulus_times(self.series.frame_times, series.frame_times)
        self.series = (series or self.series).apply_zoom(prior.zoom)
        self.settings = settings or self.settings
        self.prior = prior
        self._notify_listeners(Change())

    def apply_edit(self, description: str, change: Change) -> None:
        """Apply one undo step. The tracking and measuring that follow from it become part of that step.

        Parameters
        ----------
        description : str
            What the user did, for the log and the status line.
        change : Change
            The entries to write. An empty change is ignored.
        """
        if not change:
            return
        change = _preserve_gains_sought(self.state, change) | _reset_scored_frames(self.state, change) | change
        change |= invalidate_after_edit(self.state, self.series, change)
        self._history.apply_edit(self.state, Edit(description, change))
        self._publish_edit(change)

    @contextmanager
    def group_edits(self, description: str) -> Iterator[Project]:
        """Yield a copy of the project, and apply all edits of that copy as one undo step. An exception applies none.

        Parameters
        ----------
        description : str
            What the user did, for the log and the status line.
        """
        draft = Project(self.series, self.settings, self.prior, self.state.copy())
        combined_change = Change()
        draft.listeners.append(combined_change.update_entries)
        yield draft
        self.apply_edit(description, combined_change)

    def undo(self) -> str | None:
        """Revert the last edit. Return its description, or None if there is none."""
        return self._publish_history_step(self._history.undo(self.state))

    def redo(self) -> str | None:
        """Apply the last undone edit again. Return its description, or None if there is none."""
        return self._publish_history_step(self._history.redo(self.state))

    def track_all_spines(self) -> None:
        """Schedule every spine for tracking in all frames, as one undo step.

        Raises
        ------
        InputError
            If there are no seeds.
        """
        if not self.state.seeds:
            raise InputError("There is nothing to track. Click the head of each spine, or press Detect.")
        self.apply_edit(
            "Started tracking all spines", Change(pending={(spine, ALL_FRAMES): True for spine in self.state.seeds})
        )

    def detect_spines(
        self, along: FrameLine | None = None, progress: Callable[[int, int], None] | None = None
    ) -> list[Seed]:
        """Propose seeds at the sensitivity of the settings. The project does not change.

        Parameters
        ----------
        along : FrameLine, optional
            A frame and a line in pixels. Only spines on the dendrite under it are proposed.
        progress : callable, optional
            See `get_site_detections`.

        Returns
        -------
        list of Seed
            One for each detected spine.
        """
        return self.get_site_detections(progress).propose_seeds(self.settings.sensitivity, along)

    def get_site_detections(self, progress: Callable[[int, int], None] | None = None) -> SiteDetections:
        """Return the detector's sites in the whole series. Only the first call runs the network.

        Parameters
        ----------
        progress : callable, optional
            Called with the number of keyframes done and their total.

        Raises
        ------
        InputError
            If the prior has no detector.
        """
        detector = self.prior.detector
        if detector is None:
            raise InputError("Only spines are found without seeds. Give a seed for each object.")
        return self._detection_cache.get_detections(self.series_model, detector, self.settings.threads, progress)

    def create_tracking_model(self) -> TrackingModel[Any, Any]:
        """Create the tracking model from a snapshot of the state. It holds no reference to the project."""
        return self.object_kind.create_model(self.get_model_inputs())

    def get_model_inputs(self) -> ModelInputs:
        """Return the current inputs of a tracking model."""
        return ModelInputs(self.settings, self.prior, self.series_model, self.state, self._detection_cache)

    def create_next_job(self) -> TrackingJob | None:
        """Create a job for the pending work that no running job owns, or return None if there is none.

        Run the job on any thread. Pass each of its updates to `apply_job_update`, and then call `finish_job`.
        """
        return self._scheduler.create_job(self.state, self.create_tracking_model)

    def apply_job_update(self, job: TrackingJob, update: FrameUpdate) -> None:
        """Store one frame's results as part of the last undo step.

        Parameters
        ----------
        job : TrackingJob
            The job that yielded `update`.
        update : FrameUpdate
            The segmentations of one frame. Those of a spine that was edited since the job began are discarded.
        """
        self._amend_last_edit(self._scheduler.accept_update(self.state, self.series, job, update))

    def finish_job(self, job: TrackingJob, *, keep_pending: bool = False) -> None:
        """Release a job, whether it finished, failed or was cancelled.

        Parameters
        ----------
        job : TrackingJob
            A job from `create_next_job`.
        keep_pending : bool
            Whether its work stays pending, to be done by a later job.
        """
        completed_work = self._scheduler.release_job(job)
        if not keep_pending:
            self._amend_last_edit(completed_work)

    def run_pending_jobs(self, progress: Callable[[int, int], None] | None = None) -> None:
        """Run all pending work, and return when it is done.

        Parameters
        ----------
        progress : callable, optional
            Called with the number of steps done and their total, for each job in turn.
        """
        while job := self.create_next_job():
            for update in job.run():
                self.apply_job_update(job, update)
                if progress:
                    progress(job.completed_step_count, job.step_count)
            self.finish_job(job)

    def _convert_stimulus_times(self, old_times: Array, new_times: Array) -> None:
        """Convert the stimulus time in the state and in the history, or an undo would restore it in the old unit."""
        tables: list[dict[int, Any]] = [self.state.experiments]
        tables += [change.experiments for change in self._history.iterate_changes()]
        for table in tables:
            experiment = table.get(EXPERIMENT_KEY)
            if experiment:
                stimulus_time = float(np.interp(experiment.stimulus, old_times, new_times))
                table[EXPERIMENT_KEY] = replace(experiment, stimulus=round(stimulus_time, 7))

    def _publish_history_step(self, edit: Edit | None) -> str | None:
        """Publish an undo or a redo, if there was one, and return its description."""
        if edit is None:
            return None
        self._publish_edit(edit.change)
        return edit.description

    def _publish_edit(self, change: Change) -> None:
        """Report an applied edit to the scheduler, and then to the listeners."""
        self._scheduler.invalidate_jobs(change)
        self._notify_listeners(change)

    def _amend_last_edit(self, change: Change) -> None:
        """Apply `change` as part of the last undo step, and notify the listeners."""
        if change:
            self._history.amend_last_edit(self.state, change)
            self._notify_listeners(change)

    def _notify_listeners(self, change: Change) -> None:
        for listener in list(self.listeners):
            listener(change)


def _preserve_gains_sought(state: ProjectState, change: Change) -> Change:
    """Return the entry that keeps `state.gains_sought` as it is through the edit `change`, once tracking has begun."""
    if _is_full_deletion(state, change):
        return Change(searches={GAINS_KEY: None})  # the next seeds start a new analysis
    segmentations = state.segmentations.values()
    if GAINS_KEY in state.searches or all(segmentation.source == "drawn" for segmentation in segmentations):
        return Change()
    return Change(searches={GAINS_KEY: state.gains_sought})


def _reset_scored_frames(state: ProjectState, change: Change) -> Change:
    """Return the change that clears `scored_frames`, if `change` deletes all spines or edits a segment."""
    if _is_full_deletion(state, change) or change.stretches:
        return Change(scored_frames=dict.fromkeys(state.scored_frames))
    return Change()


def _is_full_deletion(state: ProjectState, change: Change) -> bool:
    """Return whether `state` has spines and `change` deletes all of them."""
    return bool(state.seeds) and all(change.seeds.get(spine, True) is None for spine in state.seeds)


def _has_identical_values(first: Mapping[int, Any], second: Mapping[int, Any]) -> bool:
    return first.keys() == second.keys() and all(first[key] is second[key] for key in first)
