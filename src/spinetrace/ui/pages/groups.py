"""A study's group plots, with the comparisons behind each."""

from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from qtpy.QtCore import QUrl
from qtpy.QtGui import QDesktopServices

from spinetrace.study.combined import REPORT, read_plotted_tables
from spinetrace.study.comparisons import describe_comparisons
from spinetrace.study.group_plots import list_group_plots, make_group_plot, select_comparisons
from spinetrace.study.running import is_outdated
from spinetrace.ui.pages.page import Page
from spinetrace.ui.plot_view import PlotView
from spinetrace.ui.workspace import Workspace

_MAX_COMPARISON_COUNT = 20


class GroupsPage(Page):
    """Shows one group plot of a study, with its statistical comparisons.

    Parameters
    ----------
    workspace : Workspace
        The viewer's components.
    """

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._output_directory: Path | None = None
        self._tables: dict[str, pd.DataFrame] = {}
        self.plot_box = self.create_combo_box("Each dot and thin line is one animal.")
        self.plot_view = PlotView(workspace)
        self.plot_box.setMinimumContentsLength(16)
        self.plot_box.currentIndexChanged.connect(self._show_plot)
        self.save_button = self.create_button("Save plot…", "As SVG, PDF or PNG.", self._save_plot)
        self.report_button = self.create_button(
            "Report", "All plots and comparisons, and a methods paragraph.", self._open_report
        )
        self.add_row(self.plot_box, self.save_button, self.report_button)
        self.outdated_label = self.add_label(
            "There are corrections that these plots lack. Press Update tables, under Series."
        )
        self.outdated_label.setStyleSheet("color: #e8833a")
        self.outdated_label.hide()
        self.main_layout.addWidget(self.plot_view, 100)
        self.comparisons_label = self.add_label()
        self.main_layout.addStretch(1)
        self.show_study(None)

    def show_study(self, output_directory: Path | None) -> None:
        """Load a study's combined tables in the background, and plot them.

        Parameters
        ----------
        output_directory : Path or None
            The directory that the batch wrote. None clears the page.
        """
        self._output_directory = output_directory
        self.outdated_label.hide()
        if output_directory is None or not (output_directory / REPORT).exists():
            self._on_tables_loaded(output_directory, ({}, []))
        else:
            self.workspace.background.submit(
                partial(_read_study_tables, output_directory), partial(self._on_tables_loaded, output_directory)
            )

    def showEvent(self, event: Any) -> None:  # noqa: N802
        """Check in the background whether the plots lack any saved corrections."""
        if self._output_directory:
            if self.document.autosave:
                self.document.autosave.flush()
            self.workspace.background.submit(
                partial(is_outdated, self._output_directory), self.outdated_label.setVisible
            )

    def _on_tables_loaded(
        self, output_directory: Path | None, tables_and_names: tuple[dict[str, pd.DataFrame], list[str]]
    ) -> None:
        """Show the loaded tables, unless another study has been opened meanwhile."""
        if output_directory == self._output_directory:
            selected_name = self.plot_box.currentText()
            self._tables, names = tables_and_names
            self.plot_box.clear()
            self.plot_box.addItems(names)
            self.plot_box.setCurrentText(selected_name)
            self._show_plot()

    def _show_plot(self) -> None:
        name = self.plot_box.currentText()
        self.plot_view.show_plot(partial(make_group_plot, self._tables, name) if name else None)
        if name:
            lines = describe_comparisons(select_comparisons(self._tables, name))
        else:
            lines = ["Run a batch, or update its tables."]
        if len(lines) > _MAX_COMPARISON_COUNT:
            lines = [*lines[:_MAX_COMPARISON_COUNT], "The rest are in comparisons.csv."]
        self.comparisons_label.setText("\n\n".join(lines))
        for button in (self.save_button, self.report_button):
            button.setEnabled(bool(name))

    def _save_plot(self) -> None:
        assert self._output_directory
        self.plot_view.show_save_dialog(self._output_directory / f"{self.plot_box.currentText()}.svg")

    def _open_report(self) -> None:
        assert self._output_directory
        QDesktopServices.openUrl(QUrl.fromLocalFile(str(self._output_directory / REPORT)))


def _read_study_tables(output_directory: Path) -> tuple[dict[str, pd.DataFrame], list[str]]:
    """Return a study's tables by name, and the names of the plots that they allow."""
    tables = read_plotted_tables(output_directory)
    return tables, list_group_plots(tables)
