"""Initial curves for a spine, by matching the training shapes to a mask."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from spinetrace.core.image.grid import MICRON
from spinetrace.core.inference.dynamics import get_pose_sigma_factors
from spinetrace.core.levelset.space import ANGLE, FIRST_MODE, LOG_BRIGHTNESS, LOG_SCALE, POSITION, SHAPE
from spinetrace.core.models.spine.shape_grid import GRID_ORIGIN, GRID_SHAPE, soften_distance
from spinetrace.core.models.spine.state_space import FREE_MODE_SIGMA, SpineStateSpaceModel
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.imaging import build_similarity_affine, warp_affine
from spinetrace.core.numerics.patch import Patch
from spinetrace.core.priors.density import KernelDensity, build_gaussian
from spinetrace.core.priors.shapes import ShapePrior

_ANGLES = np.linspace(-np.pi, np.pi, 36, endpoint=False)
_MIN_PROBABILITY = 0.01  # of a pixel that is matched


class Parameters(NamedTuple):
    """Constants of the template matching."""

    # σ about the best match: y and x (grid pixels), angle (radians), log scale, log brightness.
    pose_sigmas: tuple[float, ...] = (0.15 * MICRON, 0.15 * MICRON, 0.5, 0.2, 0.8)
    max_error_ratio: float = 1.6  # of a class's least squared error to the least of all; worse classes are skipped


PARAMETERS = Parameters()


class InitialCurve(NamedTuple):
    """One shape class, and the state from which its curve evolves.

    Attributes
    ----------
    log_probability : float
        Log of the class's prior probability.
    prior : KernelDensity
        The class's density over states, centred on the matched pose.
    state : (state_size,) ndarray
        The best-matching training shape in that pose.
    """

    log_probability: float
    prior: KernelDensity
    state: Array


def propose_initial_curves(
    model: SpineStateSpaceModel, mask: Patch, head_grid: Array, log_brightness: float
) -> list[InitialCurve]:
    """Match every training shape to `mask` at 36 angles, by least squares.

    Parameters
    ----------
    model : SpineStateSpaceModel
        Supplies the shape space and the training shapes.
    mask : Patch
        float32 probabilities on the working grid.
    head_grid : (2,) ndarray
        Head position (y, x), about which the shapes rotate.
    log_brightness : float
        The initial states' log brightness.

    Returns
    -------
    list of InitialCurve
        One for each class that may fit, best first.
    """
    pose = np.zeros(model.space.state_size)
    pose[POSITION] = head_grid
    pose[LOG_BRIGHTNESS] = log_brightness
    pose_variances = (np.array(PARAMETERS.pose_sigmas) * get_pose_sigma_factors(model.settings)) ** 2
    if model.is_prior_free:
        variances = np.r_[pose_variances, np.full(len(pose) - FIRST_MODE, FREE_MODE_SIGMA**2)]
        return [InitialCurve(0.0, build_gaussian(pose, np.diag(variances)), pose)]
    templates, squared_norms, area_range = _rasterize_templates(model.prior)
    centre = head_grid - (mask.top, mask.left)
    scale = 1.0
    if model.settings.estimate_pose:
        # A mask beyond the range of the training shapes' areas is matched at another scale.
        area = float(mask.values.sum()) + 1
        scale = math.sqrt(area / np.clip(area, *area_range))
    # The rows of the shape grid beyond the mask's radius add nothing to the products.
    radius = np.hypot(*(np.argwhere(mask.values > _MIN_PROBABILITY) - centre).T).max(initial=0) / scale
    shape = min(GRID_ORIGIN[0] + math.ceil(radius) + 2, GRID_SHAPE[0]), GRID_SHAPE[1]
    rotated_masks = [
        warp_affine(mask.values, build_similarity_affine(centre, angle, scale, GRID_ORIGIN), shape, 0.0)
        for angle in _ANGLES
    ]
    mask_rows = np.reshape(rotated_masks, (len(_ANGLES), -1))
    squared_errors = (mask.values**2).sum() / scale**2 - 2 * (mask_rows @ templates[: mask_rows.shape[1]])
    squared_errors += squared_norms
    pose[LOG_SCALE] = math.log(scale)
    matches = []
    for log_probability, density, members in _build_class_densities(model.prior, tuple(pose_variances.tolist())):
        angle_index, member = np.unravel_index(squared_errors[:, members].argmin(), (len(_ANGLES), len(members)))
        squared_error = squared_errors[angle_index, members[member]]
        if squared_error <= PARAMETERS.max_error_ratio * max(squared_errors.min(), 1):
            offset = pose.copy()
            offset[ANGLE] = _ANGLES[angle_index]
            state = offset.copy()
            state[SHAPE] = density.centres[member, SHAPE]
            curve = InitialCurve(log_probability, density._replace(offsets=offset[None]), state)
            matches.append((squared_error, curve))
    return [curve for _, curve in sorted(matches, key=lambda match: match[0])]


@lru_cache(2)
def _rasterize_templates(prior: ShapePrior) -> tuple[Array, Array, Array]:
    """Return each training shape's soft mask on the shape grid as a column, its squared norm, and their range."""
    grid = Patch(-GRID_ORIGIN[0], -GRID_ORIGIN[1], np.empty(GRID_SHAPE, bool))
    states = np.pad(prior.before[prior.representatives], ((0, 0), (FIRST_MODE, 0)))
    distances = [grid.crop_patch(Patch(*prior.space.rasterize_distance(state, 1.0, 1.0)), 9.0) for state in states]
    templates = soften_distance(np.reshape(distances, (len(states), -1)))
    squared_norms = (templates**2).sum(1)
    return templates.T.copy(), squared_norms, np.quantile(squared_norms, [0.1, 0.97])


@lru_cache(2)
def _build_class_densities(
    prior: ShapePrior, pose_variances: tuple[float, ...]
) -> list[tuple[float, KernelDensity, Array]]:
    """Return each class's log probability, its density about the origin, and the indices of its shapes."""
    shapes = prior.before[prior.representatives]
    classes = prior.classes[prior.representatives]
    covariance = np.diag(np.r_[pose_variances, np.full(shapes.shape[1], prior.kernel_size**2)])
    densities = []
    for class_index in np.unique(classes):
        members = np.flatnonzero(classes == class_index)
        centres = np.pad(shapes[members], ((0, 0), (FIRST_MODE, 0)))
        log_weights = np.full((1, len(members)), -np.log(len(members)))
        density = KernelDensity.from_covariance(centres, log_weights, np.zeros((1, len(covariance))), covariance)
        densities.append((math.log(len(members) / len(shapes)), density, members))
    return densities
