"""Metropolis-Hastings sampling of shapes in one image, which gives the first frame's particles.

The method follows Erdil et al., "MCMC Shape Sampling for Image Segmentation with Nonparametric Shape Priors" (CVPR
2016). Each chain is assigned a class by its posterior probability. At each step it draws a subset of that class's
training shapes by similarity, proposes a Langevin step towards the data and that subset, and accepts or rejects it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spinetrace.core.inference.evolution import Minimum, StepCallback
from spinetrace.core.inference.particles import ParticleSet, allocate_particles, logsumexp, merge_modes
from spinetrace.core.levelset.energy import Term, evaluate_terms
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.priors.density import KernelDensity


class Parameters(NamedTuple):
    """The constants of the proposal distribution."""

    subset_size: int = 5  # training shapes that contribute to one proposal
    step_size: float = 0.3  # of a full Newton step: about half the proposals are accepted in 30 dimensions
    initial_dispersion: float = 0.5  # of the chains around the MAP estimate, in posterior standard deviations


PARAMETERS = Parameters()


@dataclass(frozen=True)
class ShapeClass:
    """One class of shapes, fitted to the image.

    Attributes
    ----------
    log_probability : float
        The class's prior log probability.
    prior : KernelDensity
        Over the states of this class.
    map_estimate : Minimum
        The curve of minimum energy under `prior` and the data.
    extra_terms : sequence of Term
        Energy terms that apply to this class alone.
    """

    log_probability: float
    prior: KernelDensity
    map_estimate: Minimum
    extra_terms: Sequence[Term] = ()

    @property
    def log_posterior(self) -> float:
        """The class's unnormalised log posterior probability, by Laplace's method."""
        return self.log_probability + self.map_estimate.log_evidence


def sample_modes(
    classes: Sequence[ShapeClass],
    terms: Sequence[Term],
    *,
    chain_count: int,
    step_count: int,
    noise_fraction: float,
    max_mode_count: int,
    rng: np.random.Generator,
    on_step: StepCallback | None = None,
) -> list[ParticleSet]:
    """Sample the posterior of one frame, with one particle from the end of each Markov chain.

    Parameters
    ----------
    classes : sequence of ShapeClass
    terms : sequence of Term
        The frame's energy terms, without the shape prior.
    chain_count : int
        Over all classes.
    step_count : int
        The length of each chain.
    noise_fraction, max_mode_count
        As in `ParticleFilter`.
    rng : numpy.random.Generator
    on_step : callable, optional
        Called with the states of one class's chains after each step.

    Returns
    -------
    list of ParticleSet
        The posterior's modes, heaviest first.
    """
    log_posteriors = [shape_class.log_posterior for shape_class in classes]
    sample_counts = allocate_particles(log_posteriors, chain_count, rng)
    log_total = logsumexp(log_posteriors)
    particle_sets = []
    for shape_class, sample_count, log_posterior in zip(classes, sample_counts, log_posteriors, strict=True):
        if not sample_count:
            continue
        samples = _run_chains(shape_class, terms, sample_count, step_count, rng, on_step)
        # Each sample becomes a Gaussian. Shrinking the centres towards the mean preserves the total variance.
        root = shape_class.map_estimate.root
        mean = (samples.sum(0) + shape_class.map_estimate.state) / (sample_count + 1)
        centres = mean + noise_fraction * (samples - mean)
        component_covariance = (1 - noise_fraction**2) * root @ root.T
        log_weights = np.full(sample_count, log_posterior - log_total - np.log(sample_count))
        particle_sets.append(ParticleSet.from_log_weights(centres, log_weights, component_covariance))
    return merge_modes(particle_sets, max_mode_count)[0]


def _run_chains(
    shape_class: ShapeClass,
    terms: Sequence[Term],
    chain_count: int,
    step_count: int,
    rng: np.random.Generator,
    on_step: StepCallback | None,
) -> Array:
    """Return the (chain_count, state_size) final states of one class's chains."""
    prior = shape_class.prior
    map_estimate = shape_class.map_estimate
    root = map_estimate.root
    noise_shape = chain_count, len(root)
    all_terms = [*terms, *shape_class.extra_terms]

    # Gradients and steps are in coordinates that whiten the Laplace approximation. One kernel's gradient is
    # (state − offset) @ prior_precision − attractions[kernel].
    to_proposal = prior.root.T @ root
    prior_precision = prior.root @ to_proposal
    attractions = prior.whitened_centres @ to_proposal

    def evaluate_states(states: Array) -> tuple[Array, Array, Array, Array]:
        """Return `states`, their energies, their gradients without the attraction, and the responsibilities."""
        data_energy = evaluate_terms(all_terms, map_estimate.linearisation, states)
        responsibilities, prior_energies, _ = prior.compute_responsibilities(states)
        gradients = data_energy.gradient @ root + (states - prior.offsets) @ prior_precision
        return states, data_energy.energy + prior_energies, gradients, responsibilities

    initial_offsets = PARAMETERS.initial_dispersion * rng.standard_normal(noise_shape) @ root.T
    current = evaluate_states(map_estimate.state + initial_offsets)
    states, energies, gradients, responsibilities = current  # updated in place
    step_size = PARAMETERS.step_size
    chains = np.arange(chain_count)[:, None]
    for _ in range(step_count):
        subsets = _draw_subsets(responsibilities, rng)
        attraction = attractions[subsets].mean(1)
        noise = np.sqrt(2 * step_size) * rng.standard_normal(noise_shape)
        steps = noise - step_size * (gradients - attraction)
        proposed = evaluate_states(states + steps @ root.T)
        _, new_energies, new_gradients, new_responsibilities = proposed

        # The Metropolis-Hastings ratio. The reverse move must draw the same subset.
        reverse_noise = step_size * (new_gradients - attraction) - steps
        subset_ratios = (new_responsibilities[chains, subsets] + 1e-300) / (responsibilities[chains, subsets] + 1e-300)
        log_ratios = energies - new_energies + np.log(subset_ratios).sum(1)
        log_ratios += (noise**2 - reverse_noise**2).sum(1) / (4 * step_size)
        is_accepted = np.log(1 - rng.random(chain_count)) < log_ratios
        for values, new_values in zip(current, proposed, strict=True):
            values[is_accepted] = new_values[is_accepted]
        if on_step:
            on_step(states.copy())
    return states


def _draw_subsets(responsibilities: Array, rng: np.random.Generator) -> Array:
    """Return the indices of each chain's training shapes, (chain_count, subset_size), by inverse transform sampling."""
    chain_count, shape_count = responsibilities.shape
    chains = np.arange(chain_count)[:, None]
    # Each row sums to 1, so one cumulative sum serves all the chains.
    indices = responsibilities.cumsum().searchsorted(chains + rng.random((chain_count, PARAMETERS.subset_size)))
    return np.asarray((indices - shape_count * chains).clip(0, shape_count - 1))
