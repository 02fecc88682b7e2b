"""The dock in a real viewer."""

import numpy as np
import pandas as pd
import pytest
import tifffile
from napari.utils.notifications import notification_manager
from npe2 import PluginManifest
from qtpy.QtCore import Qt
from qtpy.QtWidgets import QAbstractButton, QFileDialog, QInputDialog

import spinetrace
from spinetrace.analysis.results import Result
from spinetrace.analysis.review import sort_unchecked_by_confidence
from spinetrace.io.priors import load_builtin_prior
from spinetrace.io.projects import open_project
from spinetrace.ui.contributions import load_sample_layers

CONTROL = Qt.KeyboardModifier.ControlModifier


def start_animated_tracking(user):
    user.dock.track_page.evolution_checkbox.setChecked(True)
    user.click_button(user.dock.track_page.track_button)
    user.wait_until(lambda: (1, 1) in user.state.segmentations)


def test_window_export_equals_python_export(user, input_files, small_series, tmp_path, monkeypatch, compute_mean_dice):
    dock = user.dock
    dock.open_file(input_files[0])
    assert dock.image_page.reading_form.pixel_width_box.value() == pytest.approx(0.08)
    dock.show_page(dock.track_page)
    user.click_button(dock.find_page.click_button)
    for seed in small_series.seeds.itertuples():
        user.drag_mouse((seed.y, seed.x))
    user.click_button(dock.track_page.track_button)
    user.wait_until_idle()
    assert compute_mean_dice(user.labels, small_series.labels) > 0.88
    assert user.navigation.frame == 7
    monkeypatch.setattr(QFileDialog, "getExistingDirectory", lambda *_: str(tmp_path / "window"))
    user.click_button(dock.export_page.export_button)
    user.wait_until_idle()
    seed_table = pd.DataFrame(
        [
            {
                "spine": spine,
                "frame": clicked_seed.frame,
                "y": clicked_seed.position.y_px,
                "x": clicked_seed.position.x_px,
            }
            for spine, clicked_seed in user.state.seeds.items()
        ]
    )
    spinetrace.track(input_files[0], seed_table, out=tmp_path / "python")
    for name in ("labels.tif", "measurements.csv"):
        assert (tmp_path / "window" / name).read_bytes() == (tmp_path / "python" / name).read_bytes()


def test_rough_outline_in_a_later_frame_seeds_a_spine(user, small_series, compute_mean_dice):
    user.viewer.add_image(small_series.frames)
    user.wait_until_idle()
    assert user.project is None
    user.dock.image_page.reading_form.pixel_width_box.setValue(small_series.pixel_size)
    user.navigation.show_frame(3)
    user.click_button(user.dock.find_page.outline_button)
    head = small_series.truth.query("spine == 1 and frame == 3").iloc[0]
    user.draw_circle(head.y, head.x, 8)
    assert user.state.seeds[1].frame == 3
    assert user.labels[3].sum() > 100
    user.click_button(user.dock.track_page.track_button)
    user.wait_until_idle()
    assert compute_mean_dice(user.labels, small_series.labels * (small_series.labels == 1)) > 0.8


def test_evolution_is_animated_and_cancel_keeps_finished_frames(seeded_user):
    curve_counts = []
    seeded_user.workspace.runner.curves_evolved.connect(lambda _, lines: curve_counts.append(len(lines)))
    start_animated_tracking(seeded_user)
    assert len(seeded_user.layers.evolution.layer.data) > 10
    seeded_user.qtbot.waitUntil(lambda: 0 < seeded_user.dock.progress_bar.value() < 100)
    seeded_user.click_button(seeded_user.dock.cancel_button)
    seeded_user.wait_until_idle()
    assert min(curve_counts) == 1
    assert max(curve_counts) >= 64
    assert seeded_user.labels[:2].any(axis=(1, 2)).all()
    assert not seeded_user.labels[-1].any()
    assert not seeded_user.state.pending


