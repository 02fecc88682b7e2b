"""Plans the tracking intervals for a set of work items, and runs them."""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from itertools import zip_longest
from typing import Any

from spinetrace.core.image.segmentation import Seed, Segmentation
from spinetrace.core.numerics.threads import Threads, open_threads
from spinetrace.core.tracking.interval import TrackingInterval
from spinetrace.core.tracking.track import CurveObserver
from spinetrace.core.tracking.tracker import FrameUpdate, MultiTracker, TrackingContext, TrackingModel

SegmentationsByCell = Mapping[tuple[int, int], Segmentation]
"""Keyed by (spine, frame)."""
ALL_FRAMES = -1
MEASURE_ONLY = -2


class TrackingJob:
    """One run of the tracker on a snapshot of the project. It yields updates, and does not modify its inputs.

    Parameters
    ----------
    model : TrackingModel
        The series and the kind of object.
    seeds : mapping of int to Seed
        By spine.
    segmentations : SegmentationsByCell
        The existing results.
    work_items : collection of (int, int)
        (spine, `ALL_FRAMES`) tracks a spine from scratch. (spine, frame) propagates its segmentation in that frame; a
        mark is not propagated, only segmented in its own frame. (spine, `MEASURE_ONLY`) measures and changes no mask.

    Attributes
    ----------
    step_count, completed_step_count : int
        The progress, in frames summed over all passes.
    """

    def __init__(
        self,
        model: TrackingModel[Any, Any],
        seeds: Mapping[int, Seed],
        segmentations: SegmentationsByCell,
        work_items: Collection[tuple[int, int]],
    ) -> None:
        self.model = model
        self.work_items = frozenset(work_items)
        self.is_cancelled = False
        self.completed_step_count = 0
        retracked_spines = {spine for spine, frame in work_items if frame == ALL_FRAMES}
        self._known_segmentations: defaultdict[int, dict[int, Segmentation]] = defaultdict(dict)
        anchors: defaultdict[int, dict[int, Segmentation]] = defaultdict(dict)
        self._marks: dict[tuple[int, int], Segmentation] = {}
        fixed_counts = Counter(spine for (spine, _), segmentation in segmentations.items() if segmentation.is_fixed)
        for (spine, frame), segmentation in segmentations.items():
            if segmentation.is_mark and (spine in retracked_spines or (spine, frame) in self.work_items):
                self._marks[spine, frame] = segmentation
            elif segmentation.is_fixed or spine not in retracked_spines:
                self._known_segmentations[frame][spine] = segmentation
            if segmentation.is_anchor:
                anchors[spine][frame] = segmentation
        # Stages run in order. Each has a forward and a backward list of intervals.
        self._stages: list[tuple[list[TrackingInterval], list[TrackingInterval]]] = [([], []) for _ in range(3)]
        for spine in sorted({spine for spine, _ in work_items}):
            frames = {frame for item_spine, frame in work_items if item_spine == spine}
            starts = anchors[spine]
            if spine not in retracked_spines:
                edited = {frame: self._known_segmentations[frame].get(spine) for frame in frames}
                starts = {frame: result for frame, result in edited.items() if result and result.mask} | starts
            seed = seeds.get(spine) if fixed_counts[spine] < len(model.series) else None
            self._plan_intervals(spine, seed, starts, None if spine in retracked_spines else frames)
        mark_intervals = [
            TrackingInterval(spine, range(frame, frame + 1), Seed(frame, mark.position))
            for (spine, frame), mark in sorted(self._marks.items())
        ]
        self._stages.insert(0, (mark_intervals, []))
        self._spines_to_measure = {spine for spine, frame in work_items if frame == MEASURE_ONLY}
        self.step_count = len(model.series) if self._spines_to_measure else 0
        for stage in self._stages:
            for intervals in stage:
                self.step_count += len(set().union(*{interval.frames for interval in intervals}))

    @property
    def is_correction(self) -> bool:
        """Whether the job tracks no spine from scratch."""
        return all(frame != ALL_FRAMES for _, frame in self.work_items)

    def cancel(self) -> None:
        """Stop after the current frame. The frames that are already filtered are still smoothed and yielded."""
        self.is_cancelled = True

    def run(self, *, preview_frame_count: int = 0, observer: CurveObserver | None = None) -> Iterator[FrameUpdate]:
        """Run all stages, and yield the results of each frame as they become available.

        Parameters
        ----------
        preview_frame_count : int
            The number of frames from each start that are also yielded before smoothing.
        observer : CurveObserver, optional
            Receives the intermediate curves.
        """
        with open_threads(self.model.settings.threads) as threads:
            is_cancelled: Callable[[], bool] = lambda: self.is_cancelled  # noqa: E731
            context = TrackingContext(self._known_segmentations, threads, is_cancelled, preview_frame_count, observer)
            for stage in self._stages:
                # The directions are interleaved, so that the frames on both sides of a correction come first.
                trackers = [MultiTracker(intervals, self.model, context) for intervals in stage if intervals]
                for updates in zip_longest(*trackers):
                    for update in filter(None, updates):
                        self.completed_step_count += update.is_final != (preview_frame_count >= len(self.model.series))
                        yield self._apply_fits_to_marks(update) if stage is self._stages[0] else update
            if self._spines_to_measure:
                yield from self._remeasure_frames(threads)

    def _remeasure_frames(self, threads: Threads) -> Iterator[FrameUpdate]:
        """Yield new measurements of the existing masks, for the `MEASURE_ONLY` work items."""

        def measure_frame(frame: int) -> FrameUpdate:
            known_segmentations = self._known_segmentations[frame]
            present = {
                spine: known_segmentations[spine]
                for spine in self._spines_to_measure & known_segmentations.keys()
                if known_segmentations[spine].state == "present"
            }
            measured = present and self.model.measure_segmentations(
                self.model.analyse_frame(frame), present, known_segmentations
            )
            return FrameUpdate(frame, measured, is_final=True)

        frames = range(len(self.model.series))
        for update in threads.prefetch_results(measure_frame, frames, self.model.max_prefetch_count):
            if self.is_cancelled:
                return
            self.completed_step_count += 1
            yield update

    def _apply_fits_to_marks(self, update: FrameUpdate) -> FrameUpdate:
        """Merge each fitted segmentation into the user's mark that it started from."""
        frame = update.frame
        fitted = {
            spine: self._marks[spine, frame].apply_fit_to_mark(fit) for spine, fit in update.segmentations.items()
        }
        if update.is_final:
            self._known_segmentations[frame].update(fitted)
        return replace(update, segmentations=fitted)

    def _plan_intervals(
        self, spine: int, seed: Seed | None, anchors: Mapping[int, Segmentation], changed_frames: set[int] | None
    ) -> None:
        """Add one spine's intervals: from the seed to the nearest anchors, then from each anchor to the adjacent ones.

        Only the anchors in `changed_frames` are propagated. None propagates all of them, and the seed.
        """
        frame_count = len(self.model.series)
        frames = sorted(anchors)
        if seed and seed.frame in anchors:
            seed = None
        if seed and changed_frames is None:
            previous_anchor = max((frame for frame in frames if frame < seed.frame), default=-1)
            next_anchor = min((frame for frame in frames if frame > seed.frame), default=frame_count)
            self._stages[0][0].append(TrackingInterval(spine, range(seed.frame, next_anchor), seed))
            if seed.frame - previous_anchor > 1:
                self._stages[0][1].append(TrackingInterval(spine, range(seed.frame, previous_anchor, -1), seed))
        for previous_anchor, frame, next_anchor in zip([-1, *frames], frames, [*frames[1:], frame_count], strict=False):
            anchor = anchors[frame]
            if changed_frames is not None and frame not in changed_frames:
                continue
            start = Seed(frame, anchor.position, anchor.mask)
            seed_frame = seed.frame if seed else None
            far_anchor_frame = previous_anchor if previous_anchor >= 0 else None
            forward = TrackingInterval(spine, range(frame, next_anchor), start, anchor.is_anchor, None, seed_frame)
            backward = TrackingInterval(
                spine, range(frame, previous_anchor, -1), start, anchor.is_anchor, far_anchor_frame, seed_frame
            )
            if changed_frames is not None and next_anchor < frame_count and next_anchor not in changed_frames:
                forward = replace(forward, far_anchor_frame=next_anchor)
            if len(forward.frames) > 1 or anchor.source == "drawn":
                self._stages[1][0].append(forward)
            if len(backward.frames) > 1:
                # It is blended with the results from the previous anchor, so those must exist first.
                must_wait = previous_anchor >= 0 and (changed_frames is None or previous_anchor in changed_frames)
                self._stages[2 if must_wait else 1][1].append(backward)
