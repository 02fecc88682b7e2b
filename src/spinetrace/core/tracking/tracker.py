"""One pass of filtering and fixed-lag smoothing through the frames, in one direction, for several objects."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from spinetrace.core.image.segmentation import PresenceState, Segmentation
from spinetrace.core.image.series import Series
from spinetrace.core.inference.filter import FilterStep
from spinetrace.core.inference.smoother import Estimate
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.threads import Threads
from spinetrace.core.settings import Settings
from spinetrace.core.tracking.candidates import blend_anchor_results, resolve_overlaps
from spinetrace.core.tracking.interval import TrackingInterval
from spinetrace.core.tracking.track import CurveObserver, Track


@dataclass(frozen=True)
class FrameUpdate:
    """New results for one frame.

    Attributes
    ----------
    frame : int
        The frame index.
    segmentations : mapping of int to Segmentation
        By spine.
    is_final : bool
        False for a filtered preview, which a smoothed result will replace.
    """

    frame: int
    segmentations: Mapping[int, Segmentation]
    is_final: bool


@dataclass(frozen=True)
class TrackingContext:
    """The state that the passes of one job share.

    Attributes
    ----------
    known_segmentations : defaultdict
        All results so far, by frame and then by spine. Each pass adds its results.
    threads : Threads
        The worker threads.
    is_cancelled : callable
        Polled before each frame.
    preview_frame_count : int
        The number of frames of each pass that are also yielded before smoothing.
    observer : CurveObserver or None
        Receives the intermediate curves.
    """

    known_segmentations: defaultdict[int, dict[int, Segmentation]]
    threads: Threads
    is_cancelled: Callable[[], bool]
    preview_frame_count: int
    observer: CurveObserver | None


class TrackingModel[AnalysedFrame, TrackType: Track[Any]](Protocol):
    """The frame-level operations for one kind of object in one series. Object-level operations are in `Track`.

    Attributes
    ----------
    series : Series
        The time series.
    settings : Settings
        The tracking settings.
    can_cache_frames : bool
        Whether analysed frames are small enough to hold until they are smoothed. If not, they are computed twice.
    max_prefetch_count : int or None
        The number of frames that may be analysed in advance. None allows one for each thread.
    """

    series: Series
    settings: Settings
    can_cache_frames: bool
    max_prefetch_count: int | None

    def analyse_frame(self, frame: int) -> AnalysedFrame:
        """Load and preprocess the frame with index `frame`. It may be called from any thread."""

    def predict_tracks(self, frame: int, analysed_frame: AnalysedFrame, tracks: Sequence[TrackType]) -> None:
        """Propagate the state of each track to a new frame.

        Parameters
        ----------
        frame : int
            The frame index.
        analysed_frame : AnalysedFrame
            The result of `analyse_frame`.
        tracks : sequence of Track
            The tracks that continue into the frame.
        """

    def start_tracks(
        self, frame: int, analysed_frame: AnalysedFrame, intervals: Sequence[TrackingInterval], context: TrackingContext
    ) -> Iterable[TrackType]:
        """Return new tracks for the intervals that begin in a frame.

        Parameters
        ----------
        frame : int
            The frame index.
        analysed_frame : AnalysedFrame
            The result of `analyse_frame`.
        intervals : sequence of TrackingInterval
            Those whose first frame is `frame`.
        context : TrackingContext
            The shared state of the job.
        """

    def compute_filter_steps(
        self,
        frame: int,
        analysed_frame: AnalysedFrame,
        user_states: Mapping[TrackType, PresenceState | None],
        context: TrackingContext,
    ) -> list[FilterStep]:
        """Give each track its region of the frame and its neighbours, and return each one's `compute_filter_step`.

        Parameters
        ----------
        frame : int
            The frame index.
        analysed_frame : AnalysedFrame
            The result of `analyse_frame`.
        user_states : mapping of Track to PresenceState or None
            All active tracks, with the state that the user has set in this frame.
        context : TrackingContext
            The shared state of the job.
        """

    def build_mask(self, distance: Array, allowed: Array, centre: tuple[int, int], zoom: float) -> Array:
        """Return the boolean mask of one object, with the shape of `distance`.

        Parameters
        ----------
        distance : ndarray, shape (height, width)
            φ in grid pixels, negative inside.
        allowed : ndarray of bool, shape (height, width)
            The pixels that no neighbour occupies.
        centre : tuple of int
            The row and column of the object's centre in those arrays.
        zoom : float
            Grid pixels per image pixel.
        """

    def measure_segmentations(
        self,
        analysed_frame: AnalysedFrame,
        segmentations: Mapping[int, Segmentation],
        known_segmentations: Mapping[int, Segmentation],
    ) -> dict[int, Segmentation]:
        """Return `segmentations` with their measurements.

        Parameters
        ----------
        analysed_frame : AnalysedFrame
            The result of `analyse_frame`.
        segmentations : mapping of int to Segmentation
            Those to measure, by spine.
        known_segmentations : mapping of int to Segmentation
            The existing results in the frame, which provide the neighbours.
        """


@dataclass(frozen=True)
class _PendingFrame:
    """A filtered frame that awaits smoothing. `analysed_frame` is None if the model cannot cache it."""

    frame: int
    analysed_frame: Any
    tracks: Sequence[Track[Any]]


class MultiTracker:
    """One pass through the frames. Iterating over it runs the pass and yields a `FrameUpdate` for each frame.

    Parameters
    ----------
    intervals : sequence of TrackingInterval
        All have the same direction, and those of one spine do not overlap.
    model : TrackingModel
        The series and the kind of object.
    context : TrackingContext
        The shared state of the job.
    """

    def __init__(
        self, intervals: Sequence[TrackingInterval], model: TrackingModel[Any, Any], context: TrackingContext
    ) -> None:
        self._model = model
        self._context = context
        self._intervals_by_start: defaultdict[int, list[TrackingInterval]] = defaultdict(list)
        for interval in intervals:
            self._intervals_by_start[interval.frames[0]].append(interval)
        is_backward = any(interval.frames.step < 0 for interval in intervals)
        self.frames = sorted(set().union(*{interval.frames for interval in intervals}), reverse=is_backward)

    def __iter__(self) -> Iterator[FrameUpdate]:
        model = self._model
        context = self._context
        lag = model.settings.smoothing_lag
        pending = deque[_PendingFrame]()
        tracks = list[Track[Any]]()
        analysed_frames = context.threads.prefetch_results(model.analyse_frame, self.frames, model.max_prefetch_count)
        for index, analysed_frame in enumerate(analysed_frames):
            if context.is_cancelled():
                break
            frame = self.frames[index]
            tracks = self._filter_frame(frame, analysed_frame, [track for track in tracks if frame in track.frames])
            pending.append(_PendingFrame(frame, analysed_frame if model.can_cache_frames else None, tracks))
            if index < context.preview_frame_count:
                estimates = {track: track.smoother.latest for track in tracks}
                yield FrameUpdate(frame, self._create_segmentations(frame, analysed_frame, estimates), is_final=False)
            # Frames are smoothed in blocks, so that one backward pass serves several.
            if len(pending) > lag + lag // 2:
                yield from self._smooth_frames([pending.popleft() for _ in range(len(pending) - lag)])
        yield from self._smooth_frames(list(pending))

    def _filter_frame(self, frame: int, analysed_frame: Any, tracks: list[Track[Any]]) -> list[Track[Any]]:
        """Run the predict and update steps for one frame. Return `tracks`, extended by those that start in it."""
        model = self._model
        context = self._context
        model.predict_tracks(frame, analysed_frame, tracks)
        tracks += model.start_tracks(frame, analysed_frame, self._intervals_by_start[frame], context)
        fixed_states = {
            spine: segmentation.state
            for spine, segmentation in context.known_segmentations[frame].items()
            if segmentation.is_fixed
        }
        user_states = {
            track: fixed_states.get(track.object_numbers[0]) if len(track.object_numbers) == 1 else None
            for track in tracks
        }
        steps = model.compute_filter_steps(frame, analysed_frame, user_states, context)
        for track, step in zip(tracks, steps, strict=True):
            track.update_posterior(step, user_states[track])
        return tracks

    def _smooth_frames(self, block: list[_PendingFrame]) -> Iterator[FrameUpdate]:
        """Yield the final results for a block of frames, and add them to the known segmentations."""
        frames = {entry.frame for entry in block}
        tracks = {track for entry in block for track in entry.tracks}
        smoothed = {track: track.smoother.pop_smoothed(frames) for track in tracks}
        model = self._model
        analysed_frames = self._context.threads.prefetch_results(
            lambda entry: entry.analysed_frame or model.analyse_frame(entry.frame),
            block,
            0 if model.can_cache_frames else model.max_prefetch_count,
        )
        for entry in block:
            estimates = {track: smoothed[track][entry.frame] for track in entry.tracks}
            # A recomputed frame is not bound to a name, so that its memory is released before the yield.
            segmentations = self._create_segmentations(entry.frame, next(analysed_frames), estimates)
            self._context.known_segmentations[entry.frame].update(segmentations)
            yield FrameUpdate(entry.frame, segmentations, is_final=True)

    def _create_segmentations(
        self, frame: int, analysed_frame: Any, estimates: Mapping[Track[Any], Estimate]
    ) -> dict[int, Segmentation]:
        """Convert the estimates in one frame to measured segmentations that do not overlap."""
        model = self._model
        grid = model.series.grid
        known_segmentations = self._context.known_segmentations[frame]
        candidates = {
            interval.spine: blend_anchor_results(
                interval, grid, frame, candidate, known_segmentations.get(interval.spine)
            )
            for track, estimate in estimates.items()
            for interval, candidate in track.create_candidates(frame, analysed_frame, estimate)
        }
        segmentations = resolve_overlaps(candidates, known_segmentations, grid, model.build_mask)
        return model.measure_segmentations(analysed_frame, segmentations, known_segmentations)
