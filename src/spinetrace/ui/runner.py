"""Runs a project's tracking jobs in worker threads."""

import time
from collections.abc import Sequence
from functools import partial
from weakref import WeakSet

from qtpy.QtCore import QObject, Signal

from spinetrace.core.image.segmentation import Seed
from spinetrace.core.levelset.group import AnyShapeSpace
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.tracking.candidates import extract_contours
from spinetrace.core.tracking.job import TrackingJob
from spinetrace.core.tracking.tracker import FrameUpdate
from spinetrace.io.kernels import compile_kernels
from spinetrace.project.duplicate_seeds import DuplicateSearch, SeedMatch
from spinetrace.project.project import Project
from spinetrace.ui.background import BackgroundExecutor

# Pauses between the steps of the animation, long enough for the user to see each step.
_CURVE_PAUSE_SECONDS = 0.07
_PARTICLE_SET_PAUSE_SECONDS = 0.35
_MAX_ANIMATED_CURVES = 64


class JobRunner(QObject):
    """Starts a project's pending jobs, and applies their updates on the GUI thread.

    Parameters
    ----------
    background : BackgroundExecutor
        Runs the jobs.

    Attributes
    ----------
    animated_spine
        Number of the spine whose curve evolution is animated, or None. Animation slows tracking.
    is_tracking_all
        Whether a run over all spines is in progress, during which `frame_tracked` is emitted.
    """

    progressed = Signal()
    frame_tracked = Signal(int)
    curves_evolved = Signal(int, list)
    """Emitted with a frame index and the contours of `animated_spine` in that frame."""
    seeds_matched = Signal(object, str)
    """A `SeedMatch` that was merged or kept, and its message."""

    def __init__(self, background: BackgroundExecutor) -> None:
        super().__init__()
        self._background = background
        self._jobs: dict[TrackingJob, Project] = {}
        self._duplicate_search: DuplicateSearch | None = None
        self._checked_seeds: WeakSet[Seed] = WeakSet()
        self.animated_spine: int | None = None
        self.is_tracking_all = False

    @property
    def is_running(self) -> bool:
        """Whether a tracking job or a search for duplicate seeds is in progress."""
        return bool(self._jobs or self._duplicate_search)

    @property
    def progress(self) -> tuple[int, int]:
        """Completed and total step count, summed over the running jobs."""
        return sum(job.completed_step_count for job in self._jobs), sum(job.step_count for job in self._jobs)

    def start_pending_jobs(self, project: Project) -> None:
        """Start the pending tracking, after a search for duplicates among new seeds.

        Parameters
        ----------
        project : Project
            Receives the results. Nothing is started if it has no pending work, or while a search is running.
        """
        if self._duplicate_search or not project.state.pending:
            return
        search = DuplicateSearch(project, self._checked_seeds)
        if search.is_needed:
            self._duplicate_search = search
            matches: list[SeedMatch] = []
            on_finished = partial(self._finish_search, search, project, matches)
            self._background.submit(partial(_run_search, search), matches.extend, on_finished)
            self.progressed.emit()
        elif job := project.create_next_job():
            self._jobs[job] = project
            self._background.submit(partial(self._run_job, job), on_finished=partial(self._finish_job, job))
            self.progressed.emit()

    def cancel_jobs(self) -> None:
        """Request that the running search and jobs stop. Their remaining work is discarded."""
        if self._duplicate_search:
            self._duplicate_search.cancel()
        for job in self._jobs:
            job.cancel()

    def suspend_jobs(self) -> None:
        """Cancel the jobs but keep their work pending, so that it resumes when the project is next opened."""
        self.cancel_jobs()
        self._duplicate_search = None
        self.is_tracking_all = False
        jobs = self._jobs
        self._jobs = {}
        for job, project in jobs.items():
            project.finish_job(job, keep_pending=True)

    def _finish_search(self, search: DuplicateSearch, project: Project, matches: Sequence[SeedMatch]) -> None:
        if search is not self._duplicate_search:
            return
        self._duplicate_search = None
        if search.is_cancelled:
            if job := project.create_next_job():  # Cancel discards the tracking that was to follow
                project.finish_job(job)
        else:
            self._checked_seeds.update(search.seeds.values())
            for match, message in search.apply_matches(project, matches).items():
                self.seeds_matched.emit(match, message)
            self.start_pending_jobs(project)
        self.is_tracking_all &= self.is_running
        self.progressed.emit()

    def _run_job(self, job: TrackingJob) -> None:
        """Run `job` in the worker thread, posting each update to the GUI thread."""
        compile_kernels()
        for update in job.run(
            preview_frame_count=2 if job.is_correction else len(job.model.series),
            observer=partial(self._animate_curves, job),
        ):
            self._background.post_to_gui_thread(partial(self._apply_update, job, update))

    def _animate_curves(self, job: TrackingJob, spine: int, frame: int, space: AnyShapeSpace, states: Array) -> None:
        """Emit the contours of `states` if `spine` is animated, and pause the worker thread."""
        if spine == self.animated_spine and not job.is_cancelled:
            contours = extract_contours(space, job.model.series.grid, states[:_MAX_ANIMATED_CURVES])
            self._background.post_to_gui_thread(partial(self.curves_evolved.emit, frame, contours))
            time.sleep(_CURVE_PAUSE_SECONDS if len(states) == 1 else _PARTICLE_SET_PAUSE_SECONDS)

    def _apply_update(self, job: TrackingJob, update: FrameUpdate) -> None:
        if job in self._jobs:
            self._jobs[job].apply_job_update(job, update)
            if self.is_tracking_all and not job.is_correction and not update.is_final and self.animated_spine is None:
                self.frame_tracked.emit(update.frame)

    def _finish_job(self, job: TrackingJob) -> None:
        if project := self._jobs.pop(job, None):
            project.finish_job(job)
            self.is_tracking_all &= self.is_running
            # Start the measurements that this job invalidated before signalling, so that the runner never appears idle.
            self.start_pending_jobs(project)
            self.progressed.emit()


def _run_search(search: DuplicateSearch) -> list[SeedMatch]:
    compile_kernels()
    return search.run()
