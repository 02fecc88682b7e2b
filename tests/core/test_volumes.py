"""Spine volumes: aperture photometry, the dendritic reference, and the causes of missing values."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage

import spinetrace
from spinetrace.analysis.aperture_overlay import compute_aperture_overlay
from spinetrace.analysis.results import Result
from spinetrace.core.frames.series_model import SeriesModel
from spinetrace.core.image.position import Position
from spinetrace.core.image.segmentation import Seed
from spinetrace.core.image.series import Series
from spinetrace.core.numerics.patch import Patch
from spinetrace.datasets.series import Recipe, simulate
from spinetrace.datasets.stacks import StackRecipe, simulate_stacks
from spinetrace.io.projects import ProjectSnapshot, open_project
from spinetrace.project import edits

DATA_DIRECTORY = Path(__file__).parent.parent / "data"
PIXEL_SIZE = 0.05


def measure_spines(simulation, frames, **options):
    return spinetrace.track(frames, simulation.seeds.round(), pixel_size=simulation.pixel_size, **options).measurements


def render_spine(head_radius, neck_radius=0.08, noise_sigma=3, random_seed=0):
    """Render a spherical head on a neck, 2 µm from the shaft's axis. Intensity is proportional to thickness."""
    y, x = (np.indices((100, 200)) + 0.5) * PIXEL_SIZE
    shaft = np.sqrt(np.maximum(0.16 - (y - 3.6) ** 2, 0))
    neck = np.sqrt(np.maximum(neck_radius**2 - (x - 5) ** 2, 0)) * (y > 1.6) * (y < 3.3)
    head = np.sqrt(np.maximum(head_radius**2 - (y - 1.6) ** 2 - (x - 5) ** 2, 0))
    intensity = ndimage.gaussian_filter(1000 * np.maximum.reduce([shaft, neck, head]), 0.14 / PIXEL_SIZE)
    return np.random.default_rng(random_seed).normal(50 + intensity, noise_sigma)


def measure_rendered_spine(frames, **options):
    seeds = pd.DataFrame({"spine": [1], "frame": 0, "y": 31.5, "x": 99.5})
    return spinetrace.track(np.array(frames), seeds, pixel_size=PIXEL_SIZE, axes="TYX", **options).measurements


def test_volume_follows_from_the_exported_columns(small_series, tracked_result):
    table = tracked_result.measurements
    pixel_area = small_series.pixel_size**2
    intensity = table.weighted_sum + table.clipped_light - table.background - table.shaft_light - table.neighbour_light
    np.testing.assert_allclose(
        table.volume, intensity * table.aperture_factor / table.reference * pixel_area, rtol=1e-4, equal_nan=False
    )
    y, x = np.indices(small_series.frames.shape[1:])
    for row in table.itertuples():
        frame = small_series.frames[row.frame]
        weights = np.exp(-((y - row.y) ** 2 + (x - row.x) ** 2) * pixel_area / 0.18)
        assert row.weighted_sum == pytest.approx((weights * frame).sum(), rel=0.02)
        assert row.plain_sum == frame[tracked_result.labels[row.frame] == row.spine].sum()
    expected_plain_volume = (table.plain_sum - table.plain_background) / table.reference * pixel_area
    np.testing.assert_allclose(table.volume_plain, expected_plain_volume, rtol=1e-4, equal_nan=False)
    assert (table.volume_plain / table.volume).between(0.6, 1.1).all()


