"""The Days view, driven by mouse and key events."""

import shutil
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from qtpy.QtCore import QPoint, QPointF, Qt
from qtpy.QtWidgets import QAbstractScrollArea, QApplication, QScrollArea

from spinetrace.ui.days.agreement_dialog import AgreementDialog
from spinetrace.ui.days.marker_layout import get_marker_rectangle

LEFT_BUTTON = Qt.MouseButton.LeftButton
SHIFT = Qt.KeyboardModifier.ShiftModifier
CONTROL = Qt.KeyboardModifier.ControlModifier


class DaysReviewer:
    """Drives the Days page for a `User`."""

    def __init__(self, user):
        self.user = user
        self.page = user.dock.days_page
        self.panels = self.page.panels
        self.wait_until_updated()

    @property
    def table(self):
        return self.page.view_model.overview.table

    def is_up_to_date(self):
        overview = self.page.view_model.overview
        state = self.user.state
        return bool(overview) and overview.table.result.state == state and not state.pending

    def wait_until_updated(self):
        """Wait until the view model matches the project, and the panels have rendered it."""
        self.user.wait_until_idle()
        self.user.wait_until(self.is_up_to_date)
        self.user.wait_until_idle()

    def get_states(self, spine):
        """Return one letter per frame: Present, Absent or Unobservable."""
        return "".join(state[0].upper() for state in self.table.states[self.table.spines.index(spine)])

    def get_position(self, spine, frame):
        return self.table.positions_grid[self.table.spines.index(spine), frame, 1:]

    def click_panel(self, frame, position, modifier=Qt.KeyboardModifier.NoModifier, *, is_double_click=False):
        point = QPoint(*self.panels.convert_to_screen(frame, position).round().astype(int).tolist())
        send_click = self.user.qtbot.mouseDClick if is_double_click else self.user.qtbot.mouseClick
        send_click(self.panels, LEFT_BUTTON, modifier, point)
        self.wait_until_updated()

    def click_cell(self, spine, frame):
        view = self.page.table
        cell_index = view.table_model.get_cell_index(spine, frame)
        view.scrollTo(cell_index)
        self.user.qtbot.mouseClick(view.viewport(), LEFT_BUTTON, pos=view.visualRect(cell_index).center())
        self.wait_until_updated()

    def press_key(self, key, modifier=Qt.KeyboardModifier.NoModifier):
        self.user.qtbot.keyClick(self.panels.window().focusWidget(), key, modifier)
        self.wait_until_updated()


@pytest.fixture
def days_project_path(marked_project_path, tmp_path):
    return shutil.copyfile(marked_project_path, tmp_path / "mouse 7.spinetrace")


def test_gains_and_losses_are_reviewed_by_mouse_and_keyboard(user, days_project_path):
    user.dock.open_file(days_project_path)
    user.wait_until_idle()
    reviewer = DaysReviewer(user)
    assert reviewer.panels.isVisible()
    assert not user.canvas.isVisible()
    assert reviewer.panels.titles == ["Day 0", "Day 4", "Day 8", "Day 12"]
    reviewer.page.mode_tabs.setCurrentIndex(1)
    spine = next(candidate for candidate in reviewer.table.spines if reviewer.get_states(candidate) == "PPPP")
    reviewer.click_cell(spine, 2)
    for frame in range(4):  # the spine is centred in every panel
        panel_centre = reviewer.panels.get_panel_rectangle(frame).center()
        assert reviewer.panels.convert_to_screen(frame, reviewer.get_position(spine, frame)) == pytest.approx(
            [panel_centre.x(), panel_centre.y()], abs=30
        )
    reviewer.press_key("l")
    assert reviewer.get_states(spine) == "PPAA"
    assert "lost" in reviewer.page.prompt_label.text()
    reviewer.press_key("z", CONTROL)
    reviewer.press_key("u")
    new_spine = user.navigation.selected_spine
    assert (reviewer.get_states(spine), reviewer.get_states(new_spine)) == ("PPAA", "AAPP")
    reviewer.click_panel(1, reviewer.get_position(spine, 1), SHIFT)
    assert reviewer.get_states(spine) == "PPPP"
    assert new_spine not in reviewer.table.spines
    position = reviewer.get_position(spine, 1)
    reviewer.press_key(Qt.Key.Key_Delete)
    assert spine not in reviewer.table.spines
    reviewer.click_panel(1, position, is_double_click=True)
    assert reviewer.get_states(user.navigation.selected_spine) == "PPPP"

    reviewer.press_key("w")
    line = user.project.series_model.templates[0].shafts.tubes[0].line
    user.click_button(reviewer.page.segment_form.choose_button)
    for frame, end in ((0, line[40]), (3, line[-40])):
        reviewer.click_panel(frame, end)
    (segment,) = reviewer.table.result.stretches.values()
    assert segment.length == pytest.approx(np.hypot(*np.diff(line[40:-39], axis=0).T).sum() / 10, abs=1)
    reviewer.page.segment_form.protrusion_box.setValue(3)
    user.qtbot.waitUntil(lambda: reviewer.page.summary_label.text().startswith("Counted: 0,"), timeout=60_000)
    user.dock.show_page(user.dock.review_page)
    assert user.canvas.isVisible()


