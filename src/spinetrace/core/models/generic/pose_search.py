"""Template matching over position, rotation and scale, which precedes curve evolution."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from spinetrace.core.levelset.chan_vese import ChanVese
from spinetrace.core.levelset.group import POSE
from spinetrace.core.levelset.space import ANGLE, LOG_SCALE, POSITION, ShapeSpace
from spinetrace.core.models.generic.appearance import CLUTTER_SCALE
from spinetrace.core.numerics.blur import blur_batch, blur_image
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.imaging import build_similarity_affine, warp_affine
from spinetrace.core.numerics.patch import Patch


class Parameters(NamedTuple):
    """Constants of the search."""

    search_radius_sigmas: float = 2.2  # in σ of the initial position
    max_step_count: int = 10  # in each direction
    blur_sigma_steps: float = 0.3  # antialiasing, so that no thin structure falls between the samples
    gain_discount: float = 0.025  # the fraction of its gain that a pose loses per unit of cost
    degrees_of_freedom: float = 5.0  # of the prior on angle and scale
    max_cost: float = 9.0  # −log prior, so that no pose is excluded


PARAMETERS = Parameters()


@dataclass(frozen=True)
class PoseCandidate:
    """A rotation and a scaling to try.

    Attributes
    ----------
    angle : float
        In radians.
    log_scale : float
        Natural logarithm of the scale factor.
    cost : float
        −log of their prior.
    """

    angle: float = 0.0
    log_scale: float = 0.0
    cost: float = 0.0


class RigidTemplates:
    """Shapes that move rigidly about the mean of their members' centres.

    Parameters
    ----------
    spaces : sequence of ShapeSpace
        One for each member.
    states : sequence of (template_count, state_size) ndarray
        One for each member.
    stride : int
        Sampling interval, in grid pixels.
    """

    def __init__(self, spaces: Sequence[ShapeSpace], states: Sequence[Array], stride: int = 2) -> None:
        self._stride = stride
        centres = np.mean([member_states[:, POSITION] for member_states in states], axis=0)
        self._states = [member_states.copy() for member_states in states]
        for member_states in self._states:
            member_states[:, POSITION] -= centres
        # For each member: its box, and its soft masks without and with blur, as (pixel_count, template_count).
        self._rasters = []
        for space, member_states in zip(spaces, self._states, strict=True):
            patches = [Patch(*space.rasterize_distance(state, stride, 2.0)) for state in member_states]
            box = Patch.from_bounding_box(patches)
            distances = np.stack([box.crop_patch(patch, np.float32(9)) for patch in patches], 2)
            masks = np.clip(0.5 - distances / stride, 0, 1)
            blurred_masks = blur_batch(masks.reshape(len(masks), -1), len(patches), CLUTTER_SCALE / stride, 1)
            self._rasters.append((box, masks.reshape(-1, len(patches)), blurred_masks.reshape(-1, len(patches))))

    def search_poses(
        self, data_terms: Sequence[ChanVese], positions: Array, sigma: float, candidates: Sequence[PoseCandidate]
    ) -> tuple[Array, Array]:
        """Find each template's best translation under each candidate, by exhaustive search.

        Parameters
        ----------
        data_terms : sequence of ChanVese
            One for each member.
        positions : (member_count, 2) ndarray
            The members' expected positions on the working grid.
        sigma : float
            Uncertainty of those positions, in grid pixels.
        candidates : sequence of PoseCandidate
            The rotations and scalings.

        Returns
        -------
        scores : (candidate_count, template_count) ndarray
            Higher is better.
        poses : (candidate_count, template_count, member_count, 4) ndarray
            y, x, angle and log scale.
        """
        template_count = len(self._states[0])
        member_count = len(data_terms)
        centre = positions.mean(0)
        stride = self._stride
        scores = np.empty((len(candidates), template_count))
        poses = np.empty((len(candidates), template_count, member_count, 4))
        images = [blur_image(term.weighted_image, PARAMETERS.blur_sigma_steps * stride) for term in data_terms]
        powers = [
            0.5 * masks * (masks - np.float32(term.clutter.fraction) * blurred_masks)
            for (_, masks, blurred_masks), term in zip(self._rasters, data_terms, strict=True)
        ]
        for index, candidate in enumerate(candidates):
            step = stride * math.exp(candidate.log_scale)
            radius = min(math.ceil(PARAMETERS.search_radius_sigmas * sigma / step), PARAMETERS.max_step_count)
            step_matrix = build_similarity_affine(np.zeros(2), candidate.angle, step, (0, 0))[:, :2]
            shifts = (np.indices((2 * radius + 1,) * 2).reshape(2, -1).T - radius) @ step_matrix.T
            costs = 0.5 * (shifts**2).sum(1, keepdims=True) / sigma**2 + candidate.cost
            if member_count > 1:
                layouts = np.stack([states[:, POSITION] for states in self._states], 1) @ step_matrix.T / stride
                costs = costs + 0.5 * ((layouts - (positions - centre)) ** 2).sum((1, 2)) / (member_count * sigma**2)
            correlations, energies = np.zeros((2, len(shifts), template_count))
            for (box, masks, _), power, image, term in zip(self._rasters, powers, images, data_terms, strict=True):
                origin = radius - box.top - 0.5 + 0.5 / stride, radius - box.left - 0.5 + 0.5 / stride
                affine = build_similarity_affine(centre - term.corner, candidate.angle, step, origin)
                shape = box.values.shape
                padded_shape = (shape[0] + 2 * radius, shape[1] + 2 * radius)
                image_windows = sliding_window_view(warp_affine(image, affine, padded_shape, 0.0), shape)
                weight_windows = sliding_window_view(warp_affine(term.weights, affine, padded_shape, 0.0), shape)
                correlations += image_windows.reshape(len(shifts), -1) @ masks
                energies += weight_windows.reshape(len(shifts), -1) @ power
            # In a low-noise image the gain far exceeds any prior cost. So a positive gain is scaled by the
            # goodness of fit, and discounted in proportion to the pose's cost.
            goodness = np.clip(correlations / (2 * energies + 1e-9), 0, 1) ** 2
            gains = stride * step * (correlations - energies)
            discounted_gains = gains * goodness * np.exp(-PARAMETERS.gain_discount * costs)
            shift_scores = np.where(gains > 0, discounted_gains, gains) - costs
            scores[index] = shift_scores.max(0)
            best_shifts = shifts[shift_scores.argmax(0)]
            for member_index, states in enumerate(self._states):
                pose = poses[index, :, member_index]
                pose[:] = states[:, POSE]
                pose[:, POSITION] = centre + best_shifts + states[:, POSITION] @ step_matrix.T / stride
                pose[:, [ANGLE, LOG_SCALE]] += candidate.angle, candidate.log_scale
        return scores, poses


def compute_pose_cost(value: float, sigma: float) -> float:
    """Compute a −log prior with Student's t tails: an image may be rotated or scaled far beyond the training masks.

    Parameters
    ----------
    value : float
        An angle in radians, or a log scale.
    sigma : float
        Its standard deviation in the training masks.

    Returns
    -------
    float
    """
    degrees = PARAMETERS.degrees_of_freedom
    return min(degrees * math.log1p((value / sigma) ** 2 / degrees), PARAMETERS.max_cost)


def list_pose_candidates(angle_sigma: float, log_scale_sigma: float) -> list[PoseCandidate]:
    """List a grid of rotations and scalings, with fewer scales at large angles.

    Parameters
    ----------
    angle_sigma, log_scale_sigma : float
        Standard deviations in the training masks. Angles are in radians.

    Returns
    -------
    list of PoseCandidate
    """
    large_angles = np.arange(0.42, np.pi, 0.3)
    candidates = []
    for angle in [0.0, 0.17, -0.17, *large_angles, *-large_angles]:
        for log_scale in (0.0, -0.12, 0.12, -0.3, 0.3, -0.55, 0.55):
            if abs(angle) < 0.3 or abs(log_scale) in (0, 0.3):
                cost = compute_pose_cost(angle, angle_sigma) + compute_pose_cost(log_scale, log_scale_sigma)
                candidates.append(PoseCandidate(angle, log_scale, cost))
    return candidates
