"""Keeps the project consistent with the viewer's image layers: new layers, new pixels and a new scale."""

from dataclasses import replace
from typing import Any

from napari.layers import Image
from qtpy.QtCore import QObject, Signal

from spinetrace.analysis.label_frames import ProbabilityFrames
from spinetrace.core.image.corrections.frames import CorrectedFrames
from spinetrace.project.project import Project
from spinetrace.ui.background import create_single_shot_timer
from spinetrace.ui.image_layers import (
    READER_TOKEN_KEY,
    LayerSource,
    is_plugin_image_layer,
    read_layer_calibration,
    read_layer_source,
)
from spinetrace.ui.layer_transforms import TRANSFORM_EVENTS
from spinetrace.ui.layers.images import CHANNEL_METADATA_KEY
from spinetrace.ui.workspace import Workspace


class ImageLayerWatcher(QObject):
    """Responds to layer events while the dock is open.

    Handling is deferred to the next iteration of the event loop, when the user's change is complete.
    `image_moved` is emitted after the image layer's transform changes.

    Parameters
    ----------
    workspace : Workspace
        Qt owner, which supplies the viewer and the project.
    """

    image_moved = Signal()

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._workspace = workspace
        self._layers = workspace.viewer.layers
        self._added_layers: list[Any] = []
        self._layer_calibration: dict[str, Any] = {}
        self._open_timer = create_single_shot_timer(self, workspace.notifier.make_slot(self._open_added_layers))
        self._reload_timer = create_single_shot_timer(self, workspace.notifier.make_slot(self.reload_if_pixels_changed))
        self._transform_timer = create_single_shot_timer(self, workspace.notifier.make_slot(self._apply_layer_scale))
        self._layers.events.inserted.connect(self._on_layer_added)
        workspace.document.opened.connect(self._on_opened)
        workspace.dock_state.changed.connect(self._on_docking_changed)

    def open_newest_layer(self, layers: list[Any]) -> None:
        """Open the last visible image layer, unless the project has seeds and its image is still in the viewer.

        An image that was split into layers counts as still in the viewer. A duplicate of the open layer is never
        opened, and a sample always is.

        Parameters
        ----------
        layers : list[Any]
            Candidate layers of any type, oldest first.
        """
        workspace = self._workspace
        image_layer = workspace.display.layer
        layers = [layer for layer in layers if is_series_layer(layer) and layer.visible and layer in self._layers]
        if not layers or layers[-1] is image_layer:
            return
        layer = layers[-1]
        has_seeds = workspace.document.project and workspace.document.project.state.seeds
        is_copy = is_plugin_image_layer(layer) and image_layer is not None and layer.data is image_layer.data
        is_split_from_image = (
            image_layer is not None and layer.ndim < image_layer.ndim and layer.name.startswith(image_layer.name)
        )
        is_sample = is_plugin_image_layer(layer) and not is_copy
        if is_copy or (has_seeds and not is_sample and (is_split_from_image or image_layer in self._layers)):
            workspace.notifier.show_status(
                f"Still working on {image_layer.name}. The Layer box on the Open tab switches to another."
            )
        else:
            workspace.loader.open_layer(layer)

    def reload_if_pixels_changed(self) -> None:
        """If the layer's pixels have changed, continue in a copy of the project. The original keeps the old pixels."""
        workspace = self._workspace
        previous_source = workspace.display.layer_source
        if previous_source is None:
            return
        is_replaced = workspace.display.layer is not previous_source.layer and not is_plugin_image_layer(
            workspace.display.layer
        )
        if not (is_replaced or previous_source.is_outdated):
            return
        layer = workspace.display.layer if is_replaced else previous_source.layer
        old_project = workspace.document.project
        layer_source = _apply_previous_axes(read_layer_source(layer), previous_source)
        if layer_source.source and layer_source.source == previous_source.source and layer_source.checksum is not None:
            workspace.display.layer_source = layer_source  # the pixels still equal the file's
            return
        if old_project is None or layer_source.image.frames.shape != old_project.series.source_shape:
            workspace.loader.open_image(layer_source, layer)
            return
        workspace.loader.open_image(layer_source, layer, _transfer_project(old_project, layer_source))
        if old_project.state.segmentations:
            workspace.document.apply_edit(Project.track_all_spines)
        if old_project.state.seeds:
            workspace.notifier.show_status(
                f"The pixels of {layer.name} have changed. A copy of the project now uses the new ones."
            )

    def _on_layer_added(self, event: Any) -> None:
        if self._workspace.dock_state.is_open:
            self._added_layers.append(event.value)
            self._open_timer.start(0)

    def _on_docking_changed(self) -> None:
        """Apply the changes that the image layer had while the dock was closed."""
        if self._workspace.dock_state.is_open and self._workspace.display.layer_source:
            self._reload_timer.start(0)
            self._transform_timer.start(0)

    def _open_added_layers(self) -> None:
        added_layers = self._added_layers
        self._added_layers = []
        self.open_newest_layer(added_layers)

    def _on_opened(self) -> None:
        if (layer_source := self._workspace.display.layer_source) is None:
            return
        for layer in {self._workspace.display.layer, layer_source.layer} - {None}:  # napari connects a method only once
            layer.events.data.connect(self._on_data_changed)
            for name in TRANSFORM_EVENTS:
                layer.events[name].connect(self._on_transform_changed)
        self._layer_calibration = self._read_calibration()

    def _on_data_changed(self) -> None:
        if self._workspace.dock_state.is_open:
            self._reload_timer.start(0)

    def _on_transform_changed(self, event: Any) -> None:
        if event.source is not self._workspace.display.layer:
            self._workspace.display.align_substitute_layer()
        self._transform_timer.start(0)

    def _read_calibration(self) -> dict[str, Any]:
        layer_source = self._workspace.display.layer_source
        if layer_source is None:
            return {}
        return read_layer_calibration(
            self._workspace.display.layer if layer_source.layer is None else layer_source.layer,
            layer_source.image.description,
        )

    def _apply_layer_scale(self) -> None:
        """Recalibrate the project with the sizes that the layer's new scale has changed."""
        self.image_moved.emit()
        if not self._workspace.dock_state.is_open:
            return
        old_calibration = self._layer_calibration
        self._layer_calibration = self._read_calibration()
        if changes := {
            name: size for name, size in self._layer_calibration.items() if size != old_calibration.get(name)
        }:
            self._workspace.document.calibrate(**changes)


