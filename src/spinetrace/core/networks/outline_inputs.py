"""The outline network's inputs and outputs, as both training and tracking use them."""

from functools import cache

import numpy as np

from spinetrace.core.image.grid import GRID_PITCH_UM
from spinetrace.core.numerics.compiled import Array

WINDOW_SIDE = 64
"""In grid pixels."""
WIDE_WINDOW_SIDE = 112
"""In grid pixels. It holds a spine 5 µm long."""
NEIGHBOUR_SIGMA_UM = 0.2
"""Of the Gaussian that marks each neighbouring head."""
CONVENTIONS = ("default", "tight", "wide", "head", "half_maximum")
"""Ways to outline one spine. The network learns all, so that a linear readout of its features can match a user's."""
CLASS_NAMES = ("mushroom", "stubby", "thin", "filopodium")
# The dihedral group of the square, as (is_transposed, row_step, column_step).
_SYMMETRIES = (
    *((False, 1, 1), (False, -1, -1), (True, 1, -1), (True, -1, 1)),
    *((True, 1, 1), (True, -1, -1), (False, 1, -1), (False, -1, 1)),
)


@cache
def get_window_coordinates(side: int) -> Array:
    """Return (2, side, side) float32: y and x of each pixel in µm from the window's centre."""
    return np.asarray((np.indices((side, side)) - (side - 1) / 2) * GRID_PITCH_UM, np.float32)


def build_window(planes: Array) -> Array:
    """Build the network's input, by appending the y and x coordinates of each pixel.

    Parameters
    ----------
    planes : (..., 3, side, side) ndarray
        The intensity, the validity (0 or 1) and a Gaussian of height 1 at each neighbouring head.

    Returns
    -------
    (..., 5, side, side) float32 ndarray
    """
    side = planes.shape[-1]
    window = np.empty((*planes.shape[:-3], 5, side, side), np.float32)
    window[..., :3, :, :] = planes
    window[..., 3:, :, :] = get_window_coordinates(side)
    return window


def apply_symmetry(maps: Array, index: int) -> Array:
    """Apply one of the 8 symmetries of a square.

    Parameters
    ----------
    maps : (..., side, side) ndarray
    index : int
        Taken modulo 8. 0 is the identity, 1 to 3 are rotations, and 4 to 7 are reflections.

    Returns
    -------
    (..., side, side) ndarray
        A view of `maps`.
    """
    is_transposed, row_step, column_step = _SYMMETRIES[index % 8]
    return (maps.mT if is_transposed else maps)[..., ::row_step, ::column_step]


def invert_symmetry(maps: Array, index: int) -> Array:
    """Undo `apply_symmetry` with the same `index`."""
    is_transposed, row_step, column_step = _SYMMETRIES[index % 8]
    mirrored = maps[..., ::row_step, ::column_step]
    return mirrored.mT if is_transposed else mirrored
