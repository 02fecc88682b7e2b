"""One step of the particle filter (thesis Eq. 3.16 and 3.17), and its single-curve form (Eq. 3.5).

`find_proposal_modes` evolves one maximum a posteriori (MAP) curve for each mode and regime. `propagate_particles` then
samples the particles around those curves, and weights them. Both are coroutines for one object, and their matrix
algebra runs on arrays of shape (branches of all objects, particles, state_size): see `numerics.batching`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from spinetrace.core.inference.dynamics import Dynamics, Transition
from spinetrace.core.inference.evolution import Minimum, Space, StepCallback, compute_newton_step, evolve_curve
from spinetrace.core.inference.particles import (
    ParticleSet,
    allocate_particles,
    logsumexp,
    merge_modes,
    resample_systematic,
)
from spinetrace.core.levelset.energy import Term, evaluate_terms
from spinetrace.core.numerics.batching import batched, gather
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.matrices import compute_inverse_root, compute_moments
from spinetrace.core.priors.density import KernelDensity

_MIN_LOG_WEIGHT_RATIO = math.log(0.04)  # of a branch to the best, below which it gets no particles


class Branch(NamedTuple):
    """One hypothesis for a step: one mode of the previous frame, under one regime.

    Attributes
    ----------
    parent : ParticleSet
        The mode.
    regime : int
        The regime's index.
    log_probability : float
        The prior log probability of the regime.
    transition : Transition
    extra_terms : sequence of Term
        Energy terms that apply to this branch alone.
    """

    parent: ParticleSet
    regime: int
    log_probability: float
    transition: Transition
    extra_terms: Sequence[Term] = ()

    @property
    def prior(self) -> KernelDensity:
        """The predictive density, given the parent's mean."""
        return self.transition.mean_density

    @property
    def expected_state(self) -> Array:
        """The (state_size,) mean of `prior`."""
        return np.asarray(self.prior.offsets[0] + np.exp(self.prior.log_weights[0]) @ self.prior.centres)


ProposalMode = tuple[Branch, Minimum]
"""A branch with its MAP estimate, which is the centre of its proposal distribution."""


class FilterStep(NamedTuple):
    """The result of filtering one frame.

    Attributes
    ----------
    modes : list of ParticleSet
        The posterior, heaviest mode first.
    log_evidence : float
        log p(yᵗ | y¹…ᵗ⁻¹), the denominator of thesis Eq. 3.13.
    regime_probabilities : dict of int to float
        The posterior probability of each regime that has particles.
    backward : (ndarray, ndarray) or None
        The smoother's gain and offset: see `BackwardLink.backward`.
    """

    modes: list[ParticleSet]
    log_evidence: float
    regime_probabilities: dict[int, float]
    backward: tuple[Array, Array] | None


