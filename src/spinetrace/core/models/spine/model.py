"""The model of all the spines of a frame: their motion, their neighbours, and their measurements."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree

from spinetrace.core.detection.cache import LazyDetections
from spinetrace.core.detection.keyframes import convert_to_um
from spinetrace.core.frames.dendrites import AttachmentPoint
from spinetrace.core.frames.motion import FrameMotion
from spinetrace.core.frames.registered_frame import RegisteredFrame
from spinetrace.core.frames.series_model import SeriesModel
from spinetrace.core.image.binned_frame import SLAB_HALF_THICKNESS_UM
from spinetrace.core.image.grid import MICRON
from spinetrace.core.image.segmentation import PresenceState, Seed, Segmentation
from spinetrace.core.inference.filter import FilterStep
from spinetrace.core.measure.geometry import SpineGeometry
from spinetrace.core.measure.measuring import SlabMeasurer
from spinetrace.core.models.spine.evidence import observe_spine
from spinetrace.core.models.spine.rasterization import extract_connected_mask
from spinetrace.core.models.spine.slice_segmentation import segment_slices
from spinetrace.core.models.spine.state_space import SpineStateSpaceModel
from spinetrace.core.models.spine.track import SpineTrack
from spinetrace.core.models.spine.windows import SAME_HEAD_DISTANCE_GRID, find_neighbours, locate_heads
from spinetrace.core.networks.outline_inputs import CLASS_NAMES
from spinetrace.core.numerics.batching import run_batched
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.priors.shapes import ShapePrior
from spinetrace.core.settings import Settings
from spinetrace.core.tracking.interval import TrackingInterval
from spinetrace.core.tracking.tracker import TrackingContext

_MAX_CACHED_BYTES = 400_000_000  # of the frames that wait for the smoother
_MAX_PREFETCHED_BYTES = 50_000_000  # of a frame that is not cached; the filter and the smoother each prefetch one
_NEIGHBOURHOOD_RADIUS_UM = 4.0  # between heads; beyond it two spines' fluorescence does not overlap


class SpineModel:
    """The tracker's model for spines.

    Parameters
    ----------
    settings : Settings
        The tracking settings.
    prior : ShapePrior
        A spine prior, with its outline network.
    series_model : SeriesModel
        Supplies the registered frames.
    detections : LazyDetections
        Computed only when a track enters a new imaging session.
    seeds : mapping of int to Seed
        Each spine's seed, which determines its parent dendrite.
    references : mapping of int to Seed
        By spine, the positions that the user chose for the reference intensity.
    """

    build_mask = staticmethod(extract_connected_mask)

    def __init__(
        self,
        settings: Settings,
        prior: ShapePrior,
        series_model: SeriesModel,
        detections: LazyDetections,
        seeds: Mapping[int, Seed],
        references: Mapping[int, Seed],
    ) -> None:
        self.settings = settings
        self.series = series_model.series
        self.state_space_model = SpineStateSpaceModel(settings, prior)
        self._series_model = series_model
        self._detections = detections
        self._seeds = seeds
        self._references = references
        self._known_segmentations: dict[int, dict[int, Segmentation]] = {}
        pending_frame_count = min(1.5 * settings.smoothing_lag + 6, len(self.series))
        self.can_cache_frames = series_model.frame_bytes * pending_frame_count < _MAX_CACHED_BYTES
        can_prefetch = series_model.frame_bytes < _MAX_PREFETCHED_BYTES
        self.max_prefetch_count = None if self.can_cache_frames else int(can_prefetch)

    def analyse_frame(self, frame: int) -> RegisteredFrame:
        """Register and decompose the frame with index `frame`."""
        registered_frame = self._series_model.get_frame(frame)
        _ = registered_frame.full_decomposition  # cached here, because this method runs ahead on another thread
        return registered_frame

    def predict_tracks(self, frame: int, registered_frame: RegisteredFrame, tracks: Sequence[SpineTrack]) -> None:
        """Move each track into a frame: with the tissue, or to its detected site in a new session.

        Parameters
        ----------
        frame : int
            Index of the frame.
        registered_frame : RegisteredFrame
            That frame's data.
        tracks : sequence of SpineTrack
            Modified in place.
        """
        source_frames = {track.last_matched_frame for track in tracks}
        motions = {source: FrameMotion(source, registered_frame) for source in source_frames}
        entering_tracks = {track for track in tracks if self.series.is_new_session(track.frame, frame)}
        self._assign_sites([track for track in tracks if track in entering_tracks and track.site_estimates is None])
        site_owners: dict[int, SpineTrack] = {}
        for track in tracks:
            site_estimate = None
            if track.site_estimates and track in entering_tracks:
                site_estimate = track.site_estimates.get(frame)
            if site_estimate and site_owners.setdefault(site_estimate.site_index, track) is not track:
                site_estimate = site_estimate._replace(presence=0.5, is_in_view=False)  # one spine has two seeds
            elapsed_steps = self.series.get_elapsed_steps(track.frame, frame)
            track.propagate_state(frame, elapsed_steps, motions[track.last_matched_frame], site_estimate)

    def start_tracks(
        self,
        frame: int,
        registered_frame: RegisteredFrame,
        intervals: Sequence[TrackingInterval],
        context: TrackingContext,
    ) -> list[SpineTrack]:
        """Create a track for each interval that starts in a frame.

        Parameters
        ----------
        frame : int
            Index of the frame.
        registered_frame : RegisteredFrame
            That frame's data.
        intervals : sequence of TrackingInterval
            The intervals that start there.
        context : TrackingContext
            Supplies the known segmentations and the observer.

        Returns
        -------
        list of SpineTrack
        """
        self._known_segmentations = context.known_segmentations
        return [
            SpineTrack(interval, self.state_space_model, self.series.grid, registered_frame, context.observer)
            for interval in intervals
        ]

    def compute_filter_steps(
        self,
        frame: int,
        registered_frame: RegisteredFrame,
        user_states: Mapping[SpineTrack, PresenceState | None],
        context: TrackingContext,
    ) -> list[FilterStep]:
        """Filter all the tracks as one batch, and mark those that land on another track's head.

        Each spine's neighbours enter at their predicted positions, so no result depends on the order of execution.

        Parameters
        ----------
        frame : int
            Index of the frame.
        registered_frame : RegisteredFrame
            That frame's data.
        user_states : mapping of SpineTrack to PresenceState or None
            The tracks, with the state that the user has set in this frame.
        context : TrackingContext
            Supplies the known segmentations and the thread pool.
        """
        observed_tracks = [track for track in user_states if not track.is_site_empty]
        if observed_tracks:
            self._prepare_observations(frame, registered_frame, observed_tracks, context)
        tasks = (track.compute_filter_step(user_state) for track, user_state in user_states.items())
        steps = run_batched(tasks, context.threads)
        self._resolve_duplicate_tracks(observed_tracks)
        return steps

    def measure_segmentations(
        self,
        registered_frame: RegisteredFrame,
        segmentations: Mapping[int, Segmentation],
        known_segmentations: Mapping[int, Segmentation],
    ) -> dict[int, Segmentation]:
        """Classify and measure the present spines of one frame.

        Parameters
        ----------
        registered_frame : RegisteredFrame
            The frame's data.
        segmentations : mapping of int to Segmentation
            Those to measure, by spine.
        known_segmentations : mapping of int to Segmentation
            The frame's earlier results, which serve as neighbours.

        Returns
        -------
        dict of int to Segmentation
            All of `segmentations`. Those with no mask are unchanged.
        """
        results = dict(segmentations)
        all_segmentations = {**known_segmentations, **segmentations}
        present = {
            spine: segmentation
            for spine, segmentation in segmentations.items()
            if segmentation.state == "present" and segmentation.mask
        }
        # The tracker's segmentations have a class already; those that the user drew do not.
        unclassified_spines = [spine for spine, segmentation in present.items() if not segmentation.class_probabilities]
        if unclassified_spines:
            heads = locate_heads(all_segmentations.values(), self.series.grid)
            tasks = [self._classify_spine(registered_frame, present[spine], heads) for spine in unclassified_spines]
            present.update(zip(unclassified_spines, run_batched(tasks), strict=True))
        attachment_points = self.find_attachment_points(registered_frame, present)
        depths = {spine: segmentation.position.z_slices for spine, segmentation in present.items()}
        for z_slices, spines in _group_by_slab(registered_frame, depths):
            measurer = self.create_measurer(registered_frame, z_slices, all_segmentations, spines)
            for spine in spines:
                parent, reference = attachment_points[spine]
                geometry = measurer.measure_geometry(spine, present[spine], parent)
                labelled = _add_3d_label(present[spine], registered_frame, geometry)
                results[spine] = measurer.measure_spine(spine, labelled, geometry, reference)
        return results

    def create_measurer(
        self,
        registered_frame: RegisteredFrame,
        z_slices: float,
        segmentations: Mapping[int, Segmentation],
        spines: list[int],
    ) -> SlabMeasurer:
        """Create the measurer for some spines of one slab, which accounts for their neighbours.

        Parameters
        ----------
        registered_frame : RegisteredFrame
            The frame's data.
        z_slices : float
            A depth within the slab.
        segmentations : mapping of int to Segmentation
            All those of the frame, by spine.
        spines : list of int
            The spines to measure.

        Returns
        -------
        SlabMeasurer
        """
        heads_px = [segmentations[spine].position.yx_px for spine in spines]
        neighbours = self._select_neighbours(segmentations, heads_px, z_slices)
        blur_um = self.settings.specified_blur_um
        blur_grid = None if blur_um is None else blur_um * MICRON
        return SlabMeasurer(registered_frame, z_slices, neighbours, self.state_space_model.optics.blur_sigma, blur_grid)

    def find_attachment_points(
        self, registered_frame: RegisteredFrame, segmentations: Mapping[int, Segmentation]
    ) -> dict[int, list[AttachmentPoint | None]]:
        """Find each spine's point on its parent dendrite, and that of its reference intensity.

        The seed determines both, unless the frame is registered to another template than the seed's frame.

        Parameters
        ----------
        registered_frame : RegisteredFrame
            The frame's data.
        segmentations : mapping of int to Segmentation
            By spine.

        Returns
        -------
        dict of int to list
            `[parent, reference]` by spine. Either is None if there is no dendrite.
        """
        seeds = {spine: self._seeds[spine] for spine in segmentations}
        parents = self._series_model.find_attachment_points(seeds, registered_frame)
        reference_seeds = {spine: self._references[spine] for spine in segmentations.keys() & self._references.keys()}
        references = parents | self._series_model.find_attachment_points(reference_seeds, registered_frame)

        def match_template(point: AttachmentPoint | None, segmentation: Segmentation) -> AttachmentPoint | None:
            if point and point.template is not registered_frame.alignment.template:
                return registered_frame.find_attachment_point(segmentation.position)
            return point

        return {
            spine: [match_template(parents[spine], segmentation), match_template(references[spine], segmentation)]
            for spine, segmentation in segmentations.items()
        }

    def _prepare_observations(
        self, frame: int, registered_frame: RegisteredFrame, tracks: Sequence[SpineTrack], context: TrackingContext
    ) -> None:
        """Decompose the slabs that `tracks` lie in, and give each track the heads of its neighbours."""
        if registered_frame.is_stack:
            slab_groups = _group_by_slab(registered_frame, {track: track.z_slices for track in tracks})
            context.threads.run_tasks(registered_frame.get_slab, [z_slices for z_slices, _ in slab_groups])
        tracked_spines = {track.interval.spine for track in tracks}
        untracked_segmentations = [
            segmentation
            for spine, segmentation in context.known_segmentations[frame].items()
            if spine not in tracked_spines
        ]
        predicted_heads = [(track.z_slices, *track.head_grid) for track in tracks if track.presence > 0.5]
        untracked_heads = locate_heads(untracked_segmentations, self.series.grid)
        heads = np.vstack([np.reshape(predicted_heads, (-1, 3)), untracked_heads])
        for track, neighbours in zip(
            tracks, find_neighbours(heads, [track.head_grid for track in tracks]), strict=True
        ):
            track.other_heads = neighbours

    def _resolve_duplicate_tracks(self, tracks: Sequence[SpineTrack]) -> None:
        """Of two `tracks` on one head, mark one as displaced: the mask of a lost spine can jump to its neighbour."""
        # Depth is scaled so that half a slab counts as `SAME_HEAD_DISTANCE_GRID`.
        z_scale = self.series.z_step * SAME_HEAD_DISTANCE_GRID / SLAB_HALF_THICKNESS_UM
        observed_heads = np.reshape(
            [(*track.evidence.head_grid, z_scale * track.z_slices) for track in tracks], (-1, 3)
        )
        for index_pair in KDTree(observed_heads).query_pairs(SAME_HEAD_DISTANCE_GRID):
            duplicate = max((tracks[index] for index in index_pair), key=lambda track: track.conflict_cost)
            duplicate.is_displaced = duplicate.conflict_cost >= 0

    def _assign_sites(self, tracks: Sequence[SpineTrack]) -> None:
        """Set each track's `site_estimates`. A track on no site relies on its own evidence, as within a session."""
        for start_frame in {track.interval.start.frame for track in tracks}:
            detections = self._detections.get_detections()
            starting_tracks = [track for track in tracks if track.interval.start.frame == start_frame]
            positions_um = [
                convert_to_um(self.series, replace(track.interval.start.position, z_slices=track.initial_z_slices))
                for track in starting_tracks
            ]
            sites = detections.match_sites(start_frame, np.array(positions_um))
            for index, track in enumerate(starting_tracks):
                if index not in sites:
                    track.site_estimates = {}
                    continue
                user_states = {}
                for keyframe in detections.keyframes.tolist():
                    segmentation = self._known_segmentations[keyframe].get(track.interval.spine)
                    if segmentation and segmentation.is_fixed and keyframe in track.frames:
                        user_states[keyframe] = segmentation.state
                user_states[detections.find_nearest_keyframe(start_frame)] = "present"
                track.site_estimates = detections.estimate_site_states(
                    sites[index], user_states, self.settings.loss_rate
                )

    def _is_in_slab(self, z_slices: float, slab_z_slices: float) -> bool:
        """Return whether a spine at `z_slices` adds fluorescence to the slab about `slab_z_slices`."""
        z_step_um = self.series.z_step
        return abs(z_slices - slab_z_slices) * z_step_um < SLAB_HALF_THICKNESS_UM + 0.5 + z_step_um / 2

    async def _classify_spine(
        self, registered_frame: RegisteredFrame, segmentation: Segmentation, heads: Array
    ) -> Segmentation:
        """Return `segmentation` with the outline network's class probabilities."""
        head_grid = self.series.grid.to_grid(segmentation.position.yx_px)
        segmenter = self.state_space_model.segmenter
        evidence = await observe_spine(
            segmenter, registered_frame, head_grid, segmentation.position.z_slices, heads, range(4)
        )
        class_probabilities = dict(zip(CLASS_NAMES, evidence.class_probabilities.tolist(), strict=True))
        return replace(segmentation, class_probabilities=class_probabilities)

    def _select_neighbours(
        self, segmentations: Mapping[int, Segmentation], heads_px: list[Array], z_slices: float
    ) -> dict[int, Segmentation]:
        """Return the segmentations near `heads_px`, so that a correction's cost is independent of the spine count."""
        visible = {
            spine: segmentation
            for spine, segmentation in sorted(segmentations.items())
            if segmentation.mask and self._is_in_slab(segmentation.position.z_slices, z_slices)
        }
        if not visible or not heads_px:
            return {}
        pixel_sizes_um = self.series.grid.pixel_sizes
        positions_um = np.multiply([segmentation.position.yx_px for segmentation in visible.values()], pixel_sizes_um)
        distances_um, _ = KDTree(np.multiply(heads_px, pixel_sizes_um)).query(positions_um)
        return {
            spine: segmentation
            for (spine, segmentation), distance_um in zip(visible.items(), distances_um, strict=True)
            if distance_um < _NEIGHBOURHOOD_RADIUS_UM
        }


def _add_3d_label(
    segmentation: Segmentation, registered_frame: RegisteredFrame, geometry: SpineGeometry
) -> Segmentation:
    """Give a newly tracked segmentation in a z-stack its mask in each slice. Drawn or measured ones never change."""
    if segmentation.depth is None or segmentation.source == "drawn" or segmentation.measurement is not None:
        return segmentation
    return segment_slices(segmentation, registered_frame.binned, geometry.base_grid, geometry.base_z_slices)


def _group_by_slab[Key](
    registered_frame: RegisteredFrame, depths: Mapping[Key, float]
) -> list[tuple[float, list[Key]]]:
    """Return, for each slab, a depth in slices that lies in it and the keys of `depths` that do."""
    groups: dict[int, tuple[float, list[Key]]] = {}
    for key, z_slices in depths.items():
        slab_index = registered_frame.binned.get_slab_index(z_slices)
        _, keys = groups.setdefault(slab_index, (z_slices, []))
        keys.append(key)
    return list(groups.values())
