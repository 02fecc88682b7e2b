"""The sites of a whole series: which to propose as spines, and in which sessions each is present."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import batched, pairwise
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree
from scipy.special import expit

from spinetrace.core.detection.adaptation import Detector
from spinetrace.core.detection.events import SiteEvent, find_site_events, find_unsettled_absences
from spinetrace.core.detection.head_detection import MIN_HEAD_LOGIT
from spinetrace.core.detection.keyframes import KeyframeDetections, select_keyframes, warp_positions
from spinetrace.core.detection.lifetimes import LifetimeModel
from spinetrace.core.detection.point_set_registration import find_near_pairs
from spinetrace.core.detection.site_evidence import SiteEvidence
from spinetrace.core.detection.site_merging import merge_sites
from spinetrace.core.detection.sites import Sites, link_detections, match_positions
from spinetrace.core.detection.transients import find_transient_frames
from spinetrace.core.frames.series_model import SeriesModel
from spinetrace.core.image.grid import GRID_PITCH_UM
from spinetrace.core.image.segmentation import PresenceState, Seed
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.threads import open_threads

_TEMPLATE_SPACING_UM = 1e4  # separates the coordinates of templates that do not overlap, so that no site links them
_MAX_CONCURRENT_BYTES = 600_000_000  # of the frames that are analysed at one time
_MIN_PROBABILITY = 1e-6
_SAME_POSITION_UM = 0.01  # seeds are rounded to a hundredth of a pixel
FrameLine = tuple[int, Array]
"""A frame index, and a polyline along a dendrite in that frame: (n, 2) y and x in pixels."""


@dataclass(frozen=True)
class Parameters:
    """The parameters for scoring sites and matching them to the user's input."""

    threshold_range: float = 4.0  # logit: the span of the score threshold from a sensitivity of 0 to 1
    event_cost: float = 0.1  # logit: the penalty for a gain or a loss between sessions
    within_session_event_cost: float = 2.5  # the same within a session, where they are rare
    within_session_exposure: float = 0.05  # the turnover within a session, relative to that between sessions
    seed_logit: float = 1.0  # a seed goes in the first keyframe with this spine logit, or with nearly the maximum
    click_sigmas_um: tuple[float, ...] = (1.6, 0.45, 0.45)  # users click on the tip, or next to the head
    click_logit_offset: float = 2.0  # added to the spine logit of a peak to give the logit that it was clicked
    max_shaft_distance_um: float = 4.0  # from a head to its shaft
    max_line_distance_um: float = 1.2  # from a shaft to a line drawn along it


PARAMETERS = Parameters()


class SiteEstimate(NamedTuple):
    """The estimated state of one site in one keyframe.

    Attributes
    ----------
    site_index : int
        The index into the arrays of `SiteDetections`.
    position_grid : ndarray, shape (3,)
        The slice index, and y and x on the working grid.
    presence : float
        The posterior probability that the site holds a spine.
    is_in_view : bool
        False if the frame does not show whether the spine is present.
    event : SiteEvent or None
        The gain or loss that the absence in this keyframe implies, even if it is too improbable to count.
    """

    site_index: int
    position_grid: Array
    presence: float
    is_in_view: bool
    event: SiteEvent | None


