from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

import spinetrace
from spinetrace.core.detection import events as site_events
from spinetrace.core.detection.head_detection import MIN_HEAD_LOGIT, HeadDetections, detect_heads
from spinetrace.core.detection.lifetimes import LifetimeModel
from spinetrace.core.detection.site_merging import merge_sites
from spinetrace.core.detection.sites import Sites, link_detections
from spinetrace.core.image.segmentation import Seed
from spinetrace.core.image.series import Series
from spinetrace.datasets.stacks import StackRecipe, simulate_stacks
from spinetrace.io.networks import load_builtin_network
from spinetrace.io.priors import load_builtin_prior
from spinetrace.project import edits
from spinetrace.project.project import Project
from spinetrace.project.proposals import apply_proposals

LOW_QUALITY_FRAME = 2


@pytest.fixture(scope="module")
def sparse_stacks():
    """The density is low because a spine that replaces another at the same position is indistinguishable from it."""
    recipe = StackRecipe(
        size=(8, 11, 50), density=0.6, loss_rate=0.2, axons=0, poor_sessions=(LOW_QUALITY_FRAME,), random_seed=5
    )
    return simulate_stacks(recipe)


def track_stacks(stacks, frames=slice(None), **options):
    calibration = {"pixel_size": stacks.pixel_size, "z_step": stacks.z_step, "times": stacks.times[frames]}
    return spinetrace.track(stacks.frames[frames], axes="TZYX", **calibration, **options)


@pytest.fixture(scope="module")
def detection(sparse_stacks):
    """The result of detection, and the detected spine number by true spine number."""
    result = track_stacks(sparse_stacks)
    present_rows = result.measurements.query("state == 'present'")
    detected_numbers = {}
    scale = np.array([sparse_stacks.z_step / 3, sparse_stacks.pixel_size, sparse_stacks.pixel_size])
    for spine, rows in sparse_stacks.truth[sparse_stacks.truth.counted].groupby("spine"):
        pairs = rows.merge(present_rows, on="frame", suffixes=("_true", ""))
        offsets_um = (pairs[["z", "y", "x"]] - pairs[["z_true", "y_true", "x_true"]].to_numpy()) * scale
        nearby_spines = pairs.spine[np.linalg.norm(offsets_um, axis=1) < 0.6]
        if len(nearby_spines):
            detected_numbers[spine] = nearby_spines.mode()[0]
    return result, detected_numbers


def test_spines_are_absent_before_gain_and_after_loss(sparse_stacks, detection):
    result, detected_numbers = detection
    assert len(detected_numbers) >= 0.8 * sparse_stacks.truth[sparse_stacks.truth.counted].spine.nunique()
    states = result.measurements.pivot(index="spine", columns="frame", values="state").loc[
        list(detected_numbers.values())
    ]
    is_present = (
        pd.crosstab(sparse_stacks.truth.spine, sparse_stacks.truth.frame).loc[list(detected_numbers)].to_numpy(bool)
    )
    is_before_gain = ~np.logical_or.accumulate(is_present, axis=1)
    for cells in is_before_gain, ~is_present & ~is_before_gain:
        cells[:, LOW_QUALITY_FRAME] = False
        assert cells.sum() >= 4
        assert (states.to_numpy()[cells] == "absent").mean() >= 0.8
    assert (states.to_numpy()[is_present] == "absent").mean() <= 0.05


def test_low_quality_session_causes_no_loss_or_gain(detection):
    states = detection[0].measurements.pivot(index="spine", columns="frame", values="state")
    persistent_states = states[
        (states[LOW_QUALITY_FRAME - 1] == "present") & (states[LOW_QUALITY_FRAME + 1] == "present")
    ]
    assert len(persistent_states) >= 8
    assert "absent" not in persistent_states[LOW_QUALITY_FRAME].to_numpy()


def test_events_have_probabilities_and_rates_have_intervals(detection):
    events = detection[0].tables()["events"]
    rates = detection[0].tables()["turnover"].query("before > 0")
    assert set(events.event) == {"gain", "loss"}
    assert events.probability.between(0.15, 0.8).all()
    assert events.probability.nunique() > 2
    for name in "gain_rate", "loss_rate", "turnover":
        assert rates[name].between(rates[f"{name}_low"], rates[f"{name}_high"]).all()
        assert (rates[f"{name}_high"] - rates[f"{name}_low"] > 0.05).all()


