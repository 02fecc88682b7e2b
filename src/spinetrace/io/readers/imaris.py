"""The full-resolution level of an Imaris 5.5 file, which is HDF5."""

import re
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from spinetrace.core.image.metadata import Metadata
from spinetrace.core.numerics.compiled import Array
from spinetrace.io.readers.builders import build_from_plane_table, flag_default_scale
from spinetrace.io.readers.lazy_image import LazyImage
from spinetrace.io.readers.units import convert_voxel_size, convert_wavelength, parse_iso_time

_FULL_RESOLUTION_LEVEL = "DataSet/ResolutionLevel 0"
_DATASET_PATH = re.compile(r"TimePoint (\d+)/Channel (\d+)/Data")


def is_imaris(file: Any) -> bool:
    """Return whether the open `h5py.File` `file` has the groups of the Imaris format."""
    return _FULL_RESOLUTION_LEVEL in file and "DataSetInfo" in file


def read_image(file: Any, path: Path) -> LazyImage:
    """Read the image, with its voxel size, timestamps and channels.

    Parameters
    ----------
    file : h5py.File
        For which `is_imaris` is true.
    path : Path

    Raises
    ------
    EOFError
        If the declared size exceeds that of the datasets.
    """
    level = file[_FULL_RESOLUTION_LEVEL]
    dataset_paths = [f"{frame}/{channel}/Data" for frame in level for channel in level[frame]]
    matches = [match for name in dataset_paths if (match := _DATASET_PATH.fullmatch(name)) and name in level]
    first_dataset = level[matches[0][0]]
    image_info = _read_attributes(file.get("DataSetInfo/Image"))
    stated_sizes = _read_attributes(first_dataset.parent)
    # Datasets are padded to whole chunks, so their shape is not that of the image.
    sizes = {axis: int(stated_sizes.get(f"ImageSize{axis}") or image_info[axis]) for axis in "ZYX"}
    if np.greater(list(sizes.values()), first_dataset.shape).any():
        raise EOFError(f"the declared size {sizes} exceeds the dataset's shape {first_dataset.shape}")
    plane_table = {(int(match[1]), z, int(match[2])): (match[0], z) for match in matches for z in range(sizes["Z"])}
    frame_count, _, channel_count = np.max(list(plane_table), axis=0) + 1
    open_dataset = lru_cache(int(channel_count))(level.__getitem__)  # closing a dataset drops its chunk cache

    def read_plane(location: tuple[str, int]) -> Array:
        """Read a plane without its chunk padding."""
        dataset_path, z = location
        return np.asarray(open_dataset(dataset_path)[z, : sizes["Y"], : sizes["X"]])

    voxel_sizes = {
        axis: (float(image_info[f"ExtMax{index}"]) - float(image_info[f"ExtMin{index}"])) / sizes[axis]
        for index, axis in enumerate("XYZ")
        if image_info.get(f"ExtMax{index}") and image_info.get(f"ExtMin{index}")
    }
    time_info = _read_attributes(file.get("DataSetInfo/TimeInfo"))
    timestamps = np.array(
        [parse_iso_time(time_info.get(f"TimePoint{frame + 1}", "")) for frame in range(frame_count)], float
    )
    channels = [_read_attributes(file.get(f"DataSetInfo/Channel {channel}")) for channel in range(channel_count)]
    image = build_from_plane_table(
        path.name,
        plane_table,
        read_plane,
        (sizes["Y"], sizes["X"]),
        first_dataset.dtype,
        int(time_info.get("DatasetTimePoints") or 0),
        **convert_voxel_size(voxel_sizes, image_info.get("Unit") or "µm"),
        times=np.round(timestamps - timestamps[0], 3).tolist(),
        start_time=float(timestamps[0])
        if np.isfinite(timestamps[0])
        else parse_iso_time(image_info.get("RecordingDate", "")),
        channel_names=tuple(channel.get("Name", "") for channel in channels),
        channel_metadata=tuple(map(_parse_channel_metadata, channels)),
    )
    return flag_default_scale(image, path.name)


def _read_attributes(node: Any) -> dict[str, str]:
    """Return the attributes of `node` as text. Imaris stores each as an array of single characters."""
    attributes = {} if node is None else node.attrs
    return {name: _decode_characters(np.ravel(value)).strip("\0 ") for name, value in attributes.items()}


def _decode_characters(values: Array) -> str:
    return values.tobytes().decode(errors="replace") if values.dtype.kind == "S" else "".join(map(str, values))


def _parse_channel_metadata(channel: dict[str, str]) -> Metadata:
    return Metadata(
        excitation_nm=convert_wavelength(channel.get("LSMExcitationWavelength", "").removesuffix("nm")),
        emission_nm=convert_wavelength(channel.get("LSMEmissionWavelength", "").removesuffix("nm")),
    )
