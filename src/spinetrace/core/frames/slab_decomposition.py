"""Decomposition of one plane or slab into background, shafts and a residual image."""

import numpy as np

from spinetrace.core.dendrite.shaft import Shafts
from spinetrace.core.image.binned_frame import Plane
from spinetrace.core.image.blobs import find_blobs
from spinetrace.core.numerics.compiled import Array


class SlabDecomposition:
    """The components of a plane on the working grid, in the grey values of the source.

    Parameters
    ----------
    plane : Plane
        A single plane, a slab or a sum projection.
    shafts : Shafts
        Fitted to `plane`.
    """

    def __init__(self, plane: Plane, shafts: Shafts) -> None:
        self.shafts = shafts
        self.noise = plane.noise
        self.saturated = plane.saturated
        self.signal = plane.signal
        self.smoothed_signal = plane.smoothed_signal
        self.background = plane.background
        self.observed = plane.observed.astype(np.float32)
        """1 where there are data, else 0."""
        self.residual_image: Array = (plane.signal - shafts.intensity) * plane.observed
        """Intensity less the background and the shafts."""
        self.blobs = find_blobs(self.residual_image, shafts.intensity, plane.noise)
