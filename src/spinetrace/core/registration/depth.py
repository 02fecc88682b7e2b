"""Axial registration of two z-stacks."""

import numpy as np

from spinetrace.core.numerics.compiled import Array


def estimate_z_offset(
    fixed_stack: Array, moving_stack: Array, slice_weights: Array, expected_offset: float, offset_penalty: float
) -> float:
    """Find the z shift that maximises the normalised cross-correlation over the voxels that both stacks have.

    Parameters
    ----------
    fixed_stack, moving_stack : (slices, height, width) float array
        Stacks that are already registered in y and x. Missing voxels are NaN.
    slice_weights : (slices,) float array
        Weight of each slice of `fixed_stack` in the correlation.
    expected_offset : float
        Centre of a quadratic penalty on the shift, in slices.
    offset_penalty : float
        Correlation subtracted per squared slice of distance from `expected_offset`.

    Returns
    -------
    float
        Depth in `moving_stack` minus depth in `fixed_stack`, in slices, refined by parabolic interpolation.
    """
    slice_count = len(fixed_stack)
    fixed_observed = np.isfinite(fixed_stack).reshape(slice_count, -1).astype(np.float32)
    moving_observed = np.isfinite(moving_stack).reshape(slice_count, -1).astype(np.float32)
    fixed = np.nan_to_num(fixed_stack).reshape(slice_count, -1)
    moving = np.nan_to_num(moving_stack).reshape(slice_count, -1)
    offsets = np.arange(1 - slice_count, slice_count)

    def sum_by_offset(slice_products: Array) -> Array:
        return np.array([np.trace(slice_weights[:, None] * slice_products, offset) for offset in offsets])

    cross_power = sum_by_offset(fixed @ moving.T)
    fixed_power = sum_by_offset(fixed**2 @ moving_observed.T)
    moving_power = sum_by_offset(fixed_observed @ (moving**2).T)
    correlations = cross_power / np.sqrt(fixed_power * moving_power + 1e-30)
    # A few overlapping slices can correlate well by chance.
    overlap_weights = (fixed_power / (fixed_power.max() + 1e-30)) ** 0.1
    scores = correlations * overlap_weights - offset_penalty * (offsets - expected_offset) ** 2

    peak_index = int(np.clip(scores.argmax(), 1, len(scores) - 2))
    previous_score, peak_score, next_score = scores[peak_index - 1 : peak_index + 2]
    curvature = max(2 * peak_score - previous_score - next_score, 1e-9)
    return float(offsets[peak_index] + np.clip(0.5 * (next_score - previous_score) / curvature, -1, 1))
