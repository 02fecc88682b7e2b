"""The plugin's behaviour towards napari: the reader, a closed dock, napari's own controls and the 3D view."""

import numpy as np
import pytest
import tifffile
from napari.components import ViewerModel
from napari.utils.key_bindings import coerce_keybinding
from npe2 import PluginManager
from qtpy.QtCore import QEvent, Qt
from qtpy.QtWidgets import QPushButton

from spinetrace.io.projects import ImageUnavailableError
from spinetrace.project import edits
from spinetrace.ui.project_reader import read_project

CONTROL = Qt.KeyboardModifier.ControlModifier
LEFT_BUTTON = Qt.MouseButton.LeftButton
NO_BUTTON = Qt.MouseButton.NoButton


def test_reader_needs_no_window(project_path, input_files, tracked_result):
    PluginManager.instance().discover()  # only a viewer with a window does this itself
    viewer_model = ViewerModel()
    viewer_model.open(project_path, plugin="napari-spinetrace")
    np.testing.assert_array_equal(viewer_model.layers["Spines"].data, tracked_result.labels)
    assert viewer_model.layers["Spines"].scale == pytest.approx((1, 0.08, 0.08))
    input_files[0].unlink()
    with pytest.raises(ImageUnavailableError):
        read_project(str(project_path))


def test_project_opens_in_the_viewer_that_read_it(make_napari_viewer, qtbot, project_path):
    calling_viewer = make_napari_viewer()
    current_viewer = make_napari_viewer()
    stored_bytes = project_path.read_bytes()
    calling_viewer.open(project_path, plugin="napari-spinetrace")
    qtbot.waitUntil(lambda: "Seeds" in calling_viewer.layers)
    (dock,) = calling_viewer.window.dock_widgets.values()
    assert calling_viewer.layers["Spines"] is dock.layers.labels.layer
    assert (dock.workspace.document.autosave.path, dock.workspace.dock_state.is_open) == (project_path, True)
    assert (len(current_viewer.layers), len(current_viewer.window.dock_widgets)) == (0, 0)
    dock.workspace.close()
    assert project_path.read_bytes() == stored_bytes


def test_closed_dock_does_not_modify_the_viewer(project_user, small_series):
    user = project_user
    viewer = user.viewer
    user.workspace.document.apply_edit(edits.set_exclusion, 1, "axon")
    viewer.add_points([[0, 5, 5]])
    user.press_key("Z", CONTROL)  # with the dock open, but in the user's own layer
    assert user.state.exclusions == {1: "axon"}

    labels = user.layers.labels.layer
    viewer.layers.selection.active = labels
    viewer.window.remove_dock_widget(user.dock_widget)
    user.press_key("Z", CONTROL)
    user.press_key("A")
    assert len(user.project.log) == 1
    assert coerce_keybinding("Control-Z") not in viewer.keymap
    assert not labels.editable
    image = user.workspace.display.layer
    viewer.layers.remove(image)
    viewer.add_image(np.tile(small_series.frames, (2, 1, 1)), scale=image.scale, units=image.units)
    viewer.dims.set_point(0, 12)
    user.wait_until_idle()
    assert user.workspace.display.layer is image
    assert viewer.dims.point[0] == 12

    viewer.layers.pop()
    user.open_dock()
    user.dock.show_page(user.dock.review_page)
    user.press_key("Z", CONTROL)
    assert labels.editable
    assert not user.state.exclusions


def test_napari_new_label_escape_and_save_all_layers_work(project_user, tracked_result, tmp_path):
    user = project_user
    labels = user.layers.labels.layer
    user.click_button(user.dock.window().findChild(QPushButton, "newLabelButton"))
    assert (labels.selected_label, labels.mode) == (5, "paint")
    user.press_key(Qt.Key.Key_Escape)
    assert labels.mode == "pan_zoom"

    user.navigation.select_spine(1)
    user.press_key("R")
    points = [user.map_to_canvas(*position) for position in [(20, 20), (20, 40), (40, 40), (40, 20)]]
    user.send_mouse_event(QEvent.Type.MouseButtonPress, points[0], LEFT_BUTTON, LEFT_BUTTON)
    for point in points[1:]:
        user.send_mouse_event(QEvent.Type.MouseMove, point, NO_BUTTON, LEFT_BUTTON)
    user.press_key(Qt.Key.Key_Escape)
    user.send_mouse_event(QEvent.Type.MouseButtonRelease, points[-1], LEFT_BUTTON, NO_BUTTON)
    user.wait_until_idle()
    assert user.viewer.layers.selection.active is labels
    assert not user.layers.sketch.layer.nshapes
    assert not user.project.log

    user.dock.review_page.shaft_checkbox.setChecked(True)
    user.wait_until_idle()
    user.viewer.layers.save(str(tmp_path / "layers"))
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "layers" / "Spines.tif"), tracked_result.labels)
    assert tifffile.imread(tmp_path / "layers" / "série 1.tif").shape == tracked_result.labels.shape
    assert (tmp_path / "layers" / "Shaft.csv").exists()


def test_every_layer_works_in_3d(user, marked_project_path):
    user.dock.open_file(marked_project_path)
    user.dock.show_page(user.dock.review_page)
    spine, segmentation = next(
        (spine, candidate)
        for spine, candidate in user.state.get_frame_segmentations(0).items()
        if candidate.measurement and candidate.measurement.unpooled_volume_px > 0
    )
    for role in ("sketch", "landmarks", "evolution", "shaft", "probability", "seeds"):
        getattr(user.layers, role).show()
    user.viewer.dims.ndisplay = 3
    user.dock.review_page.show_spine(spine, 0)
    user.wait_until(lambda: len(user.layers.aperture_overlay.layer.data))
    assert user.layers.aperture_overlay.layer.data[:, 0] == pytest.approx(segmentation.position.optional_z_slices)
    user.wait_until(lambda: segmentation.position.optional_z_slices in user.layers.numbers.layer.data[:, 0])
    for layer in (user.layers.sketch.layer, user.layers.aperture_overlay.layer):  # those with fewer axes than the image
        user.viewer.layers.selection.active = layer
        user.send_mouse_event(QEvent.Type.MouseMove, user.canvas.rect().center(), NO_BUTTON, NO_BUTTON)

    user.layers.show_results()
    user.navigation.select_spine(None)
    user.send_mouse_event(QEvent.Type.MouseButtonPress, user.canvas.rect().center(), LEFT_BUTTON, LEFT_BUTTON)
    user.send_mouse_event(QEvent.Type.MouseButtonRelease, user.canvas.rect().center(), LEFT_BUTTON, NO_BUTTON)
    assert user.navigation.selected_spine == spine
    user.viewer.dims.ndisplay = 2
    user.wait_until_idle()
    assert set(user.layers.numbers.layer.data[:, 0]) == {user.navigation.z}
    assert not user.layers.numbers.layer.editable
