"""The dock widget: a tab for each step of the workflow and one for studies, above a shared status line."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from napari import Viewer
from napari.utils.notifications import show_warning
from qtpy.QtCore import QEvent
from qtpy.QtWidgets import QProgressBar, QScrollArea, QTabWidget, QWidget

from spinetrace.analysis.review import list_warnings
from spinetrace.analysis.spines_by_day import has_multiple_sessions
from spinetrace.io.kernels import is_compilation_finished
from spinetrace.project.duplicate_seeds import SeedMatch
from spinetrace.ui.compiling import CompilingNotice
from spinetrace.ui.days.page import DaysPage
from spinetrace.ui.pages.analysis import AnalysisPage
from spinetrace.ui.pages.dendrites import DendritesPage
from spinetrace.ui.pages.export import ExportPage
from spinetrace.ui.pages.find import FindPage
from spinetrace.ui.pages.image import ImagePage
from spinetrace.ui.pages.page import Page
from spinetrace.ui.pages.prior import PriorPage
from spinetrace.ui.pages.review import ReviewPage
from spinetrace.ui.pages.study import StudyPage
from spinetrace.ui.pages.track import TrackPage
from spinetrace.ui.volume_panel import VolumePanel
from spinetrace.ui.wording import format_for_window
from spinetrace.ui.workspace import Workspace

_MAX_MATCH_MESSAGES = 2  # in the status line; napari's notifications hold all


class SpinetraceDock(Page):
    """The plugin's top-level widget. Its state is held in the viewer's `Workspace`, which outlives it.

    Parameters
    ----------
    napari_viewer : Viewer
        The viewer. napari injects it by this parameter name.
    """

    def __init__(self, napari_viewer: Viewer) -> None:
        workspace = Workspace.for_viewer(napari_viewer)
        super().__init__(workspace)
        workspace.dock_state.set_open(True)
        self.setMinimumWidth(370)
        self.image_page = ImagePage(workspace, self.open_file, lambda: self.show_page(self.find_page))
        self.find_page = FindPage(workspace, self._start_tracking, self.load_marks)
        self.track_page = TrackPage(workspace)
        self.review_page = ReviewPage(workspace, self._learn_from_corrections)
        self.export_page = ExportPage(workspace)
        self.days_page = DaysPage(workspace)
        self.analysis_page = AnalysisPage(workspace)
        self.dendrites_page = DendritesPage(
            workspace, lambda: self.show_page(self.review_page), self._show_dendrite_figure
        )
        self.prior_page = PriorPage(workspace)
        self.study_page = StudyPage(workspace)
        self._scroll_areas: dict[QWidget, QScrollArea] = {}
        review_pages = {
            "Outlines": self.review_page,
            "Dendrites": self.dendrites_page,
            "Days": self.days_page,
            "Plots": self.analysis_page,
        }
        self.review_tabs = self._create_tab_widget(review_pages)
        setup_pages = {
            "Open": self.image_page,
            "Find": self.find_page,
            "Training masks": self.prior_page,
            "Track": self.track_page,
        }
        self.tabs = self._create_tab_widget(
            setup_pages | {"Review": self.review_tabs, "Export": self.export_page, "Study": self.study_page}
        )
        for tabs in (self.tabs, self.review_tabs):
            tabs.currentChanged.connect(self._on_tab_changed)
        self.main_layout.addWidget(self.tabs, 1)
        self.volume_panel = VolumePanel(workspace)
        self.main_layout.addWidget(self.volume_panel)
        self._on_tab_changed()
        self.compiling_notice = CompilingNotice()
        self.main_layout.addWidget(self.compiling_notice)
        self.status_label = self.add_label()
        self.progress_bar = QProgressBar()
        self.progress_bar.setToolTip("Frames tracked.")
        self.cancel_button = self.create_button(
            "Cancel", "Stop tracking. Finished frames are kept.", workspace.runner.cancel_jobs
        )
        self.undo_button = self.create_button(
            "Undo", "Undo the last edit and its effects (Ctrl-Z).", workspace.document.undo
        )
        self.redo_button = self.create_button(
            "Redo", "Redo the last undone edit (Ctrl-Shift-Z).", workspace.document.redo
        )
        self.add_row(self.undo_button, self.redo_button, self.progress_bar, self.cancel_button)
        workspace.notifier.status_changed.connect(self._set_status)
        for signal in (workspace.document.opened, workspace.document.changed, workspace.runner.progressed):
            signal.connect(self._update_controls)
        self._was_tracking_all = False
        self._match_messages: list[str] = []
        workspace.runner.seeds_matched.connect(self._report_match)
        if workspace.display.layer is None:
            with workspace.notifier.catch_input_errors():
                self.layers.watcher.open_newest_layer(list(workspace.viewer.layers))
        self._update_controls()

    def open_file(self, path: Path, *extra_paths: Path) -> None:
        """Open an image or a project, and show the review page if it has segmentations. Input errors are reported.

        Parameters
        ----------
        path : Path
            An image or a project file.
        *extra_paths
            Further image files of the same series.
        """
        with self.notifier.catch_input_errors():
            self.image_page.open_file(path, *extra_paths)
            if self.document.project and self.document.project.state.segmentations:
                self._show_review_page()

    def load_marks(self, path: Path) -> None:
        """Import manual marks, and show the review page.

        Parameters
        ----------
        path : Path
            Table with the position of each spine in each session.
        """
        self.days_page.segment_form.load_marks(path)
        self._show_review_page()

    def show_page(self, page: Page) -> None:
        """Switch to the tab of a page.

        Parameters
        ----------
        page : Page
            One of `pages`. It may be nested in the Review tab.
        """
        scroll_area = self._scroll_areas[page]
        is_review_page = self.review_tabs.indexOf(scroll_area) >= 0
        if is_review_page:
            self.review_tabs.setCurrentWidget(scroll_area)
        self.tabs.setCurrentWidget(self.review_tabs if is_review_page else scroll_area)

    @property
    def pages(self) -> list[QWidget]:
        """All pages, including those nested in the Review tab."""
        return list(self._scroll_areas)

    def showEvent(self, event: Any) -> None:  # noqa: N802
        """Attach the workspace to the main window, and mark the dock as open."""
        window: QWidget = self
        while parent := window.parentWidget():  # a floating dock is its own `window()`
            window = parent
        if window is not self:
            self.workspace.attach_window(window)
            self.workspace.dock_state.set_open(True)
        super().showEvent(event)

    def event(self, event: Any) -> bool:
        """Mark the dock as closed when napari hides it or clears its parent. Neither sends a close event."""
        is_hidden = event.type() == QEvent.Type.Hide and not event.spontaneous()
        is_removed = event.type() == QEvent.Type.ParentChange and self.parentWidget() is None
        if is_hidden or is_removed:
            self.workspace.dock_state.set_open(False)
        return super().event(event)

    def _set_status(self, text: str) -> None:
        self.status_label.setText(self.workspace.blinding.redact_times(text))

    def _report_match(self, match: SeedMatch, message: str) -> None:
        """Report that two seeds match, and move the selection off a duplicate that was merged."""
        if match.is_certain:
            message += " Undo keeps both."
            if self.navigation.selected_spine == match.duplicate:
                self.navigation.select_spine(match.original)
        show_warning(message)
        self._set_status(message)
        if self.workspace.runner.is_tracking_all:  # repeated at the end of the run, whose progress replaces the status
            self._match_messages.append(message)

    def _create_tab_widget(self, pages: Mapping[str, QWidget]) -> QTabWidget:
        """Create a tab per entry of `pages`, wrapping each `Page` in a scroll area."""
        tabs = QTabWidget()
        tabs.setStyleSheet("QTabBar::tab { padding-left: 4px; padding-right: 4px; }")  # so that all fit
        for name, page in pages.items():
            if isinstance(page, Page):
                scroll_area = QScrollArea()
                self._scroll_areas[page] = scroll_area
                scroll_area.setWidgetResizable(True)
                scroll_area.setWidget(page)
            tabs.addTab(self._scroll_areas.get(page, page), name)
        return tabs

    def _show_review_page(self) -> None:
        project = self.document.require_project()
        if has_multiple_sessions(project) and not project.state.experiment:
            self.show_page(self.days_page)
        elif project.object_kind.is_spine and project.series.is_stack and len(project.series) == 1:
            self.show_page(self.dendrites_page)
        else:
            self.show_page(self.review_page)

    def _show_dendrite_figure(self) -> None:
        self.analysis_page.select_plot("dendrites")
        self.show_page(self.analysis_page)

    def _start_tracking(self) -> None:
        self.show_page(self.track_page)
        self.track_page.track_spines()

    def _learn_from_corrections(self) -> None:
        self.prior_page.learn_from_corrections(self.track_page.track_spines)

    def _on_tab_changed(self) -> None:
        per_frame_areas = [self._scroll_areas[page] for page in (self.review_page, self.analysis_page)]
        self.volume_panel.setVisible(
            self.tabs.currentWidget() is self.review_tabs and self.review_tabs.currentWidget() in per_frame_areas
        )
        if self.tabs.currentWidget() is self.review_tabs and self.document.project:
            self.layers.show_results()  # the review keys belong to the labels layer

    def _update_controls(self, *_: Any) -> None:
        """Update the tabs, the buttons and the progress bar, and summarize a tracking run that has just ended."""
        project = self.document.project
        runner = self.workspace.runner
        is_blind = self.workspace.blinding.alias is not None
        for page in (self.image_page, self.export_page, self.prior_page):  # they show file names and times
            self.tabs.setTabEnabled(self.tabs.indexOf(self._scroll_areas[page]), not is_blind)
        self.track_page.settings_form.native.setHidden(is_blind)  # groups can differ in settings
        self.undo_button.setEnabled(bool(project and project.can_undo))
        self.redo_button.setEnabled(bool(project and project.can_redo))
        self.cancel_button.setEnabled(runner.is_running)
        completed_step_count, step_count = runner.progress
        # With updates enabled, a progress bar repaints the whole window synchronously while holding the GIL.
        self.progress_bar.setUpdatesEnabled(False)
        self.progress_bar.setTextVisible(step_count > 0)
        self.progress_bar.setValue(100 * completed_step_count // max(step_count, 1))
        self.progress_bar.setUpdatesEnabled(True)
        if runner.is_tracking_all:
            self.status_label.setText(
                "Tracking…"
                if completed_step_count or is_compilation_finished()
                else "Tracking starts when compiling ends."
            )
        elif self._was_tracking_all and project:
            tracked_frame_count = len({frame for _, frame in project.state.segmentations})
            summary = f"Tracked {tracked_frame_count} of {len(project.series)} frames. The outlines are under Review."
            self.status_label.setText(" ".join([summary, *self._match_messages[:_MAX_MATCH_MESSAGES]]))
            for warning in list_warnings(project.state, project.series):
                show_warning(self.workspace.blinding.redact_times(format_for_window(warning)))
            if tracked_frame_count == len(project.series) and self.track_page.isVisible():
                self._show_review_page()
        self._was_tracking_all = runner.is_tracking_all
        if not runner.is_tracking_all:
            self._match_messages.clear()
