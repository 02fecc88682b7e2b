"""End-to-end tracking of simulated series."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from threadpoolctl import ThreadpoolController

import spinetrace
from spinetrace.analysis.results import Result
from spinetrace.core.frames import series_model
from spinetrace.core.frames.series_model import SeriesModel
from spinetrace.core.image.missing_data import find_observed_pixels
from spinetrace.core.image.series import Series
from spinetrace.datasets.builtin_prior import learn_builtin_prior
from spinetrace.datasets.series import Recipe, simulate
from spinetrace.io.priors import load_builtin_prior
from spinetrace.project import edits
from spinetrace.project.project import Project


def track_simulation(simulation, **options):
    return spinetrace.track(simulation.frames, simulation.seeds, pixel_size=simulation.pixel_size, **options)


def decompose_frame(frame):
    return SeriesModel(Series(frame, 0.1), {}, {}).get_frame(0).full_decomposition


def pivot_volumes(table):
    return table.pivot(index="frame", columns="spine", values="volume")


@pytest.fixture(scope="module")
def series_with_events():
    simulation = simulate(
        Recipe(
            frames=14, spines=6, steps={2: (5, 3.0), 4: (7, 0.5)}, lives={3: range(8), 5: range(4, 14)}, bleaching=0.5
        )
    )
    return simulation, track_simulation(simulation)


def test_masks_and_head_positions_match_the_truth(small_series, tracked_result, compute_mean_dice):
    assert compute_mean_dice(tracked_result.labels, small_series.labels) > 0.88
    table = tracked_result.measurements
    head_errors_px = np.hypot(table.y - small_series.truth.y, table.x - small_series.truth.x)
    assert head_errors_px.max(skipna=False) * small_series.pixel_size < 0.25
    assert set(table.state) == {"present"}
    assert table.confidence.between(0, 1).all()
    assert table.effective_particles.median() > 16


@pytest.mark.parametrize("method", ["chan-vese", "static", "temporal"])
def test_alternative_methods_are_accurate_and_distinct(small_series, tracked_result, compute_mean_dice, method):
    labels = track_simulation(small_series, method=method).labels
    assert compute_mean_dice(labels, small_series.labels) > 0.72
    assert not np.array_equal(labels, tracked_result.labels)


def test_particle_filter_outperforms_other_methods_at_low_signal(compute_mean_dice):
    simulation = simulate(Recipe(photons=6, random_seed=5))
    scores = {
        method: compute_mean_dice(track_simulation(simulation, method=method).labels, simulation.labels)
        for method in ("particle", "static", "chan-vese")
    }
    assert scores["particle"] > scores["static"] + 0.01
    assert scores["particle"] > scores["chan-vese"] + 0.04


def test_volume_steps_are_recovered_despite_photobleaching(series_with_events):
    simulation, result = series_with_events
    measured_volumes = pivot_volumes(result.measurements)
    true_volumes = pivot_volumes(simulation.truth)
    relative_errors = (measured_volumes / measured_volumes[:4].mean() / (true_volumes / true_volumes[:4].mean()) - 1)[
        [1, 2, 4, 6]
    ]
    assert measured_volumes[2][5] > 2 * measured_volumes[2][4]
    assert relative_errors.abs().mean().max() < 0.08


def test_spine_is_absent_after_loss_and_before_gain(series_with_events):
    _, result = series_with_events
    table = result.measurements.set_index(["spine", "frame"])
    assert list(table.state[3]) == ["present"] * 8 + ["absent"] * 6
    assert list(table.state[5]) == ["absent"] * 4 + ["present"] * 10
    assert not (result.labels[8:] == 3).any()
    assert table[table.state == "absent"][["volume", "area", "y", "x"]].isna().all().all()


@pytest.mark.parametrize("corruption", ["blank frame", "NaN", "dropped lines"])
def test_missing_data_give_an_inferred_mask_and_no_measurement(small_series, compute_mean_dice, corruption):
    frames = small_series.frames.astype(np.float32)
    y = round(small_series.truth.query("spine == 2 and frame == 4").y.item())
    if corruption == "blank frame":
        frames[4] = 0
    elif corruption == "NaN":
        frames[4, y - 6 : y + 7] = np.nan
    else:
        frames[4, y - 6 : y + 7] = np.random.default_rng(0).normal(100, 2, (13, frames.shape[2]))
    result = spinetrace.track(frames, small_series.seeds, pixel_size=small_series.pixel_size)
    rows = result.measurements.query("spine == 2").set_index("frame")
    assert list(rows.state) == ["present"] * 4 + ["unobservable"] + ["present"] * 3
    assert np.isnan(rows.volume[4])
    assert rows.confidence.idxmin() == 4
    assert compute_mean_dice(result.labels[4:5], small_series.labels[4:5] * (small_series.labels[4:5] == 2)) > 0.5
    assert compute_mean_dice(result.labels[5:], small_series.labels[5:]) > 0.87


def test_a_spine_that_leaves_the_field_is_unobservable(small_series):
    frames = small_series.frames.copy()
    frames[3:6] = np.pad(frames[3:6], ((0, 0), (0, 0), (0, 40)), mode="reflect")[..., 40:]
    table = spinetrace.track(frames, small_series.seeds, pixel_size=small_series.pixel_size).measurements
    assert list(table.query("spine == 1").state) == ["present"] * 3 + ["unobservable"] * 3 + ["present"] * 2


def test_result_is_equivariant_to_translation(small_series, tracked_result, compute_mean_dice):
    seeds = small_series.seeds.round() - [0, 0, 7, 3]
    translated = spinetrace.track(small_series.frames[:, 7:, 3:], seeds, pixel_size=small_series.pixel_size)
    assert compute_mean_dice(translated.labels, tracked_result.labels[:, 7:, 3:]) > 0.95


def test_result_is_equivariant_to_rotation(small_series, tracked_result, compute_mean_dice):
    seeds = small_series.seeds.round()
    seeds = seeds.assign(y=small_series.frames.shape[2] - 1 - seeds.x, x=seeds.y)
    rotated = spinetrace.track(np.rot90(small_series.frames, axes=(1, 2)), seeds, pixel_size=small_series.pixel_size)
    assert compute_mean_dice(rotated.labels, np.rot90(tracked_result.labels, axes=(1, 2))) > 0.95


@pytest.mark.parametrize(("gain", "offset"), [(1e-3, 0), (37, -9000)])
def test_result_is_invariant_to_gain_and_offset(small_series, tracked_result, compute_mean_dice, gain, offset):
    scaled = spinetrace.track(
        small_series.frames * float(gain) + offset, small_series.seeds.round(), pixel_size=small_series.pixel_size
    )
    assert compute_mean_dice(scaled.labels, tracked_result.labels) > 0.98
    np.testing.assert_allclose(scaled.measurements.volume, tracked_result.measurements.volume, rtol=0.03)


@pytest.mark.parametrize("thread_count", [1, 3])
def test_result_is_independent_of_thread_count_and_seed_order(small_series, tracked_result, thread_count):
    result = spinetrace.track(
        small_series.frames, small_series.seeds.round()[::-1], pixel_size=small_series.pixel_size, threads=thread_count
    )
    np.testing.assert_array_equal(result.labels, tracked_result.labels)
    pd.testing.assert_frame_equal(result.measurements, tracked_result.measurements, check_exact=True)


def test_result_depends_on_the_random_seed(small_series, tracked_result):
    result = spinetrace.track(
        small_series.frames, small_series.seeds.round(), pixel_size=small_series.pixel_size, random_seed=1
    )
    assert not np.array_equal(result.labels, tracked_result.labels)


def test_crowded_spines_are_separated(compute_mean_dice):
    simulation = simulate(Recipe(frames=6, spines=18, steps={7: (3, 3.0)}, random_seed=2))
    assert compute_mean_dice(track_simulation(simulation).labels, simulation.labels) > 0.84


def test_saturation_is_flagged(small_series, tracked_result, caplog):
    clipped = spinetrace.track(
        small_series.frames.clip(max=250), small_series.seeds, pixel_size=small_series.pixel_size
    )
    assert clipped.measurements.saturated.mean() > 0.9
    assert not tracked_result.measurements.saturated.any()
    assert "saturated" in caplog.text


def test_seed_on_the_background_gives_a_warning_and_low_confidence(small_series, caplog):
    seeds = pd.DataFrame({"spine": [7], "frame": 0, "y": 10, "x": 100})
    assert (
        spinetrace.track(small_series.frames, seeds, pixel_size=small_series.pixel_size).measurements.confidence.max()
        < 0.4
    )
    assert "seed of spine 7" in caplog.text


def test_single_image_is_tracked_as_one_frame(small_series, compute_mean_dice):
    result = spinetrace.track(small_series.frames[0], small_series.seeds, pixel_size=small_series.pixel_size)
    assert compute_mean_dice(result.labels, small_series.labels[:1]) > 0.85


def test_shaft_model_subtracts_crossing_dendrites_and_preserves_spines():
    simulation = simulate(Recipe(frames=1, height=16, width=16, pixel_size=0.1, spines=4))
    crossing_shaft = (
        simulate(Recipe(frames=1, height=16, width=16, pixel_size=0.1, spines=0, random_seed=1)).frames[0].T
    )
    decomposition = decompose_frame(simulation.frames[0] + 0.5 * crossing_shaft)
    heads = tuple(simulation.seeds[["y", "x"]].round().to_numpy(int).T)
    assert (decomposition.shafts.clearance[crossing_shaft > 300] < 0).mean() > 0.95
    assert (
        np.median(np.abs(decomposition.residual_image[decomposition.shafts.clearance < 0]))
        < 0.1 * decomposition.shafts.intensity.max()
    )
    assert np.median(decomposition.residual_image[heads] / decomposition.smoothed_signal[heads]) > 0.8


def test_fading_dendrite_is_detected_along_its_length():
    y, x = np.indices((100, 400))
    intensity = 5 + 400 * np.exp(-x / 110 - (y - 50) ** 2 / 30)
    decomposition = decompose_frame(np.random.default_rng(0).poisson(intensity))
    assert (decomposition.shafts.clearance[50] < 0).mean() > 0.95


def test_out_of_focus_background_does_not_enlarge_the_masks(small_series, tracked_result, compute_mean_dice):
    pixel_size = small_series.pixel_size
    y, x = np.indices(small_series.frames.shape[1:]) * pixel_size
    background = np.zeros(y.shape)
    for head in small_series.seeds.itertuples():
        squared_distance = (y - head.y * pixel_size) ** 2 + (x - head.x * pixel_size - 0.5) ** 2
        background += np.exp(-squared_distance / (2 * 0.8**2))
    frames = small_series.frames + np.random.default_rng(0).poisson(25 * background, small_series.frames.shape)
    labels = spinetrace.track(frames, small_series.seeds, pixel_size=pixel_size).labels
    assert np.count_nonzero(labels) < 1.15 * np.count_nonzero(tracked_result.labels)
    assert compute_mean_dice(labels, small_series.labels) > 0.85


def test_frames_too_large_to_cache_give_identical_results(tracked_result, make_project, monkeypatch):
    def track_and_remeasure(*, can_cache_frames):
        project = make_project()
        assert project.create_tracking_model().can_cache_frames == can_cache_frames
        for schedule_job in (Project.track_all_spines, edits.remeasure_spines):
            schedule_job(project)
            assert project.state.pending
            project.run_pending_jobs()
            yield Result(project)

    expected_results = list(track_and_remeasure(can_cache_frames=True))
    monkeypatch.setattr(series_model, "estimate_frame_bytes", lambda series: 10**10)
    for result, expected in zip(track_and_remeasure(can_cache_frames=False), expected_results, strict=True):
        assert (result.measurements.volume > 0).all()
        np.testing.assert_array_equal(result.labels, tracked_result.labels)
        pd.testing.assert_frame_equal(result.measurements, expected.measurements, check_exact=True)


def test_blas_is_single_threaded_during_tracking_from_any_thread(small_series):
    def collect_thread_counts():
        thread_counts = set()
        track_simulation(
            small_series, progress=lambda *_: thread_counts.update(library["num_threads"] for library in blas.info())
        )
        return thread_counts

    blas = ThreadpoolController().select(user_api="blas")
    original_info = blas.info()
    with ThreadPoolExecutor(1) as pool:
        assert collect_thread_counts() == {1} == pool.submit(collect_thread_counts).result()
    assert blas.info() == original_info


@pytest.mark.parametrize("pixel_size", [0.05, 0.1, 0.2])
def test_horizontal_dendrite_is_not_classified_as_missing_scan_lines(pixel_size):
    rows = np.arange(round(10 / pixel_size))[:, None] * pixel_size
    intensity = 3 + 150 * np.exp(-((rows - 5) ** 2) / 0.2) * np.ones(120)
    assert find_observed_pixels(np.random.default_rng(0).poisson(intensity).astype(np.float32), 0.1).all()


def test_bundled_prior_matches_its_generator():
    generated = learn_builtin_prior()
    bundled = load_builtin_prior()
    np.testing.assert_allclose(generated.space.mean, bundled.space.mean, atol=0.02)
    assert (generated.kernel_size, generated.persistence) == pytest.approx(
        (bundled.kernel_size, bundled.persistence), rel=0.01
    )
