"""Assigns pending work to tracking jobs, and decides which of their results are still valid."""

from collections.abc import Callable
from typing import Any

from spinetrace.core.image.segmentation import Segmentation
from spinetrace.core.image.series import Series
from spinetrace.core.tracking.job import MEASURE_ONLY, TrackingJob
from spinetrace.core.tracking.tracker import FrameUpdate, TrackingModel
from spinetrace.project.change import Change
from spinetrace.project.invalidation import invalidate_after_update, update_measurements
from spinetrace.project.overlaps import subtract_masks
from spinetrace.project.state import Cell, ProjectState


class Scheduler:
    """Records which running job owns each spine.

    Only a spine's owner may write its results. An edit of the spine revokes the ownership, so results that were
    computed before the edit are discarded and the spine is tracked again. The scheduler never modifies a state: it
    returns changes. Call it only from the thread that edits the project.
    """

    def __init__(self) -> None:
        self._jobs_by_spine: dict[int, TrackingJob] = {}

    def create_job(
        self, state: ProjectState, create_model: Callable[[], TrackingModel[Any, Any]]
    ) -> TrackingJob | None:
        """Create a job for the pending work of the spines that no running job owns.

        Parameters
        ----------
        state : ProjectState
            The current state. The job keeps a snapshot of what it needs.
        create_model : callable
            Returns the tracking model. It is called at once, and only if there is work.

        Returns
        -------
        TrackingJob or None
            The new owner of those spines, or None if no work can start now.
        """
        work_items = self._select_work_items(state)
        if not work_items:
            return None
        spines = {spine for spine, _ in work_items}
        # V/V₀ must not mix two photometry versions, so a spine with any change is measured again in every frame.
        legacy_items = {
            (spine, MEASURE_ONLY)
            for (spine, _), segmentation in state.segmentations.items()
            if spine in spines and segmentation.legacy_measurement
        }
        segmentations = state.segmentations if legacy_items else _select_required_segmentations(state, work_items)
        job = TrackingJob(create_model(), state.seeds, segmentations, {*work_items, *legacy_items})
        self._jobs_by_spine |= dict.fromkeys(spines, job)
        return job

    def accept_update(self, state: ProjectState, series: Series, job: TrackingJob, update: FrameUpdate) -> Change:
        """Convert one frame's results into a change, and invalidate the jobs whose measurements it makes outdated.

        Parameters
        ----------
        state : ProjectState
            The current state, which may have been edited since `job` was created.
        series : Series
            The tracked series, for its pixel size.
        job : TrackingJob
            The job that yielded `update`.
        update : FrameUpdate
            The segmentations of one frame. Those of spines that `job` no longer owns are discarded.

        Returns
        -------
        Change
            The segmentations to store, and the pending measurements of their neighbours.
        """
        valid_segmentations = self._select_valid_segmentations(state, job, update)
        if update.frame in series.corrector.options.omitted_frames:  # the tracker may date a loss to such a frame
            valid_segmentations = {
                spine: segmentation if segmentation.is_fixed else segmentation.replace_state("unobservable")
                for spine, segmentation in valid_segmentations.items()
            }
        invalidation = invalidate_after_update(state, series, update.frame, update.segmentations, valid_segmentations)
        self.invalidate_jobs(invalidation)
        change = Change(
            segmentations={(spine, update.frame): segmentation for spine, segmentation in valid_segmentations.items()}
        )
        return change | invalidation

    def release_job(self, job: TrackingJob) -> Change:
        """Release the spines that `job` still owns.

        Parameters
        ----------
        job : TrackingJob
            A job that has finished, failed or been cancelled.

        Returns
        -------
        Change
            The deletion of the job's work items for those spines from the pending work.
        """
        owned_spines = {spine for spine, owner in self._jobs_by_spine.items() if owner is job}
        for spine in owned_spines:
            del self._jobs_by_spine[spine]
        is_measure_only = _is_measure_only(job)
        change = Change()
        for spine, frame in job.work_items:
            if spine in owned_spines and (frame != MEASURE_ONLY or is_measure_only):
                change.pending[spine, frame] = None
        return change

    def invalidate_jobs(self, change: Change) -> None:
        """Revoke the ownership of the spines whose seeds or pending work change. Cancel each job left with no spine.

        Parameters
        ----------
        change : Change
            An edit, undo or redo that the running jobs have not seen.
        """
        running_jobs = set(self._jobs_by_spine.values())
        for spine in change.seeds:
            self._jobs_by_spine.pop(spine, None)
        for spine, frame in change.pending:
            owner = self._jobs_by_spine.get(spine)
            # A request to measure does not supersede tracking, which measuring follows anyway.
            if owner and (frame != MEASURE_ONLY or _is_measure_only(owner)):
                del self._jobs_by_spine[spine]
        for job in running_jobs - set(self._jobs_by_spine.values()):
            job.cancel()

    def _select_work_items(self, state: ProjectState) -> list[Cell]:
        """Return the pending items that can start. Measuring waits for all tracking, which can change a neighbour."""
        tracking_items = [
            (spine, frame)
            for spine, frame in state.pending
            if spine not in self._jobs_by_spine and frame != MEASURE_ONLY
        ]
        if tracking_items or self._jobs_by_spine:
            return tracking_items
        return list(state.pending)

    def _select_valid_segmentations(
        self, state: ProjectState, job: TrackingJob, update: FrameUpdate
    ) -> dict[int, Segmentation]:
        """Return the segmentations of `update` to store, by spine. A mask that the user fixed is never replaced."""
        stored_segmentations = state.get_frame_segmentations(update.frame)
        fixed_segmentations = [
            segmentation
            for segmentation in stored_segmentations.values()
            if segmentation.is_fixed and segmentation.mask
        ]
        valid_segmentations = {}
        for spine, segmentation in update.segmentations.items():
            if self._jobs_by_spine.get(spine) is not job:
                continue
            stored_segmentation = stored_segmentations.get(spine)
            if stored_segmentation is None or not stored_segmentation.is_fixed:
                valid_segmentations[spine] = subtract_masks(segmentation, fixed_segmentations)
            elif stored_segmentation.is_mark and segmentation.is_mark:
                valid_segmentations[spine] = segmentation
            elif stored_segmentation.mask is segmentation.mask:
                valid_segmentations[spine] = update_measurements(stored_segmentation, segmentation)
        return valid_segmentations


def _select_required_segmentations(state: ProjectState, work_items: list[Cell]) -> dict[Cell, Segmentation]:
    """Return the segmentations that a job needs. It analyses only the frames that it has segmentations for."""
    outdated_frames: set[int] = set()
    for item in work_items:
        frames = state.pending[item]
        if not isinstance(frames, frozenset):
            return state.segmentations
        outdated_frames |= frames
    return {cell: segmentation for cell, segmentation in state.segmentations.items() if cell[1] in outdated_frames}


def _is_measure_only(job: TrackingJob) -> bool:
    return all(frame == MEASURE_ONLY for _, frame in job.work_items)
