"""The Open page reports the corrections of raw data, turns them off, and omits frames."""

import numpy as np
import tifffile
from numpy.testing import assert_array_equal
from qtpy.QtCore import Qt


def test_corrections_are_shown_and_can_be_changed(user, input_files, small_series):
    image_path, seeds_path = input_files
    frames = small_series.frames[:3].copy()
    frames[:, ::2] = np.roll(frames[:, ::2], -2, axis=-1)
    frames[:, 1::2] = np.roll(frames[:, 1::2], 2, axis=-1)
    resolution = (1 / small_series.pixel_size,) * 2
    tifffile.imwrite(image_path, frames, imagej=True, resolution=resolution, metadata={"axes": "TYX", "unit": "um"})
    user.dock.open_file(image_path)
    user.wait_until_idle()
    form = user.dock.image_page.corrections_form
    assert "4.0 pixels in frames 0-2" in user.visible_text
    assert_array_equal(user.viewer.layers["Corrected image"].data[1][:, 2:-2], small_series.frames[1, :, 2:-2])
    assert user.viewer.layers.index("Corrected image") == user.viewer.layers.index(user.workspace.display.layer) + 1

    user.dock.find_page.load_seeds(seeds_path)
    user.dock.track_page.track_spines()
    user.wait_until_idle()
    assert user.state.segmentations[1, 2].state == "present"
    user.dock.show_page(user.dock.image_page)
    user.qtbot.keyClicks(form.omitted_frames_field, "2")
    user.qtbot.keyClick(form.omitted_frames_field, Qt.Key.Key_Return)
    user.wait_until_idle()
    assert user.state.segmentations[1, 2].state == "unobservable"

    form.check_boxes["scan-offset"].click()
    user.wait_until_idle()
    assert form.size_labels["scan-offset"].text() == "off"
    assert "Corrected image" not in user.viewer.layers
    assert_array_equal(user.project.series.read_plane(1, 0), frames[1])
