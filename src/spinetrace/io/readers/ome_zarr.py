"""The full-resolution level of a local OME-Zarr image, version 0.1 to 0.6."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import zarr
from zarr.storage import LocalStore

from spinetrace.core.errors import InputError
from spinetrace.io.readers.builders import build_unlabelled_image, flag_default_scale, select_position
from spinetrace.io.readers.file_names import make_natural_sort_key
from spinetrace.io.readers.lazy_image import LazyImage, ReadOptions
from spinetrace.io.readers.units import convert_to_seconds, convert_to_um, convert_voxel_size

_MAX_CHUNK_BYTES = 2**30
_IMPLICIT_AXES = "tczyx"  # before version 0.3
_LETTER_BY_AXIS_TYPE = {"time": "T", "channel": "C"}
open_file = partial(LocalStore, read_only=True)


def read_image(store: LocalStore, path: Path, options: ReadOptions) -> LazyImage:
    """Read a plain Zarr array, or one image of an OME-Zarr hierarchy.

    Parameters
    ----------
    store : zarr.storage.LocalStore
    path : Path
    options : ReadOptions
        Its `position_index` selects among series, wells or fields.

    Raises
    ------
    InputError
        If the store has no image, or its chunks exceed 1 GiB.
    """
    root: Any = zarr.open(store, mode="r")
    if isinstance(root, zarr.Array):
        return _wrap_array(root, path.name)
    groups = _find_image_groups(root)
    if not groups:
        raise InputError(f"{path.name} holds no OME-Zarr image. Give the directory of an image or an array.")
    names = [group.path for group in groups]
    return select_position(path.name, names, options.position_index, lambda index: _read_group(groups[index], path))


def _find_image_groups(group: Any) -> list[Any]:
    """Return `group` if it is a multiscale image, and otherwise the images below it, except for label images."""
    if "multiscales" in _get_attributes(group):
        return [group]
    children = sorted(group.groups(), key=lambda child: make_natural_sort_key(Path(child[0])))
    return [image_group for name, child in children if name != "labels" for image_group in _find_image_groups(child)]


def _read_group(group: Any, path: Path) -> LazyImage:
    """Read the first level of a multiscale image. If its axes do not map to TZCYX, it stays unlabelled."""
    attributes = _get_attributes(group)
    multiscale = attributes["multiscales"][0]
    image = _wrap_array(group[multiscale["datasets"][0]["path"]], path.name)
    axis_records, transforms = _parse_coordinate_system(multiscale)
    axes = "".join(_LETTER_BY_AXIS_TYPE.get(axis.get("type", ""), axis["name"].upper()) for axis in axis_records)
    if not (len(set(axes)) == len(axes) == len(image.shape) and {"Y", "X"} <= set(axes) <= set("TZCYX")):
        return image
    scales = np.ones(len(axes))
    for transform in transforms:
        for component in transform.get("transformations", [transform]):
            scales *= component.get("scale", 1)
    steps = {axis: (scale, record.get("unit")) for axis, scale, record in zip(axes, scales, axis_records, strict=True)}
    channels = attributes.get("omero", {}).get("channels", [])
    image = replace(
        image.apply_header_axes(axes, path.name),
        **convert_voxel_size({axis: convert_to_um(*step) for axis, step in steps.items()}),
        interval=convert_to_seconds(*steps.get("T", [0])),
        channel_names=tuple(str(channel.get("label", "")) for channel in channels),
    )
    has_default_interval = bool(image.interval and steps["T"][0] == 1)
    return flag_default_scale(image, path.name, has_default_interval=has_default_interval)


def _parse_coordinate_system(multiscale: Any) -> tuple[list[dict[str, Any]], list[Any]]:
    """Return a record for each axis, and the transformations from the first level to those axes."""
    transforms = multiscale["datasets"][0].get("coordinateTransformations", [])
    axes_by_system = {system["name"]: system["axes"] for system in multiscale.get("coordinateSystems", [])}
    if axes_by_system:  # since version 0.6
        output = transforms[0]["output"]
        axes = axes_by_system[output["name"] if isinstance(output, dict) else output]
    else:
        axes = multiscale.get("axes", _IMPLICIT_AXES)
        transforms = transforms + multiscale.get("coordinateTransformations", [])
    return [axis if isinstance(axis, dict) else {"name": axis} for axis in axes], transforms


def _get_attributes(node: Any) -> Any:
    """Return the OME attributes, which are under the key `ome` since version 0.5."""
    return node.attrs.get("ome", node.attrs)


def _wrap_array(array: Any, source_name: str) -> LazyImage:
    """Return a Zarr array as an unlabelled image, if a chunk fits in memory."""
    if np.prod(array.chunks, dtype=float) * array.dtype.itemsize > _MAX_CHUNK_BYTES:
        raise InputError(f"{source_name} has chunks of shape {array.chunks}. Save it with chunks under 1 GB.")
    return build_unlabelled_image(source_name, array.shape, array.dtype, array.__getitem__)
