"""Registers two images: rigidly by masked cross-correlation, then non-rigidly by the Lucas-Kanade method.

References
----------
Padfield (2012). Masked object registration in the Fourier domain. IEEE Trans. Image Processing 21, 2706-2718.
Lucas and Kanade (1981). An iterative image registration technique with an application to stereo vision. IJCAI.
"""

import math
from functools import lru_cache
from itertools import product
from typing import NamedTuple

import cv2
import numpy as np
from scipy import fft

from spinetrace.core.image.grid import MICRON
from spinetrace.core.numerics.blur import blur_image
from spinetrace.core.numerics.compiled import Array, jit, jit_nogil, to_unsigned
from spinetrace.core.numerics.imaging import (
    build_similarity_affine,
    compose_affines,
    contains_point,
    sample_bilinear,
    warp_affine,
)
from spinetrace.core.registration.registration_image import COARSE_STRIDE, FINEST_LEVEL, STRIDE, RegistrationImage
from spinetrace.core.registration.warping import (
    NODE_SPACING,
    Warp,
    apply_affine,
    compute_node_positions,
    sample_deformation,
)

_NO_ROTATION = np.zeros(1)
_SMALL_ROTATIONS = np.radians(np.arange(-24, 25, 2))
_ALL_ROTATIONS = np.radians(np.arange(-180, 180, 3))


class Parameters(NamedTuple):
    """Constants of the registration. Lengths are in grid pixels."""

    window_sigmas: tuple[float, ...] = (7 * MICRON, 5 * MICRON, 2.2 * MICRON)  # of the Lucas-Kanade window, by level
    regularization: float = 0.05  # of the mean information per node: with less, the wider window's solution prevails
    outlier_residual: float = 0.25  # of the highest contrast: a larger residual is a spine that appeared or was lost
    typical_drift: float = 5.0 * MICRON  # only decides between shifts of nearly equal correlation
    block_sigma: float = 3.0 * MICRON  # of the tissue that moves rigidly, where the whole field does not
    max_block_shift: float = 3.2 * MICRON  # relative to the whole field
    good_start_correlation: float = 0.8  # above this, block matching is not tried as an alternative start
    reliable_correlation: float = 0.6  # above this, no further rotations are tried
    partial_reliable_correlation: float = 0.9  # for a padded session, whose short dendrite also matches in reverse
    min_correlation: float = 0.35  # unrelated dendrites reach this
    reliable_head_correlation: float = 0.45  # of the spine heads alone: below this, a match is down-weighted
    min_head_correlation: float = 0.17  # unrelated dendrites reach this
    min_overlap: float = 0.3  # of an image's power: with a smaller overlap, the correlation is down-weighted


PARAMETERS = Parameters()


def register_images(
    fixed: RegistrationImage, moving: RegistrationImage, expected: Warp, is_new_session: bool
) -> tuple[Warp, float]:
    """Find the warp from `fixed` to `moving`, searching wider ranges of rotation until the match is reliable.

    Parameters
    ----------
    fixed, moving : RegistrationImage
    expected : Warp
        Initial estimate, such as the warp of a neighbouring frame.
    is_new_session : bool
        Whether the images are from different imaging sessions. If so, rotations are always searched.

    Returns
    -------
    warp : Warp
        `expected` if the images do not match.
    correlation : float
        After registration: typically about 0.9, and 0 if the images do not match.
    """
    best_warp = expected
    best_correlation = 0.0
    best_score = 0.0
    searches = [_SMALL_ROTATIONS, _ALL_ROTATIONS]
    if not is_new_session:
        searches.insert(0, _NO_ROTATION)
    is_partial = is_new_session and not moving.observed.all()
    sufficient_score = PARAMETERS.partial_reliable_correlation if is_partial else PARAMETERS.reliable_correlation
    for rotations in searches:
        if len(rotations) == 1:
            candidate, correlation = _register_without_rotation(fixed, moving, expected)
            score = correlation
        else:
            candidate = refine_warp(_find_rigid_warp(fixed, moving, expected, rotations), fixed, moving)
            correlation = compute_correlation(fixed, moving, candidate)
            score = correlation * _compute_head_agreement(fixed, moving, candidate)
        required_margin = 0.1 if best_score else 0
        if score > best_score + required_margin:
            best_warp = candidate
            best_correlation = correlation
            best_score = score
        if best_score > sufficient_score:
            break
    if best_correlation > PARAMETERS.min_correlation:
        return best_warp, best_correlation
    return expected, 0.0


