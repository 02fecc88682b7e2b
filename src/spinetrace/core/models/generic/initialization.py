"""Initial appearance models and curves for an object or a group, from seeds or masks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from spinetrace.core.inference.dynamics import get_pose_sigma_factors
from spinetrace.core.levelset.group import POSE
from spinetrace.core.levelset.space import ANGLE, FIRST_MODE, LOG_SCALE, POSITION
from spinetrace.core.models.generic.appearance import AppearanceModel, MembershipEvidence, ObservedImage
from spinetrace.core.models.generic.pose_search import (
    PoseCandidate,
    RigidTemplates,
    compute_pose_cost,
    list_pose_candidates,
)
from spinetrace.core.models.generic.state_space import FIXED_BRIGHTNESS_SIGMA, FREE_MODE_SIGMA, GenericStateSpaceModel
from spinetrace.core.numerics.blur import compute_local_mean
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.patch import Patch
from spinetrace.core.priors.density import KernelDensity, build_gaussian


class Parameters(NamedTuple):
    """Constants of the initialization. A template is a training shape that is matched rigidly."""

    template_count: int = 100  # in the fine search
    coarse_template_count: int = 80  # in the coarse search that precedes it
    appearance_template_count: int = 24  # to decide whether the object is bright or dark
    coarse_pose_count: int = 5  # the best poses of the coarse search, near which the fine one searches
    pose_tolerance: float = 0.2  # about those poses, in radians and in log scale
    large_radius_grid: float = 14.0  # above it, the coarse search doubles its stride
    initial_curve_count: int = 4  # best templates that are evolved, besides the best of each class
    max_class_count: int = 12
    max_angle_sigma: float = 0.3  # radians, about the pose that the search found
    seed_radius_fraction: float = 0.2  # of the object's radius: the disc that represents a click
    extreme_percentiles: tuple[int, int] = (20, 80)  # the thresholds for dark and bright
    extreme_blur_fraction: float = 0.04  # of the object's radius: σ of the blur before that thresholding
    contrast_weight: float = 2.0  # of the log contrast-to-noise ratio, against the seeds' cost
    min_variance: float = 0.1  # of membership: an image with less noise scores no higher
    max_inside_seed_cost: float = 1.5  # of a seed that lies on its object
    outside_seed_penalty: float = 0.5  # added for a seed that does not


PARAMETERS = Parameters()


@dataclass(frozen=True)
class InitialPosition:
    """Where one object starts.

    Attributes
    ----------
    position_grid : (2,) ndarray
        Centre (y, x) on the working grid.
    sigma : float
        Uncertainty of that position, in grid pixels.
    signed_distance : Patch or None
        φ of a mask that the curve should match.
    """

    position_grid: Array
    sigma: float
    signed_distance: Patch | None = None


@dataclass(frozen=True)
class InitialCurve:
    """A template in its best pose, from which a curve evolves.

    Attributes
    ----------
    class_index : int
        The template's shape class.
    log_probability : float
        Log prior of that class and that pose.
    prior : KernelDensity
        The class's density over states.
    state : (state_size,) ndarray
        The posed template.
    """

    class_index: int
    log_probability: float
    prior: KernelDensity
    state: Array


def infer_missing_positions(
    model: GenericStateSpaceModel, starts: Sequence[InitialPosition | None]
) -> list[InitialPosition]:
    """Position the unseeded members of a group by the group's mean layout.

    Parameters
    ----------
    model : GenericStateSpaceModel
        Supplies the training shapes.
    starts : sequence of InitialPosition or None
        One for each member. At least one is not None.

    Returns
    -------
    list of InitialPosition
    """
    if all(starts):
        return [start for start in starts if start]
    mean_state = np.r_[np.zeros(FIRST_MODE), model.prior.before.mean(0)]
    mean_positions = np.array([member_state[POSITION] for member_state in model.split_state(mean_state)])
    offsets = [start.position_grid - position for start, position in zip(starts, mean_positions, strict=True) if start]
    mean_offset = np.mean(offsets, axis=0)
    return [
        start or InitialPosition(position + mean_offset, radius)
        for start, position, radius in zip(starts, mean_positions, model.radii, strict=True)
    ]


def estimate_initial_appearances(
    model: GenericStateSpaceModel, windows: Sequence[ObservedImage], starts: Sequence[InitialPosition], frame: int
) -> list[AppearanceModel | None]:
    """Choose among three appearance hypotheses: as sampled at the seeds, bright on dark, and dark on bright.

    Each is refined by template matching. The best has the highest contrast-to-noise ratio, less the seeds' cost.

    Parameters
    ----------
    model : GenericStateSpaceModel
        Supplies the training shapes.
    windows : sequence of ObservedImage
        The image about each member.
    starts : sequence of InitialPosition
        One for each member.
    frame : int
        Index of the frame, which selects the training shapes.

    Returns
    -------
    list of AppearanceModel or None
        None for a member with too few observed pixels.
    """
    members = list(zip(windows, starts, model.radii, strict=True))
    if model.is_prior_free or all(start.signed_distance for start in starts):
        return [
            AppearanceModel.from_image(window, _compute_start_distance(window, start, radius), model.is_prior_free)
            for window, start, radius in members
        ]
    shapes, _ = _sample_templates(model, frame, PARAMETERS.appearance_template_count)
    candidates = [pose for pose in _list_poses(model) if pose.log_scale == 0 or pose.angle == 0]
    mean_state = np.r_[np.zeros(FIRST_MODE), shapes.mean(0)]
    seed_poses = np.array(
        [
            np.r_[start.position_grid, member_state[ANGLE], member_state[LOG_SCALE]]
            for member_state, start in zip(model.split_state(mean_state), starts, strict=True)
        ]
    )
    seed_appearances = _sample_appearances(model, windows, model.apply_poses(mean_state, seed_poses))
    extreme_appearances = [_sample_extreme_appearances(*member) for member in members]
    best_appearances = seed_appearances
    best_score = -np.inf
    appearances: Sequence[AppearanceModel | None]
    for appearances in (seed_appearances, *zip(*extreme_appearances, strict=True)):
        for _ in range(2):
            if not all(appearances):
                break
            evidence = [
                MembershipEvidence.from_image(window, appearance)
                for window, appearance in zip(windows, appearances, strict=True)
                if appearance
            ]
            scores, states = _match_templates(model, evidence, starts, shapes, candidates, is_coarse=True)
            state = states[scores.argmax()]
            appearances = _sample_appearances(model, windows, state)
        else:
            log_precisions = [
                -np.log(appearance.variance + PARAMETERS.min_variance) if appearance else -np.inf
                for appearance in appearances
            ]
            seed_cost = _compute_seed_cost(model, state, starts, [window.image for window in windows])
            score = PARAMETERS.contrast_weight * np.mean(log_precisions) - seed_cost
            if score > best_score:
                best_appearances = list(appearances)
                best_score = score
    return best_appearances


def _sample_appearances(
    model: GenericStateSpaceModel, windows: Sequence[ObservedImage], state: Array
) -> list[AppearanceModel | None]:
    """Return each member's appearance under the curves of `state`."""
    distances = model.compute_signed_distances(state, [window.image for window in windows])
    return [
        AppearanceModel.from_image(window, distance, False) for window, distance in zip(windows, distances, strict=True)
    ]


