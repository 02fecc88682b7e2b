"""The image layers over the series: its corrected pixels, other channels, projection and posterior probability."""

from typing import Any

import numpy as np
from napari.layers import Image

from spinetrace.analysis.label_frames import ProbabilityFrames
from spinetrace.core.image.corrections.frames import CorrectedFrames
from spinetrace.core.image.series import Series
from spinetrace.core.numerics.compiled import Array
from spinetrace.plotting.overlays import DISPLAY_GAMMA, compute_contrast_limits
from spinetrace.project.project import Project
from spinetrace.ui.image_layers import estimate_series_limits
from spinetrace.ui.layers.base import ProjectLayer
from spinetrace.ui.layers.factories import get_alignment_options
from spinetrace.ui.workspace import Workspace

CHANNEL_METADATA_KEY = "spinetrace_channel"
"""Holds the data of a `ChannelLayer` or a `ProjectionLayer`, so that the layer is not taken for a new series."""
_CHANNEL_COLOURS = ("green", "magenta", "cyan", "yellow")
_DISPLAY_SETTINGS = ("contrast_limits", "gamma", "colormap")


class CorrectedImageLayer(ProjectLayer):
    """The pixels that are analysed, directly above the file's. It follows the display settings of the image layer."""

    def display_series(self, series: Series) -> None:
        """Show the corrected pixels of `series`. A layer that the user hid stays hidden."""
        if self.layer is None:
            self.show()
        elif self._layer.data.series is not series:
            self._layer.data = CorrectedFrames(series)

    def _create_layer(self, project: Project, image: Any) -> Any:
        style = {name: getattr(image, name) for name in _DISPLAY_SETTINGS}
        alignment = get_alignment_options(image, len(project.series.source_shape))
        return Image(CorrectedFrames(project.series), name="Corrected image", rgb=False, **style, **alignment)

    def _on_added(self) -> None:
        layers = self._viewer.layers
        image = self._workspace.display.layer
        active_layer = layers.selection.active
        layers.move(layers.index(self._layer), layers.index(image) + 1 if image in layers else 0)
        layers.selection.active = active_layer
        for name in _DISPLAY_SETTINGS:
            image.events[name].connect(self._copy_display_settings)

    def _copy_display_settings(self) -> None:
        image = self._workspace.display.layer
        if self.layer is not None and image is not None:
            for name in _DISPLAY_SETTINGS:
                setattr(self._layer, name, getattr(image, name))


class ProbabilityLayer(ProjectLayer):
    """Each pixel's posterior probability of belonging to a spine."""

    def _create_layer(self, project: Project, image: Any) -> Any:
        style = {"contrast_limits": (0, 1), "colormap": "inferno", "blending": "additive", "opacity": 0.7}
        alignment = get_alignment_options(image, len(project.series.source_shape))
        return Image(ProbabilityFrames(project), name="Spine probability", rgb=False, **style, **alignment)


class ProjectionLayer(ProjectLayer):
    """The maximum projection of the displayed z-stack, which covers the slice and its outlines."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._projection: Array = np.zeros((1, 1))

    def show_image(self, projection: Array) -> None:
        """Show the layer with `projection`, (height, width)."""
        self._projection = projection
        layer = self.show()
        if layer.data is not projection:
            layer.metadata[CHANNEL_METADATA_KEY] = projection
            layer.data = projection

    def _create_layer(self, project: Project, image: Any) -> Any:
        return Image(
            self._projection,
            name="Projection",
            rgb=False,
            metadata={CHANNEL_METADATA_KEY: self._projection},
            contrast_limits=compute_contrast_limits(self._projection),
            gamma=DISPLAY_GAMMA,
            blending="translucent_no_depth",
            **get_alignment_options(image, 2),
        )


class ChannelLayer(ProjectLayer):
    """A fluorescence channel other than the tracked one.

    Parameters
    ----------
    workspace : Workspace
        The viewer's components.
    channel : int
        The channel's index in the image file.
    """

    def __init__(self, workspace: Workspace, channel: int) -> None:
        super().__init__(workspace)
        self._channel = channel

    def display_series(self, series: Series, *, is_corrected: bool) -> None:
        """Show this channel of `series`.

        Parameters
        ----------
        series : Series
        is_corrected : bool
            Whether to move its pixels as those of the tracked channel are.
        """
        if self.layer is None or getattr(self._layer.data, "series", None) is (series if is_corrected else None):
            return
        frames = CorrectedFrames(series, self._channel) if is_corrected else series.other_channels[self._channel]
        self._layer.metadata[CHANNEL_METADATA_KEY] = frames
        self._layer.data = frames

    def _create_layer(self, project: Project, image: Any) -> Any:
        channels = project.series.other_channels
        frames = channels[self._channel]
        return Image(
            frames,
            name=f"Channel {self._channel}",
            rgb=False,
            metadata={CHANNEL_METADATA_KEY: frames},
            contrast_limits=estimate_series_limits(frames),
            colormap=_CHANNEL_COLOURS[sorted(channels).index(self._channel) % len(_CHANNEL_COLOURS)],
            blending="additive",
            **get_alignment_options(image, len(project.series.source_shape)),
        )
