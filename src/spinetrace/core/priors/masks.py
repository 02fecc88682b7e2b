"""The user's training masks, and their augmentation."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from spinetrace.core.numerics.blur import blur_image
from spinetrace.core.numerics.compiled import Array

MAX_MASK_COUNT = 5000


class CropOrigin(NamedTuple):
    """The position of one cropped mask in its image.

    Attributes
    ----------
    frame : int or None
        None if the mask's source does not state it.
    top, left : int
        In image pixels.
    z : float or None
        The slice of a stack, if it is known.
    """

    frame: int | None
    top: int
    left: int
    z: float | None = None


class Comparison(NamedTuple):
    """One training spine's window on the working grid, with its drawn and predicted masks.

    Attributes
    ----------
    image : (side, side) ndarray
        The intensity.
    drawn : (side, side) bool ndarray
        The user's mask.
    before : (side, side) bool ndarray
        The built-in network's mask.
    after : (side, side) bool ndarray
        The mask of the network as adapted to the other spines.
    """

    image: Array
    drawn: Array
    before: Array
    after: Array

    def compute_dice(self) -> tuple[float, float]:
        """Return the Dice coefficients of `before` and `after` with `drawn`."""
        before, after = (
            float(2 * (mask & self.drawn).sum() / max(mask.sum() + self.drawn.sum(), 1))
            for mask in (self.before, self.after)
        )
        return before, after


@dataclass(frozen=True, eq=False)
class TrainingMask:
    """One object or group: a single mask, or a mask for each of several consecutive frames.

    Attributes
    ----------
    name : str
        Identifies it in messages.
    frames : sequence of (height, width) ndarray
        Boolean crops. For a group, they hold each component's label, from 1.
    pixel_size : float or None
        In µm. Required for spines.
    class_name : str or None
        None if the user gave no class.
    objects : str
        The object kind, as in `TrainingSettings`.
    spine : str or None
        Identifies the tracked spine, which other masks may outline in other frames.
    origins : sequence of CropOrigin
        Of each of `frames`, until the image is attached.
    windows : (n, 4, side, side) float16 ndarray or None
        If the image is known: the outline network's three input planes, then the mask.
    """

    name: str
    frames: Sequence[Array]
    pixel_size: float | None
    class_name: str | None = None
    objects: str = "spine"
    spine: str | None = None
    origins: Sequence[CropOrigin] = ()
    windows: Array | None = None

    def with_class(self, class_name: str) -> TrainingMask:
        """Return a copy that belongs to the class `class_name`."""
        return replace(self, class_name=class_name)


def deform_randomly(distances: Array, amplitude: float, smoothing_sigma: float, rng: np.random.Generator) -> Array:
    """Apply one random elastic deformation to every frame of a sequence.

    Parameters
    ----------
    distances : (frame_count, height, width) ndarray
        Signed distance functions.
    amplitude : float
        The standard deviation of the displacement, in pixels.
    smoothing_sigma : float
        Of the Gaussian that smooths the displacement field, in pixels.
    rng : numpy.random.Generator

    Returns
    -------
    (frame_count, height, width) ndarray
    """
    shape = distances.shape[1:]
    noise = rng.standard_normal((2, *shape), np.float32)
    displacement = np.stack([blur_image(axis_noise, smoothing_sigma) for axis_noise in noise])
    coordinates = np.indices(shape) + amplitude * displacement / displacement.std()
    return np.stack([ndimage.map_coordinates(distance, coordinates, mode="nearest") for distance in distances])
