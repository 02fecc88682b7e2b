"""Per-spine measurements, and the plasticity and turnover analyses."""

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

import spinetrace
from spinetrace.analysis.plasticity import build_plasticity_tables
from spinetrace.analysis.turnover import build_turnover_tables
from spinetrace.core.measure.experiment import Experiment
from spinetrace.datasets.series import Recipe, simulate


def measure_spines(simulation, frames=None, **options):
    frames = simulation.frames if frames is None else frames
    return spinetrace.track(frames, simulation.seeds.round(), pixel_size=simulation.pixel_size, **options).measurements


def test_volume_is_invariant_to_gain_photobleaching_and_offset(small_series, tracked_result):
    gains = np.linspace(3, 1.5, 8)[:, None, None]
    ratios = (
        measure_spines(small_series, (small_series.frames - 100.0) * gains + 777).volume
        / tracked_result.measurements.volume
    )
    np.testing.assert_allclose(ratios, 1, atol=0.02)


def test_volume_is_insensitive_to_mask_dilation_and_erosion(small_series):
    dilated, eroded = (
        spinetrace.track(
            small_series.frames[0],
            anchors=morphological_filter(small_series.labels[0], 3),
            pixel_size=small_series.pixel_size,
        ).measurements
        for morphological_filter in (ndimage.grey_dilation, ndimage.grey_erosion)
    )
    assert (dilated.area / eroded.area).median() > 2
    assert (dilated.volume / eroded.volume).median() == pytest.approx(1, abs=0.08)


def test_volume_intervals_cover_the_truth_and_widen_at_low_signal(small_series, tracked_result):
    table = tracked_result.measurements
    assert small_series.truth.volume.between(table.volume_low, table.volume_high).mean() > 0.7
    low_signal_table = measure_spines(
        small_series, np.random.default_rng(0).poisson(np.maximum(small_series.frames - 100.0, 0) / 80)
    )
    assert (
        (low_signal_table.volume_high - low_signal_table.volume) / (table.volume_high - table.volume)
    ).median() > 1.3


def test_morphometry_position_and_flags_of_known_spines():
    y, x = (np.indices((120, 200)) + 0.5) * 0.05
    shaft = np.sqrt(np.maximum(0.16 - (y - 4.5) ** 2, 0))
    heads = {1: (2.6, 3, 0.45, 0.08), 2: (3.75, 6, 0.45, 0.42), 3: (3.0, 9.8, 0.4, 0.1)}
    labels = np.zeros(y.shape, int)
    for spine, (head_y, head_x, radius, neck_radius) in heads.items():
        is_head = np.hypot(y - head_y, x - head_x) < radius
        is_neck = (np.abs(x - head_x) < neck_radius) & (y > head_y)
        labels[(is_head | is_neck) & (y < 4.1)] = spine
    noise = np.random.default_rng(0).normal(50, 1, y.shape)
    frame = ndimage.gaussian_filter(1000 * shaft + 200 * (labels > 0), 2) + noise
    table = spinetrace.track(frame, anchors=labels, pixel_size=0.05).measurements.set_index("spine")
    assert table.head_width[1] == pytest.approx(0.9, abs=0.08)
    assert table.length[1] == pytest.approx(1.95, abs=0.08)
    assert table.neck_length[1] == pytest.approx(1.05, abs=0.15)
    assert (table.neck_length[2], table["class"][2]) == (0, "stubby")
    assert table["class"][1] != "stubby"
    assert table.position[2] - table.position[1] == pytest.approx(3, abs=0.1)
    assert table.at_edge.tolist() == [False, False, True]
    assert not table.touching.any()


def test_a_blurred_frame_is_out_of_focus(small_series):
    frames = small_series.frames.astype(float)
    frames[5] = ndimage.gaussian_filter(frames[5], 4.5)
    assert set(measure_spines(small_series, frames).query("out_of_focus").frame) == {5}