def test_evolution_chosen_before_there_are_seeds_zooms_to_its_spine(user, input_files):
    page = user.dock.track_page
    page.evolution_checkbox.setChecked(True)
    user.dock.open_file(input_files[0])
    camera = user.viewer.scene.camera
    initial_zoom = camera.zoom
    user.dock.find_page.detect_spines()
    user.wait_until_idle()
    animated_frames = []
    user.workspace.runner.curves_evolved.connect(lambda frame, _: animated_frames.append(frame))
    user.click_button(page.track_button)
    user.wait_until(lambda: animated_frames)
    image_layer = user.workspace.display.layer
    for spine in (1, 3):
        page.spine_box.setValue(spine)
        expected_centre = image_layer.data_to_world((0, *user.state.seeds[spine].position.yx_px))[1:]
        assert camera.center[-2:] == pytest.approx(expected_centre, abs=0.3)
    assert camera.zoom > 1.1 * initial_zoom


def test_click_previews_the_outline_without_changing_the_project(user, input_files, small_series):
    user.dock.open_file(input_files[0])
    user.click_button(user.dock.find_page.click_button)
    seed = small_series.seeds.iloc[1]
    user.drag_mouse((seed.y, seed.x))
    user.wait_until_idle()
    points = user.layers.preview.layer.data[:, 1:]
    true_pixels = np.argwhere(small_series.labels[0] == seed.spine)
    np.testing.assert_allclose([points.min(0), points.max(0)], [true_pixels.min(0), true_pixels.max(0)], atol=3)
    assert not user.state.segmentations
    user.click_button(user.dock.undo_button)
    user.wait_until_idle()
    assert not len(user.layers.preview.layer.data)
    user.click_button(user.dock.redo_button)
    user.click_button(user.dock.track_page.track_button)
    user.wait_until_idle()
    assert not user.layers.preview.is_visible


def test_stroke_becomes_an_anchor_propagates_and_is_one_undo_step(review_user):
    user = review_user
    original_labels = review_user.labels
    user.dock.review_page.show_spine(2, 4)
    head = user.state.segmentations[2, 4]
    user.layers.labels.layer.mode = "paint"
    user.drag_mouse(
        (head.position.y_px, head.position.x_px),
        (head.position.y_px, head.position.x_px + 4),
        (head.position.y_px, head.position.x_px + 8),
    )
    user.wait_until_idle()
    edited_labels = user.labels
    assert edited_labels[4, round(head.position.y_px), round(head.position.x_px) + 8] == 2
    assert user.state.segmentations[2, 4].source == "drawn"
    for frame in (3, 5):
        assert np.nonzero(edited_labels[frame] == 2)[1].max() > np.nonzero(original_labels[frame] == 2)[1].max()
    user.press_key("Z", CONTROL)
    np.testing.assert_array_equal(user.labels, original_labels)
    user.press_key("Z", CONTROL | Qt.KeyboardModifier.ShiftModifier)
    np.testing.assert_array_equal(user.labels, edited_labels)


def test_shortcuts_select_accept_and_redraw_the_least_confident_segmentations(review_user):
    user = review_user
    page = review_user.dock.review_page
    first_cell, second_cell = sort_unchecked_by_confidence(user.state)[:2]
    assert page.filmstrips.spines[0] == first_cell[0]
    user.press_key("n")
    assert (user.navigation.selected_spine, user.navigation.frame) == first_cell
    user.press_key("a")
    assert user.state.segmentations[first_cell].source == "accepted"
    assert (user.navigation.selected_spine, user.navigation.frame) == second_cell
    user.press_key("r")
    head = user.state.segmentations[second_cell]
    user.draw_circle(head.position.y_px, head.position.x_px, 6)
    assert user.state.segmentations[second_cell].mask.values.sum() == pytest.approx(np.pi * 36, rel=0.2)
    assert "2 of 32 checked" in page.count_label.text()


