"""Estimates the head position and the orientation of a spine's mask, by template matching."""

import math
from dataclasses import dataclass

import numpy as np

from spinetrace.core.models.spine.shape_grid import GRID_SHAPE, compute_shape_to_mask_affine, soften_distance
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.distance import compute_signed_distance, find_deepest_point
from spinetrace.core.numerics.imaging import warp_affine
from spinetrace.core.priors.shapes import ShapePrior

_ANGLES = np.linspace(0, 2 * np.pi, 48, endpoint=False).tolist()
_MIN_ANGLE_COSINE = 0.7  # about 45°


@dataclass(frozen=True)
class Pose:
    """One alignment of a mask to the shape grid.

    Attributes
    ----------
    head : (2,) ndarray
        The (y, x) of the head, in the mask's pixels.
    angle : float
        In radians.
    class_name : str
        Of the most similar shape of the prior.
    squared_error : float
        Between the soft mask and that shape, summed over grid pixels.
    """

    head: Array
    angle: float
    class_name: str
    squared_error: float


class Aligner:
    """Matches masks to the shapes of a prior.

    Parameters
    ----------
    prior : ShapePrior
        For spines. The first shape of each training sequence is a template.
    """

    def __init__(self, prior: ShapePrior) -> None:
        distances = np.stack([prior.space.compute_distance(shape) for shape in prior.before[prior.representatives]])
        self._templates = soften_distance(distances.reshape(len(distances), -1))
        self._squared_norms = (self._templates**2).sum(1)
        self._class_names = [prior.class_names[index] for index in prior.classes[prior.representatives]]

    def score_poses(self, mask: Array, zoom: float) -> list[Pose]:
        """Compare a mask with every template, at 48 angles about each candidate head.

        Parameters
        ----------
        mask : (height, width) bool ndarray
        zoom : float
            Grid pixels per mask pixel.

        Returns
        -------
        list of Pose
            One for each head and angle, with its best template.
        """
        margin = math.ceil(1 / zoom)
        distance = compute_signed_distance(np.pad(mask, margin))
        soft_mask = soften_distance(distance * np.float32(zoom))
        candidates = [(head, angle) for head in _find_candidate_heads(distance) for angle in _ANGLES]
        warped_masks = np.empty((len(candidates), self._templates.shape[1]), np.float32)
        for warped, (head, angle) in zip(warped_masks, candidates, strict=True):
            warped[:] = warp_affine(
                soft_mask, compute_shape_to_mask_affine(head, angle, 1 / zoom, 1), GRID_SHAPE, 0.0
            ).ravel()
        # The mask's norm is taken before warping, so that pixels outside the grid count as errors.
        squared_errors = (soft_mask**2).sum() * zoom**2 - 2 * warped_masks @ self._templates.T + self._squared_norms
        best_templates = squared_errors.argmin(1)
        return [
            Pose(head - margin, angle, self._class_names[template], float(errors[template]))
            for (head, angle), template, errors in zip(candidates, best_templates, squared_errors, strict=True)
        ]


def select_best_pose(poses: list[Pose], expected_angle: float | None = None) -> Pose:
    """Return the pose of least squared error.

    Parameters
    ----------
    poses : list of Pose
        The result of `Aligner.score_poses`.
    expected_angle : float, optional
        In radians. If it is given, only poses within about 45° of it are considered.
    """
    if expected_angle is not None:
        poses = [pose for pose in poses if np.cos(pose.angle - expected_angle) > _MIN_ANGLE_COSINE]
    return min(poses, key=lambda pose: pose.squared_error)


def _find_candidate_heads(distance: Array) -> list[Array]:
    """Return the deepest point, and the deepest that is far from it, since a base can be thicker than a head."""
    deepest = find_deepest_point(distance)
    rows, columns = np.indices(distance.shape)
    is_far = np.hypot(rows - deepest[0], columns - deepest[1]) > -2.5 * distance.min()
    far_distance = np.where(is_far, distance, 0)
    return [deepest, find_deepest_point(far_distance)] if far_distance.min() < 0 else [deepest]
