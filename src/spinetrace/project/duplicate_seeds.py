"""Finds seeds that mark the same spine, and merges them before tracking.

Registration selects the pairs of seeds that are close. Each seed of a pair is then tracked without the other, since two
tracks on one head displace each other. A pair matches if each track reaches the other's seed with no loss.
A track can also jump to a neighbour or to a successor, so a match is merged only if registration confirms it.
"""

import math
from collections.abc import Collection, Container, Mapping, Sequence
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from spinetrace.core.image.grid import GRID_PITCH_UM
from spinetrace.core.image.segmentation import Seed, Segmentation
from spinetrace.core.image.series import Series
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.distance import compute_signed_distance
from spinetrace.core.tracking.confidence import REVIEW_CONFIDENCE_THRESHOLD
from spinetrace.core.tracking.job import ALL_FRAMES, TrackingJob
from spinetrace.project.change_builders import build_removal_change, build_stimulus_removal_change
from spinetrace.project.project import Project
from spinetrace.project.seed_registration import register_seeds
from spinetrace.project.state import ProjectState

type SpinePair = tuple[int, int]
type SegmentationsByFrame = dict[int, Segmentation]


class Parameters(NamedTuple):
    """Distance thresholds of the search for duplicates."""

    frame_search_radius_um: float = 0.6  # between seeds of one frame: the radius of a large head
    session_search_radius_um: float = 1.0  # between registered seeds of one imaging session: adds motility
    series_search_radius_um: float = 1.5  # between registered seeds of different sessions: adds registration error
    depth_search_radius_um: float = 3.0  # along z between seeds of one frame: a head is visible over this range
    min_head_distance_um: float = 0.4  # two heads closer than this are not resolved
    max_merge_distance_um: float = 0.45  # between registered seeds. From 0.5 µm, tracks can join distinct spines
    max_track_distance_um: float = 0.2  # between the two tracks of a merge: they diverge on overlapping neighbours
    tissue_radius_um: float = 2.4  # from a head: two nodes of the deformation, so that the head has no influence
    min_depth_distance_um: float = 1.0  # along z: two heads closer than this are not resolved


PARAMETERS = Parameters()


class SeedMatch(NamedTuple):
    """Two spines whose tracks pass through each other's seeds.

    Attributes
    ----------
    original : int
        The spine to keep.
    duplicate : int
        The spine that a merge removes.
    is_certain : bool
        If False, the two may be neighbours, or a lost spine and its successor.
    """

    original: int
    duplicate: int
    is_certain: bool


