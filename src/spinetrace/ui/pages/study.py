"""The Study page: a study's sheet and batch, the optionally blind review of its series, and its group plots."""

import random
from contextlib import suppress
from pathlib import Path

from qtpy.QtCore import Qt
from qtpy.QtWidgets import QListWidget, QPlainTextEdit, QProgressBar, QTabWidget
from superqt.utils import signals_blocked

from spinetrace.analysis.review import list_low_confidence_keys
from spinetrace.core.errors import InputError
from spinetrace.study.manifest import Manifest
from spinetrace.study.row_directory import RowDirectory
from spinetrace.ui.batch_process import BatchProcess
from spinetrace.ui.pages.groups import GroupsPage
from spinetrace.ui.pages.page import Page
from spinetrace.ui.pages.sheet import SheetPage
from spinetrace.ui.workspace import Workspace


class StudyPage(Page):
    """Runs a batch, steps through its series for review, and shows the comparison of its groups.

    Parameters
    ----------
    workspace : Workspace
        The viewer's components.
    """

    allows_blind_dialogs = True  # to open the next study

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._output_directory: Path | None = None
        self._row_directories: list[RowDirectory] = []
        self._doubtful_counts: dict[RowDirectory, int] = {}
        self._group_labels: dict[RowDirectory, str] = {}
        self.blind_checkbox = self.create_checkbox(
            "Blind", "Shuffle the order, and hide names, groups and group plots.", self._on_blind_toggled
        )
        # The dock may have been closed during a blind review.
        with signals_blocked(self.blind_checkbox):
            self.blind_checkbox.setChecked(workspace.blinding.alias is not None)
        choose_study_directory = self.make_file_chooser("The folder of a batch", (), self.open_study)
        self.add_row(
            self.create_button("Open study…", "The folder that a batch wrote.", choose_study_directory),
            self.blind_checkbox,
        )
        self.series_list = QListWidget()
        self.series_page = Page(workspace)
        self.series_list.setToolTip("Click a series to open it. Corrections are saved as you make them.")
        self.series_list.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.series_list.itemClicked.connect(
            self.notifier.make_slot(lambda: self._open_series(self.series_list.currentRow()))
        )
        self.series_page.main_layout.addWidget(self.series_list, 1)
        self.previous_button = self.create_button("Previous", "Go back one series.", self._open_previous_series)
        self.next_button = self.create_button(
            "Reviewed, next", "Mark this series as reviewed, and open the next.", self._finish_series_review
        )
        self.series_page.add_row(self.previous_button, self.next_button)
        self.progress_label = self.series_page.add_label()
        self.update_button = self.create_button(
            "Update tables", "Bring the corrections into the study's tables.", self._update_tables
        )
        self.series_page.add_row(self.update_button)
        self.sheet_page = SheetPage(workspace, self._start_batch)
        self.groups_page = GroupsPage(workspace)
        self.tabs = QTabWidget()
        for name, page in {"Sheet": self.sheet_page, "Series": self.series_page, "Groups": self.groups_page}.items():
            self.tabs.addTab(page, name)
        self.main_layout.addWidget(self.tabs, 1)
        self.messages_view = QPlainTextEdit()
        self.progress_bar = QProgressBar()
        self.batch_process = BatchProcess(self)
        self.messages_view.setReadOnly(True)
        self.messages_view.setMaximumHeight(70)
        self.messages_view.setToolTip("Warnings and errors of the last batch.")
        self.progress_bar.setFormat("%v of %m series")
        self.progress_bar.setToolTip("Series that are done.")
        self.cancel_button = self.create_button(
            "Stop", "Cancel the batch. Finished series are kept.", self.batch_process.cancel
        )
        self.add_row(self.messages_view)
        self.add_row(self.progress_bar, self.cancel_button)
        self._batch_directory = Path()
        self.batch_process.progressed.connect(self._show_progress)
        self.batch_process.finished.connect(self.notifier.make_slot(self._on_batch_finished))
        workspace.document.opened.connect(self._update_controls)
        self._update_controls()

    def open_study(self, output_directory: Path) -> None:
        """List a study's series, and open the first that has not been reviewed.

        Parameters
        ----------
        output_directory : Path
            The directory that the batch wrote.

        Raises
        ------
        InputError
            If the directory holds no tracked series.
        """
        manifest = self._load_series_list(output_directory)
        with suppress(InputError):  # the results can be reviewed without their sheet
            self.sheet_page.load_study(output_directory, manifest)
        self.tabs.setCurrentWidget(self.series_page)
        self._start_review()

    def _load_series_list(self, output_directory: Path) -> Manifest:
        """Read the group and the count of doubtful segmentations of each tracked series. Return the manifest."""
        manifest = Manifest.read(output_directory)
        group_labels: dict[RowDirectory, str] = {}
        for name in manifest.series:
            row_directory = RowDirectory(output_directory / name)
            if row_directory.project.exists():
                cells = manifest.cells[name]
                group_labels[row_directory] = ", ".join(
                    cells.get(column, "") for column in (*manifest.by, manifest.unit) if column
                )
        if not group_labels:
            raise InputError("That folder holds no results of a batch. Choose the one that a batch wrote.")
        self._output_directory = output_directory
        self._group_labels = group_labels
        self._doubtful_counts = {row_directory: row_directory.state.doubts for row_directory in group_labels}
        self.groups_page.show_study(None if self.blind_checkbox.isChecked() else output_directory)
        return manifest

    @property
    def _current_index(self) -> int | None:
        """The list index of the open project, or None if it is not part of the study."""
        path = self.document.autosave and self.document.autosave.path
        return next(
            (index for index, row_directory in enumerate(self._row_directories) if row_directory.project == path), None
        )

    def _on_blind_toggled(self) -> None:
        self.groups_page.show_study(None if self.blind_checkbox.isChecked() else self._output_directory)
        self._update_controls()
        self._start_review()

    def _order_series(self) -> None:
        """Sort the series by decreasing count of doubtful segmentations, or shuffle them for a blind review."""
        self._row_directories = sorted(
            self._group_labels, key=lambda row_directory: -self._doubtful_counts[row_directory]
        )
        if self.blind_checkbox.isChecked():
            random.SystemRandom().shuffle(self._row_directories)

    def _start_review(self) -> None:
        """Open the first unreviewed series. With no study, reopen a blinded project once Blind is off."""
        self._order_series()
        if self._row_directories:
            indices = (
                index
                for index, row_directory in enumerate(self._row_directories)
                if not row_directory.review_mark.exists()
            )
            self._open_series(next(indices, 0))
        elif self.workspace.blinding.alias and self.document.autosave and not self.blind_checkbox.isChecked():
            self.workspace.loader.open_project(self.document.autosave.path)

    def _open_series(self, index: int) -> None:
        alias = f"Series {index + 1}" if self.blind_checkbox.isChecked() else None
        try:
            self.workspace.loader.open_project(self._row_directories[index].project, alias=alias)
            self.notifier.show_status(
                f"Opened {alias or self._row_directories[index].path.name}. Its results are under Review."
            )
        except InputError as error:
            if alias:
                raise InputError(f"{alias} cannot be opened. Turn Blind off to see why.") from None
            raise InputError(t"{self._row_directories[index].path.name}: {error.message}") from error
        finally:
            self._update_controls()

    def _open_previous_series(self) -> None:
        self._open_series((self._current_index or 1) - 1)

    def _finish_series_review(self) -> None:
        index = self._current_index
        if index is None:
            return
        self._row_directories[index].mark_reviewed()
        self._doubtful_counts[self._row_directories[index]] = len(
            list_low_confidence_keys(self.document.require_project().state)
        )
        if index + 1 < len(self._row_directories):
            self._open_series(index + 1)
        else:
            self._update_controls()
            self.notifier.show_status("Reviewed the last series. Update tables applies the corrections.")

    def _update_tables(self) -> None:
        assert self._output_directory
        self._start_batch(self._output_directory, [])

    def _start_batch(self, output_directory: Path, arguments: list[str]) -> None:
        """Start `spinetrace batch` in a subprocess. With no `arguments` it only updates the tables."""
        if self.document.autosave:
            self.document.autosave.flush()
        self._batch_directory = output_directory.absolute()
        self.batch_process.start([f"--out={self._batch_directory}", *arguments])
        self.notifier.show_status(
            "Started the batch. It runs in the background." if arguments else "Updating the tables…"
        )
        self._update_controls()

    def _show_progress(self, completed_count: int, row_count: int) -> None:
        self.progress_bar.setRange(0, row_count)
        self.progress_bar.setValue(completed_count)

    def _on_batch_finished(self) -> None:
        batch = self.batch_process
        previous_directories = set(self._row_directories)
        is_blind = self.blind_checkbox.isChecked()
        with suppress(InputError):  # no row has finished, and the batch's messages give the reason
            self._load_series_list(self._batch_directory)
        if self._group_labels.keys() != previous_directories:
            self._order_series()
        self._update_controls()
        if batch.is_cancelled:
            self.notifier.show_status("Stopped the batch. Finished series are kept, and the next run resumes it.")
        elif batch.has_failed:
            errors = [line.removeprefix("Error: ") for line in batch.messages if line.startswith("Error: ")]
            cause = "Turn Blind off to see why." if is_blind else " ".join(errors[:3]) or "It ended unexpectedly."
            raise InputError(f"Not all of the study was done. {cause}")
        else:
            self.tabs.setCurrentWidget(self.series_page if is_blind else self.groups_page)
            self.notifier.show_status("Updated the tables.")

    def _update_controls(self) -> None:
        index = self._current_index
        review_flags = [row_directory.review_mark.exists() for row_directory in self._row_directories]
        self.series_list.clear()
        for number, (row_directory, is_reviewed) in enumerate(zip(self._row_directories, review_flags, strict=True), 1):
            title_fields = [
                row_directory.path.name,
                self._group_labels[row_directory],
                f"{self._doubtful_counts[row_directory]} doubtful",
            ]
            title = f"Series {number}" if self.blind_checkbox.isChecked() else " · ".join(filter(None, title_fields))
            self.series_list.addItem(f"{title}  ✓" if is_reviewed else title)
        self.series_list.setCurrentRow(-1 if index is None else index)
        self.previous_button.setEnabled(bool(index))
        self.next_button.setEnabled(index is not None)
        is_blind = self.blind_checkbox.isChecked()
        is_running = self.batch_process.is_running
        self.update_button.setEnabled(bool(self._row_directories) and not is_running)
        self.sheet_page.run_button.setEnabled(not is_running)
        for page in (self.sheet_page, self.groups_page):
            self.tabs.setTabVisible(self.tabs.indexOf(page), not is_blind)
        for widget in (self.progress_bar, self.cancel_button):
            widget.setVisible(is_running)
        messages_text = "" if is_blind or is_running else "\n".join(self.batch_process.messages)
        self.messages_view.setPlainText(messages_text)
        self.messages_view.setVisible(bool(messages_text))
        self.progress_label.setText(
            f"{sum(review_flags)} of {len(review_flags)} reviewed." if review_flags else "Run a sheet, or open a study."
        )
