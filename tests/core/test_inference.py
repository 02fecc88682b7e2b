"""The filter, the smoother and the sampler, on models whose posteriors are known exactly."""

from itertools import product

import numpy as np
import pytest
from scipy import stats

from spinetrace.core.inference.dynamics import Transition
from spinetrace.core.inference.evolution import evolve_curve
from spinetrace.core.inference.filter import ParticleFilter
from spinetrace.core.inference.particles import ParticleSet, merge_modes
from spinetrace.core.inference.presence import PresenceChain
from spinetrace.core.inference.sampler import ShapeClass, sample_modes
from spinetrace.core.inference.smoother import BackwardLink, Estimate, Smoother
from spinetrace.core.levelset.space import Linearisation
from spinetrace.core.numerics.batching import run_task
from spinetrace.core.priors.density import KernelDensity, build_gaussian

GRID = np.linspace(-12, 12, 1201)


class ScalarSpace:
    """A state space whose states are scalars, with no curve."""

    def linearise_curve(self, state):
        return Linearisation(state, np.empty((0, 0), np.float32), np.empty((0, 1), np.float32), np.eye(2, 3), 1.0)


class RandomWalk:
    """x → 0.9 x + one of `steps` + noise, with a σ for each regime."""

    def __init__(self, sigmas, steps=(0.0,)):
        self.sigmas = sigmas
        self.steps = np.array(steps)[:, None]

    def build_transitions(self, particle_set):
        log_weights = np.full((len(particle_set.centres), len(self.steps)), -np.log(len(self.steps)))
        densities = [
            KernelDensity.from_covariance(
                self.steps,
                log_weights[:1],
                0.9 * particle_set.mean[None],
                0.81 * particle_set.component_covariance + sigma**2,
            )
            for sigma in self.sigmas
        ]
        return [Transition(np.array([0.9]), density, log_weights) for density in densities]

    def build_transition_matrix(self, probabilities):
        kernels = [
            stats.norm.pdf(GRID[:, None], 0.9 * GRID + step, sigma) * probability / len(self.steps)
            for (sigma, probability), step in product(zip(self.sigmas, probabilities, strict=True), self.steps[:, 0])
        ]
        return sum(kernels) * (GRID[1] - GRID[0])


def run_filter(walk, probabilities, observations, noise_fraction, particle_count):
    particle_filter = ParticleFilter(ScalarSpace(), particle_count, 20, noise_fraction=noise_fraction)
    rng = np.random.default_rng(0)
    modes = [ParticleSet.from_state(np.zeros(1))]
    for observation in observations:
        terms = [build_gaussian(np.array([observation]), np.array([[0.49]]))]
        proposals = run_task(particle_filter.find_proposal_modes(modes, walk, np.array(probabilities), terms))
        step = run_task(particle_filter.propagate_particles(proposals, terms, rng))
        modes = step.modes
        yield step


def run_grid_filter(walk, probabilities, observations):
    belief = np.isclose(GRID, 0) * 1.0
    matrix = walk.build_transition_matrix(probabilities)
    for observation in observations:
        belief = stats.norm.pdf(observation, GRID, 0.7) * (matrix @ belief)
        evidence, belief = belief.sum(), belief / belief.sum()
        yield belief, np.log(evidence)


def compute_moments(modes):
    mean = sum(np.exp(mode.log_mass) * mode.mean[0] for mode in modes)
    return mean, sum(np.exp(mode.log_mass) * (mode.covariance[0, 0] + (mode.mean[0] - mean) ** 2) for mode in modes)


@pytest.mark.parametrize(
    ("walk", "probabilities", "noise_fraction"),
    [
        (RandomWalk([0.5]), [1.0], 0.4),
        (RandomWalk([0.5]), [1.0], 1.0),
        (RandomWalk([0.3, 2.5]), [0.8, 0.2], 0.4),
        (RandomWalk([0.3, 2.5]), [0.8, 0.2], 1.0),
        (RandomWalk([0.6], steps=[-0.5, 0.7]), [1.0], 1.0),
    ],
    ids=["linear", "linear, points", "jumps", "jumps, points", "two kernels, points"],
)
def test_filter_matches_the_exact_posterior(walk, probabilities, noise_fraction):
    observations = [0.3, -0.4, 0.9, 4.2, 3.6, 3.9, 2.0]
    steps = run_filter(walk, probabilities, observations, noise_fraction, 40_000)
    for step, (belief, log_evidence) in zip(steps, run_grid_filter(walk, probabilities, observations), strict=True):
        mean, variance = compute_moments(step.modes)
        assert mean == pytest.approx(belief @ GRID, abs=0.1)
        assert variance == pytest.approx(belief @ GRID**2 - (belief @ GRID) ** 2, rel=0.25)
        assert step.log_evidence == pytest.approx(log_evidence, abs=0.25)


