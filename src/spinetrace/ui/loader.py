"""Opens an image, a layer or a project file in place of the current one."""

from pathlib import Path
from typing import Any

from napari.layers import Image
from napari.utils.notifications import show_info

from spinetrace.io.projects import open_project
from spinetrace.project import edits
from spinetrace.project.project import Project
from spinetrace.ui.autosave import read_digest
from spinetrace.ui.blinding import Blinding
from spinetrace.ui.document import Document
from spinetrace.ui.image_display import ImageDisplay
from spinetrace.ui.image_layers import LayerSource, read_layer_source
from spinetrace.ui.navigation import Navigation
from spinetrace.ui.wording import format_for_window


class DocumentLoader:
    """Replaces the displayed image and the document's project together."""

    def __init__(self, document: Document, display: ImageDisplay, navigation: Navigation, blinding: Blinding) -> None:
        self._document = document
        self._display = display
        self._navigation = navigation
        self._blinding = blinding

    def open_image(self, layer_source: LayerSource, layer: Any = None, project: Project | None = None) -> None:
        """Display an image, and start a project on it if its calibration is complete.

        Parameters
        ----------
        layer_source : LayerSource
            The image.
        layer : napari.layers.Image, optional
            A layer that shows it already.
        project : Project, optional
            A project on this image, to continue instead of starting an empty one.
        """
        document = self._document
        self._replace_image(layer_source, layer)
        if project:
            document.set_project(project)
            return
        example = layer_source.example
        document.set_example_prior(example.prior if example else None)
        document.opened.emit()
        document.calibrate()
        if example:
            document.apply_edit(edits.add_seeds, example.seeds)
            self._navigation.select_spine(1)
        if layer_source.image.note and layer is None:
            show_info(format_for_window(layer_source.image.note))

    def open_layer(self, layer: Any) -> None:
        """Start a project on the pixels of a layer.

        Parameters
        ----------
        layer : Any
            An image layer in the viewer. Its scale supplies the calibration.
        """
        self.open_image(read_layer_source(layer), layer)

    def open_project(self, path: Path, image: Path | Any | None = None, alias: str | None = None) -> None:
        """Open a project file with its image.

        Parameters
        ----------
        path : Path
            The project file.
        image : Path or napari.layers.Image, optional
            The image, if it is no longer at the path that the project stores.
        alias : str, optional
            Starts or continues a blind review, in which this replaces every file name.

        Raises
        ------
        InputError
            If the project or its image cannot be read. The current project then stays open.
        """
        document = self._document
        if document.autosave:
            document.autosave.flush()
        if alias:  # before reading, whose warnings name files
            self._blinding.add_paths([path])
        layer = image if isinstance(image, Image) else None
        layer_source = read_layer_source(layer) if layer is not None else None
        file_digest = read_digest(path)  # before reading, so that a concurrent save is detected as a conflict
        project, source = open_project(path, layer_source.image.frames if layer_source else image)
        layer_source = LayerSource.from_file(source) if source else layer_source
        assert layer_source
        self._replace_image(layer_source, layer, alias)
        document.adopt_configuration(project)
        document.set_project(project, path, file_digest)
        if image is not None and document.autosave:
            document.autosave.schedule_save()  # to store the image's new path

    def _replace_image(self, layer_source: LayerSource, layer: Any, alias: str | None = None) -> None:
        """Close the project, discard its layers, and display `layer_source`."""
        self._document.close_project()
        previous_layer = self._display.release_layer()
        self._blinding.alias = alias
        with self._display.viewer.layers.batched_update():  # or napari collects garbage after each layer
            self._document.opened.emit()
            if previous_layer is not layer:
                self._display.discard_layer(previous_layer)
        if alias:
            self._blinding.add_paths(
                [*layer_source.image.files, *([layer_source.source.path] if layer_source.source else [])]
            )
            self._blinding.remove_file_layers()
            layer_source = layer_source.anonymize(alias)
        else:
            self._blinding.deactivate()
        self._display.show_image(layer_source, layer)