class DuplicateSearch:
    """A search for duplicate seeds on a snapshot of a project. Any thread may call `run`.

    Parameters
    ----------
    project : Project
        Only its spines with pending tracking from their seeds, and with no user edits, can be removed as duplicates.
    checked_seeds : Container[Seed]
        Seeds that an earlier search covered. Pairs of them are skipped, so that an undone merge is not repeated.
    """

    def __init__(self, project: Project, checked_seeds: Container[Seed] = ()) -> None:
        self.is_cancelled = False
        self._series = project.series
        self._state = project.state.copy()
        removable_spines = _get_removable_spines(self._state) if project.object_kind.is_spine else set()
        self._new_spines = {spine for spine in removable_spines if self.seeds[spine] not in checked_seeds}
        self._removable_spines = removable_spines
        if self.is_needed:
            self._series_model = project.series_model
            self._model = project.create_tracking_model()

    @property
    def seeds(self) -> Mapping[int, Seed]:
        """The seeds of the snapshot, by spine."""
        return self._state.seeds

    @property
    def is_needed(self) -> bool:
        """Whether duplicates are possible. The detector proposes each spine once, so one seed must be the user's."""
        has_user_seed = not all(seed.is_proposed for seed in self.seeds.values())
        return bool(self._new_spines) and len(self.seeds) > 1 and has_user_seed

    def cancel(self) -> None:
        """Make `run` return no duplicates, after the current frame."""
        self.is_cancelled = True

    def run(self) -> list[SeedMatch]:
        """Return the matches. The spine to keep is one with edits or results, or else the lower number."""
        distances_um = self._find_close_pairs() if self.is_needed else {}
        pairs = set(distances_um)
        tracks: dict[int, SegmentationsByFrame] = {}
        while not self.is_cancelled and (spines := _select_unpaired_spines(pairs, tracks)):
            tracks |= self._track_spines(spines, pairs)
            pairs = {pair for pair in pairs if all(self._is_match(pair, spine, tracks) for spine in pair)}
        if self.is_cancelled:
            return []
        return [
            SeedMatch(*pair, self._is_certain(pair, distances_um[pair], tracks))
            for pair in sorted(pairs, key=lambda pair: [self._get_priority(spine) for spine in pair])
        ]

    def apply_matches(self, project: Project, matches: Sequence[SeedMatch]) -> dict[SeedMatch, str]:
        """Merge the certain matches, as one undo step each.

        Parameters
        ----------
        project : Project
            Modified in place.
        matches : Sequence[SeedMatch]
            From `run`. A pair is skipped if it was edited since the snapshot, or one of its spines is already merged.

        Returns
        -------
        dict[SeedMatch, str]
            A message for each match that still applies, certain or not.
        """
        state = project.state
        messages = {}
        for match in sorted(matches, key=lambda match: not match.is_certain):
            original, duplicate, is_certain = match
            is_current = all(state.seeds.get(spine) is self.seeds[spine] for spine in (original, duplicate))
            if not is_current or duplicate not in _get_removable_spines(state):
                continue
            seed_description = f"seeds in frames {self.seeds[duplicate].frame} and {self.seeds[original].frame}"
            if not is_certain:
                messages[match] = (
                    f"Spines {duplicate} and {original} may be the same spine ({seed_description}). Both are kept. "
                    "If they are the same, merge them or remove one seed."
                )
                continue
            change = build_removal_change(project, duplicate) | build_stimulus_removal_change(
                project, [duplicate], replacement_spines=[original]
            )
            change.pending[original, ALL_FRAMES] = True
            if duplicate in state.references and original not in state.references:
                change.references[original] = state.references[duplicate]
            messages[match] = (
                f"Merged spine {duplicate} into spine {original}: the {seed_description} mark the same spine."
            )
            project.apply_edit(messages[match], change)
        return messages

    def _get_priority(self, spine: int) -> tuple[bool, int]:
        """Return a sort key that puts the spine to keep first."""
        return spine in self._removable_spines, spine

    def _find_close_pairs(self) -> dict[SpinePair, float]:
        """Return the distance in µm between the registered seeds, by (original, duplicate) candidate."""
        distances_um = {}
        for frame in sorted({self.seeds[spine].frame for spine in self._new_spines}):
            if self.is_cancelled:
                break
            positions_px = register_seeds(self._series_model, self.seeds, frame)
            spines = list(positions_px)
            positions_um = np.array(list(positions_px.values())) * self._series.grid.pixel_sizes
            for indices in KDTree(positions_um).query_pairs(PARAMETERS.series_search_radius_um):
                original, duplicate = sorted((spines[index] for index in indices), key=self._get_priority)
                is_new = any(
                    spine in self._new_spines and self.seeds[spine].frame == frame for spine in (original, duplicate)
                )
                distance_um = math.dist(*positions_um[list(indices)])
                if is_new and distance_um < self._get_search_radius_um(self.seeds[original], self.seeds[duplicate]):
                    distances_um[original, duplicate] = distance_um
        return distances_um

    def _get_search_radius_um(self, first: Seed, second: Seed) -> float:
        """Return the lateral distance in µm under which two seeds are candidates."""
        if first.is_proposed and second.is_proposed:
            return 0.0
        if self._series.is_new_session(first.frame, second.frame):
            return PARAMETERS.series_search_radius_um
        if first.frame != second.frame:
            return PARAMETERS.session_search_radius_um
        is_in_range = (
            first.position.get_depth_distance_um(second.position, self._series.z_step)
            <= PARAMETERS.depth_search_radius_um
        )
        return PARAMETERS.frame_search_radius_um if is_in_range else 0.0

    def _get_frame_range(self, pair: SpinePair) -> range:
        """Return the frames from one seed of `pair` to the other, inclusive."""
        first_frame, last_frame = sorted(self.seeds[spine].frame for spine in pair)
        return range(first_frame, last_frame + 1)

    def _track_spines(self, spines: Collection[int], pairs: Collection[SpinePair]) -> dict[int, SegmentationsByFrame]:
        """Track `spines` with no other spine, until they are segmented in all frames between the seeds of `pairs`."""
        segmentations = {
            cell: segmentation
            for cell, segmentation in self._state.segmentations.items()
            if cell[0] in spines and segmentation.is_fixed
        }
        job = TrackingJob(self._model, self.seeds, segmentations, [(spine, ALL_FRAMES) for spine in spines])
        remaining_cells = {
            cell for pair in pairs for cell in product(pair, self._get_frame_range(pair)) if cell[0] in spines
        }
        fixed_cells = {cell for cell, segmentation in segmentations.items() if not segmentation.is_mark}
        remaining_cells -= fixed_cells
        # The preview is unsmoothed, so no frame beyond the seeds is needed.
        updates = job.run(preview_frame_count=len(self._series))
        while remaining_cells and not self.is_cancelled and (update := next(updates, None)):
            new_segmentations = {
                (spine, update.frame): segmentation for spine, segmentation in update.segmentations.items()
            }
            segmentations |= {
                cell: segmentation for cell, segmentation in new_segmentations.items() if cell not in fixed_cells
            }
            remaining_cells.difference_update(new_segmentations)
        tracks: dict[int, SegmentationsByFrame] = {spine: {} for spine in spines}
        for (spine, frame), segmentation in segmentations.items():
            tracks[spine][frame] = segmentation
        return tracks

    def _is_match(self, pair: SpinePair, spine: int, tracks: Mapping[int, SegmentationsByFrame]) -> bool:
        """Return whether the track of `spine` passes through both seeds of `pair`. True if it is not tracked yet."""
        if spine not in tracks:
            return True
        track = tracks[spine]
        seeds = [self.seeds[member] for member in pair]
        if not _is_continuous(track, self._get_frame_range(pair), self._series):
            return False
        segmentations = [track[seed.frame] for seed in seeds]
        # Offsets from the tracked head do not depend on drift or motility. They differ for two unresolved neighbours.
        offsets_um = [_get_offset_um(seed, track[seed.frame], self._series) for seed in seeds]
        head_radius_um = min(_get_head_radius_um(segmentation, self._series) for segmentation in segmentations)
        if math.dist(*offsets_um) >= max(PARAMETERS.min_head_distance_um, head_radius_um):
            return False
        max_depth_distance_um = max(PARAMETERS.min_depth_distance_um, self._series.z_step)
        return all(
            segmentation.position.get_depth_distance_um(tracks[member][seed.frame].position, self._series.z_step)
            < max_depth_distance_um
            for member, seed, segmentation in zip(pair, seeds, segmentations, strict=True)
            if seed.frame in tracks.get(member, {})
        )

    def _is_certain(self, pair: SpinePair, distance_um: float, tracks: Mapping[int, SegmentationsByFrame]) -> bool:
        """Return whether a match is safe to merge. `distance_um` is that between its registered seeds."""
        if distance_um >= PARAMETERS.max_merge_distance_um:
            return False
        frames = self._get_frame_range(pair)
        for frame in frames:
            first, second = (tracks[spine][frame] for spine in pair)
            track_distance_um = math.hypot(*_get_offset_um(first, second, self._series))
            if first.state == second.state == "present" and track_distance_um > PARAMETERS.max_track_distance_um:
                return False
        if self._series.is_new_session(frames[0], frames[-1]):  # a spine can be replaced between two sessions
            return all(
                tracks[spine][frame].confidence >= REVIEW_CONFIDENCE_THRESHOLD for spine in pair for frame in frames
            )
        return all(self._get_max_step_um(tracks[spine], frames) < PARAMETERS.max_merge_distance_um for spine in pair)

    def _get_max_step_um(self, track: SegmentationsByFrame, frames: range) -> float:
        """Return the largest move of a head between consecutive `frames`, relative to the surrounding tissue.

        The registration is averaged on a circle around the head. At the head itself, it can absorb the jump from a
        lost spine to a new one beside it.
        """
        angles = np.linspace(0, 2 * np.pi, 8, endpoint=False)
        circle_grid = PARAMETERS.tissue_radius_um / GRID_PITCH_UM * np.column_stack([np.sin(angles), np.cos(angles)])
        positions_um = []
        for frame in frames:
            if track[frame].state == "present":
                warp = self._series_model.get_alignment(frame).warp
                head_grid = self._series.grid.to_grid(track[frame].position.yx_px)
                positions_um.append(warp.apply_inverse(head_grid + circle_grid).mean(0) * GRID_PITCH_UM)
        return max((math.dist(*step) for step in pairwise(positions_um)), default=0.0)