def compute_correlation(fixed: RegistrationImage, moving: RegistrationImage, transform: Warp) -> float:
    """Compute the normalised cross-correlation of two registered images over their overlap.

    Parameters
    ----------
    fixed, moving : RegistrationImage
    transform : Warp
        From `fixed` to `moving`.

    Returns
    -------
    float
        From -1 to 1. It is scaled down if the overlap is small, because a small overlap can match by chance.
    """
    fixed_values, moving_values = _select_overlap(
        fixed.get_blurred(FINEST_LEVEL), moving.get_blurred(FINEST_LEVEL), transform
    )
    fixed_power = float(fixed_values @ fixed_values)
    moving_power = float(moving_values @ moving_values)
    overlap_weight = max(fixed_power / fixed.power, moving_power / moving.power) / PARAMETERS.min_overlap
    correlation = float(fixed_values @ moving_values / (math.sqrt(fixed_power * moving_power) + 1e-30))
    return correlation * min(overlap_weight, 1)


def refine_warp(initial: Warp, fixed: RegistrationImage, moving: RegistrationImage, first_level: int = 0) -> Warp:
    """Fit the deformation field from coarse to fine, by the Lucas-Kanade method.

    A shaft constrains the displacement perpendicular to it, and its spines the displacement along it.

    Parameters
    ----------
    initial : Warp
        The starting point. Its affine part is not changed.
    fixed, moving : RegistrationImage
    first_level : int
        The coarsest smoothing level to use. A better `initial` permits a higher one.

    Returns
    -------
    Warp
        With a deformation field that covers `fixed`.
    """
    # Composing with the identity gives a new deformation field of the right shape.
    affine, deformation = initial.compose_with(Warp.from_shift(np.zeros(2)), fixed.shape)
    for level in range(first_level, FINEST_LEVEL + 1):
        window_sigma = PARAMETERS.window_sigmas[level] / NODE_SPACING
        _fit_deformation(
            affine, deformation, fixed.get_gradient_samples(level), moving.get_blurred(level), window_sigma
        )
    return Warp(affine, deformation)


def _register_without_rotation(
    fixed: RegistrationImage, moving: RegistrationImage, expected: Warp
) -> tuple[Warp, float]:
    """Return the warp at the rotation of `expected`, and its correlation."""
    rigid = _find_rigid_warp(fixed, moving, expected, _NO_ROTATION)
    refined = refine_warp(rigid, fixed, moving, first_level=1)
    correlation = compute_correlation(fixed, moving, refined)
    is_large_shift = math.dist(rigid.affine[:, 2], expected.affine[:, 2]) > PARAMETERS.typical_drift
    if is_large_shift or correlation < PARAMETERS.good_start_correlation:
        # Regions of the field may have moved in different directions.
        block_start = _match_blocks(fixed, moving, Warp(expected.affine))
        alternative = refine_warp(block_start, fixed, moving, first_level=FINEST_LEVEL)
        alternative_correlation = compute_correlation(fixed, moving, alternative)
        if alternative_correlation > correlation - 0.1 * is_large_shift:
            return alternative, alternative_correlation
    return refined, correlation


def _compute_head_agreement(fixed: RegistrationImage, moving: RegistrationImage, transform: Warp) -> float:
    """Return a weight from 0 to 1 for how well the spine heads coincide. Once rotated, any two shafts correlate."""
    fixed_values, moving_values = _select_overlap(fixed.blob_response, moving.blob_response, transform)
    norm = math.sqrt(float(fixed_values @ fixed_values) * float(moving_values @ moving_values))
    correlation = float(fixed_values @ moving_values / (norm + 1e-30))
    return min(correlation / PARAMETERS.reliable_head_correlation, 1) * (correlation > PARAMETERS.min_head_correlation)


def _select_overlap(fixed_image: Array, moving_image: Array, transform: Warp) -> tuple[Array, Array]:
    """Return the values of both images at the pixels of `fixed_image` where both have data."""
    registered = transform.resample_image(moving_image, STRIDE, fixed_image.shape)
    overlap = np.isfinite(fixed_image + registered)
    return fixed_image[overlap], registered[overlap]


