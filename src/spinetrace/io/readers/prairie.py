"""Bruker Prairie View directories: a TIFF for each plane, in cycles that are z-stacks or frame sequences."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from scipy.spatial.distance import pdist

from spinetrace.core.errors import InputError
from spinetrace.core.image.metadata import Metadata
from spinetrace.core.numerics.compiled import Array
from spinetrace.io.readers import ome
from spinetrace.io.readers.builders import build_from_planes, make_line_scan_error, select_position
from spinetrace.io.readers.concatenation import concatenate_images
from spinetrace.io.readers.corruption import translate_read_errors
from spinetrace.io.readers.lazy_image import LazyImage
from spinetrace.io.readers.units import convert_voxel_size, convert_wavelength

PLANE_NAME = re.compile(
    r"(?P<scan>.*)_Cycle(?P<cycle>\d+)(?P<infix>_.*)?_Ch(?P<channel>\d)_(?P<number>\d+)(?P<suffix>(?:\.ome)?\.tif)"
)
_FramePages = list[tuple[Path, int]]
"""The file and the page index of each channel."""
_LINE_SCAN_TYPE = re.compile("(line|point) ?scan", re.IGNORECASE)
_MIN_POSITION_DISTANCE_UM = 2.0  # exceeds the repositioning error of a stage
_MAX_POSITION_COUNT = 200  # bounds the search for a period in the stage positions


@dataclass(frozen=True)
class _Cycle:
    """One `Sequence` element of the XML.

    Attributes
    ----------
    name : str
        For messages.
    frames : list of _FramePages
        The slices if `is_stack`, and otherwise the time points.
    is_stack : bool
    is_bidirectional : bool
        Whether alternate stacks are scanned in opposite directions.
    depths_um : (slice_count,) float64
    z_step_um : float
        Signed, or 0 if unknown.
    position_um : tuple of float
        The stage's y and x, and the mean depth.
    metadata : dict
        Fields of `LazyImage`.
    """

    name: str
    frames: list[_FramePages]
    is_stack: bool
    is_bidirectional: bool
    depths_um: Array
    z_step_um: float
    position_um: tuple[float, float, float]
    metadata: dict[str, Any]

    @classmethod
    def from_element(cls, sequence: ElementTree.Element, scan_state: dict[str, float], xml_path: Path) -> _Cycle:
        """Parse one cycle.

        Parameters
        ----------
        sequence : xml.etree.ElementTree.Element
            A `Sequence` element with at least one file.
        scan_state : dict of str to float
            The scan's settings. Those of the sequence override them, and those of a frame override both.
        xml_path : Path
            The TIFFs are in its directory.
        """
        elements = sequence.findall("Frame[File]")
        # Only the file name is used, so that the XML cannot point outside its directory.
        frames = [
            [(xml_path.with_name(Path(file.attrib["filename"]).name), int(file.get("page", 1)) - 1) for file in files]
            for files in (element.findall("File") for element in elements)
        ]
        is_stack = bool(re.search("ZSeries|Volume", sequence.get("type", "")))
        sequence_state = scan_state | _parse_state(sequence)
        states = [sequence_state | _parse_state(element) for element in (elements if is_stack else elements[:1])]
        depths_um = np.array([state.get("positionCurrent_ZAxis", 0) for state in states])
        z_step_um = float(np.median(np.diff(depths_um))) if len(depths_um) > 1 else 0.0
        y, x = (states[0].get(f"positionCurrent_{axis}Axis", 0) for axis in "YX")
        sizes_um = {axis: states[0].get(f"micronsPerPixel_{axis}Axis") for axis in "ZYX"}
        metadata = convert_voxel_size(sizes_um | {"Z": z_step_um or sizes_um["Z"]}) | {
            "times": [float(element.get("absoluteTime", "nan")) for element in elements],
            "start_time": 0.0,
            "channel_names": tuple(file.get("channelName", "") for file in elements[0].iterfind("File")),
        }
        return cls(
            name=f"cycle {sequence.get('cycle')}",
            frames=frames,
            is_stack=is_stack,
            is_bidirectional=sequence.get("bidirectionalZ") == "True",
            depths_um=depths_um,
            z_step_um=z_step_um,
            position_um=(y, x, float(depths_um.mean())),
            metadata=metadata,
        )

    @property
    def slice_count(self) -> int:
        """Number of slices, which is 1 for a frame sequence."""
        return len(self.frames) if self.is_stack else 1


def is_scan(path: Path) -> bool:
    """Return whether `path` is the XML file of a Prairie View scan."""
    if path.suffix.lower() != ".xml" or not path.is_file():
        return False
    with path.open("rb") as file:
        return b"<PVScan" in file.read(500)


def read_xml(path: Path, position_index: int | None) -> LazyImage:
    """Read a scan through its XML file. Line and point scans are skipped.

    Parameters
    ----------
    path : Path
        Of the XML file. The TIFFs are in the same directory.
    position_index : int or None
        The stage position to read.

    Raises
    ------
    InputError
        If the file lists no frame scans, or a listed TIFF is missing or damaged.
    """
    with translate_read_errors(path):
        if not is_scan(path):
            raise InputError(f"{path.name} is not the XML of a Prairie View scan. Give the images' directory.")
        scan = ElementTree.parse(path).getroot()
        sequences = [sequence for sequence in scan.iterfind("Sequence") if sequence.find("Frame/File") is not None]
        if not sequences:
            raise InputError(
                f"{path.name} lists no images. Convert the raw data with Prairie View's Image-Block Ripper."
            )
        scan_state = _parse_state(scan)
        cycles = [
            _Cycle.from_element(sequence, scan_state, path)
            for sequence in sequences
            if not _LINE_SCAN_TYPE.search(sequence.get("type", ""))
        ]
        if not cycles:
            raise make_line_scan_error(path.name)
        if not any(file.exists() for cycle in cycles for frame in cycle.frames for file, _ in frame):
            raise InputError(
                f"{path.name} describes {sum(len(cycle.frames) for cycle in cycles)} frames, but their images are "
                "missing. Copy the TIFF files into its directory, or convert the raw data with Prairie View's "
                "Image-Block Ripper."
            )
        groups = _group_by_position(cycles)
        names = ["y = {:g}, x = {:g}, z = {:g}".format(*group[0].position_um) for group in groups]
        image = select_position(path.name, names, position_index, lambda index: _concatenate_cycles(groups[index]))
    if len(cycles) < len(sequences):
        image = image.add_note("lines", f"The line and point scans of {path.name} are left out.")
    return replace(
        image,
        files=(path, *image.files),
        start_time=_parse_start_time(scan),
        channel_metadata=(Metadata(excitation_nm=_find_wavelength(scan)),) * image.get_size("C"),
    )


def read_planes(paths: Sequence[Path], axes: str | None) -> LazyImage:
    """Read a scan that has no XML file. The names give the order, and the first OME header gives the calibration.

    Parameters
    ----------
    paths : sequence of Path
        TIFFs in one directory, whose names match `PLANE_NAME`.
    axes : str or None
        The user's axes. If they include Z, each cycle is a z-stack.

    Raises
    ------
    InputError
        If the files are from several scans or from a line scan, have several pages, or are incomplete.
    """
    matches = [match for path in sorted(paths) if (match := PLANE_NAME.fullmatch(path.name))]
    first_match = matches[0]
    scan_name = first_match["scan"]
    first_path = min(paths).parent / first_match[0]
    if other_name := next((match for match in matches if match["scan"] != scan_name), None):
        raise InputError(
            f"{scan_name} and {other_name['scan']} are two Prairie View scans. Put each in its own directory."
        )
    if _LINE_SCAN_TYPE.match(scan_name):
        raise make_line_scan_error(scan_name)
    numbers_by_cycle: dict[int, list[int]] = defaultdict(list)
    for match in matches:
        numbers_by_cycle[int(match["cycle"])].append(int(match["number"]))
    channels = sorted({match["channel"] for match in matches})
    with translate_read_errors(first_path), tifffile.TiffFile(first_path) as file:
        elements = ome.parse_image_elements(file.ome_metadata)
        if len(file.pages) > 1:
            raise InputError(
                f"{first_path.name} has several pages, whose order is in the scan's XML. Copy that beside it."
            )
    if len(elements) < len(numbers_by_cycle):
        elements = []

    first_cycle = min(numbers_by_cycle)
    cycles = range(first_cycle, max(max(numbers_by_cycle) + 1, first_cycle + len(elements)))
    images = []
    for index, cycle in enumerate(cycles):
        element = elements[index] if index < len(elements) else None
        with translate_read_errors(first_path):
            metadata = {} if element is None else ome.parse_calibration(element)
            declared_count = 1 if element is None else ome.get_size(element, "T") * ome.get_size(element, "Z")
            is_stack = "Z" in axes if axes else element is not None and ome.get_size(element, "Z") > 1
        # One more frame than there are files is enough to detect a missing file.
        frame_count = min(max([declared_count, *numbers_by_cycle[cycle]]), len(numbers_by_cycle[cycle]) + 1)
        frames = [
            [(first_path.parent / _format_plane_name(first_match, cycle, channel, number), 0) for channel in channels]
            for number in range(1, frame_count + 1)
        ]
        metadata["channel_names"] = tuple(f"Ch{channel}" for channel in channels)
        images.append(_build_cycle_image(frames, is_stack, metadata))

    series = concatenate_images(images, [f"cycle {cycle}" for cycle in cycles])
    if len(images) > 1 and series.get_frame_times() is not None:
        note = "The Prairie View XML is missing, so the start of each cycle is known only to a second."
        series = series.add_note("times", note)
    if not elements and not axes and series.get_size("T") > len(images):
        note = f"{scan_name} has no Prairie View XML to tell whether a cycle is a z-stack or a run of frames."
        return replace(series.add_note("axes", note), axes_ambiguity=note)
    return series


def _format_plane_name(template: re.Match[str], cycle: int, channel: str, number: int) -> str:
    """Return a file name with the scan name, the zero padding and the suffix of `template`."""
    cycle_text = str(cycle).zfill(len(template["cycle"]))
    number_text = str(number).zfill(len(template["number"]))
    return (
        f"{template['scan']}_Cycle{cycle_text}{template['infix'] or ''}_Ch{channel}_{number_text}{template['suffix']}"
    )


def _group_by_position(cycles: list[_Cycle]) -> list[list[_Cycle]]:
    """Group cycles by stage position.

    Positions are distinct if the stage visits them periodically, or if they are over half a field of view apart. Any
    other stage movement is drift correction.
    """
    positions_um = np.array([cycle.position_um for cycle in cycles])
    if len(cycles[-1].frames) < min((len(cycle.frames) for cycle in cycles[:-1]), default=0):
        positions_um = positions_um[:-1]  # an interrupted stack has a different mean depth
    for period in range(2, min(len(cycles) - 1, len(positions_um), _MAX_POSITION_COUNT)):
        min_distance_um = pdist(positions_um[:period]).min()
        revisit_error_um = np.linalg.norm(positions_um[period:] - positions_um[:-period], axis=1).max()
        if min_distance_um >= _MIN_POSITION_DISTANCE_UM and revisit_error_um < min_distance_um / 3:
            return [cycles[offset::period] for offset in range(period)]
    first_frame = _build_cycle_image(cycles[0].frames[:1], False, cycles[0].metadata)
    radius_um = max(first_frame.shape[-2:]) * max(first_frame.pixel_size or [np.inf]) / 2
    groups: list[list[_Cycle]] = []
    for cycle in cycles:
        for group in groups:
            if math.dist(group[-1].position_um[:2], cycle.position_um[:2]) <= radius_um:
                group.append(cycle)
                break
        else:
            groups.append([cycle])
    return groups


def _concatenate_cycles(cycles: list[_Cycle]) -> LazyImage:
    """Orient each stack like the first, and offset a shorter stack to its depth within the preceding full one."""
    reference = max(cycles, key=lambda cycle: cycle.is_stack * len(cycle.frames))
    slice_count = reference.slice_count
    z_step_um = reference.z_step_um
    direction = next((np.sign(cycle.z_step_um) for cycle in cycles if cycle.z_step_um), 0)
    images = []
    z_offsets = []
    for index, cycle in enumerate(cycles):
        if z_step_um:
            is_reversed = cycle.z_step_um * direction < 0
            if cycle.slice_count == slice_count:
                reference = cycle
            z_offset = round((min(cycle.depths_um * direction) - min(reference.depths_um * direction)) / abs(z_step_um))
        else:  # without recorded depths, the direction follows from the parity of the cycle
            is_reversed = cycle.is_stack and cycle.is_bidirectional and index % 2 == 1
            z_offset = slice_count * is_reversed
        images.append(
            _build_cycle_image(cycle.frames[::-1] if is_reversed else cycle.frames, cycle.is_stack, cycle.metadata)
        )
        z_offsets.append(min(max(z_offset, 0), slice_count - cycle.slice_count))
    return concatenate_images(images, [cycle.name for cycle in cycles], z_offsets)


def _parse_start_time(scan: ElementTree.Element) -> float | None:
    """Parse the locale-dependent date. One with slashes, the year last, and no AM or PM is ambiguous: return None."""
    for pattern in ("%m/%d/%Y %I:%M:%S %p", "%d.%m.%Y %H:%M:%S", "%Y-%m-%d %H:%M:%S", "%Y/%m/%d %H:%M:%S"):
        with suppress(ValueError):
            return datetime.strptime(scan.get("date", ""), pattern).replace(tzinfo=UTC).timestamp()
    return None


def _find_wavelength(scan: ElementTree.Element) -> float | None:
    """Return the laser's wavelength in nm, or None if the scan lists several."""
    settings = scan.iterfind("PVStateShard/PVStateValue[@key='laserWavelength']/IndexedValue")
    wavelengths = {convert_wavelength(setting.get("value")) for setting in settings} - {None}
    return wavelengths.pop() if len(wavelengths) == 1 else None


