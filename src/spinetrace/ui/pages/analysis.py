"""The Analysis page: the plasticity experiment, and plots that update with the selection and each edit."""

from contextlib import suppress
from copy import copy
from dataclasses import asdict, fields
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from qtpy.QtWidgets import QGridLayout, QLabel, QLineEdit
from superqt.utils import signals_blocked

from spinetrace.analysis.results import Result
from spinetrace.analysis.spines_by_day import has_multiple_sessions
from spinetrace.core.errors import InputError
from spinetrace.core.measure.experiment import Experiment
from spinetrace.plotting.figures import FigureSpecification
from spinetrace.plotting.plots import list_available_plots, list_exported_plots, make_plot
from spinetrace.project import edits
from spinetrace.project.change import Change
from spinetrace.ui.background import create_single_shot_timer
from spinetrace.ui.pages.page import Page
from spinetrace.ui.plot_view import PlotView
from spinetrace.ui.workspace import Workspace

_BLIND_PLOT = "volume"
_PLACEHOLDERS_AND_TOOLTIPS = {
    "stimulus": ("none", "The time of the stimulus, from the first frame. Empty if there was none."),
    "stimulated": ("none", "The numbers of the stimulated spines, such as 3, 7."),
    "baseline": ("all", "How long before the stimulus counts towards V₀."),
    "transient": ("0-5", "A window after the stimulus."),
    "sustained": ("15-60", "A later window."),
    "neighbourhood": ("5", "Spines within this distance (µm) of a stimulated one, along its dendrite, are neighbours."),
}


