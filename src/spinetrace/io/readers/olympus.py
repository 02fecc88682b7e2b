"""Olympus OIB and OIF files, through oiffile. Both contain a TIFF for each plane, named as s_C001Z002T003.tif."""

import math
import re
from pathlib import Path

import oiffile

from spinetrace.core.errors import InputError
from spinetrace.io.readers.builders import build_from_plane_table
from spinetrace.io.readers.lazy_image import LazyImage, PlaneIndex, ReadOptions
from spinetrace.io.readers.units import convert_to_seconds, convert_to_um, convert_voxel_size, parse_iso_time

_PLANE_NAME = re.compile(r"s_((?:[A-Z]\d+)+)\.tif$")
open_file = oiffile.OifFile


def read_image(file: oiffile.OifFile, path: Path, options: ReadOptions) -> LazyImage:
    """Read the layout from the names of the planes, and the calibration from the main settings file.

    Parameters
    ----------
    file : oiffile.OifFile
    path : Path
    options : ReadOptions
        Unused, since the file has one position and names its axes.

    Raises
    ------
    InputError
        If the file has axes other than TZCYX.
    """
    plane_table = _list_planes(file, path.name)
    steps = {}
    declared_sizes = {}
    for section_name, section in file.mainfile.items():
        if re.fullmatch(r"Axis \d Parameters Common", section_name) and section["AxisCode"] in ("T", "Z"):
            axis = section["AxisCode"]
            declared_sizes[axis] = int(section["MaxSize"])
            span = float(section.get("EndPosition", math.nan)) - float(section.get("StartPosition", math.nan))
            steps[axis] = section.get("Interval") or span / max(declared_sizes[axis] - 1, 1), section.get("PixUnit")
    scales = file.mainfile["Reference Image Parameter"]
    y, x = (convert_to_um(scales.get(f"{side}ConvertValue"), scales.get(f"{side}Unit")) for side in ("Height", "Width"))
    last_plane = file.asarray(plane_table[max(plane_table)])  # reading it also detects truncation
    date = file.mainfile.get("Acquisition Parameters Common", {}).get("ImageCaputreDate")  # sic
    return build_from_plane_table(
        path.name,
        plane_table,
        file.asarray,
        last_plane.shape,
        last_plane.dtype,
        declared_sizes.get("T", 0),
        **convert_voxel_size({"Z": convert_to_um(*steps.get("Z", [0])), "Y": y, "X": x}),
        interval=convert_to_seconds(*steps.get("T", [0])),
        start_time=parse_iso_time(str(date).strip("'")),
    )


def _list_planes(file: oiffile.OifFile, source_name: str) -> dict[PlaneIndex, str]:
    """Return the name of each plane's TIFF. Names count from 1, and their channel numbers may have gaps."""
    name_by_numbers = {}
    for match in filter(None, map(_PLANE_NAME.search, file.glob())):
        numbers = {axis: int(number) for axis, number in re.findall(r"([A-Z])(\d+)", match[1])}
        if set(numbers) - set("TZC"):
            raise InputError(f"{source_name} has axes besides time, depth and channel. Export it as TIFF.")
        name_by_numbers[tuple(numbers.get(axis, 1) for axis in "TZC")] = match.string
    channels = sorted({channel for _, _, channel in name_by_numbers})
    return {(frame - 1, z - 1, channels.index(channel)): name for (frame, z, channel), name in name_by_numbers.items()}