def _compute_start_distance(window: ObservedImage, start: InitialPosition, radius: float) -> Array:
    """Return φ of the start's mask, or else of a small disc at the seed."""
    image = window.image
    if start.signed_distance:
        return image.crop_patch(start.signed_distance, np.float32(99))
    rows, columns = np.indices(image.values.shape)
    seed_distance = np.hypot(rows + image.top - start.position_grid[0], columns + image.left - start.position_grid[1])
    return np.asarray(seed_distance - PARAMETERS.seed_radius_fraction * radius - 1)


def _sample_extreme_appearances(
    window: ObservedImage, start: InitialPosition, radius: float
) -> list[AppearanceModel | None]:
    """Return two models: with the brightest pixels near the seed as the foreground, and with the darkest."""
    intensities = window.image.values
    disc_distance = _compute_start_distance(window, replace(start, signed_distance=None), radius)
    is_near = (window.observed > 0.5) & (disc_distance < radius)
    if is_near.sum() < 30:
        return [None, None]
    smoothed = compute_local_mean(intensities, window.observed, 1.0 + PARAMETERS.extreme_blur_fraction * radius)
    low, high = np.percentile(smoothed[is_near], PARAMETERS.extreme_percentiles)
    return [
        AppearanceModel(intensities[is_near & is_extreme], intensities[is_near & ~is_extreme], True)
        if 4 < (is_near & is_extreme).sum() < is_near.sum() - 4
        else None
        for is_extreme in (smoothed >= high, smoothed <= low)
    ]


