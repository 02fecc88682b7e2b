"""ScanImage TIFFs. From the fastest index to the slowest, pages are: channel, repeat, slice or flyback, volume."""

import bisect
import itertools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tifffile

from spinetrace.core.errors import InputError
from spinetrace.core.messages import Message, Option
from spinetrace.core.numerics.compiled import Array
from spinetrace.io.readers.builders import build_from_planes, make_line_scan_error
from spinetrace.io.readers.lazy_image import LazyImage, ReadOptions
from spinetrace.io.readers.scanimage_header import Header, VolumeLayout
from spinetrace.io.readers.tiff_pages import open_handle, raise_if_truncated
from spinetrace.io.readers.units import convert_to_seconds, convert_to_um

_FILE_NAME = re.compile(r"(?P<acquisition>.*_\d{5})_(?P<number>\d{5})(?P<suffix>\.tiff?)")
_DEFAULT_OBJECTIVE_RESOLUTION = 15  # µm per degree in an uncalibrated installation


class _PageSequence:
    """The pages of all files of one acquisition, under one index."""

    def __init__(self, files: list[tifffile.TiffFile]) -> None:
        self.files = files
        self._first_indices = [0, *itertools.accumulate(len(file.pages) for file in files)]

    def __len__(self) -> int:
        return self._first_indices[-1]

    def read_header(self, index: int) -> Header:
        """Read the settings of the page at `index`."""
        return self._apply_to_page(index, Header)

    def read_pixels(self, index: int) -> Array:
        """Read the (height, width) pixels of the page at `index`."""
        return np.asarray(self._apply_to_page(index, lambda page: page.asarray(maxworkers=1)))

    def _apply_to_page[Result](self, index: int, function: Callable[[Any], Result]) -> Result:
        file_index = bisect.bisect(self._first_indices, index) - 1
        file = self.files[file_index]
        with open_handle(file):
            return function(file.pages[index - self._first_indices[file_index]])


def is_scanimage(file: tifffile.TiffFile) -> bool:
    """Return whether ScanImage wrote `file`. An ImageJ or OME copy that retains its header does not count."""
    page = file.pages.first
    return not (file.is_imagej or file.is_ome) and (page.is_scanimage or "scanimage.SI" in page.description)


def read_image(
    file: tifffile.TiffFile, path: Path, options: ReadOptions, tag_pixel_size: tuple[float, float] | None
) -> LazyImage | None:
    """Read an acquisition. Repeats of a slice are averaged, and flyback frames are skipped.

    Parameters
    ----------
    file : tifffile.TiffFile
    path : Path
        If volumes are split across files, the acquisition's other files in the same directory are read too.
    options : ReadOptions
    tag_pixel_size : tuple of float or None
        From the TIFF resolution tags, in µm. It applies if the header has no field of view.

    Returns
    -------
    LazyImage or None
        None if `options.axes` is TYX and the header has several pages per time point, so that the file is to be
        read as a plain TIFF.

    Raises
    ------
    InputError
        If the file is a line scan, has no complete time point, or has frame numbers that contradict its layout.
    """
    name = path.name
    first_page = file.pages.first
    raise_if_truncated(file.pages[-1])
    header = Header(first_page)
    if header.get_number("acq.linescan"):
        raise make_line_scan_error(name)
    layout = header.parse_layout()
    if options.axes == "TYX" and layout.page_count != 1:
        return None
    if min(layout.slice_count, layout.repeat_count, layout.flyback_count + 1, layout.average_count) < 1:
        raise EOFError(f"the header has an invalid count: {layout}")
    pages, stride = _locate_volumes(file, path, header, layout)
    frame_count = (len(pages) + stride - layout.page_count) // stride  # the last flyback may be absent
    if frame_count < 1:
        raise InputError(
            f"{name} has {len(pages)} planes, but its ScanImage header needs {layout.page_count} for one time point. "
            "Copy it again, or leave it out if the scan was stopped."
        )

    notes = {}
    if (extra_count := len(pages) - frame_count * stride) > 0:
        notes["end"] = f"The last {extra_count} planes of {name} do not fill a time point, and are left out."
    if layout.repeat_count > 1:
        notes["repeats"] = f"The {layout.repeat_count} frames of each slice of {name} are averaged."
    z_step, slice_order = header.parse_z_spacing(layout.slice_count)
    if z_step is None:
        notes["depths"] = Message(
            t"The slices of {name} are not evenly spaced. Give their mean distance, with {Option('z_step')}."
        )
    pixel_size = header.parse_pixel_size(first_page.shape) or tag_pixel_size
    if header.get_number("hRoiManager.mroiEnable"):
        pixel_size = None
        notes["regions"] = f"{name} may hold several scan regions, one under the other."
    elif pixel_size and header.get_number("objectiveResolution") == _DEFAULT_OBJECTIVE_RESOLUTION:
        notes["pixel_size"] = f"The pixel size of {name} rests on ScanImage's default objective, so check it."

    channel_count = len(layout.channels)

    def read_repeats(frame: int, z: int, channel: int) -> list[Array]:
        """Read the repeats of a slice. `z` is in order of depth unless `options.is_legacy`."""
        slice_index = z if options.is_legacy else slice_order[z]
        first_index = frame * stride + slice_index * layout.repeat_count * channel_count + channel
        return [pages.read_pixels(first_index + repeat * channel_count) for repeat in range(layout.repeat_count)]

    def read_plane(frame: int, z: int, channel: int) -> Array:
        """Read the mean of the repeats of a slice."""
        repeats = read_repeats(frame, z, channel)
        return repeats[0] if len(repeats) == 1 else np.asarray(np.mean(repeats, axis=0), np.float32)

    scan_rate = header.get_number("acq.frameRate", "hRoiManager.scanFrameRate", "scanFrameRate")
    is_continuous = layout.slice_count == 1 or layout.is_fast_z
    interval = convert_to_seconds(layout.scan_count / scan_rate) if scan_rate and is_continuous else None
    start_time = pages.read_header(0).get_timestamp()

    def read_time(frame: int) -> float:
        """Return the seconds from the first time point to `frame`."""
        return pages.read_header(frame * stride).get_timestamp() - start_time

    height, width = first_page.shape[:2]
    return build_from_planes(
        {"T": frame_count, "Z": layout.slice_count, "C": channel_count, "Y": height, "X": width},
        first_page.dtype if layout.repeat_count == 1 else np.float32,
        read_plane,
        pixel_size=pixel_size,
        z_step=convert_to_um(z_step),
        times=_read_frame_times(read_time, frame_count, interval),
        interval=interval,
        start_time=start_time or None,
        channel_names=tuple(f"Channel {number}" for number in layout.channels),
        notes=notes,
        read_repeats=read_repeats if layout.repeat_count > 1 else None,
        files=tuple(Path(page_file.filehandle.path) for page_file in pages.files),
    )


