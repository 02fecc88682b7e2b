"""Conversion between a series and the napari image layer that displays it."""

import zlib
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np

from spinetrace.core.errors import InputError
from spinetrace.core.image.series import PixelSize, Series
from spinetrace.datasets.examples import Example
from spinetrace.io.axes import AxesRequiredError, StagePositionRequiredError
from spinetrace.io.images import ImageDescription, ImageSource, OpenedImage, describe_image, open_array, open_image
from spinetrace.plotting.overlays import DISPLAY_GAMMA, compute_contrast_limits

_LAYER_SOURCE_KEY = "spinetrace"
READER_TOKEN_KEY = "spinetrace_reader_token"
"""The metadata key of the layers from the project reader, which the dock replaces with its own."""


@dataclass(frozen=True)
class LayerSource:
    """The image that a layer displays, and the file, example or layer that it came from.

    Attributes
    ----------
    name : str
        Name of the layer.
    image : OpenedImage
        Frames and calibration.
    source : ImageSource | None
        The file, if its pixels are identical to those of `image`.
    channel : int | None
        Index of the tracked channel.
    example : Example | None
        The built-in example that supplied the frames, if any.
    layer : Any
        The user's layer, if the pixels came from one.
    array : Any
        The in-memory or lazy array that the frames were read from, if any.
    checksum : int | None
        CRC-32 of `array` when it was read from `layer`. None unless it is a NumPy array.
    """

    name: str
    image: OpenedImage
    source: ImageSource | None = None
    channel: int | None = None
    example: Example | None = None
    layer: Any = None
    array: Any = None
    checksum: int | None = None

    @classmethod
    def from_file(cls, source: ImageSource) -> LayerSource:
        """Open an image file.

        Parameters
        ----------
        source : ImageSource
            Path and reading options, which must determine the axes, the channel and the stage position.
        """
        return cls(source.path.stem, open_image(source), source, source.channel)

    @classmethod
    def from_file_with_defaults(cls, source: ImageSource) -> LayerSource:
        """Open an image file, using the first channel and stage position and the guessed axes where needed.

        The reading form displays these choices for the user to confirm.

        Parameters
        ----------
        source : ImageSource
            Path and reading options. Its channel is ignored.
        """
        description = describe_image(source)
        has_channels = "C" in description.axes and description.shape[description.axes.index("C")] > 1
        try:
            return cls.from_file(replace(source, channel=0 if has_channels else None))
        except StagePositionRequiredError:
            if source.stage_position is not None:
                raise
            return cls.from_file_with_defaults(replace(source, stage_position=0))
        except AxesRequiredError:
            layer_source = cls.from_file(replace(source, axes=description.axes, channel=0))
            return replace(layer_source, image=replace(layer_source.image, description=description))

    @property
    def is_outdated(self) -> bool:
        """Whether the layer's pixels have changed. napari signals a new array, but not an in-place write."""
        return self.layer is not None and (
            get_layer_array(self.layer) is not self.array or _compute_checksum(self.array) != self.checksum
        )

    def with_calibration(self, **changes: Any) -> LayerSource:
        """Return a copy with fields of `image` replaced.

        Parameters
        ----------
        **changes
            Fields of `OpenedImage`, such as `pixel_size` (µm), `z_step` (µm) and `times` (s).
        """
        return replace(self, image=replace(self.image, **changes))

    def create_series(self, zoom: float | None) -> Series:
        """Create a series from the frames and their calibration.

        Parameters
        ----------
        zoom : float | None
            The prior's `zoom`, passed to `Series`.
        """
        image = self.image
        return Series(
            image.frames, image.pixel_size, image.times, zoom, image.z_step, image.other_channels, image.metadata
        )

    def anonymize(self, alias: str) -> LayerSource:
        """Return a copy for a blind review, without the notes that name files.

        Parameters
        ----------
        alias : str
            Replaces `name`.
        """
        description = replace(self.image.description, notes=())  # they name files
        return replace(self, name=alias, image=replace(self.image, note=None, description=description))

    def select_channel(self, channel: int | None) -> LayerSource:
        """Return the source for another channel of the same file.

        Parameters
        ----------
        channel : int | None
            Channel index. If the file has no such other channel, `self` is returned.
        """
        return (
            self.reload_image(self.source.axes, channel)
            if self.source and channel in self.image.other_channels
            else self
        )

    def reload_image(self, axes: str | None, channel: int | None) -> LayerSource:
        """Read the file or the array again. An array keeps its calibration.

        Parameters
        ----------
        axes : str | None
            Axis order, in the letters TZCYX. None infers it.
        channel : int | None
            Index of the channel to track.
        """
        old_image = self.image
        if self.source:
            source = replace(self.source, axes=axes, channel=channel)
            image = open_image(source)
        else:
            source = None
            image = open_array(self.array, axes, channel)
            times = old_image.times if len(image.frames) == len(old_image.frames) else None
            image = replace(image, pixel_size=old_image.pixel_size, z_step=old_image.z_step, times=times)
        return replace(self, image=image, source=source, channel=channel)


