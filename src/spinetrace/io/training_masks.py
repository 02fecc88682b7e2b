"""Reads training masks from files, directories and zips."""

import io
import zipfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import zip_longest
from pathlib import Path, PurePath, PurePosixPath
from typing import Any

import numpy as np
import PIL.Image
import tifffile
from roifile import ImagejRoi

from spinetrace.core.errors import InputError
from spinetrace.core.image.series import Series
from spinetrace.core.messages import Option
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.patch import Patch
from spinetrace.core.priors.masks import MAX_MASK_COUNT, CropOrigin, TrainingMask
from spinetrace.core.training.appearance import attach_images
from spinetrace.io.images import read_tiff_pixel_size
from spinetrace.io.rois import INFERRED_SUFFIX, ROI_NAME_PATTERN, get_roi_indices, rasterize_roi
from spinetrace.io.training_images import TrainingImages
from spinetrace.project.training_mask_extraction import (
    extract_label_masks,
    extract_masks_with_images,
    split_mask_sequences,
)

MASK_SUFFIXES = (".tif", ".tiff", ".png", ".roi", ".zip")
_MAX_FILE_BYTES = 2_000_000_000  # after decompression
SeriesOpener = Callable[[PurePath | None, float | None], Series | None]


def read_masks(
    sources: Sequence[Any],
    pixel_size: float | None,
    objects: str = "spine",
    images: TrainingImages | None = None,
    class_names: Sequence[str | None] = (),
) -> list[TrainingMask]:
    """Read training masks, and attach their images.

    Parameters
    ----------
    sources : Sequence[Any]
        Paths of files, directories or zips, and label arrays.
    pixel_size : float or None
        In µm. None takes it from each file.
    objects : str
        "spine", "generic" or "group".
    images : TrainingImages or None
        The images that the masks were drawn on.
    class_names : Sequence[str or None]
        Class of each source. Without one, a mask's class is its directory's name, if there are several directories.

    Raises
    ------
    InputError
        If a source is missing, unreadable or empty, if there are too many masks, or if none pairs with an image.
    """
    masks_with_directories: list[tuple[str | None, TrainingMask]] = []
    for index, (source, class_name) in enumerate(zip_longest(sources, class_names)):
        open_series = partial(images.open_series, index) if images else lambda *_: None
        previous_count = len(masks_with_directories)
        if not isinstance(source, Path):
            masks = _convert_labels(np.asarray(source), f"array {index}", pixel_size, objects, open_series(None, None))
            entries: Iterable[tuple[str | None, TrainingMask]] = [(None, mask) for mask in masks]
        elif source.exists():
            entries = _read_path_masks(source, pixel_size, objects, open_series)
        else:
            raise InputError(f"{source} is not there. Give files, directories or zips of masks.")
        for directory_name, mask in entries:
            masks_with_directories.append((None, mask.with_class(class_name)) if class_name else (directory_name, mask))
            if len(masks_with_directories) > MAX_MASK_COUNT:
                raise InputError(f"There are more masks than the limit of {MAX_MASK_COUNT}. Choose fewer.")
        if len(masks_with_directories) == previous_count and isinstance(source, Path):
            raise InputError(f"{source} holds no masks. Give TIFF or PNG label images, or ImageJ area ROIs.")
    if images and all(mask.windows is None for _, mask in masks_with_directories):
        raise InputError(
            f"None of the {len(masks_with_directories)} masks pairs with one of the {len(images.files)} images. "
            "Give each image the file name of its mask, or give two lists of files in the same order."
        )
    has_classes = len({name for name, _ in masks_with_directories} - {None}) > 1
    return [mask.with_class(name.lower()) if has_classes and name else mask for name, mask in masks_with_directories]


def find_mask_files(path: Path) -> list[Path]:
    """Return the visible files that have a mask's suffix, sorted.

    Parameters
    ----------
    path : Path
        A file, or a directory to search recursively.
    """
    return [
        file
        for file in (sorted(path.rglob("*")) if path.is_dir() else [path])
        if file.is_file() and _is_mask_file(file)
    ]


def _read_path_masks(
    path: Path, pixel_size: float | None, objects: str, open_series: SeriesOpener
) -> Iterator[tuple[str, TrainingMask]]:
    """Yield each mask under `path`, with the name of its directory."""
    for file in find_mask_files(path):
        file_name = PurePosixPath(file.absolute().as_posix())
        rois = []
        name = file_name
        try:
            for name, data in _read_entries(file):
                if name.suffix.lower() == ".roi":
                    rois.append((name, ImagejRoi.frombytes(data)))
                    continue
                labels, file_pixel_size = _decode_labels(name, data)
                masks = _convert_labels(
                    labels, name.name, pixel_size or file_pixel_size, objects, open_series(name, file_pixel_size)
                )
                yield from ((name.parent.name, mask) for mask in masks)
            if rois:
                yield from _convert_rois(rois, pixel_size, objects, open_series(file_name, None))
        except InputError:
            raise
        except Exception as error:  # a damaged file can raise anything from a decoder
            raise InputError(
                f"{name.name} cannot be read as a mask. It may be truncated; save it again or remove it."
            ) from error


