import numpy as np
import pytest
import tifffile
from qtpy.QtCore import QPoint, Qt

from spinetrace.project import edits


def get_curve_points(page, spine):
    """Return the plotted curve of `spine` in screen coordinates."""
    return dict(page.plot_view.rendering.curves)[spine]


def test_plots_follow_the_selection_and_corrections(review_user, tmp_path):
    page = review_user.dock.analysis_page
    workspace = review_user.workspace
    qtbot = review_user.qtbot
    review_user.dock.show_page(page)
    review_user.wait_until(lambda: page.plot_view.rendering)
    review_user.wait_until_idle()
    unselected_image = page.plot_view.rendering.image
    workspace.navigation.select_spine(2)
    review_user.wait_until(lambda: page.plot_view.rendering.image != unselected_image)
    click_point = QPoint(*get_curve_points(page, 3)[5].round().astype(int))
    qtbot.mouseClick(page.plot_view, Qt.MouseButton.LeftButton, pos=click_point)
    assert (workspace.navigation.selected_spine, workspace.navigation.frame) == (3, 5)
    review_user.click_button(page.stimulus_time_button)
    review_user.wait_until_idle()
    review_user.click_button(page.stimulated_spine_button)
    workspace.document.apply_edit(edits.mark_frames, 3, [7], "absent")
    review_user.wait_until(lambda: np.isnan(get_curve_points(page, 3)[7, 1]))
    assert (page.plot_box.currentText(), review_user.state.experiment.stimulus) == ("change", 5)
    assert review_user.state.experiment.stimulated == (3,)

    interval_field = review_user.dock.image_page.reading_form.frame_interval_field
    qtbot.keyClicks(interval_field, "30 s")
    qtbot.keyClick(interval_field, Qt.Key.Key_Return)
    assert (workspace.document.project.series.times[2], review_user.state.experiment.stimulus) == (60, 2.5)
    review_user.click_button(page.figure_button)
    page.save_plot(tmp_path / "figure.svg")
    review_user.wait_until_idle()
    assert all(text in (tmp_path / "figure.svg").read_text("utf-8") for text in ("Stimulated (n = 1)", "−0.5 min"))


def test_other_channels_are_layers_and_can_be_plotted(user, small_series, input_files, tmp_path):
    pixels = np.stack([small_series.frames, small_series.frames // 2], 1)[:3]
    tifffile.imwrite(tmp_path / "two.tif", pixels, imagej=True, metadata={"axes": "TCYX"})
    user.dock.open_file(tmp_path / "two.tif")
    user.dock.image_page.reading_form.pixel_width_box.setValue(small_series.pixel_size)
    user.wait_until_idle()
    layer = user.viewer.layers["Channel 1"]
    assert np.array_equal(layer.data[2], pixels[2, 1])
    assert (user.workspace.display.layer.name, layer.scale[-1]) == ("two", pytest.approx(small_series.pixel_size))
    user.dock.find_page.load_seeds(input_files[1])
    user.click_button(user.dock.track_page.track_button)
    user.wait_until_idle()
    page = user.dock.analysis_page
    user.dock.show_page(page)
    user.wait_until(lambda: page.plot_box.findText("channel1_ratio") > 0)
    user.dock.open_file(input_files[0])
    assert "Channel 1" not in user.viewer.layers
