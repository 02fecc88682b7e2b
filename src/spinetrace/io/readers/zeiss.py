"""Zeiss CZI files, through czifile."""

from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import czifile
import numpy as np

from spinetrace.core.errors import InputError
from spinetrace.core.image.metadata import Metadata
from spinetrace.core.numerics.compiled import Array
from spinetrace.io.readers.builders import build_from_plane_table, make_line_scan_error, select_position
from spinetrace.io.readers.lazy_image import LazyImage, PlaneIndex, ReadOptions
from spinetrace.io.readers.time_components import DAY_SECONDS
from spinetrace.io.readers.units import convert_to_seconds, convert_voxel_size, convert_wavelength, parse_iso_time

_OLE_DAYS_AT_1970 = 25569
_OLE_DATE_RANGE = 32874, 73051  # 1990 to 2100
_MAX_OLE_STEP = 0.02  # as days, half an hour; as seconds, 50 frames a second
open_file = partial(czifile.CziFile, squeeze=False)


def read_image(file: Any, path: Path, options: ReadOptions) -> LazyImage:
    """Read one scene. Mosaic tiles are stitched, and the components of an RGB image become channels.

    Parameters
    ----------
    file : czifile.CziFile
    path : Path
    options : ReadOptions
        Its `position_index` selects the scene.

    Raises
    ------
    InputError
        If the scene is a line scan, or has several views, phases or blocks.
    """
    last_block = max(file.subblock_directory, key=lambda entry: entry.file_position).read_segment_data(file)
    if last_block.data_offset + last_block.data_size > path.stat().st_size:
        raise EOFError("the pixel data is truncated")
    scenes = list(file.scenes.values())
    names = [scene.name for scene in scenes]
    return select_position(path.name, names, options.position_index, lambda index: _read_scene(file, scenes[index]))


def _read_scene(file: Any, scene: Any) -> LazyImage:
    """Locate each plane by the subblocks of its tiles, and by its colour component."""
    sizes = scene.sizes
    scene_start = dict(zip(scene.dims, scene.start, strict=True))
    if any(size > 1 for axis, size in sizes.items() if axis not in "TZCYXS"):
        raise InputError(f"{file.filename} holds several views, phases or blocks ({sizes}). Export the one to track.")
    if sizes.get("Y", 1) == 1:
        raise make_line_scan_error(file.filename)
    component_count = sizes.get("S", 1)
    entries_by_plane = defaultdict(list)
    for entry in scene.directory_entries:
        start = dict(zip(entry.dims, entry.start, strict=True))
        entries_by_plane[tuple(start.get(axis, 0) - scene_start.get(axis, 0) for axis in "TZC")].append(entry)
    plane_table: dict[PlaneIndex, Any] = {
        (frame, z, channel * component_count + component): (tuple(entries), component)
        for (frame, z, channel), entries in entries_by_plane.items()
        for component in range(component_count)
    }

    def read_plane(location: Any) -> Array:
        """Stitch the subblocks of a plane, and return one colour component."""
        entries, component = location
        pixels: Array = czifile.CziImage(file, entries, roi=scene.bbox).asarray(maxworkers=1)
        return pixels.reshape(sizes["Y"], sizes["X"], component_count)[..., component]

    return build_from_plane_table(
        file.filename,
        plane_table,
        read_plane,
        (sizes["Y"], sizes["X"]),
        scene.dtype,
        **convert_voxel_size(scene.coord_scales, "m"),
        **_read_timing(file, scene_start.get("T", 0)),
        channel_names=tuple(scene.channels),
        channel_metadata=tuple(map(_parse_channel_metadata, scene.channels.values())),
    )


def _read_timing(file: Any, first_frame: int) -> dict[str, Any]:
    """Return the fields of `LazyImage` that give the times."""
    root = ElementTree.Element("none") if file.xml_element is None else file.xml_element
    start_time = parse_iso_time(
        root.findtext(".//Dimensions/T/StartTime") or root.findtext(".//AcquisitionDateAndTime") or ""
    )
    start_time = start_time if start_time and start_time > 0 else None  # year 1 means unset
    # TimeSpan/Value is in seconds. czifile scales it by DefaultUnitFormat, which is only the display unit.
    planned_interval = convert_to_seconds(root.findtext(".//Interval/TimeSpan/Value"))
    interval = convert_to_seconds(root.findtext(".//Dimensions/T/Positions/Interval/Increment")) or planned_interval
    timestamps = file.timestamps
    notes = {}
    if timestamps is None or not len(timestamps):
        timestamps = np.array(root.findtext(".//Dimensions/T/Positions/List/Offsets", "").split(), float)
    elif _OLE_DATE_RANGE[0] < timestamps[0] < _OLE_DATE_RANGE[1]:
        # These are OLE Automation dates, or seconds since ZEN was started 9 to 20 hours earlier.
        unix_times = (timestamps - _OLE_DAYS_AT_1970) * DAY_SECONDS
        step = float(np.median(np.diff(timestamps))) if len(timestamps) > 1 else 0
        if start_time:
            is_ole = abs(unix_times[0] - start_time) < 2 * DAY_SECONDS
        elif interval:
            is_ole = step * DAY_SECONDS**0.5 < interval
        else:
            is_ole = 0 < step < _MAX_OLE_STEP
            unit = "days" if is_ole else "seconds"
            notes["times"] = f"{file.filename} does not state the unit of its timestamps, which is taken as {unit}."
        if is_ole:
            timestamps = np.round(unix_times, 3)
            start_time = start_time or float(unix_times[0])
    times = np.round(timestamps[first_frame:] - timestamps[:1], 6) if len(timestamps) else None
    return {"times": times, "interval": interval, "start_time": start_time, "notes": notes}


def _parse_channel_metadata(channel: dict[str, Any]) -> Metadata:
    return Metadata(
        indicator=channel.get("Fluor") or None,
        excitation_nm=convert_wavelength(channel.get("ExcitationWavelength")),
        emission_nm=convert_wavelength(channel.get("EmissionWavelength")),
    )
