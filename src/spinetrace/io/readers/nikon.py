"""Nikon ND2 files, through nd2."""

import math
from functools import partial
from itertools import compress
from pathlib import Path
from typing import Any

import nd2
import numpy as np

from spinetrace.core.errors import InputError
from spinetrace.core.image.metadata import Metadata
from spinetrace.core.numerics.compiled import Array
from spinetrace.io.readers.builders import build_from_plane_table, select_position
from spinetrace.io.readers.lazy_image import MAX_PLANE_COUNT, LazyImage, ReadOptions
from spinetrace.io.readers.time_components import DAY_SECONDS
from spinetrace.io.readers.units import convert_voxel_size, convert_wavelength

_JULIAN_DAY_AT_1970 = 2440587.5
open_file = nd2.ND2File


def read_image(file: nd2.ND2File, path: Path, options: ReadOptions) -> LazyImage:
    """Read one stage position. The components of an RGB image become channels.

    Parameters
    ----------
    file : nd2.ND2File
    path : Path
    options : ReadOptions

    Raises
    ------
    InputError
        If the file has acquisition loops other than position, time and depth.
    """
    loop_sizes = {axis: size for axis, size in file.sizes.items() if axis not in "CYXS"}
    if set(loop_sizes) - set("PTZ"):
        raise InputError(f"{path.name} has loops besides time, depth and position ({loop_sizes}). Export it as TIFF.")
    if math.prod(loop_sizes.values()) > MAX_PLANE_COUNT:
        raise EOFError(f"the header declares more than {MAX_PLANE_COUNT} planes")
    names = [""] * loop_sizes.get("P", 1)
    return select_position(
        path.name, names, options.position_index, partial(_read_position, file, path.name, loop_sizes)
    )


def _read_position(file: nd2.ND2File, source_name: str, loop_sizes: dict[str, int], position_index: int) -> LazyImage:
    """Locate each plane by its sequence index and channel. An interrupted run has fewer scans than its loops."""
    component_count = file.sizes.get("S", 1)
    height, width = file.sizes["Y"], file.sizes["X"]
    loop_indices = (dict(zip(loop_sizes, index, strict=True)) for index in np.ndindex(*loop_sizes.values()))
    plane_table = {
        (loop_index.get("T", 0), loop_index.get("Z", 0), channel): (sequence_index, channel)
        for sequence_index, loop_index in zip(range(file.attributes.sequenceCount), loop_indices, strict=False)
        if loop_index.get("P", 0) == position_index
        for channel in range(file.sizes.get("C", 1) * component_count)
    }

    def read_plane(location: tuple[int, int]) -> Array:
        """Read one channel of the scan at a sequence index."""
        sequence_index, channel = location
        pixels = file.read_frame(sequence_index).reshape(-1, height, width, component_count)
        # The copy stays valid after the memory-mapped file is closed.
        return pixels[channel // component_count, :, :, channel % component_count].copy()

    frame_starts = [sequence_index for index, (sequence_index, _) in plane_table.items() if index[1:] == (0, 0)]
    metadata = {} if file.is_legacy else _read_metadata(file, frame_starts)
    return build_from_plane_table(
        source_name, plane_table, read_plane, (height, width), file.dtype, loop_sizes.get("T", 1), **metadata
    )


def _read_metadata(file: nd2.ND2File, frame_starts: list[int]) -> dict[str, Any]:
    """Return fields of `LazyImage`. `frame_starts` has the sequence index of each time point's first slice."""
    records = [file.frame_metadata(sequence_index) for sequence_index in frame_starts]
    channels_by_frame = [record.channels for record in records if not isinstance(record, dict)]
    timestamps = [channels[0].time for channels in channels_by_frame]
    volume = channels_by_frame[0][0].volume
    sizes_um = dict(compress(zip("XYZ", volume.axesCalibration, strict=True), volume.axesCalibrated))
    julian_day = timestamps[0].absoluteJulianDayNumber
    channels = [record.channel for record in channels_by_frame[0]]
    return convert_voxel_size(sizes_um) | {
        "times": [(timestamp.relativeTimeMs - timestamps[0].relativeTimeMs) / 1000 for timestamp in timestamps],
        "start_time": (julian_day - _JULIAN_DAY_AT_1970) * DAY_SECONDS if julian_day > _JULIAN_DAY_AT_1970 else None,
        "channel_names": tuple(channel.name for channel in channels),
        "channel_metadata": tuple(
            Metadata(
                excitation_nm=convert_wavelength(channel.excitationLambdaNm),
                emission_nm=convert_wavelength(channel.emissionLambdaNm),
            )
            for channel in channels
        ),
    }
