"""Olympus OIR files, through oirfile."""

import math
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import oirfile

from spinetrace.core.errors import InputError
from spinetrace.io.readers.builders import build_from_plane_table, make_line_scan_error
from spinetrace.io.readers.corruption import dismiss_log_messages
from spinetrace.io.readers.lazy_image import LazyImage, ReadOptions
from spinetrace.io.readers.units import convert_to_seconds, convert_voxel_size, parse_iso_time

open_file = oirfile.OirFile


def read_image(file: oirfile.OirFile, path: Path, options: ReadOptions) -> LazyImage:
    """Read the complete time points of the file and of its continuation files.

    Parameters
    ----------
    file : oirfile.OirFile
    path : Path
    options : ReadOptions
        Unused, since the file has one position and names its axes.

    Raises
    ------
    InputError
        If the file is a spectral scan or a line scan.
    """
    sizes = {axis.replace("S", "C"): size for axis, size in file.sizes.items()}
    if "L" in sizes:
        raise InputError(f"{path.name} is a spectrum. Export one band as TIFF.")
    if file.is_linescan or sizes["Y"] == 1:
        raise make_line_scan_error(path.name)
    shape = [sizes.get(axis, 1) for axis in "TZCYX"]
    frame_count, slice_count, channel_count, *plane_shape = shape
    timestamps = file.timestamps
    scans = _list_complete_scans(file, channel_count, math.prod(plane_shape) * file.dtype.itemsize)
    plane_table: dict[Any, Any] = {
        (*scan, channel): (*scan, channel) for scan in scans for channel in range(channel_count)
    }

    @cache
    def load_pixels() -> Any:
        """Decode into a temporary memory-mapped file, since oirfile reads only whole images."""
        values = file.asarray(out="memmap").reshape(shape)
        if len(scans) < frame_count * slice_count:  # only in the last time point, which is left out
            dismiss_log_messages("incomplete plane")
        return values

    header = ElementTree.fromstring(file.xml_metadata.get(oirfile.METADATA.LSMIMAGE, ["<none/>"])[0])
    planned_count = int(header.findtext(".//{*}axis[@enable='true'][{*}axis='TIMELAPSE']/{*}maxSize") or 0)
    steps = file.coord_scales
    return build_from_plane_table(
        path.name,
        plane_table,
        lambda index: np.array(load_pixels()[index]),
        plane_shape,
        file.dtype,
        max(planned_count, frame_count),
        **convert_voxel_size(steps),
        times=None if timestamps is None else timestamps[::slice_count],
        interval=convert_to_seconds(steps.get("T")),
        start_time=parse_iso_time(file.datetime or ""),
        channel_names=tuple(map(str, file.coords.get("C", ()))),
        files=(path, *map(Path, file.companion_files)),
    )


def _list_complete_scans(file: oirfile.OirFile, channel_count: int, plane_bytes: int) -> list[tuple[int, int]]:
    """Return each frame and slice that has all pixels of all channels.

    oirfile pads an interrupted plane with zeros, and only its private block index has the lengths.
    """
    blocks_by_plane = file._pixel_map
    first_frame = min(key[0] for key in blocks_by_plane)
    first_slice = min(key[2] for key in blocks_by_plane)
    plane_counts = Counter(
        (frame - first_frame, z - first_slice)
        for (frame, _, z, _), blocks in blocks_by_plane.items()
        if sum(length for _, _, length in blocks) >= plane_bytes
    )
    return [scan for scan, count in plane_counts.items() if count >= channel_count]