def _find_rigid_warp(fixed: RegistrationImage, moving: RegistrationImage, expected: Warp, rotations: Array) -> Warp:
    """Search all shifts, at each of `rotations` (radians from that of `expected`), by masked cross-correlation.

    The score is Fisher's z of the correlation times the root of the overlap's power, so that overlaps of different
    sizes are comparable.
    """
    shape = moving.coarse.shape
    fft_shape = tuple(
        fft.next_fast_len(fixed_side + 2 * moving_side // 3, real=True)
        for fixed_side, moving_side in zip(fixed.coarse.shape, shape, strict=True)
    )
    shifts_y = _compute_fft_shifts(fft_shape[0], shape[0])
    shifts_x = _compute_fft_shifts(fft_shape[1], shape[1])
    centre = (np.array(shape) - 1) / 2
    expected_shift = centre - expected.apply_inverse(COARSE_STRIDE * centre) / COARSE_STRIDE
    squared_distances = (shifts_y[:, None] - expected_shift[0]) ** 2 + (shifts_x - expected_shift[1]) ** 2
    squared_drifts = squared_distances * (COARSE_STRIDE / PARAMETERS.typical_drift) ** 2
    shift_weights = (0.8 + 0.2 / (1 + squared_drifts)).astype(np.float32)
    fixed_spectra = _compute_fixed_spectra(fixed, fft_shape)
    scale = math.hypot(*expected.affine[:, 0])
    candidates = []
    for rotation in rotations:
        rotation_affine = build_similarity_affine(centre, expected.rotation + rotation, scale, tuple(centre))
        rotated = warp_affine(moving.coarse, rotation_affine, shape, 1e9)
        moving_spectra = _compute_spectra(rotated, fft_shape)[[1, 0, 2]]
        cross_power, fixed_power, moving_power = fft.irfft2(fixed_spectra * moving_spectra, fft_shape)
        fixed_power = np.maximum(fixed_power, 0.02 * fixed_power.max())
        moving_power = np.maximum(moving_power, 0.02 * moving_power.max())
        power = np.sqrt(fixed_power * moving_power) + np.float32(1e-20)
        scores = np.arctanh(np.clip(0.97 * cross_power / power, 0, 0.97)) * np.sqrt(power) * shift_weights
        row, column = divmod(int(scores.argmax()), fft_shape[1])
        shift = Warp.from_shift(np.array([shifts_y[row], shifts_x[column]], float))
        score = scores[row, column] * (1 - 0.1 * abs(rotation))
        affine = compose_affines(rotation_affine, shift.affine) * [1, 1, COARSE_STRIDE]
        candidates.append((score, affine))
    _, best_affine = max(candidates, key=lambda candidate: candidate[0])
    return Warp(best_affine)


def _compute_fft_shifts(fft_length: int, image_side: int) -> Array:
    """Return the signed shift that each index of a circular cross-correlation stands for."""
    indices = np.arange(fft_length)
    return np.where(indices > 2 * image_side // 3, indices - fft_length, indices)


def _match_blocks(fixed: RegistrationImage, moving: RegistrationImage, initial: Warp) -> Warp:
    """Find a shift for each node by local cross-correlation. In a wide field, no single shift fits everywhere."""
    fixed_image = np.nan_to_num(fixed.coarse)
    height, width = fixed_image.shape
    max_shift = round(PARAMETERS.max_block_shift / COARSE_STRIDE)
    registered = initial.resample_image(moving.coarse, COARSE_STRIDE, fixed_image.shape)
    padded = np.pad(np.nan_to_num(registered), max_shift)
    node_shape = compute_node_positions(fixed.shape).shape[:2]
    best_scores = np.full(node_shape, -np.inf)
    deformation = np.zeros((2, *node_shape), np.float32)
    for dy, dx in product(range(-max_shift, max_shift + 1), repeat=2):
        top, left = max_shift + dy, max_shift + dx
        shifted = padded[top : top + height, left : left + width]
        products = cv2.resize(fixed_image * shifted, node_shape[::-1], interpolation=cv2.INTER_AREA)
        shift_penalty = 1 + 0.1 * (dy**2 + dx**2) / max_shift**2
        scores = blur_image(products, PARAMETERS.block_sigma / NODE_SPACING) / shift_penalty
        deformation[:, scores > best_scores] = [[COARSE_STRIDE * dy], [COARSE_STRIDE * dx]]
        best_scores = np.maximum(best_scores, scores)
    return Warp(initial.affine, deformation)


def _compute_spectra(image: Array, fft_shape: tuple[int, ...]) -> Array:
    """Return the Fourier transforms of the mask, the image and its square. NaN and values over 1e6 are missing."""
    observed = np.abs(image) < 1e6
    filled = np.where(observed, image, 0)
    return np.asarray(fft.rfft2(np.stack([observed, filled, filled**2]), fft_shape))


@lru_cache(2)
def _compute_fixed_spectra(fixed: RegistrationImage, fft_shape: tuple[int, ...]) -> Array:
    """Return the conjugate transforms of the image, its square and its mask. A template's serve many frames."""
    return np.asarray(np.conj(_compute_spectra(fixed.coarse, fft_shape)[[1, 2, 0]]))


def _fit_deformation(affine: Array, deformation: Array, samples: Array, image: Array, window_sigma: float) -> None:
    """Update `deformation` in place by three Lucas-Kanade iterations with Cauchy weights.

    `samples` are from the fixed image's `get_gradient_samples`, `image` is the moving image at the same level, and
    `window_sigma` is in nodes.
    """
    values = np.empty(len(samples))
    displacements = np.empty((len(samples), 2))
    for _ in range(3):
        sums = np.zeros((*deformation.shape[1:], 5), np.float32)
        _sum_normal_equations(affine, deformation, samples, image, values, displacements, sums)
        prior_weight = PARAMETERS.regularization * float((sums[..., 0] + sums[..., 2]).mean()) + 1e-30
        _solve_displacements(blur_image(sums, 3 * window_sigma), 0.1 * prior_weight, deformation)
        _solve_displacements(blur_image(sums, window_sigma), prior_weight, deformation)


@jit_nogil
def _sum_normal_equations(
    affine: Array, deformation: Array, samples: Array, image: Array, values: Array, displacements: Array, sums: Array
) -> None:
    """Add to each node's `sums` the structure tensor's yy, yx and xx, and the right-hand side's y and x.

    `values` and `displacements` are buffers with a row for each sample.
    """
    fixed_power = moving_power = max_contrast = 1e-30
    for index in range(len(samples)):
        dy, dx = sample_deformation(deformation, samples[index, 0], samples[index, 1])
        displacements[index, 0], displacements[index, 1] = dy, dx
        y, x = apply_affine(affine, samples[index, 0] + dy, samples[index, 1] + dx)
        is_inside = contains_point(image, y / STRIDE, x / STRIDE)
        values[index] = sample_bilinear(image, y / STRIDE, x / STRIDE) if is_inside else np.nan
        if values[index] == values[index]:  # not NaN
            fixed_power += samples[index, 2] ** 2
            moving_power += values[index] ** 2
            max_contrast = max(max_contrast, samples[index, 2])
    gain = math.sqrt(fixed_power / moving_power)
    for index in range(len(samples)):
        if values[index] == values[index]:
            residual = samples[index, 2] - gain * values[index]
            gradient_y, gradient_x = samples[index, 3], samples[index, 4]
            weight = 1 / (1 + (residual / (PARAMETERS.outlier_residual * max_contrast)) ** 2)
            # The unknown is the total displacement, so the current one is added back to the residual.
            residual += gradient_y * displacements[index, 0] + gradient_x * displacements[index, 1]
            row = to_unsigned(samples[index, 0]) // to_unsigned(NODE_SPACING)
            column = to_unsigned(samples[index, 1]) // to_unsigned(NODE_SPACING)
            sums[row, column, 0] += weight * gradient_y * gradient_y
            sums[row, column, 1] += weight * gradient_y * gradient_x
            sums[row, column, 2] += weight * gradient_x * gradient_x
            sums[row, column, 3] += weight * gradient_y * residual
            sums[row, column, 4] += weight * gradient_x * residual


@jit
def _solve_displacements(sums: Array, prior_weight: float, deformation: Array) -> None:
    """Solve each node's 2×2 normal equations in place, with Tikhonov regularisation towards `deformation`."""
    for row in range(sums.shape[0]):
        for column in range(sums.shape[1]):
            yy = sums[row, column, 0] + prior_weight
            yx = np.float64(sums[row, column, 1])
            xx = sums[row, column, 2] + prior_weight
            y = sums[row, column, 3] + prior_weight * deformation[0, row, column]
            x = sums[row, column, 4] + prior_weight * deformation[1, row, column]
            deformation[0, row, column] = (xx * y - yx * x) / (yy * xx - yx * yx)
            deformation[1, row, column] = (yy * x - yx * y) / (yy * xx - yx * yx)
