"""A curve's energy, as a sum of terms."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from spinetrace.core.levelset.space import Linearisation
from spinetrace.core.numerics.compiled import Array


class EnergyAccumulator(NamedTuple):
    """The arrays that energy terms add to, for n curves. An array that is not requested has size 0.

    Attributes
    ----------
    energy : (n,) float64 ndarray
    gradient : (n, state_size) float64 ndarray
    hessian : (state_size, state_size) float64 ndarray
        A positive semidefinite approximation, at the linearisation's expansion point.
    """

    energy: Array
    gradient: Array
    hessian: Array


class Term(Protocol):
    """One summand of a curve's energy, which is the negative logarithm of a density."""

    def add_to(self, accumulator: EnergyAccumulator, linearisation: Linearisation, states: Array) -> None:
        """Add this term's energy, and its gradient and Hessian if they are requested.

        Parameters
        ----------
        accumulator : EnergyAccumulator
            Modified in place.
        linearisation : Linearisation
            Gives φ for states near its expansion point.
        states : (n, state_size) float64 ndarray
            The curves to evaluate.
        """


def evaluate_terms(
    terms: Sequence[Term],
    linearisation: Linearisation,
    states: Array,
    *,
    gradient: bool = True,
    hessian: bool = False,
) -> EnergyAccumulator:
    """Sum energy terms for a batch of curves.

    Parameters
    ----------
    terms : sequence of Term
    linearisation : Linearisation
        About a state near `states`.
    states : (n, state_size) float64 ndarray
    gradient, hessian : bool
        Whether to compute each derivative.

    Returns
    -------
    EnergyAccumulator
    """
    state_count, state_size = states.shape
    accumulator = EnergyAccumulator(
        np.zeros(state_count),
        np.zeros((state_count if gradient else 0, state_size)),
        np.zeros((state_size if hessian else 0, state_size)),
    )
    for term in terms:
        term.add_to(accumulator, linearisation, states)
    return accumulator
