"""The energy term that fits a curve to an outline that the user gave."""

from dataclasses import dataclass

import numpy as np

from spinetrace.core.levelset.energy import EnergyAccumulator
from spinetrace.core.levelset.space import Linearisation
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.imaging import offset_affine, warp_affine
from spinetrace.core.numerics.patch import Patch


@dataclass(frozen=True)
class TargetDistance:
    """The energy ½ Σ weight × (φ − target)²: the L2 distance of thesis Eq. 2.25, weighted by pixel.

    Attributes
    ----------
    distance : Patch
        The target's signed distance function, float32, in working-grid pixels.
    weights : float32 ndarray
        With the shape of the patch.
    """

    distance: Patch
    weights: Array

    @classmethod
    def from_outline(cls, distance: Patch, sigma: float, weight: float | Array) -> TargetDistance:
        """Build a term whose weights decay with distance from the outline, since φ is only reliable near it.

        Parameters
        ----------
        distance : Patch
            The outline's signed distance function, in working-grid pixels.
        sigma : float
            Of the Gaussian decay, in working-grid pixels.
        weight : float or ndarray
            On the outline: one value, or one for each pixel of `distance`.
        """
        return cls(distance, (weight * np.exp(-0.5 * (distance.values / sigma) ** 2)).astype(np.float32))

    def add_to(self, accumulator: EnergyAccumulator, linearisation: Linearisation, states: Array) -> None:
        """Add the energy and its derivatives, which are exact for the linearised φ. See `Term.add_to`."""
        affine = offset_affine(linearisation.to_image, self.distance.top, self.distance.left)
        window_shape = linearisation.distance.shape
        target = warp_affine(self.distance.values, affine, window_shape, 0.0).ravel()
        weights = warp_affine(self.weights, affine, window_shape, 0.0).ravel()
        changes = (states - linearisation.state).astype(np.float32)
        residuals = linearisation.distance.ravel() - target + changes @ linearisation.basis.T
        accumulator.energy[:] += 0.5 * residuals**2 @ weights
        if accumulator.gradient.size:
            accumulator.gradient[:] += (residuals * weights) @ linearisation.basis
        if accumulator.hessian.size:
            accumulator.hessian[:] += (linearisation.basis.T * weights) @ linearisation.basis
