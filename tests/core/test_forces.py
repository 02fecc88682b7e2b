"""Each gradient is the derivative of its energy, and each energy matches its published equation."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage, stats

from spinetrace.core.inference.dynamics import Regime, StaticDynamics, TemporalDynamics
from spinetrace.core.inference.evolution import evolve_curve
from spinetrace.core.inference.particles import ParticleSet
from spinetrace.core.levelset.chan_vese import ChanVese, Clutter, Optics, apply_precision
from spinetrace.core.levelset.energy import evaluate_terms
from spinetrace.core.levelset.logit_region import LogitRegion
from spinetrace.core.levelset.position_prior import PositionPrior
from spinetrace.core.levelset.regularity import Regularity
from spinetrace.core.levelset.space import FIRST_MODE, LOG_BRIGHTNESS, SHAPE, build_cosine_space
from spinetrace.core.levelset.target import TargetDistance
from spinetrace.core.numerics.batching import run_batched, run_task
from spinetrace.core.numerics.blur import blur_batch, blur_image
from spinetrace.core.numerics.matrices import compute_inverse_root
from spinetrace.core.numerics.patch import Patch
from spinetrace.core.priors.learning import estimate_temporal_kernel
from spinetrace.io.priors import load_builtin_prior

PRIOR = load_builtin_prior()
STATE = np.r_[30.3, 28.6, 0.4, 0.1, 0.3, PRIOR.before[6]]
Y, X = np.indices((64, 64), np.float32)
DISC = np.hypot(Y - 31, X - 29) - 5
WEIGHTS = np.random.default_rng(0).uniform(0.5, 2, Y.shape).astype(np.float32)
REGIME = Regime(np.eye(5) * 0.3, 6)
PARENT = ParticleSet.from_state(STATE + 0.05)
CLUTTER = Clutter(0.9, 1.6)
TERMS = {
    "plain Chan-Vese": ChanVese(WEIGHTS, WEIGHTS * (DISC < 0), (0, 0), Optics()),
    "blurred Chan-Vese": ChanVese(WEIGHTS, WEIGHTS * (DISC < 0), (2, -1), Optics(1.4, 3.0)),
    "Chan-Vese with clutter": ChanVese(
        WEIGHTS, apply_precision(DISC, WEIGHTS, *CLUTTER), (0, 0), Optics(1.4, 3.0), CLUTTER
    ),
    "length": Regularity(1.0, 0.0),
    "distance": Regularity(0.0, 1.0),
    "static prior": StaticDynamics(PRIOR.before[::2], 0.6, [REGIME]).build_transitions(PARENT)[0].mean_density,
    "temporal prior": TemporalDynamics(PRIOR, [REGIME]).build_transitions(PARENT)[0].mean_density,
    "network logits": LogitRegion.from_logits(Patch(2, -1, -2 * DISC), 0.5),
    "position prior": PositionPrior(np.array([29.0, 30.0]), np.array([0.4, 1.5])),
    "target": TargetDistance(Patch(0, 0, DISC), 0.1 * WEIGHTS),
}


@pytest.mark.parametrize("name", TERMS)
def test_gradient_matches_finite_differences(name):
    linearisation = PRIOR.space.linearise_curve(STATE)
    terms = [TERMS[name]]
    state = STATE + np.random.default_rng(1).normal(0, 0.03, len(STATE))
    steps = 0.004 * np.eye(len(state))
    energy_difference = (
        evaluate_terms(terms, linearisation, state + steps).energy
        - evaluate_terms(terms, linearisation, state - steps).energy
    )
    gradient = evaluate_terms(terms, linearisation, state[None]).gradient[0]
    assert np.abs(gradient).max() > 0.1
    np.testing.assert_allclose(gradient, energy_difference / 0.008, atol=0.01 * np.abs(gradient).max())


@pytest.mark.parametrize("index", range(4))
def test_pose_gradient_matches_finite_differences_between_linearisations(index):
    terms = [TargetDistance(Patch(0, 0, DISC), np.exp(-(DISC**2) / 4))]
    step = np.eye(len(STATE))[index] * 0.01

    def compute_energy_and_gradient(state):
        evaluation = evaluate_terms(terms, PRIOR.space.linearise_curve(state), state[None])
        area_scale = np.exp(2 * state[3])
        return evaluation.energy[0] * area_scale, evaluation.gradient[0, index] * area_scale

    lower_energy, _ = compute_energy_and_gradient(STATE - step)
    upper_energy, _ = compute_energy_and_gradient(STATE + step)
    _, gradient = compute_energy_and_gradient(STATE)
    assert gradient == pytest.approx((upper_energy - lower_energy) / 0.02, rel=0.15, abs=3)


def test_length_term_measures_the_circumference():
    space = build_cosine_space((40, 40), (20, 20), radius=9, min_wavelength=30)
    state = np.zeros(space.state_size)
    energy = evaluate_terms([Regularity(1, 0)], space.linearise_curve(state), state[None]).energy[0]
    assert energy == pytest.approx(2 * np.pi * 9, rel=0.02)


def test_batched_curves_equal_curves_evolved_alone():
    def create_tasks():
        for index, name in enumerate(["temporal prior", "static prior", "temporal prior", "temporal prior"]):
            yield evolve_curve(PRIOR.space, [TERMS["network logits"]], TERMS[name], STATE + 0.1 * index, 2 + index)

    together = np.array([minimum.state for minimum in run_batched(create_tasks())])
    assert np.abs(together - STATE).max() > 0.1
    np.testing.assert_array_equal(together, [run_task(task).state for task in create_tasks()])


def test_network_term_is_the_same_with_and_without_displaced_curves():
    """A single curve at the expansion point is evaluated in a narrower band."""
    linearisation = PRIOR.space.linearise_curve(STATE)
    alone, in_batch = (
        evaluate_terms([TERMS["network logits"]], linearisation, states, hessian=True)
        for states in (STATE[None], np.stack([STATE, STATE + 0.1]))
    )
    assert alone.energy[0] == pytest.approx(in_batch.energy[0], abs=1e-3)
    np.testing.assert_allclose(alone.gradient[0], in_batch.gradient[0], atol=1e-3)
    np.testing.assert_array_equal(alone.hessian, in_batch.hessian)


@pytest.mark.parametrize("shape", [(1, 40), (5, 3), (37, 61)])
@pytest.mark.parametrize("sigma", [0.7, 1.4, 7.0])
def test_blur_matches_scipy(shape, sigma):
    image = np.random.default_rng(0).random(shape, np.float32)
    expected = ndimage.gaussian_filter(image, sigma, mode="constant", truncate=2.7)
    np.testing.assert_allclose(blur_image(image, sigma), expected, atol=1e-5)
    np.testing.assert_allclose(blur_batch(image, 1, sigma, 1), expected, atol=1e-5)


def test_inverse_root_is_triangular_and_inverts():
    rows = np.random.default_rng(0).normal(size=(40, 33)) * np.logspace(-3, 3, 33)
    root = compute_inverse_root(rows.T @ rows)
    assert not np.tril(root, -1).any()
    np.testing.assert_allclose(root.T @ rows.T @ rows @ root, np.eye(33), atol=1e-9)


def test_chan_vese_finds_a_noisy_ellipse_and_its_brightness():
    true_mask = ((Y - 33) / 11) ** 2 + ((X - 30) / 6) ** 2 < 1
    image = (5 * true_mask + np.random.default_rng(2).normal(0, 1, true_mask.shape)).astype(np.float32)
    space = build_cosine_space((40, 40), (20, 20), radius=4, min_wavelength=10)
    initial_state = np.r_[32, 32, 0, 0, 1, np.zeros(space.state_size - FIRST_MODE)]
    weak_transitions = StaticDynamics(
        np.zeros((1, len(initial_state) - FIRST_MODE)), 3, [Regime(np.eye(5), 1)]
    ).build_transitions(ParticleSet.from_state(initial_state))
    terms = [ChanVese(np.ones_like(image), image, (0, 0), Optics()), Regularity(0.5, 0.5)]
    state = run_task(evolve_curve(space, terms, weak_transitions[0].mean_density, initial_state, 60)).state
    top, left, distance = space.rasterize_distance(state, 1.0, 2.0)
    mask = np.zeros_like(true_mask)
    Patch(top, left, distance < 0).paint_label(mask, True)
    assert 2 * (mask & true_mask).sum() / (mask.sum() + true_mask.sum()) > 0.9
    assert np.exp(state[LOG_BRIGHTNESS]) == pytest.approx(5, rel=0.2)


def test_temporal_prior_without_persistence_is_equation_3_7():
    prior = replace(PRIOR, before=PRIOR.before[:30], after=PRIOR.after[:30], persistence=0.0, kernel_size=0.9)
    density = TemporalDynamics(prior, [Regime(np.eye(5), 1)]).build_transitions(PARENT)[0].mean_density
    previous_likelihoods, current_likelihoods = (
        stats.norm.pdf(state[SHAPE], shapes, 0.9).prod(1)
        for state, shapes in ((PARENT.mean, prior.before), (STATE, prior.after))
    )
    pose_log_density = stats.norm.logpdf(STATE[:FIRST_MODE], density.offsets[0, :FIRST_MODE]).sum()
    expected_energy = (
        -np.log(previous_likelihoods @ current_likelihoods / previous_likelihoods.sum()) - pose_log_density
    )
    energy = evaluate_terms([density], prior.space.linearise_curve(STATE), STATE[None]).energy[0]
    assert energy == pytest.approx(expected_energy)


def test_kernel_size_maximises_the_held_out_likelihood_and_ignores_duplicates():
    rng = np.random.default_rng(0)
    previous_shapes = rng.normal(size=(80, 2))
    next_shapes = previous_shapes + rng.normal(0, 0.05, previous_shapes.shape)
    kernel_size, persistence = estimate_temporal_kernel(previous_shapes, next_shapes, np.arange(80))
    candidate_sizes = np.linspace(0.1, 1.5, 141)
    likelihoods = [
        np.log(
            (stats.norm.pdf(previous_shapes[:, None], previous_shapes, sigma).prod(2) * (1 - np.eye(80))).sum(1)
        ).sum()
        for sigma in candidate_sizes
    ]
    assert kernel_size == pytest.approx(candidate_sizes[np.argmax(likelihoods)], abs=0.01)
    assert persistence > 0.98
    duplicated_samples = [np.repeat(samples, 3, axis=0) for samples in (previous_shapes, next_shapes, np.arange(80))]
    assert estimate_temporal_kernel(*duplicated_samples)[0] == pytest.approx(kernel_size, abs=0.01)
    assert estimate_temporal_kernel(previous_shapes, rng.normal(size=previous_shapes.shape), np.arange(80))[1] < 0.3
