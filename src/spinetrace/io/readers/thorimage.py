"""ThorImageLS directories: Experiment.xml with a TIFF for each plane, or with one raw stream."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile

from spinetrace.core.errors import InputError
from spinetrace.core.numerics.compiled import Array
from spinetrace.io.readers import ome
from spinetrace.io.readers.builders import build_from_plane_table, build_from_planes, select_position
from spinetrace.io.readers.corruption import translate_read_errors
from spinetrace.io.readers.lazy_image import LazyImage, PlaneIndex
from spinetrace.io.readers.tiff_pages import raise_if_truncated
from spinetrace.io.readers.units import convert_to_seconds, convert_voxel_size

HEADER_NAME = "Experiment.xml"
PREVIEW_NAME = re.compile(r"Chan[A-D]_Preview\.tif")
_PLANE_NAME = re.compile(r"(?P<channel>Chan[A-D])_(?P<position>\d+_\d+)_(?P<z>\d+)_(?P<frame>\d+)\.tif")
_RAW_NAME = re.compile(r"Image_\d+_\d+\.raw")
_RAW_DTYPE = np.dtype("<u2")


def is_acquisition(directory: Path) -> bool:
    """Return whether a directory is a ThorImage acquisition.

    Parameters
    ----------
    directory : Path
        It must have ThorImage's Experiment.xml, and plane TIFFs or a raw stream.
    """
    header_path = directory / HEADER_NAME
    if not header_path.is_file():
        return False
    with translate_read_errors(header_path), header_path.open("rb") as file:
        return b"<ThorImageExperiment" in file.read(500) and any(
            _PLANE_NAME.fullmatch(path.name) or _RAW_NAME.fullmatch(path.name) for path in directory.iterdir()
        )


def read_directory(directory: Path, position_index: int | None) -> LazyImage:
    """Read one well or tile of an acquisition.

    Parameters
    ----------
    directory : Path
        For which `is_acquisition` is true.
    position_index : int or None
        The well or tile to read.

    Raises
    ------
    InputError
        If a plane is missing, or the size of a raw stream contradicts the header.
    """
    header_path = directory / HEADER_NAME
    with translate_read_errors(header_path):
        header = ElementTree.parse(header_path).getroot()
        paths = sorted(directory.iterdir())
        matches_by_position = defaultdict(list)
        for match in filter(None, (_PLANE_NAME.fullmatch(path.name) for path in paths)):
            matches_by_position[match["position"]].append(match)
        readers = {
            name: partial(_read_planes, directory, header, matches) for name, matches in matches_by_position.items()
        }
        readers = readers or {
            path.stem: partial(_read_raw, path, header) for path in paths if _RAW_NAME.fullmatch(path.name)
        }
        image = select_position(
            directory.name, list(readers), position_index, lambda index: [*readers.values()][index]()
        )
    return replace(image, files=(header_path, *image.files))


def _get_number(header: ElementTree.Element, tag: str, attribute: str) -> float:
    """Return `attribute` of the element `tag`, with either decimal mark, or 0 if it is absent or invalid."""
    element = header.find(tag)
    with suppress(ValueError):
        return 0 if element is None else float(element.get(attribute, "0").replace(",", "."))
    return 0


def _get_stream_layout(header: ElementTree.Element) -> tuple[int, int]:
    """Return the slices and the flyback frames of a streamed volume. `ZStage` is stale unless fast z is on."""
    if not _get_number(header, "Streaming", "zFastEnable"):
        return 1, 0
    return int(_get_number(header, "ZStage", "steps")), int(_get_number(header, "Streaming", "flybackFrames"))


def _read_calibration(header: ElementTree.Element) -> dict[str, Any]:
    """Return the voxel size, the interval and the start time, as fields of `LazyImage`."""
    get_number = partial(_get_number, header)
    interval = get_number("Timelapse", "intervalSec")
    if get_number("Streaming", "enable"):
        average_count = get_number("LSM", "averageNum") if get_number("LSM", "averageMode") else 1
        frame_rate = get_number("LSM", "frameRate")
        interval = frame_rate and sum(_get_stream_layout(header)) * average_count / frame_rate
    return convert_voxel_size({"X": get_number("LSM", "pixelSizeUM"), "Z": get_number("ZStage", "stepSizeUM")}) | {
        "interval": convert_to_seconds(interval),
        "start_time": get_number("Date", "uTime") or None,
    }


def _read_planes(directory: Path, header: ElementTree.Element, matches: list[re.Match[str]]) -> LazyImage:
    """Read a TIFF per plane. The names give the layout, since the headers do not reflect an interrupted scan."""
    channels = sorted({match["channel"] for match in matches})
    plane_table: dict[PlaneIndex, Path] = {
        (int(match["frame"]) - 1, int(match["z"]) - 1, channels.index(match["channel"])): directory / match[0]
        for match in matches
    }
    first_path = plane_table[min(plane_table)]
    with translate_read_errors(first_path), tifffile.TiffFile(first_path) as file:
        first_page = file.pages.first
        raise_if_truncated(first_page)
        image_elements = ome.parse_image_elements(file.ome_metadata)
    for path in plane_table.values():
        with translate_read_errors(path):
            if first_page.compression == tifffile.COMPRESSION.NONE and path.stat().st_size < first_page.nbytes:
                raise EOFError("the pixel data is truncated")

    def read_plane(path: Path) -> Array:
        """Open the TIFF at `path` for this read only."""
        with translate_read_errors(path), tifffile.TiffFile(path) as file:
            return np.reshape(file.pages.first.asarray(maxworkers=1), first_page.shape)

    calibration = ome.parse_calibration(image_elements[0]) if image_elements else {}
    # Experiment.xml has priority: its date has a time zone, and its interval includes the flyback frames.
    calibration |= {field: value for field, value in _read_calibration(header).items() if value}
    calibration |= {"channel_names": tuple(channels), "files": tuple(plane_table.values())}
    planned_count = ome.get_size(image_elements[0], "T") if image_elements else 0
    return build_from_plane_table(
        directory.name, plane_table, read_plane, first_page.shape, first_page.dtype, planned_count, **calibration
    )


def _read_raw(path: Path, header: ElementTree.Element) -> LazyImage:
    """Read a headerless stream. From the fastest index, its planes are: channel, slice or flyback, time point."""
    height, width = (int(_get_number(header, "LSM", f"pixel{axis}")) for axis in "YX")
    channel_names = tuple(element.get("name", "") for element in header.iterfind("Wavelengths/Wavelength"))
    channel_count = max(len(channel_names), 1)
    slice_count, flyback_count = _get_stream_layout(header)
    plane_bytes = height * width * _RAW_DTYPE.itemsize
    scan_count, remainder = divmod(path.stat().st_size, plane_bytes * channel_count)
    planned_count = int(_get_number(header, "Streaming", "frames"))
    frame_count = (scan_count + flyback_count) // (slice_count + flyback_count)
    if (
        remainder
        or not frame_count
        or 0 < planned_count < frame_count
        or not _get_number(header, "Streaming", "enable")
    ):
        raise InputError(
            f"The size of {path.name} does not fit the stream of {width} × {height} pixels and {channel_count} "
            f"channels in {HEADER_NAME}. Copy it again, or export it as TIFF."
        )
    notes = {}
    if scan_count < planned_count:
        notes["end"] = f"{path.name} ends after {scan_count} of its {planned_count} frames."

    def read_plane(frame: int, z: int, channel: int) -> Array:
        """Read a plane at its byte offset, skipping the flyback frames."""
        index = (frame * (slice_count + flyback_count) + z) * channel_count + channel
        with translate_read_errors(path):
            return np.fromfile(path, _RAW_DTYPE, height * width, offset=index * plane_bytes).reshape(height, width)

    sizes = {"T": frame_count, "Z": slice_count, "C": channel_count, "Y": height, "X": width}
    calibration = _read_calibration(header)
    return build_from_planes(
        sizes, np.uint16, read_plane, channel_names=channel_names, notes=notes, files=(path,), **calibration
    )
