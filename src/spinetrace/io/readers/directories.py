"""Resolves paths of files and directories to the images that they contain, and concatenates those in order of time."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from spinetrace.core.errors import InputError
from spinetrace.core.messages import Message, Option
from spinetrace.core.numerics.compiled import Array
from spinetrace.io.axes import StagePositionRequiredError
from spinetrace.io.readers import file_names, ome, prairie, thorimage
from spinetrace.io.readers.builders import select_position
from spinetrace.io.readers.concatenation import concatenate_images
from spinetrace.io.readers.corruption import translate_read_errors
from spinetrace.io.readers.files import READERS, read_file
from spinetrace.io.readers.lazy_image import LazyImage, ReadOptions
from spinetrace.io.readers.name_times import NameTimes, parse_name_times, parse_signed_numbers

_OUTPUT_NAMES = {"labels.tif", "labels.ome.tif", "heads.tif", "necks.tif", "overlay.png"}  # written by Spinetrace
_MAX_OPEN_FILES = 4
_NAME_TOLERANCE_SECONDS = 3600  # names give nominal times, and timestamps the true ones


def read_paths(paths: Sequence[Path], options: ReadOptions) -> LazyImage:
    """Read a series from one or more paths.

    Parameters
    ----------
    paths : sequence of Path
        Image files, metadata files or directories. Several paths are time points, and are sorted by their names.
    options : ReadOptions

    Raises
    ------
    InputError
        If a path does not exist, has no readable image, or is incompatible with the others.
    """
    for path in paths:
        if not (path.is_file() or path.is_dir()):
            raise InputError(f"{path} is not there. Give the path of an image file or a directory.")
    if len(paths) == 1:
        image = _read_path(paths[0], options)
    elif all(prairie.PLANE_NAME.fullmatch(path.name) for path in paths):
        image = prairie.read_planes(paths, options.axes)
    else:
        image = _read_file_set(paths, options, require_common_pattern=False)
    if options.position_index and not image.position_names:
        raise StagePositionRequiredError(paths[0].name, 1)
    return image


def _read_path(path: Path, options: ReadOptions) -> LazyImage:
    """Dispatch on the kind of file or directory at `path`."""
    directory = path.parent if path.name == thorimage.HEADER_NAME else path
    if directory.is_dir() and thorimage.is_acquisition(directory):
        return thorimage.read_directory(directory, options.position_index)
    suffix = path.suffix.lower()
    if suffix == ome.COMPANION_SUFFIX and path.is_file():
        with translate_read_errors(path):
            first_tiff = ome.find_first_tiff(path)
        return replace(read_file(first_tiff, options), position_index=options.position_index)
    if suffix == ".xml" and path.is_file():
        return prairie.read_xml(path, options.position_index)
    if not path.is_dir() or suffix == ".zarr" or any((path / name).exists() for name in (".zattrs", "zarr.json")):
        return read_file(path, options)
    return _read_directory(path, options)


def _read_directory(directory: Path, options: ReadOptions) -> LazyImage:
    """Read the first that `directory` has of: Prairie View scans, image files, and subdirectories or HDF5 files."""
    with translate_read_errors(directory):
        entries = [
            path
            for path in directory.iterdir()
            if not path.name.startswith(".") and path.name.lower() not in _OUTPUT_NAMES
        ]
        scan_paths = [path for path in entries if prairie.is_scan(path)]
    if len(scan_paths) == 1:
        return _read_path(scan_paths[0], options)
    if scan_paths:
        return _read_file_set(scan_paths, options, require_common_pattern=True)
    paths = [
        path for path in entries if path.suffix.lower() in READERS and not thorimage.PREVIEW_NAME.fullmatch(path.name)
    ]
    hdf5_paths = [path for path in paths if READERS[path.suffix.lower()] == "hdf5"]
    paths = [path for path in paths if path not in hdf5_paths]  # next to other images, HDF5 files hold other data
    if plane_paths := [path for path in paths if prairie.PLANE_NAME.fullmatch(path.name)]:
        return prairie.read_planes(plane_paths, options.axes)
    if not paths and options.default_axis == "T":  # a subdirectory for each time point
        subdirectories = [path for path in entries if path.is_dir() and not (path / "measurements.csv").exists()]
        if len(subdirectories) > len(hdf5_paths):
            paths = subdirectories
    paths = paths or hdf5_paths
    if not paths:
        raise InputError(f"{directory} holds no images. Give a directory of TIFF, PNG, JPEG or microscope files.")
    if len(paths) == 1 and not paths[0].is_dir():
        return _read_path(paths[0], options)
    return _read_file_set(paths, options, require_common_pattern=True)


def _read_file_set(paths: Sequence[Path], options: ReadOptions, require_common_pattern: bool) -> LazyImage:
    """Group `paths` by the stage position in their names, and read the requested group."""
    paths_by_position = file_names.group_by_position(paths)
    groups = list(paths_by_position.values())
    if len(groups) == 1:
        return _read_time_points(groups[0], options, require_common_pattern)

    def read_position(index: int) -> LazyImage:
        """Read the files of the stage position at `index`."""
        group = groups[index]
        group_options = replace(options, position_index=None)
        if len(group) == 1:
            image = _read_path(group[0], group_options)
        else:
            image = _read_time_points(group, group_options, require_common_pattern)
        if image.position_names and image.position_index is None:
            raise InputError(
                f"{group[0].name} is one of several positions, and holds several. Give it without the rest."
            )
        return image.remove_note("stage_position")

    directory_name = paths[0].absolute().parent.name
    return select_position(directory_name, list(paths_by_position), options.position_index, read_position)


def _read_time_points(paths: Sequence[Path], options: ReadOptions, require_common_pattern: bool) -> LazyImage:
    """Concatenate the files of one stage position, as time points or as the slices of one z-stack."""
    image_by_path = _open_images(paths, options)
    names = [path.name for path in image_by_path]
    images = list(image_by_path.values())
    if len(images) == 1:
        # One file of a multi-file series selects its own position, but all of the files together select none.
        if file_names.has_position_name(paths[0]):
            return images[0]
        return replace(images[0], position_index=options.position_index)
    if options.position_index is not None and len({len(image.position_names) for image in images}) > 1:
        raise InputError(
            f"{names[0]} and the other files differ in their number of stage positions. Export the one to track."
        )
    order, axis, name_times = _infer_order(names, options, require_common_pattern)
    images = [images[index] for index in order]
    names = [names[index] for index in order]
    series = concatenate_images(images, names)
    if name_times:
        series = _apply_name_times(series, images, names, name_times)
    elif series.get_frame_times() is None:
        series = _apply_common_interval(series, images)

    if axis is None and series.get_frame_times() is None and "order" not in series.notes:
        listed_names = names if len(names) < 7 else [*names[:3], "…", names[-1]]
        series = series.add_note("order", f"The files are taken in this order: {', '.join(listed_names)}.")
    if "Z" in (axis, options.default_axis) and "Z" not in series.axes and series.get_size("T") == len(images):
        series = series.add_note("axes", f"{names[0]} to {names[-1]} are taken as the slices of one z-stack.")
        return replace(series, axes=series.axes.replace("T", "Z"), times=None, start_time=series.get_first_frame_time())
    if series.get_size("T") > len(images) and "axes" not in series.notes:
        note = Message(
            t"The frames of the files are joined end to end. If they are slices, use {Option('axes', 'TZYX')}."
        )
        return series.add_note("axes", note)
    return series


def _open_images(paths: Sequence[Path], options: ReadOptions) -> dict[Path, LazyImage]:
    """Read the header of each file. An LRU cache limits the open files, and reopens one when its pixels are read."""

    @lru_cache(_MAX_OPEN_FILES)
    def open_image(path: Path) -> LazyImage:
        """Open `path`, whose unlabelled planes are slices by default."""
        image = _read_path(path, replace(options, axes=None, default_axis="Z"))
        return _match_series_axes(image, options.axes, path.name)

    def read_region(path: Path, key: tuple[Any, ...]) -> Array:
        """Read pixels, reopening `path` if the cache has evicted it."""
        return open_image(path).read_region(key)

    image_by_path: dict[Path, LazyImage] = {}
    included_files: set[Path] = set()  # one OME-TIFF can include the planes of many files
    for path in paths:
        if path.resolve() not in included_files:
            image_by_path[path] = replace(open_image(path), read_region=partial(read_region, path))
            included_files.update(file.resolve() for file in image_by_path[path].files)
    return image_by_path


def _infer_order(
    names: Sequence[str], options: ReadOptions, require_common_pattern: bool
) -> tuple[Array, str | None, NameTimes | None]:
    """Return the indices that sort `names`, the axis that they count (None if unclear), and the times in them."""
    if not options.is_legacy:
        if options.default_axis != "Z" and (name_times := parse_name_times(names)):
            return np.argsort(name_times.seconds), "T", name_times
        if signed_numbers := parse_signed_numbers(names):
            return np.argsort(signed_numbers), file_names.get_named_axis(names[0]), None
    if require_common_pattern and (outlier := file_names.find_outlier_name(names)):
        raise InputError(
            f"{outlier} is not named like the other images in its directory. Move it, or give the files to use."
        )
    return np.arange(len(names)), file_names.infer_numbered_axis(names), None


def _match_series_axes(image: LazyImage, axes: str | None, source_name: str) -> LazyImage:
    """Relabel the planes of one file as frames or slices, as the user's `axes` for the whole series require."""
    if axes and "T" in image.axes and "Z" not in image.axes and axes == "T" + image.axes.replace("T", "Z"):
        return image.relabel_axes(image.axes.replace("T", "Z"), source_name)
    if axes and "Z" in image.axes and "T" not in image.axes and sorted(axes) == sorted(image.axes.replace("Z", "T")):
        return image.relabel_axes(image.axes.replace("Z", "T"), source_name)
    return image