def test_filmstrip_click_selects_and_identity_menus_edit(review_user, monkeypatch):
    user = review_user
    page = review_user.dock.review_page
    original_labels = review_user.labels
    row_rectangle = page.filmstrips.visualItemRect(page.filmstrips.item(1))
    spine = page.filmstrips.spines[1]
    column = page.filmstrips.get_visible_frames(spine, row_rectangle.width()).index(4)
    click_point = row_rectangle.topLeft() + page.filmstrips.get_thumbnail_rectangle(column).center()
    user.qtbot.mouseClick(page.filmstrips.viewport(), Qt.MouseButton.LeftButton, pos=click_point)
    assert (user.navigation.selected_spine, user.navigation.frame) == (spine, 4)
    other_spine = spine % 4 + 1
    user.trigger_menu_action(page.swap_button, f"with {other_spine}")
    np.testing.assert_array_equal(user.labels[4:] == spine, original_labels[4:] == other_spine)
    user.trigger_menu_action(page.mark_button, "Absent from")
    assert not (user.labels[4:] == spine).any()
    monkeypatch.setattr(QInputDialog, "getText", lambda *_: ("blurred", True))
    user.trigger_menu_action(page.spine_button, "Exclude")
    assert user.state.exclusions == {spine: "blurred"}
    user.trigger_menu_action(page.spine_button, "Delete")
    assert len(user.layers.seeds.layer.data) == 3
    for _ in range(4):
        user.click_button(user.dock.undo_button)
    np.testing.assert_array_equal(user.labels, original_labels)


def test_shaft_is_redrawn_by_dragging(review_user):
    line = review_user.project.series_model.get_centre_lines(review_user.navigation.frame)[0]
    review_user.trigger_menu_action(review_user.dock.review_page.shaft_button, "Redraw")
    review_user.drag_mouse(*line[5:-5:6])
    review_user.wait_until_idle()
    assert list(review_user.state.drawn_shafts) == [7]
    assert len(review_user.layers.shaft.layer.data) > 50
    review_user.dock.review_page.probability_checkbox.setChecked(True)
    assert review_user.layers.probability.layer.data[7].max() > 0.9


def test_tracking_survives_layer_deletion_and_dock_closure(seeded_user, tracked_result):
    start_animated_tracking(seeded_user)
    seeded_user.layers.labels.layer.name = "renamed"
    seeded_user.viewer.layers.reverse()
    for layer in list(seeded_user.viewer.layers):
        seeded_user.viewer.layers.remove(layer)
    seeded_user.dock.track_page.evolution_checkbox.setChecked(False)
    seeded_user.viewer.window.remove_dock_widget(seeded_user.dock_widget)
    seeded_user.dock.deleteLater()
    seeded_user.wait_until_idle()
    seeded_user.open_dock()
    seeded_user.dock.show_page(seeded_user.dock.review_page)
    np.testing.assert_array_equal(seeded_user.labels, tracked_result.labels)
    assert seeded_user.workspace.display.layer in seeded_user.viewer.layers


def test_closing_during_tracking_saves_a_resumable_project(seeded_user, tracked_result, recovery_directory):
    start_animated_tracking(seeded_user)
    seeded_user.workspace.close()
    (path,) = recovery_directory.iterdir()
    project, _ = open_project(path)
    assert (1, 1) in project.state.segmentations
    project.run_pending_jobs()
    np.testing.assert_array_equal(Result(project).labels, tracked_result.labels)


def test_project_is_autosaved_and_offered_for_recovery(seeded_user, input_files, recovery_directory, tmp_path):
    user = seeded_user
    user.click_button(user.dock.track_page.track_button)
    user.wait_until_idle()
    user.dock.show_page(user.dock.review_page)
    labels = user.labels
    user.qtbot.waitUntil(lambda: any(recovery_directory.glob("[!.]*")), timeout=5000)
    user.dock.open_file(input_files[0])
    assert not user.state.seeds
    user.click_button(user.dock.image_page.recover_button)
    np.testing.assert_array_equal(user.labels, labels)
    path = tmp_path / "named.spinetrace"
    user.dock.export_page.save_project(path)
    assert not any(recovery_directory.iterdir())
    user.trigger_menu_action(user.dock.review_page.spine_button, "Delete")
    user.qtbot.waitUntil(lambda: open_project(path)[0].spines == [2, 3, 4], timeout=5000)


def test_project_without_a_file_extension_opens(user, input_files, tmp_path):
    result = spinetrace.track(*input_files, project=tmp_path / "cell 1")
    user.dock.open_file(tmp_path / "cell 1")
    assert user.state.segmentations.keys() == result.state.segmentations.keys()


