import logging
import re
import shutil

from napari.utils.notifications import notification_manager
from qtpy.QtWidgets import QAbstractButton, QComboBox, QLabel, QLineEdit, QWidget

from spinetrace.core.errors import InputError

IDENTIFYING_TEXT = re.compile(r"secret|days\.tif|\d ?(days?|min)\b|Day \d|\brate\b|turnover|Gains|Losses|5760")


def get_visible_text(user):
    texts = [layer.get_source_str() for layer in user.viewer.layers] + user.dock.days_page.panels.titles
    for widget in filter(QWidget.isVisible, user.dock.window().findChildren(QWidget)):
        if isinstance(widget, QLabel | QAbstractButton | QLineEdit):
            texts.append(widget.text())
        elif isinstance(widget, QComboBox):
            texts += [widget.itemText(index) for index in range(widget.count())]
    return "\n".join(texts)


def test_no_page_plot_or_message_identifies_the_series(user, marked_project_path, tmp_path):
    directory = shutil.copytree(marked_project_path.parent, tmp_path / "secret group")
    project_path = directory / marked_project_path.name
    dock = user.dock
    workspace = user.workspace
    (file_layer,) = user.viewer.open(directory / "days.tif", plugin="napari", name="secret")
    workspace.loader.open_project(project_path, alias="Series 1")
    dock.show_page(dock.analysis_page)
    workspace.navigation.show_frame(1)
    user.click_button(dock.analysis_page.stimulus_time_button)
    assert user.state.experiment.stimulus == 5760
    for page in filter(QWidget.isEnabled, dock.pages):
        dock.show_page(page)
        user.wait_until_idle()
        assert not IDENTIFYING_TEXT.search(get_visible_text(user))

    dock.show_page(dock.analysis_page)
    dock.analysis_page.save_plot(tmp_path / "plot.svg")
    user.wait_until_idle()
    svg_text = (tmp_path / "plot.svg").read_text("utf-8")
    assert "Frame" in svg_text
    assert "Time" not in svg_text
    with notification_manager:
        logging.getLogger("spinetrace").warning("secret.tif is truncated.")
        workspace.notifier.report_error(InputError(f"Cannot write {directory / '.reviewed'}, of Day 4 or 2024-03-05."))
        messages = [record.message for record in notification_manager.records[-2:]]
    assert "There is a warning" in messages[0]
    assert messages[1] == "Cannot write Series 1/.reviewed, of (hidden) or (hidden)."

    workspace.loader.open_project(project_path)
    assert file_layer in user.viewer.layers
    assert dock.analysis_page.experiment_fields["stimulus"].isVisible()