def test_doubts_list_each_event_with_its_error_probability(detection):
    result = detection[0]
    doubts = spinetrace.Days(Project(result.series, result.settings, result.prior, result.state.copy())).doubts()
    assert doubts.doubt.is_monotonic_decreasing
    assert doubts[["y", "x", "z"]].notna().all(axis=None)
    events = result.tables()["events"].merge(doubts, on=["spine", "since", "frame"], how="left")
    assert len(events) >= 8
    assert events.doubt.tolist() == pytest.approx((1 - events.probability).tolist(), abs=0.011)


def test_clicks_give_the_losses_of_detection(sparse_stacks, detection):
    detected = detection[0]
    seeds = detected.measurements.query("frame == 0 and state == 'present'")[["spine", "frame", "y", "x", "z"]]
    clicked = track_stacks(sparse_stacks, seeds=seeds, method="static")
    expected, actual = (
        result.tables()["events"].query("event == 'loss' and spine in @seeds.spine", local_dict={"seeds": seeds})
        for result in (detected, clicked)
    )
    assert len(expected) >= 4
    assert actual.spine.tolist() == expected.spine.tolist()


@pytest.mark.parametrize(
    ("neighbour_proximity", "log_intensity_ratio", "is_user_absent", "is_unsettled"),
    [(0.0, 1.5, False, False), (0.6, 0.0, False, True), (0.6, 0.0, True, False)],
    ids=["clear loss", "fluorescence remains beside a head", "confirmed by the user"],
)
def test_loss_requires_evidence_of_absence(neighbour_proximity, log_intensity_ratio, is_user_absent, is_unsettled):
    is_present = np.array([True, True, False, False])
    presence = np.array([1, 0.98, 0.1, 0.05])
    proximities = np.full(4, neighbour_proximity)
    log_intensities = log_intensity_ratio * is_present
    events = list(site_events.find_site_events(is_present, ~is_present, presence, proximities, log_intensities))
    assert [(event.present_index, event.absent_index) for event in events] == [(1, 2)]
    unsettled = site_events.find_unsettled_absences(events, is_present, np.array([False, False, False, is_user_absent]))
    assert unsettled.tolist() == [False, False, is_unsettled, is_unsettled]


@pytest.mark.parametrize(
    ("offset_um", "is_simultaneous", "expected_site_count"),
    [((0, 0.8, 0), False, 1), ((0, 0, 0.8), False, 2), ((2, 0.1, 0), True, 1), ((0, 0.8, 0), True, 2)],
    ids=["head swings across the shaft", "replaced along the shaft", "head with two peaks", "two heads"],
)
def test_sites_are_merged_by_their_offset_along_the_shaft(offset_um, is_simultaneous, expected_site_count):
    positions_um = np.array([np.zeros(3), offset_um])
    along_x = np.array([[0.0, 1.0]] * 2)
    heads = HeadDetections(positions_um, None, np.full(2, 2.0), None, None, along_x, None)
    peak_indices = np.array([[0, 0], [1, 1]] if is_simultaneous else [[0, -1], [-1, 1]])
    sites = Sites(np.repeat(positions_um[:, None], 2, axis=1), peak_indices)
    assert len(merge_sites(sites, [heads, heads]).peak_indices) == expected_site_count


def test_compared_frame_gives_the_same_logits_when_mirrored(small_series):
    frame = small_series.frames[0, :80, :96].astype(np.float32)
    network = load_builtin_network("detector")
    original, mirrored = (
        detect_heads(network, image, (0.1, 0.1), is_compared=True) for image in (frame, frame[:, ::-1])
    )
    assert len(original.head_logits) >= 2
    assert np.sort(mirrored.head_logits) == pytest.approx(np.sort(original.head_logits), abs=0.02)


def test_first_frame_seeds_give_losses_and_missing_gains(sparse_stacks):
    rates = track_stacks(sparse_stacks, slice(2), seeds=sparse_stacks.seeds.query("frame == 0")).tables()["turnover"]
    assert not rates.gains_sought.any()
    assert rates[["gained", "gain_rate", "turnover"]].isna().all(axis=None)
    assert rates.lost.notna().any()


@pytest.mark.parametrize("rate", [0.02, 0.3])
def test_loss_rate_is_estimated_from_the_series(rate):
    rng = np.random.default_rng(0)
    is_present = np.logical_and.accumulate(rng.random((300, 5)) > [0, *[rate] * 4], axis=1)
    mean_logits = rng.normal(1.5, 1, (300, 1))
    present_logits = rng.normal(mean_logits, 0.8, is_present.shape)
    head_logits = np.where(is_present, present_logits, MIN_HEAD_LOGIT).clip(MIN_HEAD_LOGIT)
    model = LifetimeModel.from_detections(head_logits, np.zeros_like(is_present), np.ones(4))
    assert model.loss_rates.mean() == pytest.approx(rate, rel=0.2, abs=0.01)


