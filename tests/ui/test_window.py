import numpy as np
import tifffile
from qtpy.QtGui import QOpenGLContext
from qtpy.QtWidgets import QFileDialog
from vispy.gloo.glir import GlirBuffer

from spinetrace.ui import compiling


def test_changing_series_after_painting_frees_buffers_in_the_canvas_context(user, input_files, monkeypatch):
    """In any other context, a later draw crashes the process."""
    context_matches = []
    delete_buffer = GlirBuffer.delete

    def record_context(buffer):
        context_matches.append(QOpenGLContext.currentContext() is user.canvas.context())
        delete_buffer(buffer)

    user.dock.open_file(input_files[0])
    user.layers.labels.activate_tool("paint")
    user.drag_mouse((50, 50), (50, 60))
    user.wait_until_idle()
    monkeypatch.setattr(GlirBuffer, "delete", record_context)
    for _ in range(2):
        user.dock.open_file(input_files[0])
        user.wait_until_idle()
    assert context_matches
    assert all(context_matches)


def test_notice_is_visible_during_compilation(user, monkeypatch):
    monkeypatch.setattr(compiling, "_NOTICE_DELAY_MS", 10)
    monkeypatch.setattr(compiling, "is_compiling", lambda: True)
    user.open_dock()
    user.qtbot.waitUntil(lambda: "compiles in the background" in user.visible_text)
    monkeypatch.setattr(compiling, "is_compiling", lambda: False)
    user.qtbot.waitUntil(lambda: "compiles" not in user.visible_text)


def test_reopened_project_shows_its_warnings_and_hides_its_seeds(user, input_files, small_series, tmp_path):
    clipped = np.minimum(small_series.frames, np.percentile(small_series.frames, 97)).astype(np.uint16)
    tifffile.imwrite(tmp_path / "clipped.tif", clipped, imagej=True, metadata={"axes": "TYX"})
    user.dock.open_file(tmp_path / "clipped.tif")
    user.dock.image_page.reading_form.pixel_width_box.setValue(small_series.pixel_size)
    user.dock.find_page.load_seeds(input_files[1])
    user.click_button(user.dock.track_page.track_button)
    user.wait_until_idle()
    user.dock.export_page.save_project(tmp_path / "work.spinetrace")
    user.dock.open_file(tmp_path / "work.spinetrace")
    user.wait_until_idle()
    assert "saturated" in user.visible_text
    assert not user.layers.seeds.layer.visible
    user.dock.open_file(input_files[0])
    assert "saturated" not in user.visible_text


def test_file_dialog_starts_in_the_image_directory_and_is_disabled_when_blind(seeded_user, tmp_path, monkeypatch):
    directories = []
    monkeypatch.setattr(QFileDialog, "getOpenFileName", lambda *arguments: directories.append(arguments[2]) or ("", ""))
    seeded_user.click_button(seeded_user.dock.image_page.reading_form.times_button)
    seeded_user.dock.export_page.save_project(tmp_path / "work.spinetrace")
    seeded_user.workspace.loader.open_project(tmp_path / "work.spinetrace", alias="Series 1")
    seeded_user.trigger_menu_action(seeded_user.dock.find_page.load_button, "From a table")
    assert directories == [str(tmp_path)]
    assert "Turn Blind off" in seeded_user.dock.status_label.text()


def test_default_workflow_needs_one_button_per_step(user, input_files):
    dock = user.dock
    tab_titles = [dock.tabs.tabText(index) for index in range(dock.tabs.count()) if dock.tabs.isTabVisible(index)]
    assert tab_titles == ["Open", "Find", "Training masks", "Track", "Review", "Export", "Study"]
    dock.open_file(input_files[0])
    for button in (dock.image_page.next_button, dock.find_page.detect_button, dock.find_page.next_button):
        assert button.isVisible()
        user.click_button(button)
        user.wait_until_idle()
    filmstrips = dock.review_page.filmstrips
    assert filmstrips.isVisible()
    filmstrips.setMaximumHeight(130)
    last_spine = filmstrips.spines[-1]
    for _ in range(2):  # the second click is on a spine that is already selected
        filmstrips.scrollToTop()
        segmentation = user.state.segmentations[last_spine, user.navigation.frame]
        user.drag_mouse((segmentation.position.y_px, segmentation.position.x_px))
        assert (
            filmstrips.viewport()
            .rect()
            .contains(filmstrips.visualItemRect(filmstrips.item(filmstrips.count() - 1)).center())
        )
        user.qtbot.wait(450)  # longer than the double-click interval
    dock.tabs.setCurrentIndex(dock.tabs.count() - 1)
    assert dock.study_page.isVisible()