def estimate_series_limits(frames: Any) -> tuple[float, float]:
    """Estimate contrast limits from up to 10 slices of the first frame.

    Parameters
    ----------
    frames : Any
        TYX or TZYX frames with a `read_plane` method.

    Returns
    -------
    tuple[float, float]
        The lower limit of the first slice, and the upper limit of the maximum projection.
    """
    slices = range(0, frames.shape[1], frames.shape[1] // 10 + 1) if frames.ndim == 4 else [0]
    planes = np.stack([frames.read_plane(0, z) for z in slices]).astype(np.float32)
    return compute_contrast_limits(planes[0])[0], compute_contrast_limits(np.fmax.reduce(planes))[1]


def get_layer_options(layer_source: LayerSource) -> dict[str, Any]:
    """Return the keyword arguments for napari's `add_image`.

    Parameters
    ----------
    layer_source : LayerSource
        The image. It is stored in the layer's metadata, where `is_plugin_image_layer` finds it.
    """
    image = layer_source.image
    frames = image.frames
    return {
        "name": layer_source.name,
        "contrast_limits": estimate_series_limits(frames),
        "gamma": 1 if layer_source.example else DISPLAY_GAMMA,
        "rgb": False,
        "axis_labels": ("frame", *"zyx"[4 - frames.ndim :]),
        "metadata": {_LAYER_SOURCE_KEY: layer_source},
        **get_scale_options(frames.ndim, image.pixel_size, image.z_step),
    }


def get_scale_options(ndim: int, pixel_size: PixelSize | None, z_step: float | None) -> dict[str, Any]:
    """Return the "scale" and "units" of an image layer. Uncalibrated axes are in pixels.

    Parameters
    ----------
    ndim : int
        3 for TYX, or 4 for TZYX.
    pixel_size : PixelSize | None
        In µm: one value, or height and width. If None, `z_step` is ignored too.
    z_step : float | None
        Distance between slices, in µm.
    """
    sizes = [None, *[z_step] * (ndim - 3), *np.broadcast_to(pixel_size, 2)] if pixel_size else [None] * ndim
    return {"scale": [size or 1 for size in sizes], "units": ["µm" if size else "pixel" for size in sizes]}


def get_layer_array(layer: Any) -> Any:
    """Return the data of `layer`, at full resolution if it is multiscale."""
    return layer.data[0] if layer.multiscale else layer.data


def is_plugin_image_layer(layer: Any) -> bool:
    """Return whether the plugin created a layer and its data are unchanged.

    Parameters
    ----------
    layer : Any
        Any napari layer. Its metadata alone do not suffice: napari copies them to derived layers, and keeps them when
        the data are replaced.
    """
    return _LAYER_SOURCE_KEY in layer.metadata and layer.data is layer.metadata[_LAYER_SOURCE_KEY].image.frames


def can_overlay_results(layer: Any, layer_source: LayerSource) -> bool:
    """Return whether result layers can be aligned with a layer without rearranging its axes.

    Parameters
    ----------
    layer : Any
        An image layer.
    layer_source : LayerSource
        The series that was read from it.
    """
    series_shape = layer_source.image.frames.shape
    layer_shape = tuple(get_layer_array(layer).shape)
    is_swapped = "ZT" in layer_source.image.description.axes.replace("C", "")  # undetectable if T equals Z
    return (
        is_plugin_image_layer(layer)
        or (layer_shape == series_shape and not is_swapped)
        or (len(layer_shape) == 2 and (1, *layer_shape) == series_shape)
    )


def read_layer_source(layer: Any) -> LayerSource:
    """Read a layer's pixels as a series, with the metadata of its file if it has one.

    Parameters
    ----------
    layer : Any
        An image layer. A calibration in its scale overrides the file's.

    Raises
    ------
    InputError
        If the layer is RGB or has more than 5 axes.
    """
    if is_plugin_image_layer(layer):
        return layer.metadata[_LAYER_SOURCE_KEY]  # type: ignore[no-any-return]
    array = get_layer_array(layer)
    if layer.rgb or len(array.shape) > 5:
        raise InputError(f"The layer {layer.name} has shape {tuple(array.shape)}. Open its file with the Open button.")
    labelled_axes = "".join("T" if label == "frame" else str(label)[:1].upper() for label in layer.axis_labels)
    labelled_axes = (
        labelled_axes if labelled_axes.endswith("YX") and len(set(labelled_axes) & set("TZCYX")) == layer.ndim else ""
    )
    file_source = _find_file_source(layer)
    layer_source = file_source and _match_array_to_file(array, file_source, labelled_axes)
    if not layer_source:
        image = open_array(array, labelled_axes or {2: "YX", 3: "TYX", 4: "TZYX", 5: "TCZYX"}[layer.ndim], 0)
        description = replace(image.description, guessed_fields=() if labelled_axes or layer.ndim == 2 else ("axes",))
        layer_source = LayerSource(layer.name, replace(image, description=description), None, 0)
    layer_source = replace(layer_source, layer=layer, array=array, checksum=_compute_checksum(array))
    return layer_source.with_calibration(**read_layer_calibration(layer, layer_source.image.description))


def read_layer_calibration(layer: Any, description: ImageDescription | None = None) -> dict[str, Any]:
    """Read the calibration from a layer's scale.

    A scale without a unit of length is taken as µm, unless it is 1 or the file states that size.

    Parameters
    ----------
    layer : Any
        An image or labels layer.
    description : ImageDescription | None
        Axes and calibration of the layer's file, if known.

    Returns
    -------
    dict[str, Any]
        Those of "pixel_size" (height, width) and "z_step" that the scale determines, in µm.
    """

    def read_size_um(axis: str, size_in_file: Any) -> float | None:
        if axis not in axes:
            return None
        axis_index = axes.index(axis) - len(axes)
        scale = abs(float(layer.scale[axis_index]))
        size = 1.0 * layer.units[axis_index] * scale
        if size.check("[length]"):
            return float(size.to("µm").magnitude)
        return scale if scale != 1 and not size_in_file else None

    default_axes = "TZYX" if layer.ndim == 4 else "YX"
    axes = description.axes if description and not is_plugin_image_layer(layer) else default_axes
    axes = (axes if len(axes) == layer.ndim else axes.replace("C", ""))[-layer.ndim :]
    height_um, width_um = (read_size_um(axis, description and description.pixel_size) for axis in "YX")
    sizes = {
        "pixel_size": height_um and width_um and (height_um, width_um),
        "z_step": width_um and read_size_um("Z", description and description.z_step),
    }
    return {name: size for name, size in sizes.items() if size}


def _find_file_source(layer: Any) -> LayerSource | None:
    """Open the file that `layer`, or the layer that it duplicates, was read from. Return None if there is none."""
    if parent := layer.source.parent and layer.source.parent():  # of a duplicate
        return _find_file_source(parent)
    source = layer.metadata[_LAYER_SOURCE_KEY].source if _LAYER_SOURCE_KEY in layer.metadata else None
    source = source or (layer.source.path and ImageSource(Path(layer.source.path)))
    try:
        return LayerSource.from_file_with_defaults(source) if source else None
    except InputError:
        return None  # another plugin read an unsupported format; the layer's scale may still give the calibration


def _match_array_to_file(array: Any, file_source: LayerSource, labelled_axes: str) -> LayerSource | None:
    """Interpret `array` with the axes and metadata of `file_source`.

    `array` may hold all channels or one, with modified or unmodified pixels. Return None if its shape or
    `labelled_axes` do not fit the file.
    """
    file_description = file_source.image.description
    is_in_memory = type(array) is np.ndarray
    axis_sizes = list(zip(file_description.axes, file_description.shape, strict=True))
    axes_by_shape = {
        tuple(size for _, size in retained_axes): "".join(axis for axis, _ in retained_axes)
        for min_size in (2, 1)
        for dropped_axis in ("C", "")
        if (retained_axes := [(axis, size) for axis, size in axis_sizes if axis != dropped_axis and size >= min_size])
    }
    axes = axes_by_shape.get(tuple(array.shape))
    if axes and labelled_axes and labelled_axes != axes and "axes" in file_description.guessed_fields:
        return None
    if axes is None and not (is_in_memory and array.size == np.prod(file_description.shape)):
        return None
    if axes:
        array_image = open_array(array, axes, 0)
    else:  # the file's pages were read as one flat stack
        array_image = open_array(array.reshape(file_description.shape), file_description.axes, 0)
    array_channels = [array_image.frames, *array_image.other_channels.values()]
    file_channels = [file_source.image.frames, *file_source.image.other_channels.values()]
    # A lazy array is too slow to compare in full. Only its first frame is, so its own pixels must be measured.
    frames = range(len(array_image.frames) if is_in_memory else 1)
    for first_channel in range(len(file_channels) - len(array_channels) + 1):
        channel_pairs = list(zip(array_channels, file_channels[first_channel:], strict=False))
        if all(
            np.array_equal(array_channel.read_frame(frame), file_channel.read_frame(frame), equal_nan=True)
            for frame in frames
            for array_channel, file_channel in channel_pairs
        ):
            matching_source = file_source.select_channel(first_channel)
            if is_in_memory:
                return matching_source
            other_channels = array_image.other_channels or matching_source.image.other_channels
            return matching_source.with_calibration(frames=array_image.frames, other_channels=other_channels)
    if axes is None:
        return None
    description = replace(file_description, axes=axes, shape=tuple(array.shape), stage_positions=())
    return LayerSource(
        file_source.name,
        replace(
            file_source.image,
            frames=array_image.frames,
            other_channels=array_image.other_channels,
            description=description,
        ),
        None,
        0,
    )


def _compute_checksum(array: Any) -> int | None:
    """Return the CRC-32 of a NumPy array, or None for any other type, which may be lazy."""
    if type(array) is not np.ndarray:
        return None
    return reduce(lambda crc, subarray: zlib.crc32(np.ascontiguousarray(subarray).data, crc), array, 0)
