"""Plain, ImageJ, OME, Micro-Manager, Zeiss LSM and BigTIFF files, read one page at a time."""

import math
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tifffile

from spinetrace.core.errors import InputError
from spinetrace.core.messages import Message, Option
from spinetrace.core.numerics.compiled import Array
from spinetrace.io.readers import ome, scanimage
from spinetrace.io.readers.builders import (
    build_from_plane_table,
    drop_unscanned_frames,
    make_line_scan_error,
    select_position,
)
from spinetrace.io.readers.concatenation import concatenate_images
from spinetrace.io.readers.corruption import dismiss_log_messages, raise_if_corrupt
from spinetrace.io.readers.lazy_image import MAX_PLANE_COUNT, LazyImage, ReadOptions
from spinetrace.io.readers.tiff_pages import build_from_pages, open_handle, raise_if_truncated
from spinetrace.io.readers.units import convert_to_seconds, convert_to_um, convert_voxel_size

_POSITION_AXES = "RPM"  # tifffile's letters for Micro-Manager's positions, and for LSM's positions and tiles
_LSM_FRAME_SCAN_TYPES = (0, 3, 6)  # xyz, xyt and xyzt
_UM_PER_RESOLUTION_UNIT = {2: 25400, 3: 1e4, 4: 1e3, 5: 1}  # inch, cm, mm and µm
_MAX_IMPLICIT_CHANNEL_COUNT = 8  # a stack of more "channels" is taken as frames or slices


class _PageSelection(NamedTuple):
    """The pages of a `tifffile.TiffPageSeries` that belong to one stage position."""

    series: Any
    page_indices: Array
    """Indices into `series`, with the shape of `axes` without the axes of a page."""

    @property
    def axes(self) -> str:
        """tifffile's letters for the axes of the series, without those that select a position."""
        return "".join(axis for axis in self.series.axes if axis not in _POSITION_AXES)


def open_file(path: Path) -> tifffile.TiffFile:
    """Open a TIFF.

    Parameters
    ----------
    path : Path
        If it refers to an existing companion file, the OME-XML is taken from that.
    """
    # tifffile's ScanImage mode derives the page count from the file size, which hides truncation.
    with ExitStack() as exit_stack:
        file = exit_stack.enter_context(tifffile.TiffFile(path, is_scanimage=False))
        companion = _find_companion(file, path)
        if companion and companion.is_file():
            return tifffile.TiffFile(path, is_scanimage=False, omexml=ome.read_companion(companion))
        exit_stack.pop_all()
    return file


def read_image(file: tifffile.TiffFile, path: Path, options: ReadOptions) -> LazyImage:
    """Read the layout and the calibration of a TIFF.

    Parameters
    ----------
    file : tifffile.TiffFile
        From `open_file`.
    path : Path
    options : ReadOptions

    Raises
    ------
    InputError
        If the file is a line scan or a single Prairie View plane, or has pages that its header does not describe.
    """
    image = _read_requested_position(file, path, options)
    companion = _find_companion(file, path)
    if companion and companion.is_file():
        return replace(image, files=(*(image.files or [path]), companion))
    if companion:
        note = f"{companion.name} has the axes and the calibration of {path.name}, and is missing. Copy it."
        return image.add_note("companion", note)
    return image


def read_calibration(file: tifffile.TiffFile, image_index: int = 0) -> dict[str, Any]:
    """Read the calibration from the OME-XML, the LSM header, or else the ImageJ header and the resolution tags.

    Parameters
    ----------
    file : tifffile.TiffFile
    image_index : int
        Which image of an OME-TIFF to describe. It is clipped to the last.

    Returns
    -------
    dict
        Fields of `LazyImage`, always with `pixel_size`, `z_step` and `interval`.
    """
    if elements := ome.parse_image_elements(file.ome_metadata):
        return ome.parse_calibration(elements[min(image_index, len(elements) - 1)])
    if lsm := file.lsm_metadata:
        return convert_voxel_size({axis: lsm.get(f"VoxelSize{axis}") for axis in "ZYX"}, "m") | {
            "times": list(lsm.get("TimeStamps", ())),
            "interval": convert_to_seconds(lsm.get("TimeIntervall")),
            "channel_names": tuple(lsm.get("ChannelColors", {}).get("ColorNames", ())),
        }
    page = file.pages.first
    imagej = file.imagej_metadata or {}
    x_unit_um = convert_to_um(1, imagej.get("unit")) or _UM_PER_RESOLUTION_UNIT.get(page.resolutionunit, 0)
    y_unit_um = convert_to_um(1, imagej.get("yunit")) or x_unit_um
    x, y = (
        convert_to_um(unit_um / pixels_per_unit) if pixels_per_unit else None
        for unit_um, pixels_per_unit in zip((x_unit_um, y_unit_um), page.resolution, strict=True)
    )
    z = convert_to_um(imagej.get("spacing"), imagej.get("zunit", imagej.get("unit")))
    interval = convert_to_seconds(imagej.get("finterval"), imagej.get("tunit", "s"))
    return convert_voxel_size({"Z": z, "Y": y, "X": x}) | {"interval": interval}