def merge_duplicate_seeds(project: Project) -> list[str]:
    """Merge the seeds that mark the same spine, among the spines with pending tracking.

    Parameters
    ----------
    project : Project
        Modified in place, with one undo step per duplicate.

    Returns
    -------
    list[str]
        A message for each merge, and for each pair that may be one spine but is kept. It names both spines.
    """
    search = DuplicateSearch(project)
    return list(search.apply_matches(project, search.run()).values())


def _get_removable_spines(state: ProjectState) -> set[int]:
    """Return the spines that await tracking from their seeds, and whose removal loses no edit."""
    spines = {spine for spine, frame in state.pending if frame == ALL_FRAMES}
    spines -= {spine for (spine, _), segmentation in state.segmentations.items() if segmentation.is_fixed}
    spines -= {spine for spine, _ in state.classes}
    return spines - state.exclusions.keys()


def _select_unpaired_spines(pairs: Collection[SpinePair], tracked_spines: Container[int]) -> set[int]:
    """Return a maximal set of untracked spines of `pairs` in which no two form a pair."""
    selected: set[int] = set()
    for spine in sorted({spine for pair in pairs for spine in pair if spine not in tracked_spines}):
        if all(selected.isdisjoint(pair) for pair in pairs if spine in pair):
            selected.add(spine)
    return selected


def _is_continuous(track: SegmentationsByFrame, frames: range, series: Series) -> bool:
    """Return whether a track is never absent in `frames`, and is present at both ends and in each imaging session."""
    if any(frame not in track or track[frame].state == "absent" for frame in frames):
        return False
    present_frames = {frame for frame in frames if track[frame].state == "present"}
    session_indices = np.searchsorted(sorted(series.session_starts), frames, "right")
    observed_sessions = {session_indices[frame - frames.start] for frame in present_frames}
    return {frames[0], frames[-1]} <= present_frames and observed_sessions == set(session_indices)


def _get_offset_um(point: Seed | Segmentation, origin: Segmentation, series: Series) -> Array:
    """Return (2,): the lateral offset of `point` from `origin`."""
    return np.asarray((point.position.yx_px - origin.position.yx_px) * series.grid.pixel_sizes)


def _get_head_radius_um(segmentation: Segmentation, series: Series) -> float:
    """Return the radius of the largest circle inside the mask, or 0 if there is no mask."""
    if segmentation.mask is None:
        return 0.0
    return -float(compute_signed_distance(segmentation.mask.values).min()) * series.grid.pixel_size