@dataclass(frozen=True)
class ParticleFilter:
    """A particle filter whose proposal is the Laplace approximation around each evolved curve.

    Attributes
    ----------
    space : Space
    particle_count : int
    max_iterations : int
        Of curve evolution, for each MAP estimate.
    max_mode_count : int
        Of the posterior.
    noise_fraction : float
        The fraction of the proposal's σ that is sampled. The remaining variance becomes the particles'
        `component_covariance`.
    """

    space: Space
    particle_count: int
    max_iterations: int
    max_mode_count: int = 3
    noise_fraction: float = 0.4

    async def find_proposal_modes(
        self,
        modes: Sequence[ParticleSet],
        dynamics: Dynamics,
        regime_probabilities: Sequence[float],
        terms: Sequence[Term],
        on_step: StepCallback | None = None,
    ) -> list[ProposalMode]:
        """Evolve a MAP curve for each plausible combination of a mode and a regime.

        Parameters
        ----------
        modes : sequence of ParticleSet
            The previous frame's posterior.
        dynamics : Dynamics
            Its regimes must be in order of increasing process noise.
        regime_probabilities : sequence of float
            The prior probability of each regime.
        terms : sequence of Term
            This frame's energy terms, without the transition prior.
        on_step : callable, optional
            Passed to `evolve_curve`.

        Returns
        -------
        list of ProposalMode
            In order of decreasing posterior weight.
        """

        async def evolve_branch(branch: Branch, state: Array) -> ProposalMode:
            return branch, await evolve_curve(self.space, terms, branch.prior, state, self.max_iterations, on_step)

        branches_by_mode = [build_branches(mode, dynamics, regime_probabilities) for mode in modes]
        proposals = await gather(evolve_branch(branch, branch.parent.mean) for branch, *_ in branches_by_mode)
        min_log_weight = max(map(_compute_log_weight, proposals)) + _MIN_LOG_WEIGHT_RATIO

        async def evolve_if_plausible(branch: Branch, first: Minimum) -> ProposalMode | None:
            """In most frames, the data gradient at the first regime's curve rules out the others unevolved."""
            newton = await compute_newton_step(first.linearisation.state, first.data_energy, branch.prior)
            log_evidence = newton.log_normaliser + newton.decrease - newton.energy
            if branch.parent.log_mass + branch.log_probability + log_evidence > min_log_weight:
                return await evolve_branch(branch, first.state)
            return None

        other_proposals = await gather(
            evolve_if_plausible(branch, first)
            for branches, (_, first) in zip(branches_by_mode, proposals, strict=True)
            for branch in branches[1:]
        )
        return prune_proposals([*proposals, *filter(None, other_proposals)])

    async def propagate_particles(
        self, proposals: Sequence[ProposalMode], terms: Sequence[Term], rng: np.random.Generator
    ) -> FilterStep:
        """Sample and weight the new particles, with each branch as a stratum.

        Parameters
        ----------
        proposals : sequence of ProposalMode
            Each gets particles in proportion to its posterior weight.
        terms : sequence of Term
            This frame's energy terms, without the transition prior.
        rng : numpy.random.Generator

        Returns
        -------
        FilterStep
        """
        log_weights = [_compute_log_weight(proposal) for proposal in proposals]
        particle_counts = allocate_particles(log_weights, self.particle_count, rng)
        allocations = [(*proposal, count) for proposal, count in zip(proposals, particle_counts, strict=True) if count]
        branches = [branch for branch, *_ in allocations]
        strata = await gather(self._sample_branch(*allocation, terms, rng) for allocation in allocations)

        log_evidence = logsumexp([stratum.log_mass for stratum in strata])
        masses = [math.exp(stratum.log_mass - log_evidence) for stratum in strata]
        regime_probabilities: dict[int, float] = {}
        for branch, mass in zip(branches, masses, strict=True):
            regime_probabilities[branch.regime] = regime_probabilities.get(branch.regime, 0) + mass
        modes, heaviest_indices = merge_modes(strata, self.max_mode_count)

        heaviest_mass = sum([masses[index] for index in heaviest_indices])
        kernels = await gather(
            _weight_backward_kernel(branches[index], masses[index] / heaviest_mass) for index in heaviest_indices
        )
        gain, offset = (sum(arrays[1:], arrays[0]) for arrays in zip(*kernels, strict=True))
        return FilterStep(modes, log_evidence, regime_probabilities, (gain, offset))

    async def _sample_branch(
        self,
        branch: Branch,
        map_estimate: Minimum,
        particle_count: int,
        terms: Sequence[Term],
        rng: np.random.Generator,
    ) -> ParticleSet:
        """Return one branch's particles, with their importance weights."""
        parent = branch.parent
        transition = branch.transition
        parent_indices, log_weights = resample_systematic(parent, particle_count, rng.random())
        # Every branch is padded to the full number of particles, so that all fit in one array.
        padded_indices = np.zeros(self.particle_count, int)
        padded_indices[:particle_count] = parent_indices
        noise = np.zeros(((self.particle_count + 1) // 2, len(map_estimate.state)))
        rng.standard_normal(out=noise[: (particle_count + 1) // 2])
        padded_states, log_ratios, component_covariance = await _sample_proposal(
            branch.prior,
            parent.centres.take(padded_indices, 0) * transition.retention,
            transition.log_weights.take(padded_indices, 0),
            map_estimate.state,
            map_estimate.root,
            noise,
            noise_fraction=self.noise_fraction,
        )
        states = padded_states[:particle_count]
        all_terms = [*terms, *branch.extra_terms]
        energy = evaluate_terms(all_terms, map_estimate.linearisation, states, gradient=False).energy
        log_weights = log_weights + log_ratios[:particle_count] - energy  # Eq. 3.16
        log_weights += branch.log_probability + map_estimate.log_normaliser
        return ParticleSet.from_log_weights(states, log_weights, component_covariance)


def build_branches(mode: ParticleSet, dynamics: Dynamics, regime_probabilities: Sequence[float]) -> list[Branch]:
    """Build one branch for each regime.

    Parameters
    ----------
    mode : ParticleSet
        One mode of the previous frame's posterior.
    dynamics : Dynamics
    regime_probabilities : sequence of float
        The prior probability of each regime; all must be positive.
    """
    return [
        Branch(mode, regime, math.log(regime_probabilities[regime]), transition)
        for regime, transition in enumerate(dynamics.build_transitions(mode))
    ]


def select_map_estimate(proposals: Sequence[ProposalMode]) -> FilterStep:
    """Complete a step without particles, by taking the best curve as exact (thesis Eq. 3.3).

    Parameters
    ----------
    proposals : sequence of ProposalMode
        In order of decreasing posterior weight.
    """
    branch, map_estimate = proposals[0]
    log_evidence = logsumexp([_compute_log_weight(proposal) for proposal in proposals])
    return FilterStep([ParticleSet.from_state(map_estimate.state)], log_evidence, {branch.regime: 1.0}, None)


def prune_proposals(proposals: list[ProposalMode]) -> list[ProposalMode]:
    """Sort `proposals` by decreasing posterior weight, and drop those below 4% of the best."""
    proposals = sorted(proposals, key=_compute_log_weight, reverse=True)
    return [
        proposal
        for proposal in proposals
        if _compute_log_weight(proposal) >= _compute_log_weight(proposals[0]) + _MIN_LOG_WEIGHT_RATIO
    ]


def _compute_log_weight(proposal: ProposalMode) -> float:
    """Return a branch's unnormalised log posterior probability, by Laplace's method."""
    branch, map_estimate = proposal
    return branch.parent.log_mass + branch.log_probability + map_estimate.log_evidence


@batched
def _sample_proposal(
    mean_prior: KernelDensity,
    parent_offsets: Array,
    parent_log_weights: Array,
    map_state: Array,
    root: Array,
    noise: Array,
    *,
    noise_fraction: float,
) -> tuple[Array, Array, Array]:
    """Sample f(Cᵗ⁻¹, yᵗ) of Eq. 3.17 plus noise: one Newton step from `map_state`, under each particle's own prior.

    Returns the states, the log ratio of the prior to the unnormalised proposal at each, and their component covariance.
    """
    # The extra last row is for the parents' mean, whose prior gradient is already balanced at `map_state`.
    prior = mean_prior._replace(
        offsets=np.concatenate([parent_offsets, mean_prior.offsets], 1),
        log_weights=np.concatenate([parent_log_weights, mean_prior.log_weights], 1),
    )
    responsibilities, _, deviations = prior.compute_responsibilities(map_state[:, None])
    deviations -= responsibilities @ prior.whitened_centres
    gradients = deviations @ (prior.root.mT @ root)  # in the proposal's whitened coordinates
    steps = gradients[:, -1:] - gradients[:, :-1]
    noise = noise_fraction * noise
    steps[:, ::2] += noise
    steps[:, 1::2] -= noise[:, : steps.shape[1] // 2]  # antithetic pairs, whose noise cancels in the mean
    states = map_state[:, None] + steps @ root.mT
    prior = mean_prior._replace(offsets=parent_offsets, log_weights=parent_log_weights)
    _, energies, _ = prior.compute_responsibilities(states)
    log_ratios = 0.5 * np.vecdot(noise, noise).repeat(2, 1)[:, : steps.shape[1]] - energies
    return states, log_ratios, ((1 - noise_fraction**2) * root) @ root.mT


async def _weight_backward_kernel(branch: Branch, weight: float) -> tuple[Array, Array]:
    """Return the gain and the offset of one branch's backward kernel, times `weight`."""
    parent = branch.parent
    gain, offset = await _compute_backward_kernel(
        parent.mean, parent.covariance, parent.component_covariance, branch.transition.retention, branch.prior
    )
    return weight * gain, weight * offset


@batched
def _compute_backward_kernel(
    mean: Array, covariance: Array, component_covariance: Array, retention: Array, prior: KernelDensity
) -> tuple[Array, Array]:
    """Return the Rauch-Tung-Striebel kernel, E[parent | child] = gain @ child + offset, from the parent's moments."""
    mean_centre, predicted_covariance = compute_moments(prior.centres, np.exp(prior.log_weights[:, 0]))
    # The kernel's covariance already includes the propagated component covariance.
    predicted_covariance += prior.covariance
    predicted_covariance += (covariance - component_covariance) * retention[:, None] * retention[:, :, None]
    root = compute_inverse_root(predicted_covariance)
    gain = covariance * retention[:, None] @ root @ root.mT
    return gain, mean - np.matvec(gain, mean * retention + mean_centre)
