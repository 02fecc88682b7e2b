"""A compact copy of a keyframe's normalized fluorescence, for comparing one position between imaging sessions."""

import math
import zlib
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from spinetrace.core.numerics.compiled import Array

_MIN_INTENSITY = 0.03  # of the local scale: approximately the noise, which is added so that the logarithm is bounded
_STEPS_PER_E_FOLD = 50  # of the 8-bit quantization, which then spans up to 5 times the local scale


@dataclass(frozen=True, eq=False)
class IntensityMap:
    """Log intensity on a regular 3D grid. It is compressed, because all keyframes are held until they are linked.

    Attributes
    ----------
    data : bytes
        The quantized values, compressed with zlib.
    shape : tuple of int
        The number of levels, rows and columns.
    origin_um, spacing_um : ndarray, shape (3,)
        The z, y and x of the first element, and the distance between elements.
    """

    data: bytes
    shape: tuple[int, ...]
    origin_um: Array
    spacing_um: Array

    @classmethod
    def from_intensities(cls, intensities: Array, origin_um: Array, spacing_um: Array) -> IntensityMap:
        """Store the maximum over adjacent levels, so that an axial registration error of one level has no effect.

        Parameters
        ----------
        intensities : ndarray, shape (levels, rows, columns)
            Averaged over the size of a head, relative to the local intensity scale.
        origin_um, spacing_um : ndarray, shape (3,)
            As the attributes.
        """
        maxima = ndimage.maximum_filter1d(intensities, 3, axis=0).clip(0)
        steps = np.round(_STEPS_PER_E_FOLD * np.log1p(maxima / _MIN_INTENSITY)).clip(max=255).astype(np.uint8)
        return cls(zlib.compress(steps, 1), steps.shape, origin_um, spacing_um)

    def sample_log_intensities(self, positions_um: Array) -> Array:
        """Return the natural logarithm of the intensity at each position, shape (n,).

        Parameters
        ----------
        positions_um : ndarray, shape (n, 3)
            The z, y and x, in the coordinates of `origin_um`.
        """
        steps = np.frombuffer(zlib.decompress(self.data), np.uint8).reshape(self.shape)
        indices = (positions_um - self.origin_um) / self.spacing_um
        values = ndimage.map_coordinates(steps, indices.T, float, order=1, mode="nearest")
        return np.asarray(values / _STEPS_PER_E_FOLD + math.log(_MIN_INTENSITY))