def _compute_seed_cost(
    model: GenericStateSpaceModel, state: Array, starts: Sequence[InitialPosition], boxes: Sequence[Patch]
) -> float:
    """Return the seeds' mean −log likelihood. Users click near an object's centre, or at least on the object."""
    costs = []
    distances = model.compute_signed_distances(state, boxes)
    for member_state, start, distance, box in zip(model.split_state(state), starts, distances, boxes, strict=True):
        cost = ((member_state[POSITION] - start.position_grid) ** 2).sum() / start.sigma**2
        row, column = round(start.position_grid[0]) - box.top, round(start.position_grid[1]) - box.left
        if distance[row, column] < 0.5:
            costs.append(min(cost, PARAMETERS.max_inside_seed_cost))
        else:
            costs.append(cost + PARAMETERS.outside_seed_penalty)
    return float(np.mean(costs))


def _match_templates(
    model: GenericStateSpaceModel,
    evidence: Sequence[MembershipEvidence],
    starts: Sequence[InitialPosition],
    shapes: Array,
    candidates: Sequence[PoseCandidate],
    is_coarse: bool = False,
) -> tuple[Array, Array]:
    """Return the best score and state of each shape. Under a relative pose prior, a group moves as one body."""
    states = np.hstack([np.zeros((len(shapes), FIRST_MODE)), shapes])
    member_states = [np.array(rows) for rows in zip(*map(model.split_state, states), strict=True)]
    data_terms = []
    for member_evidence, start in zip(evidence, starts, strict=True):
        if start.signed_distance:
            member_evidence = MembershipEvidence.from_signed_distance(start.signed_distance)
        data_terms.append(member_evidence.build_data_term())
    member_count = len(member_states)
    scores = np.zeros((len(candidates), len(shapes)))
    poses = np.empty((len(candidates), len(shapes), member_count, 4))
    is_rigid_group = model.settings.coupling == "pose"
    bodies = [slice(None)] if is_rigid_group else [slice(index, index + 1) for index in range(member_count)]
    for body in bodies:
        positions = np.array([start.position_grid for start in starts[body]])
        sigma = float(np.linalg.norm([start.sigma for start in starts[body]])) / len(starts[body])
        stride = 4 if is_coarse and min(model.radii[body]) > PARAMETERS.large_radius_grid else 2
        templates = RigidTemplates(model.member_spaces[body], member_states[body], stride)
        body_scores, poses[:, :, body] = templates.search_poses(data_terms[body], positions, sigma, candidates)
        scores += body_scores
    best_poses = poses[scores.argmax(0), np.arange(len(shapes))]
    best_states = [model.apply_poses(state, pose) for state, pose in zip(states, best_poses, strict=True)]
    return scores.max(0), np.array(best_states)


def propose_initial_curves(
    model: GenericStateSpaceModel,
    evidence: Sequence[MembershipEvidence],
    starts: Sequence[InitialPosition],
    frame: int,
    template_count: int = PARAMETERS.template_count,
) -> list[InitialCurve]:
    """Find the training shapes that fit best under a similarity transform, and the best of each class.

    Parameters
    ----------
    model : GenericStateSpaceModel
        Supplies the training shapes.
    evidence : sequence of MembershipEvidence
        One for each member.
    starts : sequence of InitialPosition
        One for each member.
    frame : int
        Index of the frame, which selects the training shapes.
    template_count : int
        The maximum number of shapes to match.

    Returns
    -------
    list of InitialCurve
        The best is first. With no shape prior there is only a disc at the seed.
    """
    if model.is_prior_free:
        state_size = model.space.state_size
        state = np.r_[starts[0].position_grid, np.zeros(state_size - 2)]
        pose_sigmas = [starts[0].sigma, starts[0].sigma, 0.01, 0.01, FIXED_BRIGHTNESS_SIGMA]
        sigmas = np.r_[pose_sigmas, [FREE_MODE_SIGMA] * (state_size - FIRST_MODE)]
        return [InitialCurve(0, 0.0, build_gaussian(state, np.diag(sigmas**2)), state)]
    shapes, classes = _sample_templates(model, frame, template_count)
    candidates = _shortlist_poses(model, evidence, starts, frame)
    scores, states = _match_templates(model, evidence, starts, shapes, candidates)
    order = np.argsort(-scores)
    _, first_ranks = np.unique(classes[order], return_index=True)
    best_of_classes = order[np.sort(first_ranks)][: PARAMETERS.max_class_count]
    indices = dict.fromkeys([*order[: PARAMETERS.initial_curve_count], *best_of_classes])
    return [_build_initial_curve(model, frame, int(classes[index]), states[index]) for index in indices]


