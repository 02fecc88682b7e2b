"""Segmentation from the network's logits: occlusion, long necks, stacks, classes and small crops."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

import spinetrace
from spinetrace.datasets.microscope import Optics
from spinetrace.datasets.series import Recipe, simulate
from spinetrace.datasets.tissue import SpineSet, generate_neurite

PIXEL_SIZE = 0.1


def create_seed(y, x, **columns):
    return pd.DataFrame({"spine": [1], "frame": 0, "y": y, "x": x, **columns})


def render_spines(overrides, depths, shape, random_seed=0):
    """Return a ZYX image of a horizontal shaft at y = 2 µm, z = 4 µm, and its spines, with `overrides` applied."""
    rng = np.random.default_rng(random_seed)
    width = shape[1] * PIXEL_SIZE
    shaft = generate_neurite(rng, np.array([4.0, 2.0, width / 2]), 0.0, (width / 2 + 2,) * 2, 0.42, tortuosity=0.0)
    spine_count = len(overrides["head_radii"])
    roots = shaft[np.searchsorted(shaft[:, 2], (np.arange(spine_count) + 0.5) * width / spine_count)]
    spines = replace(
        SpineSet.from_rng(rng, shaft, spine_count), shaft_balls=roots, concentrations=np.ones(spine_count), **overrides
    )
    balls = np.vstack([shaft, spines.build_balls().reshape(-1, 5)])
    intensity = Optics(blur=(0.16, 0.16), axial_blur=0.6).render_stack(balls, np.array(depths, float), shape)
    return rng.poisson(3 + 900 * intensity).astype(np.uint16), spines


@pytest.fixture(scope="module")
def occluded_frames(small_series):
    """The frames of `small_series`, with the left half of spine 2 dark in frames 4 and 5."""
    frames = small_series.frames.astype(float)
    for head in small_series.truth.query("frame in (4, 5) and spine == 2").itertuples():
        is_occluded = ndimage.binary_dilation(small_series.labels[head.frame] == head.spine, iterations=3)
        is_occluded[:, round(head.x) :] = False
        frames[head.frame][is_occluded] = np.random.default_rng(0).normal(107, 4, is_occluded.sum())
    return frames


def test_filter_recovers_a_half_occluded_spine_with_low_confidence(small_series, occluded_frames, compute_mean_dice):
    filtered, static, without_occlusion = (
        spinetrace.track(occluded_frames, small_series.seeds, pixel_size=small_series.pixel_size, **options)
        for options in ({}, {"method": "static"}, {"occlusion": False})
    )
    filtered_dice, static_dice, dice_without_occlusion = (
        compute_mean_dice(result.labels[4:6], small_series.labels[4:6] * (small_series.labels[4:6] == 2))
        for result in (filtered, static, without_occlusion)
    )
    assert filtered_dice > 0.85
    assert filtered_dice > max(static_dice + 0.1, dice_without_occlusion + 0.05)
    confidence = filtered.measurements.query("spine == 2").set_index("frame").confidence
    assert set(confidence.nsmallest(2).index) == {4, 5}


@pytest.mark.parametrize("factor", [0.4, 2.5])
def test_area_step_is_localised_to_its_frame(factor):
    simulation = simulate(Recipe(frames=10, height=8, width=6, spines=2, steps={1: (5, factor)}, random_seed=3))
    areas = (
        spinetrace.track(simulation.frames, simulation.seeds, pixel_size=simulation.pixel_size)
        .measurements.query("spine == 1")
        .area
    )
    steps = np.diff(np.log(areas))
    true_step = np.log((simulation.labels[5] == 1).sum() / (simulation.labels[4] == 1).sum())
    assert np.abs(steps).argmax() == 4
    assert steps[4] / true_step > 0.6


def test_spine_5_microns_long_is_segmented_to_the_shaft():
    overrides = {"directions": np.array([[0.0, 1, 0]]), "head_radii": np.array([0.35]), "neck_lengths": np.array([4.3])}
    image, spines = render_spines(
        overrides | {"neck_radii": np.array([0.12]), "neck_deflections": np.array([[0, 0, 0.05]])}, [4], (100, 110)
    )
    result = spinetrace.track(image, create_seed(*spines.head_centres[0, 1:] / PIXEL_SIZE), pixel_size=PIXEL_SIZE)
    assert np.flatnonzero(result.labels[0].any(1))[0] * PIXEL_SIZE < 2.42 + 0.35
    assert ndimage.label(result.labels[0], np.ones((3, 3)))[1] == 1
    assert result.measurements.length[0] == pytest.approx(5, abs=0.45)


def test_a_stack_label_follows_the_neck_through_the_slices():
    overrides = {
        "directions": np.array([[0.6, 0.8, 0]]),
        "head_radii": np.array([0.35]),
        "neck_lengths": np.array([2.0]),
    }
    depths = np.arange(0, 9, 0.5)
    image, spines = render_spines(
        overrides | {"neck_radii": np.array([0.14]), "neck_deflections": np.zeros((1, 3))}, depths, (70, 110)
    )
    z, y, x = spines.head_centres[0] / (0.5, PIXEL_SIZE, PIXEL_SIZE)
    result = spinetrace.track(image[None], create_seed(y, x, z=z), pixel_size=PIXEL_SIZE, z_step=0.5, axes="TZYX")
    slices, rows, _ = np.nonzero(result.labels[0])
    true_slices = (4 + 0.75 * (rows * PIXEL_SIZE - 2)) / 0.5
    is_neck = rows < y - 8
    assert is_neck.sum() > 20
    assert np.mean(slices[is_neck] - true_slices[is_neck]) == pytest.approx(0, abs=0.7)
    assert slices[~is_neck].mean() > slices[is_neck].mean() + 1
    areas = np.bincount(slices)[slices.min() :]
    assert max(areas[0], areas[-1]) < areas.max()


def test_filopodia_and_mushroom_spines_are_classified():
    is_filopodium = np.arange(12) % 3 > 0
    rng = np.random.default_rng(0)
    overrides = {
        "directions": np.tile([0.0, 1, 0], (12, 1)),
        "head_radii": np.where(is_filopodium, 0.14, 0.38),
        "neck_lengths": np.where(is_filopodium, rng.uniform(1.4, 2.4, 12), 0.55),
        "neck_radii": rng.uniform(0.06, 0.12, 12),
    }
    image, spines = render_spines(overrides, [4], (70, 300))
    seeds = pd.DataFrame(spines.head_centres[:, 1:] / PIXEL_SIZE, columns=["y", "x"]).assign(
        spine=range(1, 13), frame=0
    )
    classes = spinetrace.track(image, seeds, pixel_size=PIXEL_SIZE).measurements["class"]
    assert (classes[is_filopodium] == "filopodium").mean() >= 0.6
    assert set(classes[~is_filopodium]) == {"mushroom"}


def test_a_crop_of_3_microns_has_a_shaft_and_the_same_volume(small_series, tracked_result):
    head = small_series.seeds.iloc[1]
    rows = np.flatnonzero(small_series.frames[0, :, round(head.x)] > 200)
    top = (rows[0] + rows[-1]) // 2 - 21
    left = round(head.x) - 21
    crop = small_series.frames[0, top : top + 42, left : left + 42]
    table = spinetrace.track(
        crop, create_seed(head.y - top, head.x - left), pixel_size=small_series.pixel_size
    ).measurements
    assert table.volume[0] == pytest.approx(tracked_result.measurements.query("spine == 2").volume.iloc[0], rel=0.3)


def test_transient_spine_between_two_keyframes_is_detected():
    simulation = simulate(Recipe(frames=60, height=7, width=7, spines=2, lives={2: range(28, 31)}, random_seed=3))
    tables = spinetrace.track(simulation.frames, pixel_size=simulation.pixel_size, frame_interval=20).tables()
    assert tables["events"][["event", "frame"]].to_numpy().tolist() == [["gain", 28], ["loss", 31]]
