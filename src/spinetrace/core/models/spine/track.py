"""The track of one spine: its energy terms, the evidence of its presence, and its recovery from occlusion."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import override

import numpy as np

from spinetrace.core.detection.site_detections import SiteEstimate
from spinetrace.core.frames.motion import FrameMotion
from spinetrace.core.frames.registered_frame import RegisteredFrame
from spinetrace.core.frames.slab_decomposition import SlabDecomposition
from spinetrace.core.image.grid import MICRON, Grid
from spinetrace.core.image.segmentation import PresenceState
from spinetrace.core.inference.evolution import evolve_curve
from spinetrace.core.inference.filter import FilterStep, ProposalMode, build_branches, prune_proposals
from spinetrace.core.inference.sampler import ShapeClass
from spinetrace.core.inference.smoother import Estimate
from spinetrace.core.levelset.energy import Term
from spinetrace.core.levelset.logit_region import LogitRegion
from spinetrace.core.levelset.position_prior import PositionPrior
from spinetrace.core.levelset.space import ANGLE, FIRST_MODE, LOG_BRIGHTNESS, POSITION
from spinetrace.core.levelset.target import TargetDistance
from spinetrace.core.models.spine import occlusion
from spinetrace.core.models.spine.evidence import SpineEvidence, measure_amplitude, observe_spine
from spinetrace.core.models.spine.initialization import InitialCurve, propose_initial_curves
from spinetrace.core.models.spine.occlusion import Appearance, Checkpoint, PredictionStep
from spinetrace.core.models.spine.rasterization import (
    HEAD_HALF_WIDTH_GRID,
    MIN_OBSERVED_FRACTION,
    SpineRasterizer,
    Visibility,
    compute_observed_fraction,
)
from spinetrace.core.models.spine.region import build_region_term
from spinetrace.core.models.spine.shape_grid import soften_distance
from spinetrace.core.models.spine.state_space import SpineStateSpaceModel
from spinetrace.core.models.spine.track_parameters import PARAMETERS
from spinetrace.core.models.spine.windows import SAME_HEAD_DISTANCE_GRID
from spinetrace.core.numerics.batching import gather
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.patch import Patch
from spinetrace.core.priors.density import KernelDensity
from spinetrace.core.tracking.candidates import CandidateMask
from spinetrace.core.tracking.interval import TrackingInterval
from spinetrace.core.tracking.track import CurveObserver, Observation, Track


class SpineTrack(Track[RegisteredFrame]):
    """Filters one spine over one tracking interval.

    Parameters
    ----------
    interval : TrackingInterval
        The spine, its frames, and its seed or anchor.
    model : SpineStateSpaceModel
        The shape space and the dynamics.
    grid : Grid
        Maps the image's pixels to the working grid.
    registered_frame : RegisteredFrame
        The interval's first frame.
    observer : CurveObserver or None
        Receives the curves as they evolve.

    Attributes
    ----------
    head_grid : (2,) ndarray
        Predicted head position (y, x) in the current frame, on the working grid.
    z_slices, initial_z_slices : float
        Depth of the head in the current frame, and in the first.
    last_matched_frame : RegisteredFrame
        The latest frame into which the track was registered.
    site_estimates : mapping of int to SiteEstimate, or None
        The detector's estimates of the spine's site, by frame. None until requested; empty if it has no site.
    site_estimate : SiteEstimate or None
        That of the current frame, if the track has just entered an imaging session.
    evidence : SpineEvidence
        The outline network's output in the current frame.
    is_displaced : bool
        Whether the head that the network found belongs to another spine.
    other_heads : (n, 3) ndarray
        The predicted heads of the nearby spines: z in slices, then y and x on the working grid.
    """

    def __init__(
        self,
        interval: TrackingInterval,
        model: SpineStateSpaceModel,
        grid: Grid,
        registered_frame: RegisteredFrame,
        observer: CurveObserver | None,
    ) -> None:
        super().__init__({0: interval}, [interval.spine], model, observer)
        start = interval.start
        self.interval = interval
        self.state_space_model = model
        # One random stream per interval, so that no result depends on the order of execution.
        self.rng = np.random.default_rng([model.settings.random_seed, interval.spine, self.frame])
        self.registered_frame = registered_frame
        self.last_matched_frame = registered_frame
        self.head_grid: Array = grid.to_grid(start.position.yx_px)
        self.z_slices = registered_frame.binned.estimate_peak_depth(self.head_grid, start.position.optional_z_slices)
        self.initial_z_slices = self.z_slices
        self.site_estimates: Mapping[int, SiteEstimate] | None = None
        self.site_estimate: SiteEstimate | None = None
        self.evidence: SpineEvidence
        self.is_displaced = False
        self.other_heads: Array = np.empty((0, 3))
        self._rasterizer = SpineRasterizer(interval, model, grid)
        self._drawn_distance = start.initial_mask and grid.compute_signed_distance(start.initial_mask)
        self._terms: list[Term] = []
        self._visibilities: dict[int, Visibility] = {}
        self._regime_probabilities = model.regime_probabilities
        self._amplitude = 0.0
        self._baseline_amplitude = 0.0
        self._log_gain = 0.0  # of the whole frame since the start, as by photobleaching
        self._is_registered = True
        self._is_new_session = True
        self._is_absence_unsettled = False
        self._baseline_appearance: Appearance | None = None
        self._checkpoint: Checkpoint | None = None
        self._modes_before_prediction = self.modes

    @property
    def slab(self) -> SlabDecomposition:
        """The slab of the current frame that contains the head."""
        return self.registered_frame.get_slab(self.z_slices)

    @property
    def conflict_cost(self) -> float:
        """Of two tracks on one head, the one with the higher cost is displaced. Negative if this one cannot be."""
        if self.is_new or self.site_estimate:
            return -1.0
        return math.dist(self.evidence.head_grid, self.head_grid) + 0.5 * MICRON * (1 - self.presence)

    @property
    def is_site_empty(self) -> bool:
        """Whether the detector reports the spine as absent, so that there is no curve to fit."""
        return self.site_estimate is not None and self.site_estimate.presence <= 0.5

    def propagate_state(
        self, frame: int, elapsed_steps: float, motion: FrameMotion, site_estimate: SiteEstimate | None
    ) -> None:
        """Move the posterior into the next frame, and scale its brightness with that of the whole frame.

        Parameters
        ----------
        frame : int
            Index of the next frame.
        elapsed_steps : float
            Time since the current frame, in typical frame intervals.
        motion : FrameMotion
            The tissue's motion from `last_matched_frame` to the next frame.
        site_estimate : SiteEstimate or None
            In a new imaging session, the spine's site. Its position takes precedence over `motion`.
        """
        target_frame = motion.target_frame
        previous_head_grid = self.modes[0].mean[POSITION]
        self._is_new_session = target_frame.binned.series.is_new_session(self.frame, frame)
        self.registered_frame = target_frame
        self.site_estimate = site_estimate if motion.correlation else None
        if self.site_estimate:
            self.z_slices = self.site_estimate.position_grid[0]
            head_grid = self.site_estimate.position_grid[1:]
            self.presence = self.site_estimate.presence
        else:
            self.z_slices = self.z_slices + motion.estimate_local_z_offset(previous_head_grid, self.z_slices)
            head_grid = motion.transform_positions(previous_head_grid)
        state_change = np.zeros(len(self.modes[0].mean))
        state_change[POSITION] = head_grid - previous_head_grid
        state_change[ANGLE] = motion.rotation
        state_change[LOG_BRIGHTNESS] = motion.log_gain
        if motion.correlation:
            self.last_matched_frame = target_frame
        self._is_registered = motion.correlation > 0 or not target_frame.full_decomposition.observed.any()
        self._log_gain += motion.log_gain
        self._modes_before_prediction = self.modes
        self.is_displaced = False
        self.predict_state(frame, elapsed_steps, state_change)
        self.head_grid = self.modes[0].mean[POSITION]

    @override
    async def compute_filter_step(self, user_state: PresenceState | None) -> FilterStep:
        """Run the outline network, check for an occlusion, and filter. An empty site has no curve to fit."""
        if self.is_site_empty:
            return FilterStep(self.modes, 0.0, {}, None)
        await self._run_network()
        if not self.is_new:
            await self._check_occlusion(user_state)
        return await super().compute_filter_step(user_state)

    @override
    def get_energy_terms(self) -> list[Term]:
        """Return the terms that `_run_network` built."""
        return self._terms

    @override
    async def fit_initial_classes(self) -> list[ShapeClass]:
        """Evolve the best-matching training shape of each plausible class."""
        space = self.state_space_model.space
        iteration_count = 2 * self.state_space_model.settings.iterations

        async def fit_class(log_probability: float, prior: KernelDensity, state: Array) -> ShapeClass:
            callback = self.create_state_callback()
            minimum = await evolve_curve(space, self._terms, prior, state, iteration_count, callback, 0.3)
            return ShapeClass(log_probability, prior, minimum)

        return await gather(fit_class(*curve) for curve in self._propose_initial_curves())

    @override
    async def propose_modes(self, terms: Sequence[Term]) -> list[ProposalMode]:
        """Evolve each mode under `terms`, and add a restart if the best curve disagrees with the network's mask."""
        model = self.state_space_model
        dynamics = model.get_dynamics(self.elapsed_steps)
        proposals = await model.particle_filter.find_proposal_modes(
            self.modes, dynamics, self._regime_probabilities, terms, self.create_state_callback()
        )
        if terms is not self._terms or model.is_prior_free or self.evidence.presence_logit < 0:
            return proposals
        if self._is_consistent_with_network(proposals[0][1].state):
            return proposals
        # The data term acts only along the outline, so evolution cannot find a neck that lies elsewhere.
        widest_branch = build_branches(self.modes[0], dynamics, self._regime_probabilities)[-1]
        state = self._propose_initial_curves()[0].state
        state[ANGLE] -= math.tau * round((state[ANGLE] - self.modes[0].mean[ANGLE]) / math.tau)
        restarted = await evolve_curve(model.space, terms, widest_branch.prior, state, model.settings.iterations)
        return prune_proposals([*proposals, (widest_branch, restarted)])

    @override
    def observe_presence(self, step: FilterStep) -> Observation:
        """Return the current frame's evidence of presence, and record the spine's visibility in it."""
        is_in_view = self._is_in_view()
        is_observed = True
        logit = 0.0
        if self.is_new:
            self._baseline_amplitude = self._amplitude
        elif self.site_estimate:
            # The detector can miss a spine that the user clicked, and of which the outline network is confident.
            is_confirmed = (
                self.site_estimate.presence > 0.5 and self.evidence.presence_logit > PARAMETERS.confident_logit
            )
            is_in_view = self.site_estimate.is_in_view or (is_in_view and is_confirmed)
            self._is_absence_unsettled = self.is_site_empty and not is_in_view
        else:
            observed_fraction = compute_observed_fraction(self.slab.observed, self.head_grid, HEAD_HALF_WIDTH_GRID)
            is_observed = observed_fraction >= MIN_OBSERVED_FRACTION
            logit = self._compute_presence_logit() * is_observed
            # In the last slice, an undetected spine may be just beyond the stack.
            binned = self.registered_frame.binned
            is_in_view &= logit > 0 or binned.is_depth_in_range(self.head_grid, self.z_slices, margin=-0.5)
            # The session's later frames cannot settle a loss that the comparison between sessions left open.
            self._is_absence_unsettled &= logit <= 0
            is_in_view &= not self._is_absence_unsettled
        evidence = None if self.is_site_empty else self.evidence
        event = self.site_estimate.event if self.site_estimate else None
        self._visibilities[self.frame] = Visibility(
            self.z_slices, is_in_view, self._is_registered, evidence, event.probability if event else None
        )
        expired_frame = self.frame - 2 * (self.state_space_model.settings.smoothing_lag + 1) * self.frames.step
        self._visibilities.pop(expired_frame, None)
        is_reliable = is_in_view and is_observed and not self.is_displaced
        site_presence = self.site_estimate.presence if self.site_estimate else None
        return Observation(logit * is_in_view, 0.0, is_reliable, site_presence)

    @override
    def create_candidates(
        self, frame: int, registered_frame: RegisteredFrame, estimate: Estimate
    ) -> Iterator[tuple[TrackingInterval, CandidateMask]]:
        """Yield the interval and the spine's candidate mask in `frame`."""
        visibility = self._visibilities[frame]
        yield self.interval, self._rasterizer.create_candidate(frame, registered_frame, visibility, estimate)

    @override
    def accept_step(self, step: FilterStep) -> None:
        """Adopt `step`, and update the moving averages of amplitude, regime probabilities and depth."""
        super().accept_step(step)
        baseline = self._baseline_amplitude
        amplitude = min(self._amplitude / math.exp(self._log_gain), PARAMETERS.max_amplitude_ratio * baseline)
        self._baseline_amplitude += PARAMETERS.baseline_update_rate * (amplitude - baseline)
        if step.regime_probabilities:
            regimes = range(len(self._regime_probabilities))
            target = np.array([step.regime_probabilities.get(regime, 0) for regime in regimes])
            target += PARAMETERS.regime_prior_weight * (self.state_space_model.regime_probabilities - target)
            updated = target + (1 - PARAMETERS.regime_update_rate) * (self._regime_probabilities - target)
            self._regime_probabilities = updated.tolist()
        if not self.site_estimate:
            peak_z_slices = self.registered_frame.binned.estimate_peak_depth(
                self.modes[0].mean[POSITION], self.z_slices
            )
            self.z_slices += PARAMETERS.depth_update_rate * (peak_z_slices - self.z_slices)
        self._visibilities[self.frame] = self._visibilities[self.frame]._replace(z_slices=self.z_slices)
        if self._is_new_session:
            self._baseline_appearance = self._measure_appearance(self.modes[0].mean, self.evidence)

    async def _run_network(self) -> None:
        """Run the outline network on the current frame, and set `evidence` and the energy terms."""
        if self.is_new:  # a click can be off the head's centre
            self.head_grid = (await self._observe_spine(self.head_grid, [7])).head_grid
        # Within a session the symmetry changes with each frame, so that the filter averages out their errors.
        symmetries = range(PARAMETERS.first_symmetry_count) if self._is_new_session else [self.frame]
        self.evidence = await self._observe_spine(self.head_grid, symmetries)
        is_same_head = math.dist(self.evidence.head_grid, self.head_grid) < SAME_HEAD_DISTANCE_GRID
        self._amplitude = measure_amplitude(self.slab, self.evidence.head_grid if is_same_head else self.head_grid)
        expected_amplitude = math.exp(self._log_gain) * self._baseline_amplitude
        if not self._is_new_session and self._amplitude < PARAMETERS.search_fraction * expected_amplitude:
            await self._search_retracted_head(expected_amplitude)
        self._terms = self._build_terms()

    async def _observe_spine(self, prompt_grid: Array, symmetries: Sequence[int]) -> SpineEvidence:
        """Run the outline network at `prompt_grid`, in the current frame and at the current depth."""
        segmenter = self.state_space_model.segmenter
        return await observe_spine(
            segmenter, self.registered_frame, prompt_grid, self.z_slices, self.other_heads, symmetries
        )

    def _is_consistent_with_network(self, state: Array) -> bool:
        """Return whether the curve of `state` is on the network's head, and fits nearly as well as its mask."""
        if not math.dist(state[POSITION], self.evidence.head_grid) < SAME_HEAD_DISTANCE_GRID:
            return False
        curve_dice = self.evidence.compute_expected_dice(self.state_space_model.rasterize_soft_mask(state))
        if curve_dice > PARAMETERS.restart_dice_ratio:
            return True
        logits = self.evidence.logits
        network_mask = Patch(logits.top, logits.left, (logits.values > 0).astype(np.float32))
        return curve_dice > PARAMETERS.restart_dice_ratio * self.evidence.compute_expected_dice(network_mask)

    async def _search_retracted_head(self, expected_amplitude: float) -> None:
        """Prompt the network at the brightest point inside the predicted curve, in case the head has retracted."""
        mask = self.state_space_model.rasterize_soft_mask(self.modes[0].mean)
        slab = self.slab
        scores = mask.values * (mask.crop_image(slab.smoothed_signal) - 2 * mask.crop_image(slab.shafts.intensity))
        prompt_grid = np.add(np.unravel_index(scores.argmax(), scores.shape), (mask.top, mask.left), dtype=float)
        neighbour_distance = np.hypot(*(self.other_heads[:, 1:] - prompt_grid).T).min(initial=np.inf)
        amplitude = measure_amplitude(slab, prompt_grid)
        min_amplitude = max(PARAMETERS.search_fraction * expected_amplitude, 1.5 * self._amplitude)
        if neighbour_distance > 2 * SAME_HEAD_DISTANCE_GRID and amplitude > min_amplitude:
            evidence = await self._observe_spine(prompt_grid, [self.frame])
            if evidence.presence_logit > PARAMETERS.confident_logit:
                self.evidence = evidence
                self._amplitude = amplitude

    def _build_terms(self) -> list[Term]:
        """Return the energy terms of the current frame, all but the shape prior."""
        model = self.state_space_model
        pose_means = np.zeros(FIRST_MODE)
        pose_precisions = np.zeros(FIRST_MODE)
        pose_means[LOG_BRIGHTNESS] = math.log(self._amplitude / PARAMETERS.peak_fraction)
        if self.site_estimate:
            pose_means[POSITION] = self.site_estimate.position_grid[1:]
            pose_precisions[POSITION] = PARAMETERS.site_sigma_grid**-2
        data_term: Term
        if model.is_prior_free:
            state = self._propose_initial_curves()[0].state if self.is_new else self.modes[0].mean
            heads_grid = self.other_heads[:, 1:]
            neighbours_grid = heads_grid[np.hypot(*(heads_grid - self.head_grid).T) > SAME_HEAD_DISTANCE_GRID]
            predicted_intensity = model.predict_intensity(state)
            data_term = build_region_term(self.slab, predicted_intensity, self.head_grid, neighbours_grid, model.optics)
        else:
            data_term = LogitRegion.from_logits(self.evidence.logits, PARAMETERS.data_weight)
            pose_precisions[LOG_BRIGHTNESS] = PARAMETERS.log_brightness_sigma**-2
        terms = [data_term, *model.fixed_terms, PositionPrior(pose_means, pose_precisions)]
        if self.is_new and self._drawn_distance:
            weight = PARAMETERS.anchor_weight if self.interval.is_anchored else PARAMETERS.seed_mask_weight
            terms.append(TargetDistance.from_outline(self._drawn_distance, PARAMETERS.target_sigma_grid, weight))
        return terms

    def _propose_initial_curves(self) -> list[InitialCurve]:
        """Match the training shapes to the network's mask, or to the user's where that takes precedence."""
        mask = self.evidence.probabilities
        prefers_drawn_mask = self.interval.is_anchored or self.state_space_model.is_prior_free
        if self.is_new and self._drawn_distance and prefers_drawn_mask:
            mask = replace(self._drawn_distance, values=soften_distance(self._drawn_distance.values))
        log_brightness = math.log(self._amplitude / PARAMETERS.peak_fraction)
        return propose_initial_curves(self.state_space_model, mask, self.evidence.head_grid, log_brightness)

    def _is_in_view(self) -> bool:
        """Return whether the current frame is registered, is sharp, and covers the head's depth."""
        is_sharp = self._is_registered and self.registered_frame.excess_blur_sigma < PARAMETERS.max_excess_blur_grid
        return is_sharp and self.registered_frame.binned.is_depth_in_range(self.head_grid, self.z_slices, margin=0.5)

    def _compute_presence_logit(self) -> float:
        """Combine the network's logit with the fall in fluorescence, without which a faint spine is never lost."""
        amplitude_ratio = self._amplitude / (math.exp(self._log_gain) * self._baseline_amplitude)
        amplitude_logit = PARAMETERS.amplitude_slope * math.log(amplitude_ratio / PARAMETERS.loss_amplitude_fraction)
        limit = PARAMETERS.max_network_logit
        network_logit = -limit if self.is_displaced else min(max(self.evidence.presence_logit, -limit), limit)
        return amplitude_logit + PARAMETERS.network_slope * network_logit

    def _measure_appearance(self, state: Array, evidence: SpineEvidence) -> Appearance:
        """Return the area of `evidence`'s mask, and the mean intensity inside the curve of `state`."""
        mask = self.state_space_model.rasterize_soft_mask(state)
        slab = self.slab
        mean_intensity = max(mask.compute_dot_product(slab.signal), 0) / (mask.compute_dot_product(slab.observed) + 1)
        intensity = mean_intensity + 0.3 * math.sqrt(slab.noise.dark_variance)
        return Appearance(math.log(evidence.area_grid + 1), math.log(intensity + 1e-20) - self._log_gain)

    async def _check_occlusion(self, user_state: PresenceState | None) -> None:
        """Start, continue or end a run of deviant frames. If the spine has recovered, filter the run without data."""
        model = self.state_space_model
        max_frame_count = min(occlusion.PARAMETERS.max_frame_count, model.settings.smoothing_lag)
        baseline = self._baseline_appearance
        if not (model.settings.occlusion and model.is_temporal and max_frame_count and baseline):
            return
        if self._is_new_session or user_state is not None or not self._is_in_view():
            self._checkpoint = None
            return
        step = PredictionStep(self.frame, self.elapsed_steps, self._predicted_state_change)
        appearance = self._measure_appearance(self.modes[0].mean, self.evidence)
        deviation = appearance.compute_deviation(baseline)
        checkpoint = self._checkpoint
        if checkpoint and not checkpoint.is_superseded(deviation):
            checkpoint.prediction_steps.append(step)
            if await self._attempt_recovery(checkpoint):
                appearance = self._measure_appearance(self.modes[0].mean, self.evidence)
            elif len(checkpoint.prediction_steps) <= max_frame_count:
                return
            self._checkpoint = None
            self._baseline_appearance = appearance
        elif deviation > 1 and self.presence > 0.5:
            self._checkpoint = Checkpoint(
                self._modes_before_prediction, self.presence, self._baseline_amplitude, baseline, deviation, [step]
            )
        else:
            self._checkpoint = None
            self._baseline_appearance = Appearance(*np.mean([baseline, appearance], axis=0).tolist())

    async def _attempt_recovery(self, checkpoint: Checkpoint) -> bool:
        """Roll back to `checkpoint` if the spine has its baseline appearance there. Return whether it has."""
        state = checkpoint.predict_state()
        evidence = self.evidence
        if math.dist(state[POSITION], self.head_grid) > 1:
            evidence = await self._observe_spine(state[POSITION], [self.frame])
        if not checkpoint.check_recovery(self._measure_appearance(state, evidence)):
            return False
        await self._replay_without_data(checkpoint)
        self.head_grid = state[POSITION]
        self.evidence = evidence
        self._amplitude = measure_amplitude(self.slab, evidence.head_grid)
        self._terms = self._build_terms()
        return True

    async def _replay_without_data(self, checkpoint: Checkpoint) -> None:
        """Restore `checkpoint`, and advance to the current frame by the dynamics alone."""
        *occluded_steps, current_step = checkpoint.prediction_steps
        self.smoother.discard_latest(len(occluded_steps))
        self.modes = checkpoint.modes
        self.presence = checkpoint.presence
        self._baseline_amplitude = checkpoint.amplitude
        for step in occluded_steps:
            self.shift_modes(*step)
            await self.skip_frame(self.state_space_model.fixed_terms)
            self._visibilities[step.frame] = self._visibilities[step.frame]._replace(is_occluded=checkpoint.is_severe)
        self.shift_modes(*current_step)
