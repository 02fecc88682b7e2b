"""The Export page, which writes the results and saves the project."""

from functools import partial
from pathlib import Path
from typing import Any

from qtpy.QtWidgets import QFileDialog

from spinetrace.analysis.results import Result
from spinetrace.core.errors import InputError
from spinetrace.io.exports import export_result, plan_export
from spinetrace.io.projects import PROJECT_FORMAT, PROJECT_SUFFIX
from spinetrace.io.sample import SAMPLE_IMAGE
from spinetrace.ui.nwb_form import NwbForm
from spinetrace.ui.pages.page import Page
from spinetrace.ui.workspace import Workspace

_EXTRA_OUTPUT_TEXTS = {
    "report": ("Report", "report.html: plots, straightened dendrites, filmstrips, the edits, and a methods paragraph."),
    "tables": (
        "Analysis tables",
        "CSV files, long and wide: dendrites, clustering, plasticity, turnover and survival.",
    ),
    "xlsx": ("Excel workbook", "tables.xlsx: every table, a sheet each."),
    "plots": ("Plots", "The standard plots, and with a stimulus the figure, as SVG, PDF and PNG."),
    "heads": ("Head labels", "heads.tif: each outline, as far as where it narrows."),
    "necks": ("Neck labels", "necks.tif: the rest of each outline. A stubby spine has none."),
    "dendrites": ("Dendrite labels", "dendrites.tif: the shaft of each branch, labelled with the branch's number."),
    "swc": ("SWC tracing", "dendrites.swc: the dendrite tree in µm, for SNT, neuTube and others."),
    "ome": ("OME-TIFF labels", "labels.ome.tif, with the pixel size."),
    "rois": ("ImageJ ROIs", "RoiSet.zip: a named ROI for each spine and frame."),
    "nwb": ("NWB", "results.nwb: outlines, traces and tables, as Neurodata Without Borders."),
    "overlay": ("Overlay image", "overlay.png: the outlines on up to six frames."),
    "movie": ("Overlay movie", "overlay.gif: the outlines on every frame."),
}


class ExportPage(Page):
    """Exports the labels, the measurements and the selected extra outputs.

    Parameters
    ----------
    workspace : Workspace
        The viewer's components.
    """

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self.add_label("Export writes labels.tif and measurements.csv, and also:")
        self.output_checkboxes = {
            output_name: self.create_checkbox(*texts) for output_name, texts in _EXTRA_OUTPUT_TEXTS.items()
        }
        self.nwb_form = NwbForm(workspace)
        self.nwb_form.hide()
        self.output_checkboxes["nwb"].toggled.connect(self.nwb_form.setVisible)
        for output_name, box in self.output_checkboxes.items():
            self.add_row(box)
            if output_name == "nwb":
                self.add_row(self.nwb_form)
        self.export_button = self.create_button(
            "Export…", "Choose a folder for the results.", self._choose_output_directory
        )
        self.add_row(self.export_button)
        self.main_layout.addSpacing(14)
        self.project_label = self.add_label()
        self.save_button = self.create_button(
            "Save project as…",
            "One file with your seeds, corrections and results. It then saves itself.",
            self._choose_project_file,
        )
        self.add_row(self.save_button)
        self.main_layout.addStretch()
        workspace.document.opened.connect(self._update_controls)
        self._update_controls()

    def export_results(self, output_directory: Path) -> None:
        """Write the results in the background, after asking before any file is replaced.

        Parameters
        ----------
        output_directory : Path
            Receives the files.

        Raises
        ------
        InputError
            If tracking is in progress, or there are no segmentations.
        """
        result = self._require_result()
        extra_outputs = [name for name, box in self.output_checkboxes.items() if box.isChecked()]
        plan = plan_export(output_directory, extra_outputs, self.list_input_files())
        if not self.confirm_overwrite(plan.destination.list_superseded_files()):
            return
        untracked_count = len(result.state.seeds) * len(result.series) - len(result.state.segmentations)
        message = f"Exported to {output_directory}."
        if untracked_count:
            message += f" {untracked_count} rows are empty: not tracked."
        self.notifier.show_status("Exporting…")
        self.workspace.background.submit(
            partial(export_result, result, plan), lambda _: self.notifier.show_status(message)
        )

    def save_project(self, path: Path) -> None:
        """Save the project, and direct all later autosaves to the same file.

        Parameters
        ----------
        path : Path
            The project file. It must not be one of the input files.
        """
        self.layers.watcher.reload_if_pixels_changed()
        self.document.require_project()
        assert self.document.autosave
        PROJECT_FORMAT.check_destination(path, self.list_input_files())
        self.document.autosave.save_as(path)
        self.notifier.show_status(f"Saved {path.name}.")
        self._update_controls()

    def showEvent(self, event: Any) -> None:  # noqa: N802
        """Refresh the project's file name."""
        super().showEvent(event)
        self._update_controls()  # a conflict with another window changes the autosave's path

    def _require_result(self) -> Result:
        """Return a snapshot of the results, or raise `InputError` if they are not ready to export."""
        self.layers.watcher.reload_if_pixels_changed()
        project = self.document.require_project()
        if self.output_checkboxes["nwb"].isChecked():
            self.nwb_form.commit_fields()
        if project.state.pending:
            raise InputError("Tracking is still running. Export when it ends, or cancel it first.")
        if not project.state.segmentations:
            raise InputError("There are no outlines to export. Track the spines first.")
        return Result(project, self.workspace.display.layer.name)

    def _get_default_path(self) -> Path:
        """Return the path from which save dialogs start: the image's, unless it is a sample or has no file."""
        source = self.workspace.display.image_source
        return source.path if source and source.path.parent != SAMPLE_IMAGE.parent else Path.cwd() / "spines"

    def _choose_output_directory(self) -> None:
        self._require_result()
        if name := QFileDialog.getExistingDirectory(
            self, "A folder for the results", str(self._get_default_path().parent)
        ):
            self.export_results(Path(name))

    def _choose_project_file(self) -> None:
        self.document.require_project()
        if path := self.ask_save_path("Save the project", self._get_default_path().with_suffix(PROJECT_SUFFIX)):
            self.save_project(path)

    def _update_controls(self) -> None:
        autosave = self.document.autosave
        text = "This work has no file yet. Until it has, it is kept for recovery."
        if autosave and autosave.has_named_file:
            text = f"Every change is saved to {autosave.path.name}."
        if autosave and self.workspace.display.image_source is None:
            text += " No file holds the layer's pixels, and a project needs them: save the layer too, in the File menu."
        self.project_label.setText(text)
