import dask.array
import numpy as np
import tifffile
from qtpy.QtCore import Qt


def test_stack_is_detected_tracked_and_painted(recwarn, user, stack_file, small_series, compute_mean_dice):
    user.dock.open_file(stack_file)
    user.click_button(user.dock.find_page.detect_button)
    user.wait_until_idle()
    assert len(user.layers.seeds.layer.data) == 4
    user.click_button(user.dock.track_page.track_button)
    user.wait_until_idle()
    assert compute_mean_dice(user.labels.max(1), small_series.labels[:4]) > 0.85
    user.dock.show_page(user.dock.review_page)
    user.dock.review_page.show_spine(2, 3)
    assert (user.navigation.frame, user.navigation.z) == (3, 6)
    head = user.state.segmentations[2, 3]
    original_labels = user.labels
    user.layers.labels.activate_tool("paint")
    user.drag_mouse((head.position.y_px, head.position.x_px), (head.position.y_px, head.position.x_px + 12))
    user.wait_until_idle()
    assert user.labels[3, 6, round(head.position.y_px), round(head.position.x_px + 11)] == 2
    assert user.state.segmentations[2, 3].measurement.unpooled_volume_px > 0
    user.press_key(Qt.Key.Key_Z, Qt.KeyboardModifier.ControlModifier)
    np.testing.assert_array_equal(user.labels, original_labels)
    user.viewer.dims.ndisplay = 3
    user.wait_until_idle()
    np.testing.assert_allclose(user.layers.labels.layer.extent.world, user.workspace.display.layer.extent.world)
    assert not [warning for warning in recwarn if "Contours" in str(warning.message)]


def test_seeds_in_other_slices_and_frames_are_indicated_and_reachable(user, stack_file, tmp_path):
    (tmp_path / "seeds.csv").write_text("spine,frame,y,x,z\n1,0,20,30,1\n2,0,60,90,6\n3,2,40,50,9\n")
    user.dock.open_file(stack_file)
    page = user.dock.find_page
    user.dock.show_page(page)
    page.load_seeds(tmp_path / "seeds.csv")
    user.wait_until_idle()
    assert "3 spines marked, 1 in other slices, 1 in other frames (rings)." in user.visible_text
    np.testing.assert_allclose(user.layers.rings.layer.data, [[6, 20, 30], [6, 40, 50]], atol=5)
    assert sorted(user.layers.numbers.layer.text.values) == ["1", "2"]
    for _ in range(2):
        user.click_button(page.next_seed_button)
    user.press_key(Qt.Key.Key_Delete)
    assert sorted(user.state.seeds) == [1, 3]
    user.click_button(page.next_seed_button)
    user.wait_until_idle()
    assert (user.navigation.selected_spine, user.navigation.frame, user.navigation.z) == (3, 2, 9)
    np.testing.assert_allclose(user.layers.rings.layer.data, [[9, 20, 30]], atol=5)


def test_inferred_metadata_are_flagged_and_editable(user, tmp_path, small_series):
    tifffile.imwrite(
        tmp_path / "unnamed.tif", np.stack([small_series.frames * 0 + 1, small_series.frames]), photometric="minisblack"
    )
    user.dock.open_file(tmp_path / "unnamed.tif")
    form = user.dock.image_page.reading_form
    assert "Axes (check)" in [label.text() for label in form.findChildren(type(form.summary_label))]
    form.axes_field.setText("CTYX")
    form.axes_field.editingFinished.emit()
    form.channel_box.setValue(1)
    form.pixel_width_box.setValue(0.08)
    (tmp_path / "times.csv").write_text("frame;days\n" + "".join(f"{frame};{frame}\n" for frame in range(8)))
    form.load_times(tmp_path / "times.csv")
    np.testing.assert_array_equal(user.project.series.read_plane(3, 0), small_series.frames[3])
    assert form.times_button.text() == "over 7 days"


def test_lazy_layer_is_tracked_from_imported_labels_with_landmarks(user, small_series, compute_mean_dice, recwarn):
    user.viewer.add_image(dask.array.from_array(small_series.frames), scale=(1, 0.08, 0.08))
    user.wait_until_idle()
    user.viewer.add_labels(small_series.labels[0], name="imported", visible=False)
    user.trigger_menu_action(user.dock.find_page.load_button, "imported")
    user.layers.landmarks.activate_tool("add")
    for frame in (0, 1):
        user.navigation.show_frame(frame)
        for row in small_series.truth.query(f"frame == {frame} and spine in (1, 4)").itertuples():
            user.drag_mouse((row.y, row.x))
            user.wait_until_idle()
    assert sorted(user.state.landmarks) == [(1, 0), (1, 1), (2, 0), (2, 1)]
    assert list(user.layers.landmarks.layer.text.values) == ["1", "1", "2", "2"]
    assert not [warning for warning in recwarn if "encoding" in str(warning.message)]
    user.click_button(user.dock.track_page.track_button)
    user.wait_until_idle()
    assert compute_mean_dice(user.labels, small_series.labels) > 0.85


def test_stage_position_is_selectable_and_saved_in_the_project(user, small_series, tmp_path):
    metadata = {"axes": "TYX", "PhysicalSizeX": 0.08, "PhysicalSizeY": 0.08}
    with tifffile.TiffWriter(tmp_path / "two.ome.tif") as writer:
        writer.write(small_series.frames, metadata=metadata)
        writer.write(small_series.frames[:5, ::-1], metadata=metadata)
    user.dock.open_file(tmp_path / "two.ome.tif")
    assert "Stage position (check)" in user.visible_text
    position_box = user.dock.image_page.reading_form.stage_position_box
    position_box.setCurrentIndex(1)
    user.dock.export_page.save_project(tmp_path / "work.spinetrace")
    user.dock.open_file(tmp_path / "two.ome.tif")
    user.dock.open_file(tmp_path / "work.spinetrace")
    assert position_box.currentIndex() == 1
    np.testing.assert_array_equal(user.project.series.frames, small_series.frames[:5, ::-1])