def _build_initial_curve(model: GenericStateSpaceModel, frame: int, class_index: int, state: Array) -> InitialCurve:
    """Return `state` with the density of its class, centred on its pose."""
    shapes, classes = model.prior.get_frame_shapes(frame)
    is_in_class = classes == class_index
    statistics = model.pose_statistics
    centres = np.hstack([np.zeros((is_in_class.sum(), FIRST_MODE)), shapes[is_in_class]])
    offset = np.zeros(len(state))
    offset[POSE] = state[POSE]
    angle_cost = compute_pose_cost(state[ANGLE], statistics.angle_sigma)
    cost = angle_cost + compute_pose_cost(state[LOG_SCALE], statistics.log_scale_sigma)
    angle_scale_sigmas = np.array([min(statistics.angle_sigma, PARAMETERS.max_angle_sigma), statistics.log_scale_sigma])
    if (np.abs(state[[ANGLE, LOG_SCALE]]) < 2 * angle_scale_sigmas).all():  # posed as the training masks were
        offset[[ANGLE, LOG_SCALE]] = 0
        cost = 0.0
    pose_sigmas = np.r_[[3 * max(model.radii)] * 2, angle_scale_sigmas, FIXED_BRIGHTNESS_SIGMA]
    pose_sigmas = pose_sigmas * get_pose_sigma_factors(model.settings)
    covariance = np.diag(np.r_[pose_sigmas, np.full(shapes.shape[1], model.prior.kernel_size)] ** 2)
    log_weights = np.full((1, len(centres)), -np.log(len(centres)))
    prior = KernelDensity.from_covariance(centres, log_weights, offset[None], covariance)
    return InitialCurve(class_index, float(np.log(is_in_class.mean())) - cost, prior, state)


def _sample_templates(model: GenericStateSpaceModel, frame: int, max_count: int) -> tuple[Array, Array]:
    """Return a fixed random subset of the training shapes, and their classes."""
    shapes, classes = model.prior.get_frame_shapes(frame)
    indices = np.sort(np.random.default_rng(0).permutation(len(shapes))[:max_count])
    return shapes[indices], classes[indices]


def _shortlist_poses(
    model: GenericStateSpaceModel, evidence: Sequence[MembershipEvidence], starts: Sequence[InitialPosition], frame: int
) -> list[PoseCandidate]:
    """Return the candidates near the best poses of a coarse search."""
    candidates = _list_poses(model)
    shapes, _ = _sample_templates(model, frame, PARAMETERS.coarse_template_count)
    scores, states = _match_templates(model, evidence, starts, shapes, candidates, is_coarse=True)
    best_states = states[np.argsort(-scores)[: PARAMETERS.coarse_pose_count]]
    shortlist = []
    for candidate in candidates:
        is_near_angle = np.cos(best_states[:, ANGLE] - candidate.angle) > math.cos(PARAMETERS.pose_tolerance)
        is_near_scale = np.abs(best_states[:, LOG_SCALE] - candidate.log_scale) < PARAMETERS.pose_tolerance
        if (is_near_angle & is_near_scale).any():
            shortlist.append(candidate)
    return shortlist


def _list_poses(model: GenericStateSpaceModel) -> list[PoseCandidate]:
    """Return the rotations and scalings that the settings allow."""
    if not model.settings.estimate_pose:
        return [PoseCandidate()]
    return list_pose_candidates(model.pose_statistics.angle_sigma, model.pose_statistics.log_scale_sigma)