def _apply_name_times(
    series: LazyImage, images: Sequence[LazyImage], names: Sequence[str], name_times: NameTimes
) -> LazyImage:
    """Use the times in the names, unless the files have timestamps. `images` and `names` are in order of time."""
    offsets = np.sort(name_times.seconds)
    first_frames = np.cumsum([0, *(image.get_size("T") for image in images[:-1])])
    if (timestamps := series.get_frame_times()) is not None:
        if np.allclose(np.diff(timestamps[first_frames]), np.diff(offsets), rtol=0.75, atol=_NAME_TOLERANCE_SECONDS):
            return series
        note = Message(
            t"The timestamps in {names[0]} to {names[-1]} are used, but contradict the times in the names. "
            t"If they are the times of an export, give the true times with {Option('times')}."
        )
        return series.add_note("times", note)
    timed_images = [replace(image, start_time=offset) for image, offset in zip(images, offsets, strict=True)]
    timed_series = concatenate_images(timed_images, names)
    if (times := timed_series.get_frame_times()) is None:
        return series
    note = Message(
        t"The times are taken from the file names, {names[0]} to {names[-1]}. If they are wrong, use {Option('times')}."
    )
    notes = series.remove_note("order").add_note("times", note).notes
    start_time = images[0].get_first_frame_time() or (float(offsets[0]) if name_times.is_dated else None)
    return replace(timed_series, times=(times - times[0]).tolist(), start_time=start_time, notes=notes)


def _apply_common_interval(series: LazyImage, images: Sequence[LazyImage]) -> LazyImage:
    """Treat movies of equal interval and length, except for a shorter last one, as one continuous recording."""
    frame_counts = [image.get_size("T") for image in images]
    intervals = {image.interval for image in images}
    is_split = len(set(frame_counts[:-1])) == 1 and frame_counts[0] >= max(frame_counts[-1], 2)
    if not (is_split and len(intervals) == 1 and images[0].interval):
        return series
    note = Message(t"The times assume no pause between the files. If there are pauses, use {Option('times')}.")
    series = series.remove_note("order").add_note("times", note)
    return replace(series, times=None, start_time=images[0].get_first_frame_time(), interval=images[0].interval)