def test_invalid_input_is_reported_and_preserves_the_labels(review_user, tmp_path):
    original_labels = review_user.labels
    (tmp_path / "notes.tif").write_text("no image here")
    with notification_manager:
        review_user.dock.open_file(tmp_path / "notes.tif")
        assert "not a TIFF" in notification_manager.records[-1].message
        review_user.dock.image_page.reading_form.pixel_width_box.setValue(30)
        assert "cannot show spines" in notification_manager.records[-1].message
    assert review_user.dock.image_page.reading_form.pixel_width_box.value() == pytest.approx(0.08)
    np.testing.assert_array_equal(review_user.labels, original_labels)


def test_prior_is_trained_from_layers_files_and_drawings(seeded_user, small_series, tmp_path):
    user = seeded_user
    page = seeded_user.dock.prior_page
    user.dock.show_page(page)
    user.viewer.add_labels(small_series.labels[0], name="manual masks", scale=(0.08, 0.08), units=("µm", "µm"))
    user.trigger_menu_action(page.add_button, "manual masks")
    user.viewer.add_shapes(
        [[10, 10], [10, 22], [24, 19], [24, 13]],
        shape_type="polygon",
        name="polygons",
        scale=(0.08, 0.08),
        units=("µm", "µm"),
    )
    user.trigger_menu_action(page.add_button, "polygons")
    tifffile.imwrite(tmp_path / "mask.tif", small_series.labels[5] == 2)
    page.mask_pixel_size_box.setValue(0.08)
    page.add_files([tmp_path / "mask.tif"])
    user.trigger_menu_action(page.add_button, "Draw")
    user.draw_circle(30, 30, 7)
    assert page.gallery.count() == 7
    page.gallery.item(0).setCheckState(Qt.CheckState.Unchecked)
    user.click_button(page.train_button)
    user.wait_until_idle()
    assert "Learned from 6 spines" in page.summary_label.text()
    assert user.project.prior is not load_builtin_prior()
    user.dock.export_page.save_project(tmp_path / "trained.spinetrace")
    user.dock.open_file(tmp_path / "trained.spinetrace")
    assert [is_used for _, is_used in user.workspace.document.training_masks] == [False] + [True] * 6
    assert page.gallery.count() == 7


def test_m_key_starts_painting_a_new_spine(review_user):
    review_user.press_key("m")
    review_user.drag_mouse((10, 100), (10, 104))
    review_user.wait_until_idle()
    assert review_user.labels[7, 10, 102] == 5


def test_added_image_replaces_the_series_unless_it_has_seeds(user, input_files, small_series):
    user.dock.open_file(input_files[0])
    shorter_layer = user.viewer.add_image(small_series.frames[:3], scale=(1, 0.08, 0.08), units=("pixel", "µm", "µm"))
    user.wait_until_idle()
    assert user.workspace.display.layer is shorter_layer
    assert user.viewer.dims.nsteps[0] == 3
    user.dock.find_page.load_seeds(input_files[1])
    user.viewer.add_image(small_series.frames, scale=(1, 0.08, 0.08), units=("pixel", "µm", "µm"))
    user.viewer.dims.set_point(0, 6)
    user.wait_until_idle()
    assert user.workspace.display.layer is shorter_layer
    assert "Still working" in user.dock.status_label.text()
    assert user.viewer.dims.point[0] == 2


def test_every_page_fits_a_small_screen_and_every_button_has_a_tooltip(review_user):
    dock = review_user.dock
    for page in dock.pages:
        dock.show_page(page)
        review_user.qtbot.wait(30)
        scroll_area = page.parent().parent()
        assert page.isVisible()
        assert scroll_area.verticalScrollBar().maximum() == scroll_area.horizontalScrollBar().maximum() == 0
    assert dock.window().height() <= 768
    assert not [
        button.text()
        for button in dock.findChildren(QAbstractButton)
        if button.text() and not (button.toolTip() or button.parent().toolTip())
    ]


def test_manifest_is_valid_and_the_sample_is_adopted(user):
    PluginManifest.from_distribution("napari-spinetrace").validate_imports()
    ((frames, options, _),) = load_sample_layers()
    user.viewer.add_image(frames, **options)
    user.wait_until_idle()
    assert "simulated" in user.workspace.display.layer.name
    assert user.project.series.pixel_size == pytest.approx(0.07)
