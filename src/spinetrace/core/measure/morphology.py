"""The length and the neck length of a spine, from the width profile of its mask."""

import math

import numpy as np

from spinetrace.core.numerics.compiled import Array, jit

_BIN_SIZE_UM = 0.05  # of the width profile along the spine's axis


@jit
def measure_lengths(mask: Array, axis_y: float, axis_x: float, pixel_sizes: tuple[float, float]) -> tuple[float, float]:
    """Measure the extent of a mask along the spine's axis, and the length of its neck.

    Parameters
    ----------
    mask : ndarray of bool, shape (height, width)
        Not empty.
    axis_y, axis_x : float
        The unit vector from the base to the head.
    pixel_sizes : tuple of float
        Along y and x, in µm.

    Returns
    -------
    length, neck_length : float
        In µm. The neck length is 0 if the mask does not narrow below the head.
    """
    min_position, max_position = math.inf, -math.inf
    for row in range(mask.shape[0]):
        for column in range(mask.shape[1]):
            if mask[row, column]:
                position = row * pixel_sizes[0] * axis_y + column * pixel_sizes[1] * axis_x
                min_position = min(min_position, position)
                max_position = max(max_position, position)
    pixel_size = math.sqrt(pixel_sizes[0] * pixel_sizes[1])
    length = max_position - min_position + pixel_size
    kernel_radius = max(pixel_size, 1.5 * _BIN_SIZE_UM)
    widths = np.zeros(int(length / _BIN_SIZE_UM) + 1)  # from the base
    for row in range(mask.shape[0]):
        for column in range(mask.shape[1]):
            if mask[row, column]:
                position = (
                    row * pixel_sizes[0] * axis_y + column * pixel_sizes[1] * axis_x - min_position + pixel_size / 2
                )
                for k in range(
                    max(int((position - kernel_radius) / _BIN_SIZE_UM), 0),
                    min(int((position + kernel_radius) / _BIN_SIZE_UM) + 1, len(widths)),
                ):
                    widths[k] += (
                        max(1 - abs((k + 0.5) * _BIN_SIZE_UM - position) / kernel_radius, 0.0)
                        * pixel_size**2
                        / kernel_radius
                    )
    # The head's centre is the widest bin near the tip. It joins the neck where it narrows, or one head radius below.
    head_bin = len(widths) - 1
    for k in range(len(widths) - 1, -1, -1):
        if (len(widths) - k) * _BIN_SIZE_UM > 0.8 * widths[head_bin] + 0.15:
            break
        if widths[k] > widths[head_bin]:
            head_bin = k
    first_neck_bin = min(int(0.2 / _BIN_SIZE_UM), head_bin)
    min_width = widths[first_neck_bin : head_bin + 1].min()
    junction_bin = head_bin
    while (
        junction_bin > 0
        and widths[junction_bin] > 0.62 * widths[head_bin]
        and junction_bin > 2 * head_bin - len(widths)
    ):
        junction_bin -= 1
    neck_length = junction_bin * _BIN_SIZE_UM if min_width < 0.75 * widths[head_bin] else 0.0
    return length, neck_length