def test_guided_scoring_by_mouse_and_keyboard(user, unchecked_project_path, tmp_path):
    user.dock.open_file(shutil.copyfile(unchecked_project_path, tmp_path / "mouse.spinetrace"))
    reviewer = DaysReviewer(user)
    form = reviewer.page.scoring_form
    view = form.view

    def press_key(*key):
        user.wait_until(view.has_all_images)
        reviewer.press_key(*key)

    def click(spine, frame, position_grid=None):
        user.wait_until(view.has_all_images)
        tile = next(tile for tile in view.list_tiles() if (tile.spine, tile.frame) == (spine, frame))
        point = tile.rectangle.center() if position_grid is None else tile.convert_to_screen(position_grid)
        user.qtbot.mouseClick(view, LEFT_BUTTON, pos=point.toPoint())

    assert "Choose the dendritic segment" in user.visible_text
    press_key(Qt.Key.Key_Return)
    assert "Click one end" in user.visible_text
    press_key(Qt.Key.Key_Escape)
    user.click_button(form.whole_field_button)
    reviewer.wait_until_updated()
    assert view.isVisible()
    assert "Days left: 4 of 4" in user.visible_text
    false_spine, lost_spine = [spine for spine in view.step.spines if reviewer.get_states(spine) == "PPPP"][:2]
    false_position = reviewer.get_position(false_spine, 1)
    click(false_spine, 0)
    press_key(Qt.Key.Key_Return)
    assert false_spine not in user.state.seeds
    while view.step.kind == "questions":
        press_key("1")
        assert view.step.has_changes
        press_key("z", CONTROL)
        assert not view.step.has_changes
        press_key(Qt.Key.Key_Return)
    click(lost_spine, 1)
    click(None, 1, false_position)
    press_key(Qt.Key.Key_Return)
    assert reviewer.get_states(lost_spine) == "PAAA"
    assert reviewer.get_states(max(user.state.seeds)) == "APPP"
    scroll_area = next(area for area in user.dock.findChildren(QScrollArea) if area.isAncestorOf(reviewer.page))
    assert scroll_area.horizontalScrollBar().maximum() == 0
    press_key("z", CONTROL)
    assert (view.step.frame, reviewer.get_states(lost_spine)) == (1, "PPPP")
    while view.step:
        press_key(Qt.Key.Key_Return)
    assert "You have checked every counted gain and loss" in user.visible_text
    assert reviewer.panels.isVisible()


def test_marks_are_loaded_and_a_segment_off_the_dendrite_is_rejected(user, marked_project_path, day_marks, tmp_path):
    user.dock.open_file(marked_project_path.with_suffix(".tif"))
    path = tmp_path / "marks.csv"
    day_marks.to_csv(path, index=False)
    user.dock.load_marks(path)
    user.wait_until_idle()
    reviewer = DaysReviewer(user)
    assert (reviewer.table.states == "present").sum() == len(day_marks)
    user.click_button(reviewer.page.segment_form.choose_button)
    background_y = reviewer.page.view_model.overview.registered_days.centre_line_points[:, 0].min() - 28
    for x in (60, 140):
        reviewer.click_panel(0, np.array([background_y, x]))
    assert "on no dendrite" in user.visible_text
    assert not user.state.stretches
    assert user.project.undo().startswith("Imported the marks")


def test_blind_review_hides_names_days_and_event_counts(user, days_project_path):
    user.workspace.loader.open_project(days_project_path, alias="Series 1")
    page = user.dock.days_page
    user.dock.show_page(page)
    DaysReviewer(user)
    assert page.panels.titles == [f"Frame {frame}" for frame in range(4)]
    assert "Counted" in user.visible_text
    assert not any(word in user.visible_text for word in ("mouse 7", "Gains", "Losses", "Day "))
    page.segment_form.more_button.menu().aboutToShow.emit()
    assert not any("Load" in action.text() for action in page.segment_form.more_button.menu().actions())
    user.viewer.window.remove_dock_widget(user.dock_widget)
    QApplication.processEvents()
    assert user.canvas.isVisible()


def test_markers_are_disjoint_and_a_click_on_one_selects_its_spine(user, days_project_path):
    user.dock.open_file(days_project_path)
    reviewer = DaysReviewer(user)
    reviewer.page.mode_tabs.setCurrentIndex(1)
    reviewer.wait_until_updated()
    panels = reviewer.panels
    panels.grab()
    markers = panels.get_markers(1)
    boxes = [get_marker_rectangle(marker, panels.convert_to_screen(1, marker.points_grid[0])) for marker in markers]
    heads = [QPointF(*panels.convert_to_screen(1, marker.target.head_grid)) for marker in markers]
    assert len(markers) >= (reviewer.table.states[:, 1] == "present").sum()
    assert not any(first.intersects(second) for first, second in combinations(boxes, 2))
    assert not any(box.contains(head) for box in boxes for head in heads)
    user.qtbot.mouseClick(panels, LEFT_BUTTON, pos=boxes[-1].center().toPoint())
    assert (panels.selected_spine, panels.selected_frame) == (markers[-1].target.spine, 1)

    # The Review page has room for eight spines, and nothing scrolls sideways.
    dock = user.dock
    dock.show_page(dock.review_page)
    user.wait_until_idle()
    filmstrips = dock.review_page.filmstrips
    assert filmstrips.viewport().visibleRegion().boundingRect().height() >= 8 * filmstrips.sizeHintForRow(0)
    assert not any(area.horizontalScrollBar().isVisible() for area in dock.findChildren(QAbstractScrollArea))


def test_comparison_with_marks_is_shown_and_saved(user, days_project_path, day_marks, tmp_path):
    user.dock.open_file(days_project_path)
    reviewer = DaysReviewer(user)
    day_marks.to_csv(tmp_path / "colleague.csv", index=False)
    reviewer.page.segment_form.compare_with_scorer(tmp_path / "colleague.csv")
    user.wait_until_idle()
    dialog = reviewer.page.findChild(AgreementDialog)
    assert "colleague.csv" in dialog.summary_label.text()
    dialog.save_tables(tmp_path / "agreement")
    assert len(pd.read_csv(tmp_path / "agreement" / "matched-spines.csv")) == len(day_marks)
    dialog.close()