def _parse_state(element: ElementTree.Element) -> dict[str, float]:
    """Return the scales and positions that `element` sets, under the keys of version 4. Z devices are summed."""
    state = {}
    for setting in element.iterfind("PVStateShard/*"):
        key = setting.get("key", "")
        if key.startswith(("micronsPerPixel", "positionCurrent")):
            for axis in list(setting) or [setting]:
                values = ",".join(device.attrib["value"] for device in axis.iter() if "value" in device.attrib)
                state[key if axis is setting else f"{key}_{axis.get('index')}"] = sum(map(float, values.split(",")))
    return state


def _build_cycle_image(frames: list[_FramePages], is_stack: bool, metadata: dict[str, Any]) -> LazyImage:
    """Check that the files of one cycle are complete, and return them as a z-stack or as a movie."""
    page_counts = Counter(path for frame in frames for path, _ in frame)
    if missing_path := next((path for path in page_counts if not path.is_file()), None):
        raise InputError(f"{missing_path.name} is missing from the Prairie View scan. Copy the whole directory again.")
    first_path, _ = frames[0][0]
    if len(set(map(len, frames))) > 1:
        raise InputError(f"The frames after {first_path.name} differ in their channels. Save one as a stack.")
    with translate_read_errors(first_path), tifffile.TiffFile(first_path) as file:
        first_page = file.pages.first
        height, width = first_page.shape
    is_uncompressed = first_page.compression == tifffile.COMPRESSION.NONE
    for path, page_count in page_counts.items():
        with translate_read_errors(path):
            if is_uncompressed and path.stat().st_size < page_count * first_page.nbytes:
                raise EOFError("the pixel data is truncated")

    def read_plane(frame: int, z: int, channel: int) -> Array:
        """Open the plane's TIFF for this read only, and check its shape."""
        path, page_index = frames[frame + z][channel]  # either frame or z is 0
        with translate_read_errors(path), tifffile.TiffFile(path) as file:
            page = file.pages[page_index]
            if page.shape != first_page.shape:
                raise ValueError(f"the page has shape {page.shape}, but its cycle has {first_page.shape}")
            return page.asarray(maxworkers=1)

    if is_stack:
        metadata = metadata | {"times": metadata.get("times", [])[:1]}
    sizes = {"Z" if is_stack else "T": len(frames), "C": len(frames[0]), "Y": height, "X": width}
    return build_from_planes(sizes, first_page.dtype, read_plane, files=tuple(page_counts), **metadata)