def test_detections_are_linked_despite_translation_and_tilt():
    rng = np.random.default_rng(0)
    positions = np.column_stack(
        [rng.normal(5, 0.5, 40), 1.5 * (-1) ** np.arange(40), np.cumsum(rng.uniform(0.5, 1.7, 40))]
    )
    shifted_positions = positions + np.column_stack([3 + positions[:, 2] / 20, np.zeros(40), np.full(40, 1.6)])
    keyframe_detections = [
        HeadDetections(rng.normal(keyframe_positions, 0.1), np.full(40, 2.0), None, np.ones(40), None, None, None)
        for keyframe_positions in (positions, shifted_positions, positions)
    ]
    assert (link_detections(keyframe_detections).peak_indices == np.arange(40)[:, None]).all()


def test_spines_beside_a_bright_soma_are_detected(small_series):
    frame = np.pad(small_series.frames[0].astype(float), ((0, 0), (0, 150)), "reflect")
    y, x = np.indices(frame.shape) * small_series.pixel_size
    frame += 20 * np.ptp(frame) / (1 + np.exp((np.hypot(y - 4, x - 18) - 3.5) / 0.3))
    detected_rows = spinetrace.track(frame[None], pixel_size=small_series.pixel_size).measurements
    true_rows = small_series.truth.query("frame == 0")
    assert cdist(true_rows[["y", "x"]], detected_rows[["y", "x"]]).min(1).max() * small_series.pixel_size < 0.4


def test_a_wide_field_has_no_seam_between_its_tiles(small_series):
    frame = np.tile(np.hstack([small_series.frames[0], small_series.frames[0, :, ::-1]]), (1, 4)).astype(np.float32)
    heads = detect_heads(load_builtin_network("detector"), frame, (small_series.pixel_size,) * 2)
    assert np.histogram(heads.positions_um[heads.spine_logits > 0.5, 2], 8, (0, 80))[0].tolist() == [4] * 8


def test_a_field_with_no_spines_gives_empty_tables(tmp_path):
    noise = np.random.default_rng(0).poisson(20, (3, 80, 80))
    result = spinetrace.track(noise, pixel_size=0.1, out=tmp_path / "out", also="tables")
    assert result.measurements.empty
    for name in "measurements", "turnover", "events":
        table = pd.read_csv(tmp_path / "out" / f"{name}.csv")
        assert table.empty
        assert "frame" in table


def test_detected_spines_fill_the_gaps_below_the_largest_spine_number(sparse_stacks):
    series = Series(sparse_stacks.frames[:1], sparse_stacks.pixel_size, z_step=sparse_stacks.z_step)
    project = Project(series, spinetrace.Settings(), load_builtin_prior())
    edits.add_seeds(project, {65534: Seed(0, series.make_position(1, 1, 0))})
    detected_count = apply_proposals(project, project.get_site_detections(), [None])
    assert detected_count > 1
    assert sorted(project.state.seeds) == [*range(1, detected_count), 65534, 65535]


def test_sensitivity_preserves_user_edited_seeds(sparse_stacks):
    series = Series(sparse_stacks.frames[:1], sparse_stacks.pixel_size, z_step=sparse_stacks.z_step)
    project = Project(series, spinetrace.Settings(), load_builtin_prior())

    def get_seed_positions(sensitivity):
        project.configure(settings=replace(project.settings, sensitivity=sensitivity))
        apply_proposals(project, project.get_site_detections(), [None])
        return {(seed.position.y_px, seed.position.x_px) for seed in project.state.seeds.values()}

    assert get_seed_positions(0) < get_seed_positions(0.5) < get_seed_positions(1)
    strong_positions = get_seed_positions(0)
    weak_positions = get_seed_positions(1) - strong_positions
    deleted_spine, moved_spine = [
        spine
        for spine, seed in project.state.seeds.items()
        if (seed.position.y_px, seed.position.x_px) in weak_positions
    ][:2]
    all_positions = get_seed_positions(1)
    seed = project.state.seeds[moved_spine]
    edits.delete_spines(project, [deleted_spine])
    edits.move_seed(
        project,
        moved_spine,
        replace(seed, position=replace(seed.position, x_px=seed.position.x_px + 1), is_proposed=False),
    )
    assert (seed.position.y_px, seed.position.x_px + 1) in get_seed_positions(0)
    assert len(get_seed_positions(1)) == len(all_positions) - 1
