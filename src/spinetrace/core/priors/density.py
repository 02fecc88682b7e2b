"""A Gaussian kernel density (Parzen window estimate) as an energy term. Every shape prior is one."""

import math
from typing import NamedTuple

import numpy as np

from spinetrace.core.levelset.energy import EnergyAccumulator
from spinetrace.core.levelset.space import Linearisation
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.matrices import compute_inverse_root, compute_moments, normalise_rows


class KernelDensity(NamedTuple):
    """The energy −log Σᵢ weight(n, i) × N(state(n); offset(n) + centre(i), covariance), for each curve n.

    With equal weights and no offset, it is the static prior (thesis Eq. 2.31) and its force is Eq. 2.36. With weights
    from each curve's parent, it is the temporal prior (Eq. 3.7) and its force is Eq. 3.9. Unlike Eq. 3.7, it is
    normalised, so it can compare particles that have different parents.

    All the arrays, and the states, may have a further first axis for a batch of densities.

    Attributes
    ----------
    centres : (kernel_count, state_size) ndarray
    log_weights : (n or 1, kernel_count) ndarray
        The weights of each row sum to 1.
    offsets : (n or 1, state_size) ndarray
        Added to every centre.
    covariance : (state_size, state_size) ndarray
        Of every kernel.
    root : (state_size, state_size) ndarray
        The whitening matrix: ``root @ root.T`` is the inverse of `covariance`.
    whitened_centres : (kernel_count, state_size) ndarray
        ``centres @ root``.
    """

    centres: Array
    log_weights: Array
    offsets: Array
    covariance: Array
    root: Array
    whitened_centres: Array

    @classmethod
    def from_covariance(cls, centres: Array, log_weights: Array, offsets: Array, covariance: Array) -> KernelDensity:
        """Build a density, and compute its whitening matrix.

        Parameters
        ----------
        centres, log_weights, offsets, covariance : float64 ndarray
            The attributes of those names. `covariance` must be positive definite.
        """
        root = compute_inverse_root(covariance)
        return cls(centres, log_weights, offsets, covariance, root, centres @ root)

    def add_to(self, accumulator: EnergyAccumulator, linearisation: Linearisation, states: Array) -> None:
        """Add the energy and its derivatives, which depend on the states alone. See `Term.add_to`."""
        self.add_energy(accumulator, states)

    def add_energy(self, accumulator: EnergyAccumulator, states: Array) -> None:
        """Add the energy and its requested derivatives.

        Parameters
        ----------
        accumulator : EnergyAccumulator
            Modified in place. The Hessian is approximated at the first state.
        states : (n, state_size) float64 ndarray
        """
        energy, gradient, hessian = accumulator
        responsibilities, energies, whitened_states = self.compute_responsibilities(states)
        energy += energies
        if gradient.size:
            gradient += (whitened_states - responsibilities @ self.whitened_centres) @ self.root.mT
        if hessian.size:
            # Where kernels overlap, the local covariance is one kernel's plus that of their centres.
            _, local_covariance = compute_moments(self.whitened_centres, responsibilities[..., 0, :])
            local_root = self.root @ compute_inverse_root(local_covariance + np.eye(states.shape[-1]))
            hessian += local_root @ local_root.mT

    def compute_responsibilities(self, states: Array) -> tuple[Array, Array, Array]:
        """Compute the posterior probability of each kernel, given each state: α / Σα in thesis Eq. 2.36.

        Parameters
        ----------
        states : (n, state_size) float64 ndarray

        Returns
        -------
        responsibilities : (n, kernel_count) ndarray
        energies : (n,) ndarray
        whitened_states : (n, state_size) ndarray
            ``(states - offsets) @ root``.
        """
        centres = self.whitened_centres
        whitened_states = (states - self.offsets) @ self.root
        # −½ |z − c|² = z·c − ½ |c|² − ½ |z|², and the last term does not depend on the kernel.
        logits = whitened_states @ centres.mT
        logits += self.log_weights - 0.5 * np.vecdot(centres, centres)[..., None, :]
        log_sums = normalise_rows(logits)
        log_peak = np.log(self.root.diagonal(0, -2, -1) / math.sqrt(math.tau)).sum(-1, keepdims=True)
        return logits, 0.5 * np.vecdot(whitened_states, whitened_states) - log_sums - log_peak, whitened_states


def build_gaussian(mean: Array, covariance: Array) -> KernelDensity:
    """Build the energy term of a single multivariate normal distribution.

    Parameters
    ----------
    mean : (state_size,) float64 ndarray
    covariance : (state_size, state_size) float64 ndarray
    """
    return KernelDensity.from_covariance(np.zeros((1, len(mean))), np.zeros((1, 1)), mean[None], covariance)
