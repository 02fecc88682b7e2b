"""The observation of one spine in one frame: the outline network's logits, and the head's fluorescence."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from spinetrace.core.frames.registered_frame import RegisteredFrame
from spinetrace.core.frames.slab_decomposition import SlabDecomposition
from spinetrace.core.image.grid import MICRON
from spinetrace.core.models.spine.windows import extract_input_window
from spinetrace.core.networks.outline_inputs import CLASS_NAMES, WIDE_WINDOW_SIDE, WINDOW_SIDE
from spinetrace.core.networks.segmenter import Segmenter
from spinetrace.core.numerics.compiled import Array, jit
from spinetrace.core.numerics.imaging import contains_point, sample_bilinear
from spinetrace.core.numerics.patch import Patch


class Parameters(NamedTuple):
    """Constants of the observation. `_grid` means grid pixels."""

    far_shaft_distance_grid: float = 2.6 * MICRON  # from the head; beyond it the narrow window may omit the base
    min_logit: float = -2.5  # of a pixel that may belong to the spine
    window_border_grid: int = 4  # a mask this near a window's edge may extend beyond it
    prompt_sigma_grid: float = 0.6 * MICRON  # of weights about the prompt, so that a thick base is not the head
    neck_distances_grid: tuple[float, float] = (1.2 * MICRON, 3.0 * MICRON)  # from the head: the neck bias's ramp
    max_neck_bias: float = 1.2  # in logits, at the end of that ramp
    filopodium_fraction: float = 0.15  # of the shaft's intensity: a dimmer tip makes a filopodium more probable
    max_filopodium_factor: float = 25.0  # on the odds of a filopodium
    thin_fraction: float = 0.35  # of the shaft's intensity: a brighter head makes a thin spine less probable
    head_sigma_grid: float = 0.25 * MICRON  # of the Gaussian weights that give a head's amplitude
    min_spine_fraction: float = 0.15  # of the signal at a head, even if the shaft model explains all of it


PARAMETERS = Parameters()


class SpineEvidence(NamedTuple):
    """The outline network's output for one spine, on the working grid.

    Attributes
    ----------
    logits : Patch
        float32, cropped to the spine and a margin. 0 at missing pixels.
    probabilities : Patch
        The logistic function of `logits`, and 0 at missing pixels.
    presence_logit : float
        Log odds that there is a spine at the prompt.
    class_probabilities : (class_count,) ndarray
        In the order of `CLASS_NAMES`.
    head_grid : (2,) ndarray
        Centre (y, x) of the thickest region of the network's mask.
    area_grid : float
        Expected area of the mask, in grid pixels.
    """

    logits: Patch
    probabilities: Patch
    presence_logit: float
    class_probabilities: Array
    head_grid: Array
    area_grid: float

    def compute_expected_dice(self, mask: Patch) -> float:
        """Compute the expected Dice coefficient of a mask under `probabilities`, without the missing pixels.

        Parameters
        ----------
        mask : Patch
            float32 coverage from 0 to 1, on the working grid.

        Returns
        -------
        float
            Strictly between 0 and 1, by additive smoothing.
        """
        probabilities = self.probabilities
        is_missing = (self.logits.values == 0).astype(np.float32)
        observed_area = mask.values.sum() - mask.compute_dot_product(is_missing, probabilities.top, probabilities.left)
        intersection = mask.compute_dot_product(probabilities.values, probabilities.top, probabilities.left)
        return float((2 * intersection + 1) / (observed_area + probabilities.values.sum() + 2))


async def observe_spine(
    segmenter: Segmenter,
    registered_frame: RegisteredFrame,
    prompt_grid: Array,
    z_slices: float,
    heads: Array,
    symmetries: Sequence[int],
) -> SpineEvidence:
    """Run the outline network at a prompt, in a wider window if the spine may not fit the narrow one.

    Parameters
    ----------
    segmenter : Segmenter
        The outline network.
    registered_frame : RegisteredFrame
        The frame to observe.
    prompt_grid : (2,) ndarray
        Expected head position (y, x) on the working grid.
    z_slices : float
        Depth of the head.
    heads : (n, 3) ndarray
        The frame's other heads, as `locate_heads` returns them.
    symmetries : sequence of int
        Indices of the rotations and reflections over which the prediction is averaged.

    Returns
    -------
    SpineEvidence
    """
    slab = registered_frame.get_slab(z_slices)
    shaft_distance = sample_bilinear(slab.shafts.clearance, *prompt_grid) if slab.shafts.tubes else 0.0
    is_long = shaft_distance > PARAMETERS.far_shaft_distance_grid
    border = PARAMETERS.window_border_grid
    for side in (WIDE_WINDOW_SIDE,) if is_long else (WINDOW_SIDE, WIDE_WINDOW_SIDE):
        window = extract_input_window(registered_frame.binned, prompt_grid, z_slices, heads, side)
        corner = np.array([window.top, window.left])
        prediction = await segmenter.predict(window.values, symmetries)
        component, head_in_window = _select_component(prediction.logits, prompt_grid - corner)
        if min(component.top, component.left) >= border and max(component.bottom, component.right) <= side - border:
            break
    box = component.pad_values(5)
    logits = box.crop_image(prediction.logits)
    probabilities = np.empty_like(logits)
    area_grid = _add_neck_bias(logits, head_in_window[0] - box.top, head_in_window[1] - box.left, probabilities)
    top, left = window.top + box.top, window.left + box.left
    head_grid = head_in_window + corner
    return SpineEvidence(
        Patch(top, left, logits),
        Patch(top, left, probabilities),
        prediction.presence_logit,
        _reweight_classes(prediction.class_probabilities, slab, head_grid),
        head_grid,
        area_grid,
    )


@jit
def _add_neck_bias(logits: Array, head_row: float, head_column: float, probabilities: Array) -> float:
    """Raise the logits far from the head: a long neck's path is uncertain, so none of its pixels is probable.

    Modifies `logits` and fills `probabilities`. Returns the expected area without the bias.
    """
    start, stop = PARAMETERS.neck_distances_grid
    area = 0.0
    for row in range(logits.shape[0]):
        for column in range(logits.shape[1]):
            probability = 0.0
            if logits[row, column] != 0:
                probability = 1 / (1 + math.exp(-logits[row, column]))
                area += probability
                distance = math.sqrt((row - head_row) ** 2 + (column - head_column) ** 2)
                if distance > start:
                    logits[row, column] += PARAMETERS.max_neck_bias * min((distance - start) / (stop - start), 1.0)
                    probability = 1 / (1 + math.exp(-logits[row, column]))
            probabilities[row, column] = probability
    return area


def _reweight_classes(class_probabilities: Array, slab: SlabDecomposition, head_grid: Array) -> Array:
    """Reweight the classes by the head's fluorescence relative to the shaft's, which gives sizes below the blur."""
    shaft_intensity = sample_bilinear(slab.shafts.reference, *head_grid)
    if not shaft_intensity > 0:
        return class_probabilities
    fraction = measure_amplitude(slab, head_grid) / shaft_intensity
    weighted = class_probabilities.copy()
    filopodium_factor = (PARAMETERS.filopodium_fraction / fraction) ** 2
    weighted[CLASS_NAMES.index("filopodium")] *= min(filopodium_factor, PARAMETERS.max_filopodium_factor)
    weighted[CLASS_NAMES.index("thin")] *= min((PARAMETERS.thin_fraction / fraction) ** 2, 1)
    return np.asarray(weighted / weighted.sum())


def _select_component(logits: Array, prompt_grid: Array) -> tuple[Patch, Array]:
    """Return the connected component that may be the spine, and the head's centre, in the window's coordinates."""
    is_candidate = ((logits > PARAMETERS.min_logit) & (logits != 0)).view(np.uint8)
    left, top, width, height = cv2.boundingRect(is_candidate)
    # One more pixel on each side gives the distance transform its zeros.
    crop = np.s_[max(top - 1, 0) : top + height + 1, max(left - 1, 0) : left + width + 1]
    top, left = crop[0].start, crop[1].start
    inside = (logits[crop] > 0).view(np.uint8)
    if not cv2.countNonZero(inside):
        return Patch(round(prompt_grid[0]), round(prompt_grid[1]), np.ones((1, 1), bool)), prompt_grid
    depths = cv2.distanceTransform(inside, cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
    _, labels = cv2.connectedComponents(is_candidate[crop])
    label, head_row, head_column = _locate_head(depths, labels, prompt_grid[0] - top, prompt_grid[1] - left)
    mask = Patch.from_mask(labels == label, top, left)
    assert mask
    return mask, np.array([top + head_row, left + head_column])


@jit
def _locate_head(depths: Array, labels: Array, prompt_row: float, prompt_column: float) -> tuple[int, float, float]:
    """Return the label of the deepest point near the prompt, and the centroid of its peak. Overwrites `depths`."""
    max_depth = 0.0
    label = 0
    for row in range(depths.shape[0]):
        for column in range(depths.shape[1]):
            if depths[row, column] > 0:
                squared_distance = (row - prompt_row) ** 2 + (column - prompt_column) ** 2
                depths[row, column] *= math.exp(-0.5 * squared_distance / PARAMETERS.prompt_sigma_grid**2) + 1e-6
                if depths[row, column] > max_depth:
                    max_depth = depths[row, column]
                    label = labels[row, column]
    weight_sum = row_sum = column_sum = 0.0
    for row in range(depths.shape[0]):
        for column in range(depths.shape[1]):
            weight = depths[row, column] - 0.6 * max_depth
            if weight > 0 and labels[row, column] == label:
                weight_sum += weight
                row_sum += weight * row
                column_sum += weight * column
    return label, row_sum / weight_sum, column_sum / weight_sum


def measure_amplitude(slab: SlabDecomposition, head_grid: Array) -> float:
    """Measure a head's mean intensity above the shaft's, with Gaussian weights.

    Parameters
    ----------
    slab : SlabDecomposition
        The slab that contains the head.
    head_grid : (2,) ndarray
        Head position (y, x) on the working grid.

    Returns
    -------
    float
        The amplitude plus its standard error, so that it is positive.
    """
    residual_mean, signal_mean, pixel_count = _compute_gaussian_means(
        slab.residual_image, slab.signal, slab.observed, head_grid
    )
    amplitude = max(residual_mean, PARAMETERS.min_spine_fraction * signal_mean, 0.0)
    standard_error = math.sqrt(slab.noise.dark_variance / pixel_count)
    return amplitude + standard_error + 1e-20


@jit
def _compute_gaussian_means(
    residual_image: Array, signal: Array, observed: Array, head_grid: Array
) -> tuple[float, float, float]:
    """Return the weighted means of `residual_image` and `signal`, and the effective number of pixels in them."""
    radius = round(2 * PARAMETERS.head_sigma_grid)
    residual_sum = 0.0
    signal_sum = 0.0
    weight_sum = 1e-3
    for y in range(round(head_grid[0]) - radius, round(head_grid[0]) + radius + 1):
        for x in range(round(head_grid[1]) - radius, round(head_grid[1]) + radius + 1):
            if contains_point(observed, float(y), float(x)) and observed[y, x]:
                squared_distance = (y - head_grid[0]) ** 2 + (x - head_grid[1]) ** 2
                weight = math.exp(-0.5 * squared_distance / PARAMETERS.head_sigma_grid**2)
                residual_sum += weight * residual_image[y, x]
                signal_sum += weight * signal[y, x]
                weight_sum += weight
    return residual_sum / weight_sum, signal_sum / weight_sum, max(weight_sum, 1.0)