def _find_companion(file: tifffile.TiffFile, path: Path) -> Path | None:
    return None if file.is_mmstack else ome.find_companion(file.pages.first.description, path)


def _read_requested_position(file: tifffile.TiffFile, path: Path, options: ReadOptions) -> LazyImage:
    """Determine how the pages form stage positions, and read the one that `options` requests."""
    calibration = read_calibration(file)
    if scanimage.is_scanimage(file) and (image := scanimage.read_image(file, path, options, calibration["pixel_size"])):
        return image
    if file.lsm_metadata and file.lsm_metadata["ScanType"] not in _LSM_FRAME_SCAN_TYPES:
        raise make_line_scan_error(path.name)
    all_series = [series for series in file.series if not series.keyframe.is_reduced] or list(file.series)
    if _is_plain_page_sequence(file, all_series, options.axes):
        first_page = file.pages.first
        image = build_from_pages(file, file.pages, np.arange(len(file.pages)), first_page)
        return _interpret_header(replace(image, **calibration), "I" + first_page.axes, file, options)
    if file.is_ome and len(all_series) > 1 and "_Cycle" in path.name:
        raise InputError(f"{path.name} is one plane of a Prairie View scan. Give its directory.")
    positions = _group_by_position(file, all_series)

    def read_position(index: int) -> LazyImage:
        """Concatenate the series of the position at `index`."""
        images = [_read_selection(file, selection, index, options) for selection in positions[index]]
        if len(images) == 1:
            return images[0]
        image = concatenate_images(images, [f"series {number}" for number in range(len(images))])
        note = Message(
            t"The {len(images)} series of {path.name} are joined end to end. "
            t"If each is a z-stack, use {Option('axes', 'TZYX')}."
        )
        return replace(image.add_note("axes", note), interval=calibration["interval"])

    # A file of a multi-file series selects the position whose pages it contains.
    pages_by_position = [_list_pages(selections) for selections in positions] if len(positions) > 1 else []
    candidates = [
        index
        for index, pages in enumerate(pages_by_position)
        if any(page and page.parent.filehandle.path == file.filehandle.path for page in pages)
    ]
    if all(  # the others are thumbnails of the first
        len(pages_by_position[index]) == 1 and 4 * positions[index][0].series.size <= all_series[0].size
        for index in candidates[1:]
    ):
        candidates = candidates[:1]
    names = [selections[0].series.name if len(all_series) > 1 else "" for selections in positions]
    image = select_position(path.name, names, options.position_index, read_position, candidates)
    position_files = {Path(page.parent.filehandle.path) for pages in pages_by_position for page in pages if page}
    return replace(image, files=tuple({*image.files, *position_files}))


def _list_pages(selections: list[_PageSelection]) -> list[Any]:
    """Return the pages of one position, with None for one that is missing."""
    return [series[index] for series, page_indices in selections for index in page_indices.flat if index < len(series)]