def test_redrawn_mask_changes_both_volumes_but_not_a_distant_spine(make_project, tracked_result):
    project = make_project()
    original = tracked_result.measurements.set_index(["spine", "frame"])
    mask = project.state.segmentations[2, 3].mask
    edits.redraw_masks(
        project, {(2, 3): Patch.from_mask(mask.values[:, : mask.values.shape[1] // 3], mask.top, mask.left)}
    )
    project.run_pending_jobs()
    edited = Result(project).measurements.set_index(["spine", "frame"])
    assert edited.volume[2, 3] < 0.9 * original.volume[2, 3]
    assert edited.volume_plain[2, 3] < 0.6 * original.volume_plain[2, 3]
    assert edited.volume[4].notna().all()
    np.testing.assert_array_equal(edited.volume[4], original.volume[4])


def test_transient_growth_affects_only_its_frame():
    radii = np.where(np.arange(12) == 6, 0.42, 0.33)
    volume = measure_rendered_spine(
        [render_spine(radius, random_seed=frame) for frame, radius in enumerate(radii)]
    ).volume
    np.testing.assert_allclose(volume.drop(6) / volume[0], 1, atol=0.03)
    assert volume[6] / volume[0] == pytest.approx(1.9, abs=0.2)


def test_large_volume_step_is_unbiased_in_a_short_series():
    simulation = simulate(Recipe(frames=8, spines=4, steps=dict.fromkeys((1, 2, 3, 4), (4, 3.0)), random_seed=5))
    table = spinetrace.track(simulation.frames, simulation.seeds, pixel_size=simulation.pixel_size).measurements
    measured_means, true_means = (
        rows.groupby([rows.frame >= 4, "spine"]).volume.mean() for rows in (table, simulation.truth)
    )
    measured_steps = measured_means[True] / measured_means[False]
    true_steps = true_means[True] / true_means[False]
    assert (measured_steps / true_steps).mean(skipna=False) == pytest.approx(1, abs=0.06)


def test_flash_affects_only_the_saturated_scan_lines(small_series, tracked_result):
    frames = small_series.frames.copy()
    heads = tracked_result.measurements.query("frame == 4").set_index("spine")
    row = round(heads.y.min())
    frames[4, row - 3 : row + 3] = 4095
    table = measure_spines(small_series, frames)
    ratios = table.volume / tracked_result.measurements.volume
    is_near_flash = (table.frame == 4) & (abs(table.y - row) < 12)
    assert ratios[(table.frame == 4) & (table.spine == heads.y.idxmin())].isna().all()
    np.testing.assert_allclose(ratios[~is_near_flash], 1, atol=0.05)
    assert "absent" not in set(table.state)


@pytest.mark.parametrize("offset", [0, 3, 6, 9, 12, 18])
def test_head_cut_by_a_flash_has_an_accurate_or_missing_volume(offset):
    frames = np.array([render_spine(0.4, random_seed=frame) for frame in range(6)])
    frames[3, 26 - offset : 38 - offset] = 4095
    volume = measure_rendered_spine(frames).volume
    assert (volume.drop(3) > 0).all()
    if np.isnan(volume[3]):
        assert offset < 18, "A flash beyond the edge of the head must not remove its volume."
    else:
        assert offset > 0, "A flash through the centre of the head must remove its volume."
        assert volume[3] == pytest.approx(volume[2], rel=0.15)


@pytest.mark.parametrize(("ceiling", "reason"), [(0.8, None), (0.3, "saturated")])
def test_saturated_head_has_an_extrapolated_or_missing_volume(ceiling, reason):
    frames = np.array([render_spine(0.3, random_seed=frame) for frame in range(3)])
    y, x = np.indices(frames.shape[1:])
    frames += 1500 * np.exp(-((y - 31.5) ** 2 + (x - 99.5) ** 2) * PIXEL_SIZE**2 / (2 * 0.25**2))
    unclipped = measure_rendered_spine(frames)
    clipped = measure_rendered_spine(np.minimum(frames, round(ceiling * frames.max())))
    assert (unclipped.volume > 0).all()
    assert clipped.saturated.all()
    if reason:
        assert clipped.volume.isna().all()
        assert set(clipped.no_volume) == {reason}
    else:
        assert (clipped.clipped_light > 0).all()
        np.testing.assert_allclose(clipped.volume, unclipped.volume, rtol=0.02)


def test_reference_is_displayed_changed_saved_and_undone(make_project, tracked_result, tmp_path):
    project = make_project()
    original = tracked_result.measurements
    first_overlay, distant_overlay = (compute_aperture_overlay(project, spine, 2) for spine in (1, 4))
    head = project.state.segmentations[1, 2]
    np.testing.assert_allclose(
        first_overlay.weight_contours_px[0].mean(0), (head.position.y_px, head.position.x_px), atol=0.5
    )
    reference_position = distant_overlay.reference_line_px[distant_overlay.reference_line_px[:, 1].argmax()]
    edits.set_reference(project, [1], Seed(2, Position.from_yx(*reference_position)))
    project.run_pending_jobs()
    assert (
        compute_aperture_overlay(project, 1, 2).reference_line_px[:, 1].min()
        > first_overlay.reference_line_px[:, 1].min() + 20
    )
    edited_result = Result(project)
    np.testing.assert_array_equal(edited_result.labels, tracked_result.labels)
    assert edited_result.measurements.reference.notna().all()
    assert (edited_result.measurements.reference != original.reference).tolist() == (original.spine == 1).tolist()
    path = tmp_path / "work.spinetrace"
    ProjectSnapshot.from_project(project, None).write_file(path)
    assert open_project(path, project.series.frames)[0].state.references[1].position.x_px == reference_position[1]
    project.undo()
    pd.testing.assert_frame_equal(Result(project).measurements, original)


def test_shared_reference_is_applied_and_must_lie_on_a_shaft():
    simulation = simulate(Recipe(frames=2, height=20, width=10, spines=4, random_seed=3))
    references = simulation.seeds.assign(y=simulation.seeds.y[0], x=simulation.seeds.x[0])
    table = measure_spines(simulation, simulation.frames, reference_stretches=references)
    assert (table.reference > 0).all()
    assert table.groupby("frame").reference.nunique().tolist() == [1, 1]
    with pytest.raises(spinetrace.InputError, match="reference of spine 1 is on no shaft"):
        measure_spines(simulation, simulation.frames, reference_stretches=references.assign(y=0))


def test_legacy_project_keeps_its_photometry_until_remeasured():
    project, _ = open_project(DATA_DIRECTORY / "format-2.spinetrace")
    legacy = Result(project)
    assert set(legacy.measurements.photometry.dropna()) == {1}
    edits.remeasure_spines(project)
    project.run_pending_jobs()
    remeasured = Result(project)
    assert set(remeasured.measurements.photometry.dropna()) == {2}
    np.testing.assert_array_equal(remeasured.labels, legacy.labels)
    pd.testing.assert_frame_equal(
        *(result.measurements[["state", "edited", "confidence"]] for result in (remeasured, legacy))
    )
    assert (remeasured.measurements.volume / legacy.measurements.volume).median() == pytest.approx(1, abs=0.15)


def test_edit_upgrades_the_photometry_of_exactly_one_spine():
    project, _ = open_project(DATA_DIRECTORY / "format-1.spinetrace")
    edits.redraw_masks(project, {(1, 2): project.state.segmentations[1, 2].mask})
    project.run_pending_jobs()
    versions = Result(project).measurements.dropna(subset="volume").groupby("spine").photometry.agg(set)
    assert versions[1] == {2}
    assert set(map(frozenset, versions.drop(1))) == {frozenset({1})}


@pytest.mark.parametrize(("frame_count", "interval"), [(16, 60), (6, 4 * 86400)])
def test_class_follows_growth_from_thin_to_mushroom(frame_count, interval):
    radii = np.where(np.arange(frame_count) < frame_count // 2, 0.31, 0.48)
    frames = [render_spine(radius, 0.09, 6, frame) for frame, radius in enumerate(radii)]
    table = measure_rendered_spine(frames, times=np.arange(frame_count) * interval)
    assert table["class"].tolist() == ["thin"] * (frame_count // 2) + ["mushroom"] * (frame_count // 2)


def test_neck_width_is_reported_only_if_resolved():
    resolved_width, unresolved_width = (
        measure_rendered_spine([render_spine(0.5, neck_radius, 1)], blur=0.14).neck_width[0]
        for neck_radius in (0.26, 0.06)
    )
    assert resolved_width == pytest.approx(0.52, abs=0.08)
    assert np.isnan(unresolved_width)


def test_long_diagonal_shaft_is_subtracted_without_seams():
    y, x = np.indices((700, 700))
    intensity = 50 + 400 * np.exp(-((y - x - 30 * np.sin(x / 60)) ** 2) / 50)
    model = SeriesModel(Series(np.random.default_rng(0).normal(intensity, 2)[None], 0.1), {}, {})
    decomposition = model.get_frame(0).full_decomposition
    assert max(len(tube.line) for tube in decomposition.shafts.tubes) > 900
    assert np.abs(decomposition.residual_image[20:-20, 20:-20]).max() < 50


def test_psf_width_follows_from_the_objective():
    assert spinetrace.Settings().specified_blur_um is None
    fwhm_um = 2.355 * spinetrace.Settings(objective_na=1.0, laser_nm=920).specified_blur_um
    assert fwhm_um == pytest.approx(0.352, abs=0.001)
    assert spinetrace.Settings(objective_na=1.0, blur=0.2).specified_blur_um == 0.2


def test_stacks_are_measured_in_3d():
    simulation = simulate_stacks(
        StackRecipe(days=(0,), size=(11, 13, 36), photons=200, axons=0, density=0.7, random_seed=2)
    )
    result = spinetrace.track(
        simulation.frames, simulation.seeds, pixel_size=simulation.pixel_size, z_step=simulation.z_step, axes="TZYX"
    )
    matched = result.measurements.merge(simulation.truth, on=["spine", "frame"], suffixes=("", "_true"))
    assert len(matched) > 5
    assert (matched.volume_um3 / matched.volume_um3_true).median() == pytest.approx(1, abs=0.2)
    errors = {name: (matched[name] / matched.length_3d_true - 1).abs().mean() for name in ("length", "length_3d")}
    assert errors["length_3d"] < min(0.15, errors["length"])
    areas = [np.count_nonzero(result.labels[0] == spine, axis=(1, 2)) for spine in matched.spine]
    has_varying_area = [
        len(set(slice_areas[slice_areas > 0])) > 1 for slice_areas in areas if np.count_nonzero(slice_areas) > 2
    ]
    assert len(has_varying_area) > 2
    assert all(has_varying_area)