def _convert_labels(
    labels: Array, name: str, pixel_size: float | None, objects: str, series: Series | None
) -> list[TrainingMask]:
    return (
        extract_masks_with_images(labels, name, series)
        if series
        else extract_label_masks(labels, name, pixel_size, objects)
    )


def _convert_rois(
    rois: Sequence[tuple[PurePosixPath, ImagejRoi]], pixel_size: float | None, objects: str, series: Series | None
) -> Iterator[tuple[str, TrainingMask]]:
    """Return each mask with its directory's name. ROIs that Spinetrace exported form one sequence per spine."""
    pixel_size = series.pixel_size if series else pixel_size
    tracks: defaultdict[PurePosixPath, dict[int, Patch]] = defaultdict(dict)
    masks_with_directories: list[tuple[str, TrainingMask]] = []
    for name, roi in rois:
        if not (patch := rasterize_roi(roi)):
            continue
        name_match = ROI_NAME_PATTERN.fullmatch(name.stem)
        if name_match and name_match[2]:
            tracks[name.with_name(f"spine{name_match[1]}")][int(name_match[2])] = patch
        elif not name.stem.endswith(INFERRED_SUFFIX):
            frame, z = get_roi_indices(roi, is_stack=bool(series and series.is_stack))
            origins = [CropOrigin(frame, patch.top, patch.left, z)]
            mask_pixel_size = _require_pixel_size(name, pixel_size, objects)
            masks_with_directories.append(
                (
                    name.parent.name,
                    TrainingMask(name.name, [patch.values], mask_pixel_size, None, objects, None, origins),
                )
            )
    for name, frames in tracks.items():
        masks_with_directories += [
            (name.parent.name, mask)
            for mask in split_mask_sequences(name.name, frames, _require_pixel_size(name, pixel_size, objects), objects)
        ]
    masks = [mask for _, mask in masks_with_directories]
    return zip(
        (name for name, _ in masks_with_directories), attach_images(masks, series) if series else masks, strict=True
    )


def _read_entries(file: Path) -> Iterator[tuple[PurePosixPath, bytes]]:
    """Yield the path and the bytes of a file, or of each mask file in a zip."""
    name = PurePosixPath(file.absolute().as_posix())
    if name.suffix.lower() != ".zip":
        _check_file_size(name, file.stat().st_size)
        yield name, file.read_bytes()
        return
    with zipfile.ZipFile(file) as archive:
        for member in sorted(archive.infolist(), key=lambda member: member.filename):
            member_path = name.parent / member.filename.lstrip("/")
            if _is_mask_file(member_path) and member_path.suffix.lower() != ".zip":
                _check_file_size(member_path, member.file_size)
                yield member_path, archive.read(member)


def _is_mask_file(name: PurePath) -> bool:
    return name.suffix.lower() in MASK_SUFFIXES and not name.name.startswith(".")


def _check_file_size(name: PurePosixPath, byte_count: int) -> None:
    if byte_count > _MAX_FILE_BYTES:
        raise InputError(f"{name.name} is over {_MAX_FILE_BYTES // 10**9} GB, too large for a mask file. Crop it.")


def _decode_labels(name: PurePosixPath, data: bytes) -> tuple[np.ndarray, float | None]:
    """Return YX or TYX labels, and the pixel size in µm if the file has one."""
    pixel_size = None
    if name.suffix.lower() == ".png":
        image = PIL.Image.open(io.BytesIO(data))
        labels = np.asarray(image.convert("RGB") if image.mode in ("LA", "RGBA") else image)
        is_colour = labels.ndim == 3
    else:
        with tifffile.TiffFile(io.BytesIO(data)) as file:
            if sum(tiff_series.keyframe.shape == file.series[0].keyframe.shape for tiff_series in file.series) > 1:
                raise InputError(f"{name.name} holds several series. Save each as a file, or all as one stack.")
            _check_file_size(name, file.series[0].nbytes)
            labels = file.asarray()
            pixel_size = read_tiff_pixel_size(file)
            is_colour = file.series[0].axes.endswith("S")
    if is_colour:  # each colour is a label
        colour_codes = labels[..., :3].astype(np.int64) @ [1 << 32, 1 << 16, 1]
        labels = np.unique(colour_codes, return_inverse=True)[1].reshape(colour_codes.shape)
    return labels, pixel_size


def _require_pixel_size(name: PurePosixPath, pixel_size: float | None, objects: str) -> float | None:
    """Return `pixel_size`, after checking that an ROI can serve as a mask of these `objects`."""
    if objects == "group":
        raise InputError(f"{name.name} is one ROI. A group needs label images, with a value for each object.")
    if pixel_size is None and objects == "spine":
        raise InputError(t"The pixel size of {name.name} is not known. Give it in µm, with {Option('pixel_size')}.")
    return pixel_size
