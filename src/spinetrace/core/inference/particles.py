"""Weighted particles (thesis Eq. 3.15): their moments, resampling, and clustering into modes."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.matrices import compute_inverse_root, compute_moments, normalise_rows


class Parameters(NamedTuple):
    """The thresholds for resampling, and for merging and pruning modes."""

    min_effective_fraction: float = 0.5  # resample below this effective sample size per particle
    min_log_mass_ratio: float = math.log(0.03)  # of a mode to the heaviest, below which it is pruned
    merge_threshold: float = 4.0  # squared Mahalanobis distance below which two particle sets are merged
    merge_threshold_per_dimension: float = 0.5  # added to that for each element of the state


PARAMETERS = Parameters()


class ParticleSet(NamedTuple):
    """One mode of a posterior, as a mixture of Gaussian particles that all have one covariance.

    A few dozen points cannot represent a posterior in about thirty dimensions, and would lose the information of
    earlier frames within a frame or two. The common covariance retains it. If it is zero, the particles are the
    thesis's points.

    Attributes
    ----------
    centres : (n, state_size) float64 ndarray
        The mean of each particle.
    component_covariance : (state_size, state_size) ndarray
        The covariance of each particle.
    log_mass : float
        The log weight of the whole mode.
    weights : (n,) ndarray
        They sum to 1.
    mean : (state_size,) ndarray
    covariance : (state_size, state_size) ndarray
        Of the whole mixture.
    effective_size : float
        The effective sample size, 1 / Σ weight².
    """

    centres: Array
    component_covariance: Array
    log_mass: float
    weights: Array
    mean: Array
    covariance: Array
    effective_size: float

    @classmethod
    def from_log_weights(cls, centres: Array, log_weights: Array, component_covariance: Array) -> ParticleSet:
        """Build a particle set, and compute its moments.

        Parameters
        ----------
        centres : (n, state_size) float64 ndarray
        log_weights : (n,) float64 ndarray
            Unnormalised. Their log-sum-exp becomes `log_mass`.
        component_covariance : (state_size, state_size) float64 ndarray
        """
        weights = log_weights.copy()
        log_mass = float(normalise_rows(weights))
        mean, covariance = compute_moments(centres, weights)
        effective_size = 1 / float(weights @ weights)
        return cls(
            centres, component_covariance, log_mass, weights, mean, covariance + component_covariance, effective_size
        )

    @classmethod
    def from_state(cls, state: Array) -> ParticleSet:
        """Return a point mass at a (state_size,) `state` that is known exactly (thesis Eq. 3.3)."""
        return cls.from_log_weights(state[None], np.zeros(1), np.zeros((len(state), len(state))))

    @property
    def log_weights(self) -> Array:
        """The (n,) log weights, including the mode's own."""
        return np.asarray(np.log(self.weights + 1e-300) + self.log_mass)

    def shift_states(self, offset: Array) -> ParticleSet:
        """Return a copy with a (state_size,) `offset` added to every particle."""
        return self._replace(centres=self.centres + offset, mean=self.mean + offset)


def resample_systematic(particles: ParticleSet, particle_count: int, uniform_draw: float) -> tuple[Array, Array]:
    """Select the parents of new particles by systematic resampling (Kitagawa 1996).

    If the count is unchanged and the effective sample size is high enough, each particle is its own parent instead.

    Parameters
    ----------
    particles : ParticleSet
    particle_count : int
        The number of new particles.
    uniform_draw : float
        A random number in [0, 1).

    Returns
    -------
    parent_indices : (particle_count,) int64 ndarray
    log_weights : (particle_count,) ndarray
        Their log-sum-exp is ``particles.log_mass``.
    """
    weights = particles.weights
    min_effective_size = PARAMETERS.min_effective_fraction * particle_count
    if particle_count == len(weights) and particles.effective_size >= min_effective_size:
        return np.arange(particle_count), particles.log_weights
    parent_indices = weights[:-1].cumsum().searchsorted((np.arange(particle_count) + uniform_draw) / particle_count)
    return parent_indices, np.full(particle_count, particles.log_mass - math.log(particle_count))