def _locate_volumes(
    file: tifffile.TiffFile, path: Path, header: Header, layout: VolumeLayout
) -> tuple[_PageSequence, int]:
    """Return the pages of the acquisition, and the stride in pages between time points."""
    # Flyback frames are saved averaged, singly or not at all. The frame numbers show which.
    flyback_counts = math.ceil(layout.flyback_count / layout.average_count), layout.flyback_count, 0
    strides = [layout.page_count + count * len(layout.channels) for count in flyback_counts]
    may_be_split = header.get_number("hScan2D.logFramesPerFile")
    pages = _PageSequence(_find_acquisition_files(file, path, strides[0]) if may_be_split else [file])
    for stride in strides:
        if _is_stride_consistent(pages, layout, stride):
            return pages, stride
    raise InputError(
        f"The frame numbers of {path.name} do not fit its volumes, so frames were dropped or averaged across slices. "
        "Save the whole volumes as one stack."
    )


def _find_acquisition_files(file: tifffile.TiffFile, path: Path, stride: int) -> list[tifffile.TiffFile]:
    """Return all files of the acquisition if its volumes are split across them, and otherwise only `file`."""
    name_match = _FILE_NAME.fullmatch(path.name)
    if not name_match:
        return [file]
    acquisition = name_match["acquisition"]
    matches = (_FILE_NAME.fullmatch(sibling.name) for sibling in path.parent.iterdir())
    file_count = max(int(match["number"]) for match in matches if match and match["acquisition"] == acquisition)
    files: list[tifffile.TiffFile] = []
    for number in range(1, file_count + 1):
        next_path = path.with_name(f"{acquisition}_{number:05d}{name_match['suffix']}")
        may_be_unsplit = number <= 2 and all(len(previous.pages) % stride == 0 for previous in files)
        if not next_path.is_file():
            if may_be_unsplit and _is_volume_aligned(file):
                return [file]
            raise InputError(
                f"The volumes of {path.name} are split across files, and {next_path.name} is missing. Copy it."
            )
        with tifffile.TiffFile(next_path, is_scanimage=False) as next_file:
            if files and may_be_unsplit and _is_volume_aligned(next_file):
                return [file]
            raise_if_truncated(next_file.pages[len(next_file.pages) - 1])
        files.append(next_file)
    return files


def _is_volume_aligned(file: tifffile.TiffFile) -> bool:
    """Return whether the first page of `file` is the first of a volume."""
    header = Header(file.pages.first)
    layout = header.parse_layout()
    return max(header.get_scan_number() - 1, 0) % layout.scan_count < layout.average_count


def _is_stride_consistent(pages: _PageSequence, layout: VolumeLayout, stride: int) -> bool:
    """Return whether the scan counter advances by whole volumes every `stride` pages, or cannot be checked."""

    def count_scans_before(index: int) -> float:
        """Return the advance of the scan counter from the first page to the page at `index`."""
        return pages.read_header(index).get_scan_number() - pages.read_header(0).get_scan_number()

    if not layout.is_fast_z or len(pages) <= stride or count_scans_before(len(layout.channels)) != layout.average_count:
        return True
    last_volume_index = (len(pages) - 1) // stride * stride
    return all(count_scans_before(index) % layout.scan_count == 0 for index in (stride, last_volume_index))


def _read_frame_times(read_time: Callable[[int], float], frame_count: int, interval: float | None) -> list[float]:
    """Return each frame's seconds. Headers are slow to read, so times are interpolated if the last fits `interval`."""
    last_time = read_time(frame_count - 1)
    if interval and (not last_time or abs(last_time - (frame_count - 1) * interval) < interval / 2):
        return list(np.linspace(0, last_time or (frame_count - 1) * interval, frame_count))
    times = np.array([read_time(frame) for frame in range(frame_count)])
    frames_since_trigger = np.arange(frame_count) - np.searchsorted(times, times)
    return list(times + frames_since_trigger * (interval or 0))