def is_series_layer(layer: Any) -> bool:
    """Return whether a layer can be opened as a series.

    Parameters
    ----------
    layer : Any
        Any napari layer. RGB images, images with more than 5 axes and the plugin's auxiliary layers are rejected.
    """
    if (
        not isinstance(layer, Image)
        or isinstance(layer.data, ProbabilityFrames | CorrectedFrames)
        or READER_TOKEN_KEY in layer.metadata
    ):
        return False
    return layer.ndim <= 5 and not layer.rgb and layer.metadata.get(CHANNEL_METADATA_KEY) is not layer.data


def _apply_previous_axes(layer_source: LayerSource, previous_source: LayerSource) -> LayerSource:
    """Return `layer_source` with the axes and the channel of `previous_source`, if their shapes are equal."""
    old_description = previous_source.image.description
    new_description = layer_source.image.description
    if old_description.shape != new_description.shape or (old_description.axes, previous_source.channel or 0) == (
        new_description.axes,
        layer_source.channel or 0,
    ):
        return layer_source
    return layer_source.reload_image(old_description.axes, previous_source.channel)


def _transfer_project(old_project: Project, layer_source: LayerSource) -> Project:
    """Copy the user's input to a project on new pixels. Anchors become "drawn", so that they are measured again."""
    state = old_project.state.copy()
    state.segmentations = {
        key: replace(segmentation, source="drawn") if segmentation.is_anchor else segmentation
        for key, segmentation in state.segmentations.items()
        if segmentation.is_fixed
    }
    old_series = old_project.series
    layer_source = layer_source.with_calibration(
        pixel_size=old_series.pixel_sizes, times=old_series.times, z_step=old_series.given_z_step
    )
    series = layer_source.create_series(old_series.zoom).recalibrate(corrections=old_series.corrector.options)
    return Project(series, old_project.settings, old_project.prior, state, old_project.log)