def allocate_particles(log_weights: Sequence[float], particle_count: int, rng: np.random.Generator) -> list[int]:
    """Divide particles among strata in proportion to their weights, with unbiased systematic rounding.

    Parameters
    ----------
    log_weights : sequence of float
        Of the strata, unnormalised.
    particle_count : int
    rng : numpy.random.Generator

    Returns
    -------
    list of int
        One count for each stratum. They sum to `particle_count`.
    """
    log_total = logsumexp(log_weights)
    offset = rng.random()
    cumulative_weights = accumulate(math.exp(log_weight - log_total) for log_weight in log_weights)
    ends = [min(int(particle_count * weight + offset), particle_count) for weight in cumulative_weights]
    return [end - start for start, end in pairwise([0, *ends[:-1], particle_count])]


def logsumexp(log_values: Sequence[float]) -> float:
    """Return log Σ exp(`log_values`) without overflow. For a few values, this is faster than SciPy's."""
    maximum = max(log_values)
    return maximum + math.log(sum([math.exp(log_value - maximum) for log_value in log_values]))


def merge_modes(particle_sets: Sequence[ParticleSet], max_mode_count: int) -> tuple[list[ParticleSet], list[int]]:
    """Cluster overlapping particle sets greedily into modes, since a mean is only meaningful within one mode.

    Parameters
    ----------
    particle_sets : sequence of ParticleSet
    max_mode_count : int
        Lighter modes are pruned, as are those of negligible mass.

    Returns
    -------
    modes : list of ParticleSet
        Heaviest first, with masses that sum to 1.
    heaviest_indices : list of int
        The indices of the `particle_sets` that form the heaviest mode.
    """
    if len(particle_sets) == 1:
        return [particle_sets[0]._replace(log_mass=0.0)], [0]
    clusters: list[list[int]] = []
    for index in sorted(range(len(particle_sets)), key=lambda index: -particle_sets[index].log_mass):
        for cluster in clusters:
            if _is_same_mode(particle_sets[cluster[0]], particle_sets[index]):
                cluster.append(index)
                break
        else:
            clusters.append([index])
    merged = [(_merge_particle_sets([particle_sets[index] for index in cluster]), cluster) for cluster in clusters]
    merged.sort(key=lambda pair: -pair[0].log_mass)
    heaviest_mode, heaviest_indices = merged[0]
    min_log_mass = heaviest_mode.log_mass + PARAMETERS.min_log_mass_ratio
    modes = [mode for mode, _ in merged[:max_mode_count] if mode.log_mass > min_log_mass]
    log_total = logsumexp([mode.log_mass for mode in modes])
    return [mode._replace(log_mass=mode.log_mass - log_total) for mode in modes], heaviest_indices


def _is_same_mode(first: ParticleSet, second: ParticleSet) -> bool:
    """Test the Mahalanobis distance between two means, under the sum of the covariances."""
    whitened = (first.mean - second.mean) @ compute_inverse_root(first.covariance + second.covariance)
    threshold = PARAMETERS.merge_threshold + PARAMETERS.merge_threshold_per_dimension * len(whitened)
    return bool(whitened @ whitened < threshold)


def _merge_particle_sets(particle_sets: list[ParticleSet]) -> ParticleSet:
    """Concatenate the particles, and average their component covariances by mass."""
    if len(particle_sets) == 1:
        return particle_sets[0]
    log_total = logsumexp([particles.log_mass for particles in particle_sets])
    component_covariance = np.add.reduce(
        [math.exp(particles.log_mass - log_total) * particles.component_covariance for particles in particle_sets]
    )
    centres = np.concatenate([particles.centres for particles in particle_sets])
    log_weights = np.concatenate([particles.log_weights for particles in particle_sets])
    return ParticleSet.from_log_weights(centres, log_weights, component_covariance)
