"""The Image page, which opens a series or a project."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from zipfile import is_zipfile

from napari.layers import Image
from qtpy.QtWidgets import QFileDialog, QLabel, QListWidget

from spinetrace.core.errors import InputError
from spinetrace.io.images import IMAGE_SUFFIXES, ImageSource
from spinetrace.io.projects import PROJECT_SUFFIX, ImageUnavailableError
from spinetrace.io.recovery import list_recovery_files
from spinetrace.io.sample import SAMPLE_BRANCHES, SAMPLE_IMAGE, SAMPLE_STACK
from spinetrace.ui.corrections_form import CorrectionsForm
from spinetrace.ui.image_layer_watcher import is_series_layer
from spinetrace.ui.image_layers import LayerSource
from spinetrace.ui.pages.page import Action, Page
from spinetrace.ui.reading_form import ReadingForm
from spinetrace.ui.workspace import Workspace


class ImagePage(Page):
    """Opens images and projects, selects the layer to track in, and recovers unsaved projects.

    Parameters
    ----------
    workspace : Workspace
        The viewer's components.
    open_file : callable
        Receives the paths that the user chooses, as positional arguments.
    on_next : callable
        Is called when the user continues to the Find page.
    """

    def __init__(self, workspace: Workspace, open_file: Callable[..., None], on_next: Callable[[], None]) -> None:
        super().__init__(workspace)
        choose_files = self.make_file_chooser(
            "Series and projects", (*IMAGE_SUFFIXES, PROJECT_SUFFIX), open_file, allow_multiple=True
        )
        choose_directory = self.make_file_chooser("Open a folder", (), open_file)
        self.sample_button = self.create_menu_button(
            "Sample", "A simulated dendrite to try things on.", lambda: self._get_sample_entries(open_file)
        )
        self.add_row(
            self.create_button(
                "Open…", "Open a series, several files with a time point each, or a project.", choose_files
            ),
            self.create_button(
                "Folder…",
                "Open a folder of time points, a scan of Prairie View or ThorImage, or an OME-Zarr.",
                choose_directory,
            ),
            self.sample_button,
        )
        self.layer_box = self.create_combo_box("The image layer to track in.")
        self.layer_box.activated.connect(self.notifier.make_slot(self._open_selected_layer))
        self.add_row(QLabel("Layer"), self.layer_box)
        self.reading_form = ReadingForm(workspace)
        self.add_row(self.reading_form)
        self.corrections_form = CorrectionsForm(workspace)
        self.add_row(self.corrections_form)
        self.next_button = self.create_primary_button("Next: find spines", "Go on to the Find tab.", on_next)
        self.add_row(self.next_button)
        self.main_layout.addStretch()
        self.recovery_list = QListWidget()
        self._unsaved_paths: list[Path] = []
        self.recovery_list.setToolTip("Work that was never saved under a name, newest first.")
        self.recovery_list.setMaximumHeight(120)
        self.recover_button = self.create_button(
            "Recover", "Open the chosen piece of work.", lambda: open_file(self._get_selected_recovery_file())
        )
        discard_button = self.create_button(
            "Discard", "Delete the chosen piece of work permanently.", self._discard_recovery_file
        )
        self._recovery_widgets = [
            self.add_label("Unsaved work from earlier:"),
            self.recovery_list,
            self.recover_button,
            discard_button,
        ]
        self.add_row(self.recovery_list)
        self.add_row(self.recover_button, discard_button)
        workspace.document.opened.connect(self._update_controls)
        for event in ("inserted", "removed", "renamed"):
            getattr(workspace.viewer.layers.events, event).connect(self._update_layer_box)
        self._update_controls()

    def open_file(self, path: Path, *additional_paths: Path) -> None:
        """Open a series or a project.

        Parameters
        ----------
        path : Path
            An image file, a directory of images, or a project file.
        *additional_paths : Path
            Further image files of the same series, with a time point each.
        """
        suffix = path.suffix.lower()
        # --project accepts any file name, so a ZIP archive with an unknown suffix is taken for a project.
        if suffix == PROJECT_SUFFIX or (suffix not in (*IMAGE_SUFFIXES, ".zip") and is_zipfile(path)):
            self._open_project(path)
            return
        self.workspace.loader.open_image(
            LayerSource.from_file_with_defaults(ImageSource(path, additional_paths=additional_paths))
        )

    def _get_sample_entries(self, open_file: Callable[..., None]) -> dict[str, Action]:
        return {
            "Uncaging: planes a minute apart": partial(open_file, SAMPLE_IMAGE),
            "Turnover: z-stacks days apart": partial(open_file, SAMPLE_STACK),
            "Density: one z-stack of branched dendrites": partial(open_file, SAMPLE_BRANCHES),
        }

    def _open_project(self, path: Path) -> None:
        """Open a project with its stored image, else with an open layer, else with a file that the user picks."""
        first_error = None
        for image in (None, *filter(is_series_layer, self.layers.get_user_layers(Image))):
            try:
                return self.workspace.loader.open_project(path, image)
            except ImageUnavailableError as error:
                first_error = first_error or error
        self.notifier.show_status(str(first_error))
        name, _ = QFileDialog.getOpenFileName(self, str(first_error), str(path.parent))
        if not name:
            raise InputError(f"{path.name} was not opened: it needs its image.")
        return self.workspace.loader.open_project(path, Path(name))

    def _open_selected_layer(self) -> None:
        try:
            if (layer := self.layer_box.currentData()) is not self.workspace.display.layer:
                self.workspace.loader.open_layer(layer)
        finally:
            self._update_controls()

    def _get_selected_recovery_file(self) -> Path:
        return self._unsaved_paths[self.recovery_list.currentRow()]

    def _discard_recovery_file(self) -> None:
        path = self._get_selected_recovery_file()
        if self.ask_confirmation("Discard", f"Delete {path.stem} permanently?", "Delete"):
            path.unlink(missing_ok=True)
            self._update_controls()

    def _update_layer_box(self) -> None:
        layers = self.layers.get_user_layers(Image)
        self.layer_box.clear()
        for layer in layers:
            self.layer_box.addItem(layer.name, layer)
        self.layer_box.setCurrentIndex(
            next((index for index, layer in enumerate(layers) if layer is self.workspace.display.layer), -1)
        )

    def _update_controls(self) -> None:
        autosave = self.document.autosave
        project = self.document.project
        self._update_layer_box()
        self.next_button.setEnabled(project is not None)
        self._unsaved_paths = [path for path in list_recovery_files() if not (autosave and autosave.path == path)]
        self.recovery_list.clear()
        self.recovery_list.addItems([path.stem.rpartition(" ")[0] for path in self._unsaved_paths])
        self.recovery_list.setCurrentRow(0)
        for widget in self._recovery_widgets:
            widget.setVisible(self.recovery_list.count() > 0)