class AnalysisPage(Page):
    """Edits the experiment and shows one plot of the current results.

    Parameters
    ----------
    workspace : Workspace
        The viewer's components.
    """

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self.time_unit_label = self.add_label()
        grid = QGridLayout()
        self.experiment_fields = {field.name: QLineEdit() for field in fields(Experiment)}
        self._labels = {name: QLabel(name.capitalize()) for name in self.experiment_fields}
        for index, (name, entry) in enumerate(self.experiment_fields.items()):
            placeholder, tooltip = _PLACEHOLDERS_AND_TOOLTIPS[name]
            entry.setPlaceholderText(placeholder)
            entry.setToolTip(tooltip)
            entry.editingFinished.connect(self.notifier.make_slot(self.set_experiment))
            grid.addWidget(self._labels[name], index % 3, 2 * (index // 3))
            grid.addWidget(entry, index % 3, 2 * (index // 3) + 1)
        self.main_layout.addLayout(grid)
        self.stimulus_time_button = self.create_button(
            "Stimulus here", "This frame is the first after the stimulus.", self._set_stimulus_time
        )
        self.stimulated_spine_button = self.create_button(
            "Stimulated spine", "Mark or unmark the selected spine.", self._toggle_stimulated_spine
        )
        self.add_row(self.stimulus_time_button, self.stimulated_spine_button)
        self.plot_box = self.create_combo_box(
            "A plot, or any column against time. Click a curve to go to its spine and frame."
        )
        self.plot_box.setMaxVisibleItems(25)
        self.plot_box.setMinimumContentsLength(16)
        self.figure_button = self.create_button(
            "Figure", "For a paper: the images, beside the curves.", self._show_figure
        )
        self.save_button = self.create_button("Save plot…", "As SVG, PDF or PNG.", self._choose_plot_file)
        self.add_row(self.plot_box, self.figure_button, self.save_button)
        self.plot_view = PlotView(workspace)
        self.plot_view.curve_clicked.connect(self._on_curve_clicked)
        self.main_layout.addWidget(self.plot_view, 100)
        self.main_layout.addStretch(1)
        self._result: Result | None = None
        self._listed_project: object = self  # a sentinel, since None means that no project is open
        self._plotted_spine: int | None = None
        self._redraw_timer = create_single_shot_timer(self, self.notifier.make_slot(self._draw_plot))
        self.plot_box.currentIndexChanged.connect(lambda: self._redraw_timer.start(0))
        workspace.document.opened.connect(self._on_project_changed)
        workspace.document.changed.connect(self._on_project_changed)
        workspace.navigation.changed.connect(self._on_navigated)
        self._on_project_changed()

    def set_experiment(self) -> None:
        """Store the experiment that the text fields describe, or remove it if the stimulus time is empty."""
        texts = {name: entry.text().strip() for name, entry in self.experiment_fields.items()}
        if self.document.project and (texts["stimulus"] or self.document.project.state.experiment):
            self.document.apply_edit(
                edits.set_experiment, Experiment.from_options(**texts) if texts["stimulus"] else None
            )

    def select_plot(self, name: str) -> None:
        """Show the plot `name`. A blind review has only its own plot, and raises `InputError`."""
        if self.workspace.blinding.alias:
            raise InputError("A blind review has no figures. Turn Blind off first.")
        if self.plot_box.findText(name) < 0:  # the list is still being made
            self.plot_box.addItem(name)
        self.plot_box.setCurrentText(name)

    def save_plot(self, path: Path) -> None:
        """Save the displayed plot.

        Parameters
        ----------
        path : Path
            The file to write. Its suffix selects SVG, PDF or PNG.

        Raises
        ------
        InputError
            If tracking has not finished.
        """
        self._require_plot()
        self.plot_view.save_plot(path)

    def showEvent(self, event: Any) -> None:  # noqa: N802
        """Schedule a redraw, since a hidden page is not updated."""
        super().showEvent(event)
        self._redraw_timer.start(0)

    def _set_stimulus_time(self) -> None:
        self.experiment_fields["stimulus"].setText(
            f"{self.document.require_project().series.frame_times[self.navigation.frame]:.9g}"
        )
        self.set_experiment()

    def _toggle_stimulated_spine(self) -> None:
        if not self.experiment_fields["stimulus"].text().strip():
            self.notifier.show_status("The stimulus has no time yet. Stimulus here sets it to the displayed frame.")
        numbers = set(self.experiment_fields["stimulated"].text().replace(",", " ").split())
        numbers ^= {str(self.document.require_selected_spine())}
        self.experiment_fields["stimulated"].setText(", ".join(sorted(numbers)))
        self.set_experiment()

    def _show_figure(self) -> None:
        project = self.document.require_project()
        if project.state.experiment:
            self.select_plot("figure")
        elif has_multiple_sessions(project):
            self.select_plot("days")
        elif len(project.series) == 1:
            self.select_plot("dendrites")
        else:
            raise InputError("The figure needs a stimulus. Go to the first frame after it, and press Stimulus here.")

    def _require_plot(self) -> None:
        """Bring the plot up to date, or raise `InputError` if tracking has not finished."""
        state = self.document.require_project().state
        if state.pending or not state.segmentations:
            raise InputError("There is no plot to save until the spines are tracked.")
        self._draw_plot()

    def _choose_plot_file(self) -> None:
        self._require_plot()
        directory = Path.home() if self.workspace.blinding.alias else Path(self.workspace.display.directory)
        self.plot_view.show_save_dialog(directory / f"{self.plot_box.currentText()}.svg")

    def _set_plot_names(self, names: list[str], selected_name: str) -> None:
        if names != [self.plot_box.itemText(index) for index in range(self.plot_box.count())]:
            with signals_blocked(self.plot_box):
                self.plot_box.clear()
                self.plot_box.addItems(names)
        if selected_name != self.plot_box.currentText():
            self.plot_box.setCurrentText(selected_name)

    def _on_project_changed(self, change: Change | None = None) -> None:
        project = self.document.project
        self._result = None
        if change is None or change.experiments:
            experiment = project.state.experiment if project else None
            self._show_experiment(experiment)
            self._hide_unused_controls()
            if self.workspace.blinding.alias:
                self._set_plot_names([_BLIND_PLOT], _BLIND_PLOT)
            elif (self.plot_box.findText("change") >= 0) != bool(experiment) or project is not self._listed_project:
                is_by_day = project and project.series.is_new_session(0, len(project.series) - 1)
                default_name = "turnover" if is_by_day else "volume"
                names = list_exported_plots(experiment is not None)
                if project and len(project.series) == 1 and project.object_kind.is_spine:
                    default_name = "profile"
                    names.append(default_name)
                self._listed_project = project
                self._set_plot_names(names, "change" if experiment else default_name)
        if change is None:
            self.plot_view.show_plot(None)
        self._redraw_timer.start(150)

    def _show_experiment(self, experiment: Experiment | None) -> None:
        """Write `experiment` into the text fields, or clear them."""
        for name, entry in self.experiment_fields.items():
            value = asdict(experiment)[name] if experiment else None
            numbers = [f"{number:.9g}" for number in np.atleast_1d(() if value is None else value)]
            separator = ", " if name == "stimulated" else "-"
            entry.setText(separator.join(numbers))

    def _hide_unused_controls(self) -> None:
        """Hide the experiment for a single frame, and its times in a blind review."""
        project = self.document.project
        is_blind = self.workspace.blinding.alias is not None
        is_series = project is None or len(project.series) > 1
        for name, entry in self.experiment_fields.items():
            for widget in (entry, self._labels[name]):
                widget.setVisible(is_series and (name == "stimulated" or not is_blind))
        for control in (self.time_unit_label, self.stimulus_time_button, self.stimulated_spine_button):
            control.setVisible(is_series)
        self.figure_button.setVisible(not is_blind)
        unit = "minutes" if project and project.series.times is not None else "frames"
        note = "A blind review hides times and rates." if is_blind else f"Times are in {unit}."
        self.time_unit_label.setText(f"For a plasticity experiment. {note}")

    def _on_navigated(self) -> None:
        if self.navigation.selected_spine != self._plotted_spine:
            self._redraw_timer.start(0)

    def _draw_plot(self) -> None:
        project = self.document.project
        if not self.isVisible() or (project and project.state.pending):
            return
        if not (project and project.state.segmentations):
            self.plot_view.show_plot(None)
            return
        self._result = self._result or Result(project)
        self._plotted_spine = self.navigation.selected_spine
        spine = self._plotted_spine if self._plotted_spine in project.state.seeds else None
        if self.workspace.blinding.alias:
            self.plot_view.show_plot(partial(_draw_blind_plot, self._result, spine))
        else:
            self.plot_view.show_plot(partial(self._build_plot, self._result, self.plot_box.currentText(), spine))

    def _build_plot(self, result: Result, name: str, spine: int | None) -> FigureSpecification:
        """Build a plot on a worker thread, and post the plot names, which depend on the tables, to the page."""
        names = list_available_plots(result)
        self.workspace.background.post_to_gui_thread(partial(self._on_plots_listed, result, names))
        return make_plot(name if name in names else names[0], result, spine)

    def _on_plots_listed(self, result: Result, names: list[str]) -> None:
        if result is self._result:
            with suppress(RuntimeError):  # the dock has been closed
                self._set_plot_names(names, self.plot_box.currentText())

    def _on_curve_clicked(self, spine: int, frame: int | None) -> None:
        self.navigation.select_spine(spine)
        if frame is None:
            return
        if segmentation := self.document.require_project().state.segmentations.get((spine, frame)):
            self.navigation.show_frame(frame, segmentation.position.optional_z_slices)


def _draw_blind_plot(result: Result, spine: int | None) -> FigureSpecification:
    """Return the volumes against the frame index, with no times and no stimulus."""
    result.tables()  # cached first, since they depend on the times
    untimed_result = copy(result)
    untimed_result.series = result.series.recalibrate(times=None)
    untimed_result.experiment = None
    return make_plot(_BLIND_PLOT, untimed_result, spine)
