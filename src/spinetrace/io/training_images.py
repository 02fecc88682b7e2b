"""Pairs training masks with the images that they were drawn on."""

import re
from collections.abc import Sequence
from os import PathLike
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from spinetrace.core.errors import InputError
from spinetrace.core.image.series import Series
from spinetrace.core.messages import Option
from spinetrace.io.images import ImageSource, OpenedImage, open_array, open_image
from spinetrace.io.readers.files import READERS

_ROLE_WORDS = re.compile(r"masks?|labels?|roi_?set|rois?|seg(mentation)?|truth|gt|outlines?|images?|img|raw|ome")


class TrainingImages:
    """The `images` of `train`, paired with the masks by file name, or else by order.

    Parameters
    ----------
    images : Any
        One or several files, directories or arrays.
    mask_sources : Sequence[Any]
        The masks' paths and arrays, in the order given.
    pixel_size : float or None
        In µm. It overrides the images' headers.

    Raises
    ------
    InputError
        If a path is missing or is also a mask, or if arrays cannot be paired by order.
    """

    def __init__(self, images: Any, mask_sources: Sequence[Any], pixel_size: float | None) -> None:
        is_single = isinstance(images, str | PathLike) or hasattr(images, "shape")
        self._sources = [
            Path(image) if isinstance(image, str | PathLike) else image for image in ([images] if is_single else images)
        ]
        self._pixel_size = pixel_size
        self.files = [file for source in self._sources if isinstance(source, Path) for file in _list_images(source)]
        mask_files = {
            file.resolve() for source in mask_sources if isinstance(source, Path) for file in _list_images(source)
        }
        if duplicate_files := mask_files.intersection(file.resolve() for file in self.files):
            raise InputError(
                f"{min(duplicate_files)} is given as both a mask and an image. Keep them in separate directories."
            )
        self._files_by_key: dict[str, list[Path]] = {}
        for file in self.files:
            self._files_by_key.setdefault(_compute_pairing_key(file), []).append(file)
        has_directories = any(
            isinstance(source, Path) and _is_collection(source) for source in (*self._sources, *mask_sources)
        )
        mask_keys = [_compute_pairing_key(source) if isinstance(source, Path) else None for source in mask_sources]
        are_names_paired = len(set(mask_keys)) == len(mask_keys) and set(mask_keys) == self._files_by_key.keys()
        self._is_ordered = len(self._sources) == len(mask_sources) and not (has_directories or are_names_paired)
        if not self._is_ordered and any(not isinstance(source, Path) for source in (*self._sources, *mask_sources)):
            raise InputError(
                f"There are {len(mask_sources)} masks and {len(self._sources)} images. "
                "Arrays pair by their order, so give one image file or array for each mask."
            )
        self._cached_series: tuple[Any, Series] | None = None

    def open_series(self, source_index: int, name: PurePath | None, mask_pixel_size: float | None) -> Series | None:
        """Return the image of a mask, or None if it has none. The last image is cached.

        Parameters
        ----------
        source_index : int
            Index of the mask's source in `mask_sources`.
        name : PurePath or None
            Path of its label image or ROI file. None for an array.
        mask_pixel_size : float or None
            In µm. Used if neither the option nor the image gives a pixel size.
        """
        source = self._sources[source_index] if self._is_ordered else self._find_file(name) if name else None
        if source is None:
            return None
        if self._cached_series is None or self._cached_series[0] is not source:
            is_file = isinstance(source, Path)
            image = open_image(ImageSource(source)) if is_file else open_array(np.asarray(source))
            self._cached_series = (
                source,
                self._calibrate_image(image, source.name if is_file else "an image array", mask_pixel_size),
            )
        return self._cached_series[1]

    def _calibrate_image(self, image: OpenedImage, name: str, mask_pixel_size: float | None) -> Series:
        pixel_size = self._pixel_size or image.pixel_size or mask_pixel_size
        if pixel_size is None:
            raise InputError(t"The pixel size of {name} is not known. Give it in µm, with {Option('pixel_size')}.")
        return Series(image.frames, pixel_size, z_step=image.z_step)

    def _find_file(self, name: PurePath) -> Path | None:
        """Return the image with the mask's pairing key whose path shares the most directories with it."""
        candidates = self._files_by_key.get(_compute_pairing_key(name), [])
        shared_counts = [len(set(file.absolute().parent.parts) & set(name.parent.parts)) for file in candidates]
        best_matches = [
            file for file, count in zip(candidates, shared_counts, strict=True) if count == max(shared_counts)
        ]
        if len(best_matches) > 1:
            raise InputError(
                f"{name.name} pairs with both {best_matches[0]} and {best_matches[1]}. Rename or remove one."
            )
        return best_matches[0] if best_matches else None


def _is_collection(path: Path) -> bool:
    """Return whether `path` is a directory of images, rather than one image such as a Zarr store."""
    return path.is_dir() and path.suffix.lower() not in READERS


def _list_images(path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path} does not exist. Give files, or a directory of them.")
    if not _is_collection(path):
        return [path]
    return [file for file in sorted(path.rglob("[!.]*")) if file.suffix.lower() in READERS]


def _compute_pairing_key(path: PurePath) -> str:
    """Return a name that `Cell_01.tif` and `cell-01_mask.png` share."""
    words = re.findall(r"[^\W\d_]+|\d+", path.stem.casefold())
    return " ".join(word for word in words if not _ROLE_WORDS.fullmatch(word))
