"""The model of all the objects of a frame."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from spinetrace.core.image.segmentation import PresenceState, Segmentation
from spinetrace.core.image.series import Series
from spinetrace.core.inference.filter import FilterStep
from spinetrace.core.models.generic.appearance import ObservedImage
from spinetrace.core.models.generic.initialization import InitialPosition
from spinetrace.core.models.generic.rasterization import remove_small_components
from spinetrace.core.models.generic.state_space import GenericStateSpaceModel
from spinetrace.core.models.generic.track import GenericTrack
from spinetrace.core.numerics.batching import run_task
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.patch import Patch
from spinetrace.core.priors.shapes import ShapePrior
from spinetrace.core.settings import Settings
from spinetrace.core.tracking.interval import TrackingInterval
from spinetrace.core.tracking.tracker import TrackingContext


class GenericModel:
    """The tracker's model for objects other than spines.

    With groups of n, the object numbers 1 to n are one group, n + 1 to 2n the next, and so on.

    Parameters
    ----------
    settings : Settings
        The tracking settings.
    prior : ShapePrior
        With one component for each member of a group.
    series : Series
        The frames.
    """

    can_cache_frames = True
    max_prefetch_count: int | None = None
    build_mask = staticmethod(remove_small_components)

    def __init__(self, settings: Settings, prior: ShapePrior, series: Series) -> None:
        self.settings = settings
        self.series = series
        if prior.time_points != len(series):  # shapes by time point apply only to a series of the same length
            prior = replace(prior, times=None)
        is_coupled = settings.coupling != "none" and settings.method != "chan-vese"
        priors = [prior] if is_coupled else [prior.extract_component(index) for index in range(prior.component_count)]
        self._state_space_models = [GenericStateSpaceModel(settings, group_prior) for group_prior in priors]
        self._group_size = priors[0].component_count

    def analyse_frame(self, frame: int) -> ObservedImage:
        """Bin the frame with index `frame` to the working grid. A constant frame counts as missing."""
        grid = self.series.grid
        pixels = np.asarray(self.series.read_plane(frame, 0), np.float32)
        is_valid = np.isfinite(pixels)
        if not is_valid.any() or np.ptp(pixels[is_valid]) == 0:
            is_valid[:] = False
        observed = grid.bin_image(is_valid.astype(np.float32)) > 0.999
        binned = grid.bin_image(np.where(is_valid, pixels, 0)) * observed
        return ObservedImage(Patch(0, 0, binned), observed.astype(np.float32))

    def predict_tracks(self, frame: int, frame_image: ObservedImage, tracks: Sequence[GenericTrack]) -> None:
        """Advance `tracks` to the frame with index `frame`, assuming no drift."""
        for track in tracks:
            state_change = np.zeros(track.state_space_model.space.state_size)
            track.predict_state(frame, self.series.get_elapsed_steps(track.frame, frame), state_change)

    def start_tracks(
        self, frame: int, frame_image: ObservedImage, intervals: Sequence[TrackingInterval], context: TrackingContext
    ) -> Iterator[GenericTrack]:
        """Create a track for each group and range of frames. It includes all members, to keep the coupling.

        Parameters
        ----------
        frame : int
            Index of the frame.
        frame_image : ObservedImage
            That frame's data.
        intervals : sequence of TrackingInterval
            The intervals that start there.
        context : TrackingContext
            Supplies the known segmentations and the observer.

        Yields
        ------
        GenericTrack
        """
        known_segmentations = context.known_segmentations[frame]
        groups: defaultdict[tuple[int, range], dict[int, TrackingInterval]] = defaultdict(dict)
        for interval in intervals:
            group_index, member_index = divmod(interval.spine - 1, self._group_size)
            groups[group_index, interval.frames][member_index] = interval
        seeds = {interval.spine: interval.start for interval in intervals}
        for (group_index, _), member_intervals in groups.items():
            numbers = range(group_index * self._group_size + 1, (group_index + 1) * self._group_size + 1)
            model = self._state_space_models[group_index % len(self._state_space_models)]
            starts: list[InitialPosition | None] = []
            for number, radius in zip(numbers, model.radii, strict=True):
                if seed := seeds.get(number):
                    starts.append(self._build_start(seed.position.yx_px, seed.initial_mask, radius))
                elif segmentation := known_segmentations.get(number):
                    starts.append(self._build_start(segmentation.position.yx_px, segmentation.mask, radius))
                else:
                    starts.append(None)
            yield GenericTrack(member_intervals, numbers, starts, model, self.series.grid, context.observer)

    def compute_filter_steps(
        self,
        frame: int,
        frame_image: ObservedImage,
        user_states: Mapping[GenericTrack, PresenceState | None],
        context: TrackingContext,
    ) -> list[FilterStep]:
        """Filter each track on the frame without the pixels of the other objects.

        Tracked objects enter at their predicted positions, so no result depends on the order of execution.

        Parameters
        ----------
        frame : int
            Index of the frame.
        frame_image : ObservedImage
            That frame's data.
        user_states : mapping of GenericTrack to PresenceState or None
            The tracks, with the state that the user has set in this frame.
        context : TrackingContext
            Supplies the known segmentations and the thread pool.
        """
        tracks = list(user_states)
        tracked_numbers = {interval.spine for track in tracks for interval in track.intervals.values()}
        fixed_distances = {
            number: self.series.grid.compute_signed_distance(segmentation.mask)
            for number, segmentation in context.known_segmentations[frame].items()
            if segmentation.mask and (segmentation.is_fixed or number not in tracked_numbers)
        }
        expected_distances = dict(fixed_distances)
        for track in tracks:
            if track.modes and track.presence > 0.5:
                model = track.state_space_model
                member_states = model.split_state(track.modes[0].mean)
                for number, space, state in zip(track.object_numbers, model.member_spaces, member_states, strict=True):
                    expected_distances[number] = Patch(*space.rasterize_distance(state, 1.0, 0.0))

        def compute_step(track: GenericTrack) -> FilterStep:
            is_occupied = np.zeros(frame_image.observed.shape, bool)
            for number, distance in expected_distances.items():
                if number not in track.object_numbers:
                    Patch(distance.top, distance.left, distance.values < 0).paint_label(is_occupied, True)
            masked_image = ObservedImage(frame_image.image, frame_image.observed * ~is_occupied)
            track.set_observation(masked_image, [fixed_distances.get(number) for number in track.object_numbers])
            return run_task(track.compute_filter_step(user_states[track]))

        return context.threads.map(compute_step, tracks)

    def measure_segmentations(
        self,
        frame_image: ObservedImage,
        segmentations: Mapping[int, Segmentation],
        known_segmentations: Mapping[int, Segmentation],
    ) -> dict[int, Segmentation]:
        """Return `segmentations` unchanged, because the table of generic objects needs only their masks."""
        return dict(segmentations)

    def _build_start(self, position_px: Array, mask: Patch | None, radius_grid: float) -> InitialPosition:
        """Return a start at the centroid of `mask` if there is one, or else at `position_px`."""
        grid = self.series.grid
        sigma = 0.3 * radius_grid + 1
        if not mask:
            return InitialPosition(grid.to_grid(position_px), sigma)
        centroid_px = np.argwhere(mask.values).mean(0) + np.array([mask.top, mask.left])
        return InitialPosition(grid.to_grid(centroid_px), sigma, grid.compute_signed_distance(mask))
