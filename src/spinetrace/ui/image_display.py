"""The image layer that shows the open series. All other layers of the plugin are aligned to it."""

from typing import Any

from spinetrace.core.image.series import Series
from spinetrace.io.images import ImageSource
from spinetrace.io.sample import SAMPLE_IMAGE
from spinetrace.ui.image_layers import (
    LayerSource,
    can_overlay_results,
    get_layer_options,
    get_scale_options,
    is_plugin_image_layer,
)
from spinetrace.ui.layer_transforms import align_layer


class ImageDisplay:
    """Adds, scales and removes the image layer.

    Attributes
    ----------
    layer : napari.layers.Image or None
        The user's layer if results can be overlaid on it, and otherwise a substitute that the plugin created.
    layer_source : LayerSource or None
        The image, and the file or layer that it came from.
    """

    def __init__(self, viewer: Any) -> None:
        self.viewer = viewer
        self.layer: Any = None
        self.layer_source: LayerSource | None = None

    @property
    def image_source(self) -> ImageSource | None:
        """The file that holds the displayed pixels, if there is one."""
        return self.layer_source.source if self.layer_source else None

    @property
    def directory(self) -> str:
        """The image file's directory. Empty if there is no file, or if it is a bundled sample."""
        source = self.image_source
        if source is None or source.path.parent == SAMPLE_IMAGE.parent:
            return ""
        return str(source.path.parent)

    def show_image(self, layer_source: LayerSource, layer: Any = None) -> None:
        """Display an image.

        Parameters
        ----------
        layer_source : LayerSource
            The image.
        layer : napari.layers.Image, optional
            A layer that shows it already. A new one is added if results cannot be overlaid on this one.
        """
        if layer is None or not can_overlay_results(layer, layer_source):
            layer = self.viewer.add_image(layer_source.image.frames, **get_layer_options(layer_source))
            if layer_source.layer is not None:
                layer_source.layer.visible = False
        self.layer = layer
        self.layer_source = layer_source
        self.align_substitute_layer()

    def release_layer(self) -> Any:
        """Clear `layer` and `layer_source`, and return the layer, which stays in the viewer."""
        layer = self.layer
        self.layer = None
        self.layer_source = None
        return layer

    def discard_layer(self, layer: Any) -> None:
        """Remove a layer of the plugin's, which would still set the slider's range, or hide one of the user's.

        Parameters
        ----------
        layer : napari.layers.Image or None
            The result of `release_layer`.
        """
        if layer is None or layer not in self.viewer.layers:
            return
        if is_plugin_image_layer(layer):
            self.viewer.layers.remove(layer)
        else:
            layer.visible = False

    def align_substitute_layer(self) -> None:
        """Align the plugin's image layer to the user's multichannel layer, if it substitutes for one."""
        layer_source = self.layer_source
        if (
            layer_source
            and layer_source.layer not in (None, self.layer)
            and layer_source.image.description.axes.endswith("YX")
        ):
            align_layer(self.layer, layer_source.layer, shared_axis_count=2)

    def apply_calibration(self, series: Series) -> None:
        """Set the layer's scale and units, unless the pixels came from a layer of the user's.

        Parameters
        ----------
        series : Series
            Supplies the pixel sizes and the z step, in µm.
        """
        if self.layer_source and self.layer_source.layer is None:
            for name, value in get_scale_options(len(series.source_shape), series.pixel_sizes, series.z_step).items():
                setattr(self.layer, name, value)
