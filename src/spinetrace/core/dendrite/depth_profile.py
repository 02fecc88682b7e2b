"""The depth of a shaft along its centre line."""

import numpy as np
from scipy import ndimage

from spinetrace.core.image.grid import MICRON
from spinetrace.core.numerics.compiled import Array, jit_nogil

_COST_PER_UM = 3.0  # of a change in depth, in units of the shaft's peak: more than a crossing dendrite can gain
_SMOOTHING_SIGMA = 1.5 * MICRON  # along the shaft: averages out the spines above and below it
_CENTROID_RADIUS_UM = 1.6  # the intensity centroid within this distance of the path gives the sub-slice depth


def estimate_depth_profile(intensity: Array, z_step: float) -> Array:
    """Find the brightest continuous path through a shaft's longitudinal section, by the Viterbi algorithm.

    Parameters
    ----------
    intensity : (slices, n) float array
        The stack sampled under each point of the centre line. The points are one grid pixel apart.
    z_step : float
        Slice spacing in µm.

    Returns
    -------
    (n,) float64 array
        The smoothed depth at each point, in slices.
    """
    intensity = np.maximum(ndimage.gaussian_filter1d(intensity, 0.5 * MICRON, axis=1), 0)
    median_peak = np.median(intensity.max(0)) + 1e-30
    rewards = np.sqrt(intensity / median_peak).clip(max=1).astype(float)
    path = _find_brightest_path(rewards, _COST_PER_UM * z_step)

    slice_indices = np.arange(len(intensity))[:, None]
    windowed = intensity * (np.abs(slice_indices - path) <= max(_CENTROID_RADIUS_UM / z_step, 1))
    weights = np.maximum(windowed - 0.25 * windowed.max(0), 0) + 1e-20 * (slice_indices == path)
    depths = (weights * slice_indices).sum(0) / weights.sum(0)

    # Odd reflection continues a slope past each end, so that smoothing does not flatten it.
    margin = min(round(3 * _SMOOTHING_SIGMA), len(depths) - 1)
    padded = np.pad(depths, margin, "reflect", reflect_type="odd")
    return np.asarray(ndimage.gaussian_filter1d(padded, _SMOOTHING_SIGMA)[margin : margin + len(depths)])


@jit_nogil
def _find_brightest_path(rewards: Array, step_cost: float) -> Array:
    """Return the slice of each point on the path of highest total reward. Overwrites `rewards` (slices, n)."""
    slice_count, point_count = rewards.shape
    predecessors = np.empty(rewards.shape, np.int64)
    path = np.zeros(point_count, np.int64)
    for point in range(1, point_count):
        for z in range(slice_count):
            best_reward = -np.inf
            for previous_z in range(max(z - 1, 0), min(z + 2, slice_count)):
                reward = rewards[previous_z, point - 1] - step_cost * abs(previous_z - z)
                if reward > best_reward:
                    best_reward = reward
                    predecessors[z, point] = previous_z
            rewards[z, point] += best_reward
    for z in range(slice_count):
        if rewards[z, -1] > rewards[path[-1], -1]:
            path[-1] = z
    for point in range(point_count - 1, 0, -1):
        path[point - 1] = predecessors[path[point], point]
    return path