@dataclass(frozen=True, eq=False)
class SiteDetections:
    """The candidate spine sites of a series, with the detector's evidence in each keyframe.

    Attributes
    ----------
    series_model : SeriesModel
        The registered series.
    detector : Detector
        Scores the sites.
    keyframes : ndarray of int, shape (keyframes,)
        The frames that the network ran on.
    evidence : SiteEvidence
        The observations of each site in each keyframe.
    site_scores : ndarray, shape (sites,)
        The logit margin by which the site is a spine, at the default sensitivity and before fine-tuning.
    """

    series_model: SeriesModel
    detector: Detector
    keyframes: Array
    evidence: SiteEvidence
    site_scores: Array
    _lifetime_models: dict[float, LifetimeModel] = field(default_factory=dict)

    @classmethod
    def from_series(
        cls,
        series_model: SeriesModel,
        detector: Detector,
        thread_count: int,
        progress: Callable[[int, int], None] | None,
    ) -> SiteDetections:
        """Select keyframes, run the network on them, and link the detections.

        Parameters
        ----------
        series_model : SeriesModel
            The registered series.
        detector : Detector
            Provides the network.
        thread_count : int
            The number of threads that run the network.
        progress : callable or None
            Called with the number of keyframes done and their total.
        """

        def detect_in_frame(frame: int) -> KeyframeDetections:
            return KeyframeDetections.from_frame(series_model.get_frame(frame), detector.network, threads)

        frames = select_keyframes(series_model.series)
        detections: list[KeyframeDetections] = []
        with open_threads(thread_count) as threads:
            frames = sorted(frames + find_transient_frames(series_model, frames, threads))
            # The threads that get no frame take tiles of the others' frames.
            group_size = min(max(int(_MAX_CONCURRENT_BYTES / series_model.frame_bytes), 1), threads.thread_count)
            for group in batched(frames, group_size, strict=False):
                detections += threads.map(detect_in_frame, group)
                if progress:
                    progress(len(detections), len(frames))
        detector.network.release_buffers()
        return cls.from_keyframes(series_model, detector, frames, detections)

    @classmethod
    def from_keyframes(
        cls, series_model: SeriesModel, detector: Detector, frames: list[int], detections: list[KeyframeDetections]
    ) -> SiteDetections:
        """Link detections into sites. A spine that reappears after a loss between sessions gets a new site.

        Parameters
        ----------
        series_model : SeriesModel
            The registered series.
        detector : Detector
            Provides the score threshold.
        frames : list of int
            The keyframes, sorted.
        detections : list of KeyframeDetections
            One for each of `frames`.
        """
        templates = [keyframe.alignment.template for keyframe in detections]
        origins_um = [np.array([0, _TEMPLATE_SPACING_UM * templates.index(template), 0]) for template in templates]
        series = series_model.series

        def score_sites(sites: Sites, is_ignored: Array | bool = False) -> SiteDetections:
            evidence = SiteEvidence.from_sites(sites, origins_um, detections, series)
            event_cost = PARAMETERS.event_cost if series.session_starts else PARAMETERS.within_session_event_cost
            scores = _compute_site_scores(np.where(is_ignored, np.nan, evidence.spine_logits), event_cost)
            scores -= detector.network.constants["threshold_logit"]
            return cls(series_model, detector, np.array(frames), evidence, scores)

        heads = list(map(KeyframeDetections.register_heads, detections, origins_um, strict=True))
        sites = link_detections(heads)
        if not series.session_starts:
            return score_sites(sites)
        sites = merge_sites(sites, heads)
        unsplit = score_sites(sites)
        lifetime_model = unsplit.get_lifetime_model(0)
        spines = np.flatnonzero(unsplit.site_scores > 0)
        posterior = lifetime_model.infer_posterior(*unsplit.evidence.get_observations(spines))
        is_reappearance = np.zeros(sites.peak_indices.shape, bool)
        is_reappearance[spines] = lifetime_model.find_reappearances(posterior.presence_probabilities)
        # A blurred session has displaced and false peaks, so a spine needs support from another session.
        return score_sites(sites.split_at_keyframes(is_reappearance), lifetime_model.is_low_quality)

    def is_spine(self, sensitivity: float) -> Array:
        """Return whether the fine-tuned score of each site exceeds the threshold, as bool of shape (sites,).

        Parameters
        ----------
        sensitivity : float
            From 0 to 1. At 0.5 the threshold is 0, and higher values lower it.
        """
        threshold = PARAMETERS.threshold_range * (0.5 - sensitivity)
        return self.detector.adapt_scores(self.site_scores, self.evidence.features) > threshold

    def propose_seeds(self, sensitivity: float, along: FrameLine | None = None) -> list[Seed]:
        """Return a seed for each site that is classified as a spine, sorted by x.

        Parameters
        ----------
        sensitivity : float
            As in `is_spine`.
        along : FrameLine, optional
            Restricts the seeds to the dendrite under this line.
        """
        return self.create_seeds(np.flatnonzero(self.is_spine(sensitivity) & self.is_along_line(along)).tolist())

    def create_seeds(self, sites: Sequence[int]) -> list[Seed]:
        """Return a seed for each site, in the first keyframe where it is distinct. The seeds are sorted by x.

        Parameters
        ----------
        sites : sequence of int
            Site indices.
        """
        series = self.series_model.series
        # With early seeds, most spines are tracked in one direction only.
        spine_logits = np.where(
            self.evidence.head_logits[sites] > MIN_HEAD_LOGIT, self.evidence.spine_logits[sites], -np.inf
        )
        thresholds = np.minimum(spine_logits.max(1, keepdims=True) - 0.5, PARAMETERS.seed_logit)
        keyframe_indices = np.argmax(spine_logits >= thresholds, axis=1)
        frames = self.keyframes[keyframe_indices]
        positions_um = self.evidence.positions_um[sites, keyframe_indices]
        yx_px = series.grid.to_pixels(positions_um[:, 1:] / GRID_PITCH_UM)
        yx_px = yx_px.clip(0, np.subtract(series.plane_shape, 1)).round(2)
        z_slices = (positions_um[:, 0] / series.z_step).clip(0, series.slice_count - 1).round(2)
        seeds = [
            Seed(frame, series.make_position(y, x, z), is_proposed=True)
            for frame, (y, x), z in zip(frames.tolist(), yx_px.tolist(), z_slices.tolist(), strict=True)
        ]
        return sorted(seeds, key=lambda seed: (seed.position.x_px, seed.position.y_px))

    def match_sites(self, frame: int, positions_um: Array) -> dict[int, int]:
        """Match clicked positions one-to-one to the sites that are detected in the nearest keyframe.

        Parameters
        ----------
        frame : int
            The frame of the clicks.
        positions_um : ndarray, shape (n, 3)
            The z, y and x of the clicks.

        Returns
        -------
        dict of int to int
            The site index by row of `positions_um`. Unmatched rows are omitted.
        """
        index = self._find_keyframe_index(frame)
        detected = np.flatnonzero(self.evidence.head_logits[:, index] > MIN_HEAD_LOGIT)
        clicks_um = self._transfer_positions(positions_um, frame, self.keyframes[index])
        weights = expit(self.site_scores[detected])  # users click on what they would count as a spine
        weights *= expit(self.evidence.spine_logits[detected, index] + PARAMETERS.click_logit_offset)
        sigmas_um = np.array(PARAMETERS.click_sigmas_um)
        sites_um = self.evidence.positions_um[detected, index]

        # A proposed seed lies exactly on its site, which a stronger neighbour must not replace.
        exact_rows, exact_columns, _ = find_near_pairs(clicks_um[:, 1:], sites_um[:, 1:], _SAME_POSITION_UM)
        sites = dict(zip(exact_rows.tolist(), detected[exact_columns].tolist(), strict=True))
        free_rows = np.setdiff1d(np.arange(len(clicks_um)), exact_rows)
        free_columns = np.setdiff1d(np.arange(len(detected)), exact_columns)
        rows, columns = match_positions(
            clicks_um[free_rows], np.ones(len(free_rows)), sites_um[free_columns], weights[free_columns], sigmas_um
        )
        return sites | dict(zip(free_rows[rows].tolist(), detected[free_columns[columns]].tolist(), strict=True))

    def estimate_site_states(
        self, site: int, user_states: Mapping[int, PresenceState], loss_rate: float
    ) -> dict[int, SiteEstimate]:
        """Infer the presence of one site in every keyframe.

        Parameters
        ----------
        site : int
            The site index.
        user_states : mapping of int to PresenceState
            The states that the user has set, by frame. They constrain the inference.
        loss_rate : float
            As in `get_lifetime_model`.

        Returns
        -------
        dict of int to SiteEstimate
            By frame.
        """
        evidence = self.evidence
        frames = self.keyframes.tolist()
        states = np.array([[user_states.get(frame, "") for frame in frames]])
        logits, crowding = evidence.get_observations(np.array([site]))
        logits[states == "unobservable"] = np.nan
        known = np.select([states == "present", states == "absent"], [1, 0], np.nan)
        model = self.get_lifetime_model(loss_rate)
        presence = model.infer_posterior(logits, crowding, known).presence_probabilities[0]
        is_observed = np.isfinite(evidence.head_logits[site])
        is_present = model.is_present(presence) & is_observed
        is_absent = model.is_absent(presence[None])[0] & is_observed

        proximities = evidence.neighbour_proximities[site]
        events = list(find_site_events(is_present, is_absent, presence, proximities, evidence.log_intensities[site]))
        is_absent &= ~find_unsettled_absences(events, is_present, states[0] == "absent")
        # Within a session the tracker can move an event to another frame, so every absence gets its nearest event.
        events_by_index = {
            index: min(events, key=lambda event: abs(event.absent_index - index), default=None)
            for index in np.flatnonzero(~is_present).tolist()
        }
        # A spine that is detected before and after has faded under the threshold. Elsewhere, no peak is no evidence.
        is_detected = is_present & (evidence.head_logits[site] > MIN_HEAD_LOGIT)
        is_bracketed = np.logical_or.accumulate(is_detected) & np.logical_or.accumulate(is_detected[::-1])[::-1]
        is_in_view = (is_present & is_bracketed) | is_absent
        positions_grid = evidence.positions_um[site] / [self.series_model.series.z_step, GRID_PITCH_UM, GRID_PITCH_UM]
        presence = presence.clip(_MIN_PROBABILITY, 1 - _MIN_PROBABILITY)
        return {
            frame: SiteEstimate(
                site, positions_grid[index], float(presence[index]), bool(is_in_view[index]), events_by_index.get(index)
            )
            for index, frame in enumerate(frames)
        }

    def get_lifetime_model(self, loss_rate: float) -> LifetimeModel:
        """Return the cached model, fitted to the sites with a positive score: seeds and sensitivity do not affect it.

        Parameters
        ----------
        loss_rate : float
            The probability of a loss per time step, or 0 to estimate it.
        """
        if loss_rate not in self._lifetime_models:
            series = self.series_model.series
            spines = np.flatnonzero(self.site_scores > 0)
            intervals = list(pairwise(self.keyframes.tolist()))
            exposures = np.array(
                [1 if end in series.session_starts else PARAMETERS.within_session_exposure for _, end in intervals]
            )
            elapsed_steps = np.array([series.get_elapsed_steps(*interval) for interval in intervals])
            loss_rates = 1 - (1 - loss_rate) ** elapsed_steps if loss_rate else None
            self._lifetime_models[loss_rate] = LifetimeModel.from_detections(
                *self.evidence.get_observations(spines), exposures, loss_rates
            )
        return self._lifetime_models[loss_rate]

    def find_nearest_keyframe(self, frame: int) -> int:
        """Return the frame index of the keyframe that is nearest in time to `frame`."""
        return int(self.keyframes[self._find_keyframe_index(frame)])

    def _find_keyframe_index(self, frame: int) -> int:
        """Return the index into `keyframes` of the keyframe that is nearest in time to `frame`."""
        times = self.series_model.series.frame_times
        return int(np.abs(times[self.keyframes] - times[frame]).argmin())

    def _transfer_positions(self, positions_um: Array, source_frame: int, target_frame: int) -> Array:
        """Transform (n, 3) positions from one frame to another, through the template."""
        if source_frame == target_frame:
            return positions_um
        source_warp = self.series_model.get_alignment(int(source_frame)).warp
        target_warp = self.series_model.get_alignment(int(target_frame)).warp
        return warp_positions(target_warp, warp_positions(source_warp.apply_inverse, positions_um))

    def is_along_line(self, along: FrameLine | None) -> Array:
        """Return whether the nearest shaft of each site lies under a line, as bool of shape (sites,).

        Parameters
        ----------
        along : FrameLine or None
            The line that the user drew. None selects every site.
        """
        if along is None:
            return np.ones(len(self.evidence.positions_um), bool)
        frame, line_px = along
        index = self._find_keyframe_index(frame)
        sites_um = self._transfer_positions(self.evidence.positions_um[:, index], self.keyframes[index], frame)[:, 1:]
        vertices_um = GRID_PITCH_UM * self.series_model.series.grid.to_grid(line_px)
        arc_lengths = np.r_[0, np.cumsum(np.hypot(*np.diff(vertices_um, axis=0).T))]
        sample_lengths = np.arange(0, arc_lengths[-1] + GRID_PITCH_UM, GRID_PITCH_UM)
        line_um = np.column_stack([np.interp(sample_lengths, arc_lengths, values) for values in vertices_um.T])
        alignment = self.series_model.get_alignment(frame)
        centre_lines = [GRID_PITCH_UM * alignment.warp(tube.line) for tube in alignment.template.shafts.tubes]
        shafts_um = np.vstack(centre_lines or [line_um])
        shaft_distances_um, nearest = KDTree(shafts_um).query(sites_um)
        is_under_line = KDTree(line_um).query(shafts_um[nearest])[0] < PARAMETERS.max_line_distance_um
        return np.asarray((shaft_distances_um < PARAMETERS.max_shaft_distance_um) & is_under_line)


def _compute_site_scores(spine_logits: Array, event_cost: float) -> Array:
    """Return each site's maximum mean logit over a run of keyframes, penalizing the gain and loss that it implies."""
    observed_counts = np.pad(np.isfinite(spine_logits).cumsum(1), ((0, 0), (1, 0)))
    logit_sums = np.pad(np.nancumsum(spine_logits, 1), ((0, 0), (1, 0)))
    scores = np.full(len(spine_logits), MIN_HEAD_LOGIT)
    for start in range(spine_logits.shape[1]):
        run_counts = observed_counts[:, start + 1 :] - observed_counts[:, [start]]
        run_sums = logit_sums[:, start + 1 :] - logit_sums[:, [start]]
        is_gained = observed_counts[:, [start]] > 0
        is_lost = observed_counts[:, start + 1 :] < observed_counts[:, -1:]
        event_counts = is_gained + is_lost.astype(int)
        means = (run_sums - event_cost * event_counts) / np.maximum(run_counts, 1)
        scores = np.maximum(scores, np.where(run_counts > 0, means, -np.inf).max(1))
    return scores
