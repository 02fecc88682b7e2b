"""Image datasets in HDF5 files, through h5py. Imaris files are recognised by their groups."""

import json
import re
from dataclasses import replace
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import h5py
import numpy as np

from spinetrace.core.errors import InputError
from spinetrace.core.messages import Message, Option
from spinetrace.core.numerics.compiled import Array
from spinetrace.io.readers import imaris
from spinetrace.io.readers.builders import (
    build_from_plane_table,
    build_unlabelled_image,
    flag_default_scale,
    select_position,
)
from spinetrace.io.readers.file_names import make_natural_sort_key
from spinetrace.io.readers.lazy_image import LazyImage, ReadOptions
from spinetrace.io.readers.units import convert_voxel_size

_MIN_AXIS_LENGTH = 5  # pixels; a dataset with fewer than two such axes is a table or a vector
_FIJI_DATASET = re.compile(r"/t(\d+)/channel(\d+)")
# A compressed chunk spans many planes, and is decoded once only if it stays cached.
open_file = partial(h5py.File, mode="r", rdcc_nbytes=2**26, rdcc_nslots=10_007)


def read_image(file: h5py.File, path: Path, options: ReadOptions) -> LazyImage:
    """Read one image dataset. If only one has more than two axes, it is the default.

    Parameters
    ----------
    file : h5py.File
    path : Path
    options : ReadOptions
        Its `position_index` selects among the datasets, in natural order of their names.

    Raises
    ------
    InputError
        If the file has no image dataset.
    """
    if imaris.is_imaris(file):
        return imaris.read_image(file, path)
    names: list[str] = []
    file.visit(names.append)
    nodes = (file[name] for name in sorted(names, key=lambda name: make_natural_sort_key(PurePath(name))))
    datasets = [node for node in nodes if _is_image(node)]
    if not datasets:
        raise InputError(f"{path.name} has no numeric dataset with 2 to 5 axes. Give an HDF5 file of images.")
    if all(_FIJI_DATASET.fullmatch(dataset.name) and dataset.ndim <= 3 for dataset in datasets):
        return _read_fiji_datasets(datasets, path)
    movie_indices = [index for index, dataset in enumerate(datasets) if dataset.ndim > 2]
    return select_position(
        path.name,
        [dataset.name for dataset in datasets],
        options.position_index,
        lambda index: _read_dataset(datasets[index], path, options.default_axis),
        movie_indices,
    )


def _is_image(node: Any) -> bool:
    """Return whether `node` is a real-valued dataset with at least two long axes."""
    return (
        isinstance(node, h5py.Dataset)
        and node.dtype.kind in "biuf"
        and 2 <= node.ndim <= 5
        and sum(size >= _MIN_AXIS_LENGTH for size in node.shape) >= 2
    )


def _read_dataset(dataset: Any, path: Path, default_axis: str) -> LazyImage:
    """Read a dataset whose attributes may give its axes and its voxel size."""
    image = build_unlabelled_image(path.name, dataset.shape, dataset.dtype.newbyteorder("="), dataset.__getitem__)
    image = replace(image, **_read_voxel_size(dataset))
    axes = _read_axes(dataset)
    if len(set(axes)) == len(axes) == dataset.ndim and {"Y", "X"} <= set(axes) <= set("TZCYX"):
        image = image.apply_header_axes(axes, path.name)
    elif dataset.ndim == 2:
        image = image.relabel_axes("YX", path.name)
    elif image.axes == "TYX":
        note = Message(
            t"{path.name} does not name its axes, which are taken as {default_axis}YX. "
            t"If they are not, use {Option('axes')}."
        )
        image = replace(image, axes=default_axis + "YX", notes={"axes": note}, axes_ambiguity=None)
    return flag_default_scale(image, path.name)


def _read_axes(dataset: Any) -> str:
    """Return a letter for each axis, from ilastik's `axistags`, an `axes` attribute, or the dimension labels."""
    if "axistags" in dataset.attrs:
        labels = [axis["key"] for axis in json.loads(dataset.attrs["axistags"])["axes"]]
    elif "axes" in dataset.attrs:
        labels = np.ravel(dataset.attrs["axes"]).astype(str).tolist()
        labels = list(labels[0]) if len(labels) == 1 else labels
    else:
        labels = [dimension.label for dimension in dataset.dims]
    return "".join({"time": "T", "channel": "C"}.get(label.lower(), label.upper()) for label in labels)


def _read_voxel_size(dataset: Any) -> dict[str, Any]:
    """Return fields of `LazyImage` from `element_size_um` (z, y, x), the convention of Fiji's HDF5 plugin."""
    sizes = np.ravel(dataset.attrs.get("element_size_um", []))
    return convert_voxel_size(dict(zip("XYZ", sizes[::-1], strict=False)))


def _read_fiji_datasets(datasets: list[Any], path: Path) -> LazyImage:
    """Read the layout of Fiji's HDF5 plugin: a ZYX or YX dataset for each time point and channel."""
    first_dataset = datasets[0]
    if any(dataset.shape != first_dataset.shape for dataset in datasets):
        raise InputError(f"The time points of {path.name} differ in shape. Export each as a TIFF.")
    indices = np.array([re.findall(r"\d+", dataset.name) for dataset in datasets], int)
    plane_table = {
        (frame, z[0] if z else 0, channel): (dataset, z)
        for dataset, (frame, channel) in zip(datasets, (indices - indices.min(axis=0)).tolist(), strict=True)
        for z in np.ndindex(first_dataset.shape[:-2])
    }

    def read_plane(location: tuple[Any, tuple[int, ...]]) -> Array:
        """Read a plane. The z index is empty for a 2D dataset."""
        dataset, z_index = location
        return np.asarray(dataset[z_index])

    dtype = first_dataset.dtype.newbyteorder("=")
    image = build_from_plane_table(
        path.name, plane_table, read_plane, first_dataset.shape[-2:], dtype, **_read_voxel_size(first_dataset)
    )
    return flag_default_scale(image, path.name)