def test_second_channel_is_measured_with_the_same_masks(small_series, tracked_result):
    intensity = small_series.frames - 100.0
    second_channel = 40 + 0.5 * intensity
    table = measure_spines(small_series, np.stack([intensity, second_channel], 1), axes="TCYX", channel=0)
    np.testing.assert_allclose(table.channel1_ratio, 0.5, atol=0.03)
    np.testing.assert_allclose(table.channel1_volume / table.volume, 1, atol=0.06)
    np.testing.assert_allclose(table.channel1_intensity, table.channel1_ratio * table.intensity, rtol=1e-3)


def test_uncaging_summary_recovers_the_simulated_growth():
    simulation = simulate(Recipe(frames=10, steps={3: (4, 2.5)}, random_seed=4))
    result = spinetrace.track(
        simulation.frames,
        simulation.seeds,
        pixel_size=simulation.pixel_size,
        times=np.arange(10) * 120,
        stimulus="7,5",
        stimulated="3",
        sustained="6-12",
        neighbourhood=3,
    )
    summary = result.tables()["plasticity"].set_index("spine")
    true_volumes = simulation.truth.query("spine == 3").volume.to_numpy()
    assert summary.role.tolist() == ["distant", "neighbour", "stimulated", "neighbour", *["distant"] * 3]
    assert summary.transient[3] == pytest.approx(true_volumes[4:7].mean() / true_volumes[:4].mean() - 1, rel=0.08)
    assert summary.drop(3).sustained.abs().max() < 0.2
    assert result.tables()["change-wide"].columns[:2].tolist() == ["min", "spine 3 stimulated"]


def test_plasticity_tables_apply_windows_baseline_and_exclusions():
    table = pd.DataFrame(
        {"spine": np.repeat([1, 2, 3], 6), "frame": np.tile(range(6), 3), "dendrite": np.repeat([1, 2, 1], 6)}
    )
    table = table.assign(
        position=1.0, volume=np.tile([9, 1, 3, 6, np.nan, 4], 3), excluded=[None] * 12 + ["blurred"] * 6
    )
    changes, summary = build_plasticity_tables(table, np.arange(6.0), Experiment(3, (1,), 2, (0, 1), (1, 9)))
    assert changes.change[:4].tolist() == [3.5, -0.5, 0.5, 2]
    assert summary[["spine", "role", "transient", "sustained", "sustained_frames"]].to_numpy().tolist() == [
        [1, "stimulated", 2, 1, 1],
        [2, "distant", 2, 1, 1],
    ]


def test_unobservable_is_never_a_loss_or_a_gain():
    states_by_letter = {"P": "present", "A": "absent", "U": "unobservable"}
    state_sequences = ["PPPP", "PUPP", "PUAA", "PPUU", "UUPP", "APPA"]
    rows = [
        (spine, frame, states_by_letter[letter], 2.0 * spine)
        for spine, sequence in enumerate(state_sequences, 1)
        for frame, letter in enumerate(sequence)
    ]
    table = pd.DataFrame(rows, columns=["spine", "frame", "state", "position"]).assign(dendrite=1)
    counts, survival_curve = build_turnover_tables(
        table.assign(presence=1.0 * (table.state == "present")), 4, {1: 100.0}
    )
    assert counts[1:][["gained", "lost", "before"]].to_numpy().tolist() == [[1, 0, 2], [0, 1, 4], [0, 1, 4]]
    assert counts.turnover[1] == 1 / 5
    assert counts.density[0] == pytest.approx(4 / (14 * 5 / 6), abs=1e-4)
    assert survival_curve.survival.tolist() == pytest.approx([1, 1, 2 / 3, 2 / 3], abs=1e-4)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stimulated": "2"}, "needs the time"),
        ({"stimulus": 99}, "no frame on one side"),
        ({"stimulus": 3, "stimulated": "9"}, "no spine 9"),
        ({"stimulus": 3, "transient": "5-1"}, "a window"),
        ({"stimulus": "soon"}, "stimulus cannot be"),
    ],
)
def test_invalid_experiment_is_rejected(small_series, options, message):
    with pytest.raises(spinetrace.InputError, match=message):
        measure_spines(small_series, **options)