def _is_plain_page_sequence(
    file: tifffile.TiffFile, all_series: list[tifffile.TiffPageSeries], axes: str | None
) -> bool:
    """Return whether the pages are frames without a common header, as when they are written one at a time."""
    shape = file.pages.first.shape
    described_count = sum(series.size // series.keyframe.size for series in file.series)
    has_extra_pages = not all_series[0].is_multifile and len(file.pages) > described_count
    if has_extra_pages and file.pages.get(described_count).shape == shape:
        raise_if_corrupt()
        if axes != "TYX":
            raise InputError(
                t"{file.filename} has {len(file.pages)} planes, but its header describes {described_count}, as if more "
                t"were appended. Save it again, or take each plane as a frame, with {Option('axes', 'TYX')}."
            )
        file.pages.useframes = file.pages.cache = False  # the extra pages were cached without their layout
        return True
    return (
        not file.is_ome
        and 1 < len(all_series) == len(file.series)
        and all(series.keyframe.shape == shape for series in all_series)
        and all(series.shape == shape or series.kind == "generic" for series in all_series)
        and len({series.dtype for series in all_series}) == 1
    )


def _group_by_position(
    file: tifffile.TiffFile, all_series: list[tifffile.TiffPageSeries]
) -> list[list[_PageSelection]]:
    """Return the pages of each position. Unnamed series of one page shape were appended, and are one position."""
    positions: dict[Any, list[_PageSelection]] = {}
    for series_index, series in enumerate(all_series):
        outer_shape = series.shape[: series.ndim - series.keyframe.ndim]
        if math.prod(outer_shape) > MAX_PLANE_COUNT:
            raise EOFError(f"the header declares more than {MAX_PLANE_COUNT} planes")
        position_axes = [index for index, axis in enumerate(series.axes[: len(outer_shape)]) if axis in _POSITION_AXES]
        page_indices = np.arange(math.prod(outer_shape)).reshape(outer_shape)
        page_indices = np.moveaxis(page_indices, position_axes, range(len(position_axes)))
        series_key = series_index if file.is_ome or series.name else series.keyframe.shape
        for index in np.ndindex(page_indices.shape[: len(position_axes)]):
            positions.setdefault((series_key, index), []).append(_PageSelection(series, page_indices[(*index, ...)]))
    return list(positions.values())


def _read_selection(
    file: tifffile.TiffFile, selection: _PageSelection, position_index: int, options: ReadOptions
) -> LazyImage:
    """Read one series at one position, without the time points that an interrupted scan lacks."""
    series, page_indices = selection
    axes = selection.axes
    calibration = read_calibration(file, position_index)
    if series.kind == "mmstack" and series.keyframe.ndim == 2:
        return _read_micro_manager(file, selection, calibration)
    is_ome_movie = series.kind == "ome" and "T" in axes and set(axes) <= set("TZCYX")
    if is_ome_movie and any(page is None for page in series):
        # The header was written before the scan. A truncated or absent file has logged other errors.
        dismiss_log_messages("OME series (is missing|contains index out of range)")
        raise_if_corrupt()
        return _read_existing_pages(file, selection, page_indices.shape[axes.index("T")], calibration)
    if len(options.axes or "") > len(axes) and len(file.series) > 1:  # appended z-stacks
        options = replace(options, default_axis="Z")
    image = replace(build_from_pages(file, series, page_indices, series.keyframe), **calibration)
    image = _interpret_header(image, axes, file, options)
    if is_ome_movie and 0 < len(calibration["times"]) < image.get_size("T") and not options.is_legacy:
        return drop_unscanned_frames(image, file.filename)
    return image


def _read_micro_manager(file: tifffile.TiffFile, selection: _PageSelection, calibration: dict[str, Any]) -> LazyImage:
    """Read a Micro-Manager stack. Its acquisition summary supplies the values that `calibration` lacks."""
    summary = (file.micromanager_metadata or {})["Summary"]
    defaults = convert_voxel_size({"Z": summary.get("z-step_um"), "X": summary.get("PixelSize_um")}) | {
        "interval": convert_to_seconds(summary.get("Interval_ms"), "ms"),
        "channel_names": tuple(summary.get("ChNames", ())),
    }
    calibration = defaults | {field: value for field, value in calibration.items() if value}
    return _read_existing_pages(file, selection, summary["Frames"], calibration)


def _read_existing_pages(
    file: tifffile.TiffFile, selection: _PageSelection, planned_frame_count: int, calibration: dict[str, Any]
) -> LazyImage:
    """Read a series that may lack pages, because its scan was interrupted."""
    series, page_indices = selection
    axes = selection.axes
    plane_table: dict[Any, Any] = {
        tuple(index[axes.index(axis)] if axis in axes else 0 for axis in "TZC"): page
        for index, page_index in np.ndenumerate(page_indices)
        if (page := series[page_index]) is not None
    }
    if not all(page.offset for page in plane_table.values()):
        raise EOFError("the pixel data is truncated")
    last_page_by_file = {Path(page.parent.filehandle.path): page for page in plane_table.values()}
    if series.kind == "ome":
        for page in last_page_by_file.values():
            raise_if_truncated(page)

    def read_page(page: Any) -> Any:
        """Read a page, which may be in another file of the series."""
        with open_handle(page.parent):
            return page.asarray(maxworkers=1)

    metadata = calibration | {"files": tuple(last_page_by_file)}
    return build_from_plane_table(
        file.filename, plane_table, read_page, series.keyframe.shape, series.dtype, planned_frame_count, **metadata
    )


def _interpret_header(image: LazyImage, header_axes: str, file: tifffile.TiffFile, options: ReadOptions) -> LazyImage:
    """Label the axes, apply ImageJ's implicit z step, and detect greyscale data that is saved as RGB."""
    image = _infer_axes(image, header_axes, file, options.default_axis)
    imagej = file.imagej_metadata or {}
    is_in_um = convert_to_um(1, imagej.get("zunit", imagej.get("unit"))) == 1
    if is_in_um and "spacing" not in imagej and not image.z_step and imagej.get("images", 1) > image.get_size("C"):
        note = Message(
            t"{file.filename} has no z step, which to ImageJ means 1 µm. "
            t"If that is wrong, give it with {Option('z_step')}."
        )
        image = replace(image.add_note("z_step", note), z_step=1.0)
    if header_axes.endswith("S") and image.shape[-1] >= 3 and image.axes.count("C") == 1:
        image.validate_size(file.filename)
        return _detect_greyscale(image, keep_channel_axis=len(options.axes or "") == len(image.shape))
    return image


def _infer_axes(image: LazyImage, header_axes: str, file: tifffile.TiffFile, default_axis: str) -> LazyImage:
    """Map tifffile's axis letters to TZCYX. If that is not possible, `image` keeps its ambiguous axes."""
    plane_count = image.shape[0]
    notes: dict[str, str] = {}
    axes = header_axes.replace("S", "C")
    is_header_reliable = file.is_ome or file.is_lsm
    is_channel_stack = header_axes[0] == "C" and plane_count <= _MAX_IMPLICIT_CHANNEL_COUNT
    if header_axes[1:] == "YX" and header_axes[0] != "T" and not is_channel_stack:
        # ImageJ labels the planes of any plain stack as slices. A frame interval, or no z step, indicates a movie.
        has_z_step = image.z_step or "spacing" in (file.imagej_metadata or {})
        is_z_stack = header_axes[0] == "Z" and has_z_step and (is_header_reliable or not image.interval)
        axes = ("Z" if is_z_stack else default_axis) + "YX"
        if axes != header_axes or (default_axis == "T" and not is_header_reliable):
            meaning, alternative = ("slices of one z-stack", "TYX") if axes == "ZYX" else ("time points", "ZYX")
            notes["axes"] = Message(
                t"The {plane_count} planes of {file.filename} are taken as {meaning}, which its header leaves open: "
                t"if they are not, use {Option('axes', alternative)}."
            )
    elif axes[1:] == "YXC" and axes[0] in "QI":  # tifffile's letters for an unknown axis and a page sequence
        axes = default_axis + "YXC"
        notes["axes"] = f"{file.filename} does not name its axes, which are taken as {axes}."
    if len(set(axes)) != len(axes) or not set(axes) <= set("TZCYX") or "YX" not in axes:
        return image
    return replace(image, axes=axes, notes=notes, axes_ambiguity=None)


def _detect_greyscale(image: LazyImage, keep_channel_axis: bool) -> LazyImage:
    """Mark an RGB image as greyscale if its components are equal in the first, middle and last frames."""
    last_frame = image.get_size("T") - 1
    frames = {0, last_frame // 2, last_frame}
    z = image.get_size("Z") // 2
    components = np.array([[image.read_plane(frame, z, channel) for frame in frames] for channel in range(3)])
    if not components.any() or (components != components[0]).any():
        return image
    if keep_channel_axis:
        return replace(image, is_greyscale=True)
    return replace(
        image,
        axes=image.axes[:-1],
        shape=image.shape[:-1],
        read_region=lambda key: image.read_region((*key, 0)),
        is_greyscale=True,
    )
