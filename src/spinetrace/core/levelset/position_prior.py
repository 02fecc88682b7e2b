"""A Gaussian energy term that holds a curve's position, or its brightness, near a measurement."""

from typing import NamedTuple

from spinetrace.core.levelset.energy import EnergyAccumulator
from spinetrace.core.levelset.space import Linearisation
from spinetrace.core.numerics.compiled import Array, jit


class PositionPrior(NamedTuple):
    """The energy ½ Σ precision × (state − value)², over the first k elements of the state.

    Attributes
    ----------
    values : (k,) float64 ndarray
        The measurements, indexed like a state.
    precisions : (k,) float64 ndarray
        Their inverse variances. 0 for an element that was not measured.
    """

    values: Array
    precisions: Array

    def add_to(self, accumulator: EnergyAccumulator, linearisation: Linearisation, states: Array) -> None:
        """Add the energy and its exact derivatives. See `Term.add_to`."""
        _add_quadratic_energy(
            accumulator.energy, accumulator.gradient, accumulator.hessian, states, self.values, self.precisions
        )


@jit
def _add_quadratic_energy(
    energy: Array, gradient: Array, hessian: Array, states: Array, values: Array, precisions: Array
) -> None:
    for k in range(len(values)):
        for n in range(len(states)):
            energy[n] += 0.5 * precisions[k] * (states[n, k] - values[k]) ** 2
            if gradient.size:
                gradient[n, k] += precisions[k] * (states[n, k] - values[k])
        if hessian.size:
            hessian[k, k] += precisions[k]
