"""Objects that are not spines, alone and in coupled groups."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage
from skimage.measure import regionprops

import spinetrace
from spinetrace.core.levelset.energy import evaluate_terms
from spinetrace.core.levelset.group import ComponentTerms
from spinetrace.core.levelset.space import ANGLE, LOG_SCALE, SHAPE
from spinetrace.core.levelset.target import TargetDistance
from spinetrace.core.models.spine.necks import extract_head_mask
from spinetrace.core.numerics.patch import Patch
from spinetrace.core.priors.relative_pose import compute_moment_pose
from spinetrace.datasets.examples import build_hand_example, compute_seeds, train_prior
from spinetrace.datasets.shape_sets import (
    LabelSequence,
    generate_handwriting_set,
    generate_synthetic_set,
    render_with_noise,
)

TEST_WORD, *TRAINING_WORDS = generate_handwriting_set()[:10]
TRAINING_SHAPES = generate_synthetic_set()
TEST_SHAPE = TRAINING_SHAPES.pop(4)


@pytest.fixture(scope="module")
def word_prior():
    return train_prior(TRAINING_WORDS)


@pytest.fixture(scope="module")
def shape_prior():
    return train_prior(TRAINING_SHAPES, time_points="separate")


def build_seed_table(sequence):
    return pd.DataFrame(
        [(spine, 0, seed.position.y_px, seed.position.x_px) for spine, seed in compute_seeds(sequence).items()],
        columns=["spine", "frame", "y", "x"],
    )


def render_image(labels, noise=0.4):
    return render_with_noise(labels, noise, np.random.default_rng(0))


def build_state(prior):
    return np.r_[30.2, 28.7, 0.3, 0.05, 0, prior.before[2]]


def test_group_gradients_match_finite_differences(word_prior):
    y, x = np.indices((90, 90), np.float32)
    target = TargetDistance(Patch(0, 0, np.hypot(y - 35, x - 50) - 9), np.full(y.shape, 0.01, np.float32))
    state = build_state(word_prior)
    linearisation = word_prior.space.linearise_curve(state)
    steps = 0.002 * np.eye(len(state))
    state = state + np.random.default_rng(1).normal(0, 0.05, len(state))
    for term in (word_prior.relative_pose, ComponentTerms(1, [target])):
        energy_difference = (
            evaluate_terms([term], linearisation, state + steps).energy
            - evaluate_terms([term], linearisation, state - steps).energy
        )
        gradient = evaluate_terms([term], linearisation, state[None]).gradient[0]
        np.testing.assert_allclose(gradient, energy_difference / 0.004, atol=0.02 * np.abs(gradient).max())


def test_moment_jacobian_matches_finite_differences(word_prior):
    state = build_state(word_prior)
    arrangement = word_prior.relative_pose.arrangement
    jacobian = compute_moment_pose(word_prior.space.linearise_curve(state), arrangement)[1]
    for index in (5, 6, 7, 8, 9, 10, len(state) - 18):
        step = 0.02 * np.eye(len(state))[index]
        lower_pose, upper_pose = (
            compute_moment_pose(word_prior.space.linearise_curve(perturbed_state), arrangement)[0]
            for perturbed_state in (state - step, state + step)
        )
        np.testing.assert_allclose(
            jacobian[:, index], (upper_pose - lower_pose) / 0.04, atol=0.15 * np.abs(jacobian[:, index]).max()
        )


def test_relative_pose_equals_the_moments_for_any_global_pose(word_prior):
    state = build_state(word_prior)
    arrangement = word_prior.relative_pose.arrangement
    transformed_state = state + np.r_[9, -4, 2.5, 0.4, np.zeros(len(state) - 4)]
    pose, transformed_pose = (
        compute_moment_pose(word_prior.space.linearise_curve(group_state), arrangement)[0].reshape(2, 5)
        for group_state in (state, transformed_state)
    )
    np.testing.assert_allclose(pose, transformed_pose, atol=0.02)
    components = zip(word_prior.space.components, word_prior.space.split_state(state), strict=True)
    regions = [
        regionprops((space.rasterize_distance(component_state, 0.25, 2)[2] < 0).astype(int))[0]
        for space, component_state in components
    ]
    assert pose[0, 0] - pose[1, 0] == pytest.approx(np.log(regions[0].area / regions[1].area), abs=0.03)
    for row, region in zip(pose, regions, strict=True):
        assert np.hypot(*row[3:]) == pytest.approx(region.eccentricity**2 / (2 - region.eccentricity**2), abs=0.02)


def test_coupling_recovers_occluded_letters(word_prior, compute_mean_dice):
    image = render_image(TEST_WORD.erase_region(np.s_[:, :, 44:58]))
    scores = [
        compute_mean_dice(
            spinetrace.track(image, build_seed_table(TEST_WORD), prior=word_prior, **settings).labels, TEST_WORD.labels
        )
        for settings in ({}, {"coupling": "none", "occlusion": False}, {"method": "chan-vese"})
    ]
    assert scores[0] > 0.85
    assert scores == sorted(scores, reverse=True)


def test_unseeded_component_is_tracked_but_not_labelled(word_prior, compute_mean_dice):
    labels = spinetrace.track(render_image(TEST_WORD.labels), build_seed_table(TEST_WORD)[1:], prior=word_prior).labels
    assert np.unique(labels).tolist() == [0, 2]
    assert compute_mean_dice(labels, TEST_WORD.labels * (TEST_WORD.labels == 2)) > 0.85


@pytest.mark.parametrize("method", ["particle", "temporal", "static"])
@pytest.mark.parametrize("contrast", [1, -300])
def test_bright_and_dark_objects_are_tracked(shape_prior, compute_mean_dice, method, contrast):
    result = spinetrace.track(
        500 + contrast * render_image(TEST_SHAPE.labels, 1),
        build_seed_table(TEST_SHAPE),
        prior=shape_prior,
        method=method,
    )
    assert compute_mean_dice(result.labels, TEST_SHAPE.labels) > 0.9
    assert set(result.measurements["class"]) == {TEST_SHAPE.class_name}
    assert result.measurements.area.tolist() == result.labels.sum((1, 2)).tolist()


def test_tracking_runs_backwards_from_an_anchor(shape_prior, compute_mean_dice):
    anchors = TEST_SHAPE.erase_region(slice(3))
    labels = spinetrace.track(render_image(TEST_SHAPE.labels, 1), anchors=anchors, prior=shape_prior).labels
    np.testing.assert_array_equal(labels[3], anchors[3])
    assert compute_mean_dice(labels[:3], TEST_SHAPE.labels[:3]) > 0.9


@pytest.mark.parametrize(("rotation", "zoom"), [(90, 1), (150, 1), (10, 1.3)])
def test_pose_is_estimated(shape_prior, compute_mean_dice, rotation, zoom):
    transformed = LabelSequence(
        "", ndimage.zoom(ndimage.rotate(TEST_SHAPE.labels[3:], rotation, (1, 2), order=0), (1, zoom, zoom), order=0)
    )
    dice_with_pose, dice_without_pose = (
        compute_mean_dice(
            spinetrace.track(
                render_image(transformed.labels),
                build_seed_table(transformed),
                prior=shape_prior,
                estimate_pose=estimate_pose,
            ).labels,
            transformed.labels,
        )
        for estimate_pose in (True, False)
    )
    assert dice_with_pose > 0.9 > dice_without_pose


def test_randomly_rotated_masks_are_aligned():
    rng = np.random.default_rng(0)
    masks = [ndimage.rotate(sequence.labels[3], rng.uniform(0, 360), order=0) for sequence in TRAINING_SHAPES[:7]]
    training = spinetrace.train(masks, objects="generic")
    assert training.prior.pose_statistics.angle_sigma > 0.8
    assert training.overlap > 0.8


def test_previous_frame_determines_the_class_when_data_are_missing():
    example = build_hand_example()
    table = pd.DataFrame([(1, 0, *example.seeds[1].position.yx_px)], columns=["spine", "frame", "y", "x"])
    classes = {
        method: spinetrace.track(example.frames, table, prior=example.prior, method=method).measurements["class"][1]
        for method in ("particle", "static")
    }
    assert classes == {"particle": "open", "static": "v"}


def test_blank_frames_are_inferred_and_a_vanished_object_is_absent(shape_prior):
    frames = render_image(TEST_SHAPE.erase_region(3))
    frames[1] = np.nan
    states = spinetrace.track(frames, build_seed_table(TEST_SHAPE), prior=shape_prior).measurements.state
    assert states.tolist() == ["present", "unobservable", "present", "absent"]


def test_momentum_follows_a_fast_object(compute_mean_dice):
    static_sequences = [replace(sequence, labels=sequence.labels[3:]) for sequence in TRAINING_SHAPES[:7]]
    truth = np.zeros((6, 72, 270), np.uint8)
    for frame, left in enumerate([0, 15, 42, 80, 130, 190]):
        truth[frame, :, left : left + 72] = TEST_SHAPE.labels[3]
    prior = train_prior(static_sequences)
    table = build_seed_table(LabelSequence("", truth))
    dice_with_momentum, dice_without_momentum = (
        compute_mean_dice(spinetrace.track(render_image(truth), table, prior=prior, momentum=momentum).labels, truth)
        for momentum in (1, 0)
    )
    assert dice_with_momentum > 0.9 > dice_without_momentum


def test_group_space_applies_the_pose_of_each_component(word_prior):
    poses = np.array([[10, 20, 0.7, 0.2], [31, 5, -0.4, -0.1]])
    component_states = word_prior.space.split_state(word_prior.space.apply_poses(build_state(word_prior), poses))
    np.testing.assert_allclose([component_state[: LOG_SCALE + 1] for component_state in component_states], poses)
    assert component_states[1][ANGLE] == pytest.approx(-0.4)
    np.testing.assert_array_equal(component_states[1][SHAPE], word_prior.extract_component(1).before[2])


def test_head_mask_ends_where_the_spine_narrows():
    y, x = np.indices((60, 40))
    disc = np.hypot(y - 15, x - 20) < 11
    mushroom, stubby = (
        disc | ((np.abs(x - 20) < half_width) & (y > 15) & (y < end)) for half_width, end in ((3, 50), (10, 30))
    )
    assert (extract_head_mask(mushroom, (15, 20)) != disc).sum() < 0.05 * disc.sum()
    np.testing.assert_array_equal(extract_head_mask(stubby, (15, 20)), stubby)


def test_coupled_head_and_neck_tracks_spines(small_series, compute_mean_dice):
    result = spinetrace.track(
        small_series.frames, small_series.seeds, pixel_size=small_series.pixel_size, coupled_neck=True
    )
    assert compute_mean_dice(result.labels, small_series.labels) > 0.85
