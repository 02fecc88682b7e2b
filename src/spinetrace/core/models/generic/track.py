"""The track of one generic object or one coupled group: its appearance, its occlusions and its proposals."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, override

import numpy as np

from spinetrace.core.image.grid import Grid
from spinetrace.core.inference.evolution import Minimum, evolve_curve
from spinetrace.core.inference.filter import FilterStep, ProposalMode, build_branches, prune_proposals
from spinetrace.core.inference.sampler import ShapeClass
from spinetrace.core.inference.smoother import Estimate
from spinetrace.core.levelset.energy import Term
from spinetrace.core.levelset.position_prior import PositionPrior
from spinetrace.core.levelset.space import LOG_SCALE, POSITION
from spinetrace.core.levelset.target import TargetDistance
from spinetrace.core.models.generic.appearance import AppearanceModel, MembershipEvidence, ObservedImage
from spinetrace.core.models.generic.initialization import (
    InitialPosition,
    estimate_initial_appearances,
    infer_missing_positions,
    propose_initial_curves,
)
from spinetrace.core.models.generic.pose_search import PoseCandidate, RigidTemplates
from spinetrace.core.models.generic.rasterization import create_candidate
from spinetrace.core.models.generic.state_space import GenericStateSpaceModel
from spinetrace.core.numerics.batching import run_task
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.patch import Patch
from spinetrace.core.priors.density import KernelDensity
from spinetrace.core.tracking.candidates import CandidateMask
from spinetrace.core.tracking.interval import TrackingInterval
from spinetrace.core.tracking.track import MAX_SMOOTHER_FRAME_COUNT, CurveObserver, Observation, Track

_UNINFORMATIVE_APPEARANCE = AppearanceModel(np.array([0.0, 1.0]), np.array([0.0, 0.999]), True)


class Parameters(NamedTuple):
    """Constants of the track. `_grid` means grid pixels."""

    min_contrast: float = 0.22  # as a fraction of the expected contrast, at which the presence logit is 0
    presence_slope: float = 100.0  # presence logit per unit of contrast
    convergence_tolerance: float = 0.25  # of `evolve_curve`: a sharp edge's energy is less quadratic than a spine's
    position_sigma_fraction: float = 0.4  # of the object's radius: σ of the position when a track is reinitialized
    initial_log_scale: float = 0.3  # enlarges the first window, while the size is unknown
    appearance_template_count: int = 30  # for a first curve that serves only to sample the intensities
    target_weight: float = 1.0  # per grid pixel², of the term that draws the curve to a given mask
    target_sigma_grid: float = 3.0  # of the band about that mask's outline in which φ is known


PARAMETERS = Parameters()


@dataclass(frozen=True)
class _Fit:
    """A converged curve under one prior and one occlusion hypothesis."""

    minimum: Minimum
    terms: list[Term]
    occlusion_cost: float


class GenericTrack(Track[ObservedImage]):
    """Filters one object, or all the members of a coupled group.

    Parameters
    ----------
    intervals : mapping of int to TrackingInterval
        By member index, the members for which segmentations are produced.
    object_numbers : sequence of int
        Of all the members.
    starts : sequence of InitialPosition or None
        One for each member. None if it has no seed.
    model : GenericStateSpaceModel
        The shape space and the dynamics.
    grid : Grid
        Maps the image's pixels to the working grid.
    observer : CurveObserver or None
        Receives the curves as they evolve.
    """

    def __init__(
        self,
        intervals: Mapping[int, TrackingInterval],
        object_numbers: Sequence[int],
        starts: Sequence[InitialPosition | None],
        model: GenericStateSpaceModel,
        grid: Grid,
        observer: CurveObserver | None,
    ) -> None:
        super().__init__(intervals, object_numbers, model, observer)
        self.state_space_model = model
        self._grid = grid
        self._starts = infer_missing_positions(model, starts)
        self._appearances: list[AppearanceModel | None] = [None] * len(object_numbers)
        self._appearances_by_frame: dict[int, list[AppearanceModel]] = {}
        self._intensity_statistics: tuple[float, float] | None = None  # the last frame's mean and σ
        self._contrast: float | None = None
        self._windows: list[ObservedImage] = []
        self._evidence: list[MembershipEvidence] = []
        self._constraint_terms: list[list[Term]] = []
        self._needs_initialization = True
        self._best_fit: _Fit

    def set_observation(self, frame_image: ObservedImage, fixed_distances: Sequence[Patch | None]) -> None:
        """Prepare the windows, appearance models and constraints of the current frame.

        Parameters
        ----------
        frame_image : ObservedImage
            The frame, with the pixels of other objects marked as missing.
        fixed_distances : sequence of Patch or None
            For each member, φ of its mask in this frame if that is already fixed.
        """
        model = self.state_space_model
        self._needs_initialization = self.is_new or model.settings.method == "static" or not any(self._appearances)
        if self.modes:
            self._starts = [
                InitialPosition(member_state[POSITION], PARAMETERS.position_sigma_fraction * radius)
                for member_state, radius in zip(model.split_state(self.modes[0].mean), model.radii, strict=True)
            ]
        self._starts = [
            replace(start, signed_distance=start.signed_distance or fixed_distance)
            for start, fixed_distance in zip(self._starts, fixed_distances, strict=True)
        ]
        log_scale = PARAMETERS.initial_log_scale if self.is_new else self.modes[0].mean[LOG_SCALE]
        self._windows = [
            frame_image.crop_window(model.get_window(index, start.position_grid, log_scale))
            for index, start in enumerate(self._starts)
        ]
        self._predict_appearances(frame_image)
        self._constraint_terms = [self._build_constraint_terms(start) for start in self._starts]
        self._evidence = [
            MembershipEvidence.from_image(window, appearance or _UNINFORMATIVE_APPEARANCE)
            for window, appearance in zip(self._windows, self._appearances, strict=True)
        ]
        self.rng = np.random.default_rng([model.settings.random_seed, self.object_numbers[0], self.frame])

    @property
    @override
    def needs_initialization(self) -> bool:
        """Whether the current frame is segmented without the previous posterior."""
        return self._needs_initialization

    @override
    def get_energy_terms(self) -> list[Term]:
        """Return no common terms: each proposal has its own, for its occlusion hypothesis."""
        return []

    @override
    def observe_presence(self, step: FilterStep) -> Observation:
        """Return the evidence of presence from the contrast, and record the current appearance models."""
        self._appearances_by_frame[self.frame] = [
            appearance or _UNINFORMATIVE_APPEARANCE for appearance in self._appearances
        ]
        self._appearances_by_frame.pop(self.frame - MAX_SMOOTHER_FRAME_COUNT * self.frames.step, None)
        relative_residual = 0.5
        logit: float = 0
        if self._contrast is not None:
            relative_residual = float(np.clip(1 - (self._measure_contrast(self._best_fit) or 0), 0, 1))
            logit = PARAMETERS.presence_slope * (self._contrast - PARAMETERS.min_contrast)
        # With no shape prior, absence cannot be detected.
        return Observation(None if self.state_space_model.is_prior_free else logit, relative_residual)

    @override
    def create_candidates(
        self, frame: int, frame_image: ObservedImage, estimate: Estimate
    ) -> Iterator[tuple[TrackingInterval, CandidateMask]]:
        """Yield each tracked member's interval and candidate mask in `frame`."""
        model = self.state_space_model
        for index, interval in self.intervals.items():
            appearance = self._appearances_by_frame[frame][index]
            yield interval, create_candidate(model, self._grid, index, frame, frame_image, appearance, estimate)

    @override
    async def fit_initial_classes(self) -> list[ShapeClass]:
        """Learn the appearance from a first curve, then evolve the best templates and keep the best of each class."""
        model = self.state_space_model
        for _ in range(3 if model.is_prior_free else 1):
            template_count = PARAMETERS.appearance_template_count
            curve = propose_initial_curves(model, self._evidence, self._starts, self.frame, template_count)[0]
            self._update_appearances(self._fit_curve(curve.prior, curve.state))
        best_by_class: dict[int, tuple[ShapeClass, _Fit]] = {}
        for curve in propose_initial_curves(model, self._evidence, self._starts, self.frame):
            fit = self._fit_curve(curve.prior, curve.state)
            shape_class = ShapeClass(curve.log_probability - fit.occlusion_cost, curve.prior, fit.minimum, fit.terms)
            # With a single class, every curve is kept.
            key = curve.class_index if len(model.prior.class_names) > 1 else len(best_by_class)
            if key not in best_by_class or shape_class.log_posterior > best_by_class[key][0].log_posterior:
                best_by_class[key] = shape_class, fit
        _, self._best_fit = max(best_by_class.values(), key=lambda entry: entry[0].log_posterior)
        return [shape_class for shape_class, _ in best_by_class.values()]

    @override
    async def propose_modes(self, terms: Sequence[Term]) -> list[ProposalMode]:
        """Update the appearance from the heaviest mode, then evolve each mode under each regime. `terms` is empty."""
        model = self.state_space_model
        dynamics = model.get_dynamics(self.previous_frame, self.frame, self.elapsed_steps)
        branches = [
            branch for mode in self.modes for branch in build_branches(mode, dynamics, model.regime_probabilities)
        ]
        if model.is_prior_free:
            states = [branch.parent.mean for branch in branches]
        else:
            states = [
                self._translate_to_best_match(branch.expected_state, branch.prior.covariance[0, 0] ** 0.5)
                for branch in branches
            ]
        first_branches = branches[: len(model.regime_probabilities)]
        fits = [self._fit_curve(branch.prior, state) for branch, state in zip(first_branches, states, strict=False)]
        self._update_appearances(max(fits, key=lambda fit: fit.minimum.log_evidence - fit.occlusion_cost))
        fits = [self._fit_curve(branch.prior, state) for branch, state in zip(branches, states, strict=True)]
        proposals = []
        for branch, fit in zip(branches, fits, strict=True):
            log_probability = branch.log_probability - fit.occlusion_cost
            proposals.append((branch._replace(log_probability=log_probability, extra_terms=fit.terms), fit.minimum))
        pruned_proposals = prune_proposals(proposals)
        self._best_fit = next(fit for fit in fits if fit.minimum is pruned_proposals[0][1])
        return pruned_proposals

    def _predict_appearances(self, frame_image: ObservedImage) -> None:
        """Rescale the appearance models for a change of illumination, or initialize them if any is missing."""
        intensities = frame_image.image.values[frame_image.observed > 0]
        gain = 1.0
        offset = 0.0
        if intensities.size and intensities.std() > 0:
            mean = float(intensities.mean())
            sigma = float(intensities.std())
            previous_mean, previous_sigma = self._intensity_statistics or (mean, sigma)
            self._intensity_statistics = mean, sigma
            gain = sigma / previous_sigma
            offset = mean - gain * previous_mean
        if all(self._appearances):
            self._appearances = [
                appearance and appearance.rescale_intensities(gain, offset) for appearance in self._appearances
            ]
        else:
            model = self.state_space_model
            self._appearances = estimate_initial_appearances(model, self._windows, self._starts, self.frame)

    def _build_constraint_terms(self, start: InitialPosition) -> list[Term]:
        """Return the terms that hold one member near its initial position and mask."""
        terms: list[Term] = []
        if self._needs_initialization:
            terms.append(PositionPrior(start.position_grid, np.full(2, start.sigma**-2.0)))
        if distance := start.signed_distance:
            terms.append(TargetDistance.from_outline(distance, PARAMETERS.target_sigma_grid, PARAMETERS.target_weight))
        return terms

    def _translate_to_best_match(self, state: Array, sigma: float) -> Array:
        """Return `state` after a rigid search over translations, whose prior has `sigma` grid pixels."""
        model = self.state_space_model
        member_states = model.split_state(state)
        templates = RigidTemplates(model.member_spaces, [member_state[None] for member_state in member_states])
        positions = np.array([member_state[POSITION] for member_state in member_states])
        data_terms = [evidence.build_data_term() for evidence in self._evidence]
        _, poses = templates.search_poses(data_terms, positions, sigma, [PoseCandidate()])
        return model.apply_poses(state, poses[0, 0])

    def _fit_curve(self, prior: KernelDensity, initial_state: Array) -> _Fit:
        """Evolve without occlusion, and with the occlusion that `initial_state` implies. Return the better fit."""
        model = self.state_space_model
        no_occlusions = [np.zeros(evidence.weights.shape, bool) for evidence in self._evidence]
        unoccluded_fit = self._evolve_curve(prior, initial_state, no_occlusions)
        if not model.settings.occlusion or model.is_prior_free:
            return unoccluded_fit
        fit = None
        state = initial_state
        occlusions = self._find_occlusions(state)
        for _ in range(2):
            if any(occluded.any() for occluded in occlusions):
                fit = self._evolve_curve(prior, state, occlusions)
                state = fit.minimum.state
                occlusions = self._find_occlusions(state)
        if fit and fit.minimum.log_evidence - fit.occlusion_cost > unoccluded_fit.minimum.log_evidence:
            return fit
        return unoccluded_fit

    def _evolve_curve(self, prior: KernelDensity, initial_state: Array, occlusions: list[Array]) -> _Fit:
        """Minimize the energy, ignoring each member's pixels in `occlusions`."""
        model = self.state_space_model
        member_terms = [
            [evidence.build_data_term(occluded), *constraints]
            for evidence, occluded, constraints in zip(self._evidence, occlusions, self._constraint_terms, strict=True)
        ]
        terms = model.combine_energy_terms(member_terms)
        callback = self.create_state_callback()
        tolerance = PARAMETERS.convergence_tolerance
        minimum = run_task(
            evolve_curve(model.space, terms, prior, initial_state, model.iteration_count, callback, tolerance)
        )
        members = zip(self._evidence, self._compute_distances(minimum.state), occlusions, strict=True)
        cost = sum(evidence.compute_occlusion_cost(distance, occluded) for evidence, distance, occluded in members)
        return _Fit(minimum, terms, cost)

    def _find_occlusions(self, state: Array) -> list[Array]:
        """Return each member's occluded pixels under the curves of `state`."""
        members = zip(self._evidence, self._compute_distances(state), strict=True)
        return [evidence.find_occluded_region(distance) for evidence, distance in members]

    def _compute_distances(self, state: Array) -> list[Array]:
        """Return each member's φ on its window."""
        return self.state_space_model.compute_signed_distances(state, [window.image for window in self._windows])

    def _update_appearances(self, fit: _Fit) -> None:
        """Resample each member's intensities under `fit`, excluding the pixels of the other members."""
        model = self.state_space_model
        state = fit.minimum.state
        distances = self._compute_distances(state)
        self._contrast = self._measure_contrast(fit)
        occlusions = self._find_occlusions(state)
        is_visible = self.is_new or (self._contrast or 0) > PARAMETERS.min_contrast
        uses_memory = model.settings.intensity_memory and not self.is_new
        for index, (window, previous) in enumerate(zip(self._windows, self._appearances, strict=True)):
            all_distances = model.compute_signed_distances(state, [window.image] * len(distances))
            is_occupied = np.min(all_distances, axis=0) < np.minimum(distances[index], 0)
            masked_window = ObservedImage(window.image, window.observed * ~is_occupied)
            weights = masked_window.observed * ~occlusions[index]
            current = AppearanceModel.from_image(masked_window, distances[index], model.is_prior_free, weights)
            if current and previous and is_visible:
                self._appearances[index] = current.merge_samples(previous) if uses_memory else current
            appearance = self._appearances[index] or _UNINFORMATIVE_APPEARANCE
            self._evidence[index] = MembershipEvidence.from_image(masked_window, appearance)

    def _measure_contrast(self, fit: _Fit) -> float | None:
        """Return the mean membership inside the curves minus that around them: 1 as expected, None if unobserved."""
        members = zip(self._evidence, self._compute_distances(fit.minimum.state), strict=True)
        observed_values = [
            (evidence.membership.values[evidence.weights > 0], distance[evidence.weights > 0])
            for evidence, distance in members
        ]
        membership, distance = (np.concatenate(arrays) for arrays in zip(*observed_values, strict=True))
        foreground = membership[distance < 0]
        background = membership[(distance > 0) & (distance < 7)]
        if min(len(foreground), len(background)) > 3 and any(self._appearances):
            return float(foreground.mean() - background.mean())
        return None
