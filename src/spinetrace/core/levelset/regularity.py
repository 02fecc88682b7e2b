"""The regularisation of a curve that has no shape prior."""

from dataclasses import dataclass

import numpy as np

from spinetrace.core.levelset.energy import EnergyAccumulator
from spinetrace.core.levelset.space import Linearisation
from spinetrace.core.numerics.compiled import Array

_DELTA_SIGMA = 1.0  # grid pixels, of the smoothed Dirac delta


@dataclass(frozen=True)
class Regularity:
    """A length penalty (thesis Eq. 2.8), plus the distance regularisation of Li et al. (CVPR 2005).

    Attributes
    ----------
    length_weight : float
        Of ∫ δ(φ) |∇φ|, the length of the outline.
    eikonal_weight : float
        Of ½ ∫ (|∇φ| − 1)², which keeps φ a signed distance function.
    """

    length_weight: float
    eikonal_weight: float

    def add_to(self, accumulator: EnergyAccumulator, linearisation: Linearisation, states: Array) -> None:
        """Add the energy, its gradient, and a weighted Laplacian as its Hessian. See `Term.add_to`."""
        # Channel 0 is φ at the expansion point, and the others are its derivatives by the state.
        basis_images = linearisation.basis.reshape(*linearisation.distance.shape, -1)
        channels = np.concatenate([linearisation.distance[..., None], basis_images], axis=2)
        value_basis, y_basis, x_basis = _sample_pixel_corners(channels, linearisation.scale)
        coefficients = np.column_stack([np.ones(len(states)), states - linearisation.state]).T.astype(np.float32)
        distance = value_basis @ coefficients
        slope_y, slope_x = y_basis @ coefficients, x_basis @ coefficients
        slope = np.sqrt(slope_y**2 + slope_x**2 + 0.01)
        delta = _compute_smoothed_delta(distance)
        pixel_area = linearisation.scale**2
        energy_density = self.length_weight * delta * slope + 0.5 * self.eikonal_weight * (slope - 1) ** 2
        accumulator.energy[:] += pixel_area * energy_density.sum(0)
        if accumulator.gradient.size:
            slope_derivative = (self.length_weight * delta + self.eikonal_weight * (slope - 1)) / slope
            distance_derivative = -self.length_weight * delta * slope * distance / _DELTA_SIGMA**2
            gradient = (
                distance_derivative.T @ value_basis
                + (slope_derivative * slope_y).T @ y_basis
                + (slope_derivative * slope_x).T @ x_basis
            )
            accumulator.gradient[:] += pixel_area * gradient[:, 1:]
        if accumulator.hessian.size:
            stiffness = self.length_weight * _compute_smoothed_delta(value_basis[:, :1]) + self.eikonal_weight
            for axis_basis in (y_basis[:, 1:], x_basis[:, 1:]):
                accumulator.hessian[:] += pixel_area * (axis_basis.T @ (stiffness * axis_basis))


def _compute_smoothed_delta(distance: Array) -> Array:
    """Return δ(φ), approximated by a Gaussian."""
    return np.asarray(np.exp(-0.5 * (distance / _DELTA_SIGMA) ** 2) / np.float32(_DELTA_SIGMA * np.sqrt(2 * np.pi)))


def _sample_pixel_corners(channels: Array, scale: float) -> list[Array]:
    """Return the values, y derivatives and x derivatives where four pixels meet, as (corners, channels) arrays."""
    upper, lower = channels[:-1], channels[1:]
    row_sums = upper + lower
    row_differences = lower - upper
    values = (row_sums[:, 1:] + row_sums[:, :-1]) / 4
    y_derivatives = (row_differences[:, 1:] + row_differences[:, :-1]) / (2 * scale)
    x_derivatives = (row_sums[:, 1:] - row_sums[:, :-1]) / (2 * scale)
    return [samples.reshape(-1, channels.shape[2]) for samples in (values, y_derivatives, x_derivatives)]