def test_smoother_matches_the_exact_smoother():
    walk = RandomWalk([0.5])
    observations = [0.3, -0.4, 0.9, 1.5, 1.1]
    smoother = Smoother()
    for frame, step in enumerate(run_filter(walk, [1.0], observations, 0.4, 2000)):
        mode = step.modes[0]
        smoother.add_estimate(
            frame,
            Estimate(mode.mean, mode.covariance, 1, 1, 1, 0),
            BackwardLink(step.backward, PresenceChain(0.01, 0.01)),
        )
    smoothed = smoother.pop_smoothed(set(range(5)))
    backward_message = np.ones_like(GRID)
    for frame, (belief, _) in reversed(list(enumerate(run_grid_filter(walk, [1.0], observations)))):
        assert smoothed[frame].state[0] == pytest.approx(
            belief * backward_message @ GRID / (belief @ backward_message), abs=0.02
        )
        backward_message = (
            backward_message * stats.norm.pdf(observations[frame], GRID, 0.7)
        ) @ walk.build_transition_matrix([1.0])


def test_sampler_matches_the_exact_posterior():
    """Two classes of three shapes each, and an observation that is compatible with both."""
    shapes = np.array([[-3.2, -2.0, -1.1], [1.0, 2.1, 3.5]])
    terms = [build_gaussian(np.array([0.4]), np.array([[4.0]]))]
    classes = []
    for centres in shapes:
        prior = KernelDensity.from_covariance(
            centres[:, None], np.full((1, 3), -np.log(3)), np.zeros((1, 1)), np.array([[0.3]])
        )
        minimum = run_task(evolve_curve(ScalarSpace(), terms, prior, centres[1:2], 30))
        classes.append(ShapeClass(np.log(0.5), prior, minimum))
    modes = sample_modes(
        classes,
        terms,
        chain_count=4000,
        step_count=150,
        noise_fraction=1.0,
        max_mode_count=3,
        rng=np.random.default_rng(0),
    )
    samples = np.concatenate([mode.centres[:, 0] for mode in modes])
    exact_density = stats.norm.pdf(GRID, 0.4, 2) * stats.norm.pdf(GRID[:, None], shapes.ravel(), 0.3**0.5).sum(1)
    assert len(modes) == 2
    assert np.mean(samples > 0) == pytest.approx(exact_density[GRID > 0].sum() / exact_density.sum(), abs=0.05)
    for side in (-1, 1):
        cumulative = np.cumsum(exact_density * (side * GRID > 0))
        distance = stats.kstest(samples[side * samples > 0], lambda x, c=cumulative: np.interp(x, GRID, c / c[-1]))
        assert distance.statistic < 0.04


def test_presence_matches_a_sum_over_all_histories():
    chain = PresenceChain(0.1, 0.05)
    evidence = [0.5, -2.0, 1.0, -3.0]
    transition_matrix = np.array([[0.95, 0.05], [0.1, 0.9]])
    histories = np.array(list(product((0, 1), repeat=4)))
    weights = np.array(
        [
            transition_matrix[np.r_[1, history[:-1]], history].prod() * np.exp(history @ evidence)
            for history in histories
        ]
    )
    filtered = [1.0]
    for log_likelihood_ratio in evidence:
        filtered.append(chain.update_probability(filtered[-1], log_likelihood_ratio))
    smoothed = [filtered[-1]]
    for probability in filtered[-2:0:-1]:
        smoothed.insert(0, chain.smooth_probability(probability, smoothed[0]))
    np.testing.assert_allclose(smoothed, weights @ histories / weights.sum())


def test_two_modes_are_not_averaged():
    minor_mode, major_mode = (
        ParticleSet.from_log_weights(np.array([[x]]), np.log([weight]), np.array([[0.1]]))
        for x, weight in ((0.0, 0.3), (9.0, 0.7))
    )
    modes, _ = merge_modes([minor_mode, major_mode], 3)
    assert [mode.mean[0] for mode in modes] == [9, 0]
