"""Extracts training masks from label images, polygons and checked segmentations."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import groupby
from typing import Any

import numpy as np
from scipy import ndimage
from skimage.draw import polygon2mask

from spinetrace.core.errors import InputError
from spinetrace.core.image.series import MAX_SIDE_PX, Series
from spinetrace.core.messages import Option
from spinetrace.core.models.spine.windows import locate_heads
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.patch import Patch
from spinetrace.core.priors.masks import CropOrigin, TrainingMask
from spinetrace.core.training.appearance import attach_images
from spinetrace.project.label_masks import crop_label_masks
from spinetrace.project.state import ProjectState

_MIN_COMPONENT_AREA_UM2 = 0.1  # smaller components of a spine's label are noise


def extract_label_masks(labels: Any, name: str, pixel_size: float | None, objects: str = "spine") -> list[TrainingMask]:
    """Extract one training mask for each object of a label image or sequence.

    Parameters
    ----------
    labels : Any
        An integer array, YX or TYX. Each value is an object, and in a single image so is each separate spine.
    name : str
        The source's name, for the masks and for error messages.
    pixel_size : float or None
        In µm. Required for spines.
    objects : str
        "spine", "generic", or "group", for which all values together form one mask.

    Returns
    -------
    list[TrainingMask]
        One for each object and each run of consecutive frames.

    Raises
    ------
    InputError
        If `labels` has another number of dimensions or invalid values, or spines have no `pixel_size`.
    """
    if len(labels.shape) not in (2, 3):
        raise InputError(f"{name} has shape {tuple(labels.shape)}. A mask is one image (YX), or a sequence (TYX).")
    if objects == "spine" and pixel_size is None:
        raise InputError(t"The pixel size of {name} is not known. Give it in µm, with {Option('pixel_size')}.")
    frames = [labels] if len(labels.shape) == 2 else labels
    tracks: defaultdict[tuple[int, int], dict[int, Patch]] = defaultdict(dict)
    for frame in range(len(frames)):
        label_image = _normalize_background(np.asarray(frames[frame]))
        if objects == "group":
            tracks[0, 0][frame] = Patch(0, 0, _crop_group(label_image))
            continue
        for value, mask in crop_label_masks(label_image).items():
            if objects == "spine" and pixel_size:
                components = _extract_spine_components(mask, pixel_size)
            else:
                components = [Patch(0, 0, crop) for crop in _extract_object_components(mask, label_image.shape)]
            for index, component in enumerate(components if len(frames) == 1 else components[:1]):
                tracks[value, index][frame] = component
    if objects == "group":  # only frames with all objects are examples of the group
        max_label_count = max(len(np.unique(crop.values)) for crop in tracks[0, 0].values())
        tracks[0, 0] = {
            frame: Patch(0, 0, _renumber_labels(crop.values))
            for frame, crop in tracks[0, 0].items()
            if len(np.unique(crop.values)) == max_label_count > 1
        }
    names = [name] if len(tracks) == 1 else [f"{name}, object {number + 1}" for number in range(len(tracks))]
    return [
        training_mask
        for track_name, key in zip(names, sorted(tracks), strict=True)
        for training_mask in split_mask_sequences(track_name, tracks[key], pixel_size, objects)
    ]


def rasterize_polygon_masks(
    shapes: Sequence[tuple[str, Array, int | None]], name: str, pixel_size: float | None, objects: str
) -> list[TrainingMask]:
    """Rasterize closed shapes to training masks. Lines, paths, and empty or oversized shapes are skipped.

    Parameters
    ----------
    shapes : Sequence[tuple[str, Array, int or None]]
        The napari shape type, the (n, 2) vertices in pixels, and the frame of each. An ellipse has the corners of its
        bounding box.
    name : str
        The source's name.
    pixel_size : float or None
        In µm, if known.
    objects : str
        The kind of object.

    Returns
    -------
    list[TrainingMask]
        One single-frame mask for each shape.
    """
    masks = []
    for number, (kind, points, frame) in enumerate(shapes, 1):
        if kind == "ellipse":
            angles = np.linspace(0, 2 * np.pi, 60)[:, None]
            points = (
                points.mean(0)
                + (np.cos(angles) * (points[1] - points[0]) + np.sin(angles) * (points[3] - points[0])) / 2
            )
        top, left = np.floor(points.min(0)).astype(int).tolist()
        points = points - (top, left)
        is_area = kind not in ("line", "path") and points.max() < MAX_SIDE_PX
        if is_area and (mask := Patch.from_mask(polygon2mask(tuple(points.max(0).astype(int) + 2), points))):
            origins = [CropOrigin(frame, top + mask.top, left + mask.left)]
            masks.append(
                TrainingMask(f"{name}, shape {number}", [mask.values], pixel_size, None, objects, origins=origins)
            )
    return masks


def extract_checked_masks(state: ProjectState, series: Series, objects: str) -> list[TrainingMask]:
    """Extract the segmentations that the user accepted or drew.

    Parameters
    ----------
    state : ProjectState
        The project's state. Excluded spines are skipped.
    series : Series
        The project's series.
    objects : str
        The kind of object. Masks of spines get their image windows.

    Returns
    -------
    list[TrainingMask]
        One for each spine and each run of consecutive frames.
    """
    tracks: defaultdict[int, dict[int, Patch]] = defaultdict(dict)
    for (spine, frame), segmentation in state.segmentations.items():
        if segmentation.is_anchor and segmentation.mask and spine not in state.exclusions:
            tracks[spine][frame] = segmentation.mask
    masks = []
    for spine in sorted(tracks):
        for mask in split_mask_sequences(f"spine {spine}", tracks[spine], series.pixel_size, objects):
            origins = [
                origin._replace(z=state.segmentations[spine, origin.frame or 0].position.optional_z_slices)
                for origin in mask.origins
            ]
            masks.append(replace(mask, spine=str(spine), origins=origins))
    if objects != "spine":
        return masks
    frames = {frame for track in tracks.values() for frame in track}
    heads = {frame: locate_heads(state.get_frame_segmentations(frame).values(), series.grid) for frame in frames}
    return attach_images(masks, series, heads)


def extract_masks_with_images(labels: Any, name: str, series: Series) -> list[TrainingMask]:
    """Extract the spines of a label array, with their image windows.

    Parameters
    ----------
    labels : Any
        An integer array of the shape of `series`. It may lack the Z axis, and the T axis if there is one frame.
    name : str
        The source's name, for the masks and for error messages.
    series : Series
        The images that `labels` was drawn on.

    Returns
    -------
    list[TrainingMask]
        As for `extract_label_masks`.

    Raises
    ------
    InputError
        If the shapes do not match.
    """
    shape = tuple(labels.shape)
    is_single_frame = len(series) == 1
    if series.is_stack and shape in (series.source_shape, series.source_shape[is_single_frame:]):
        labels = np.array(
            [np.max(labels[frame], axis=0) for frame in range(len(series))]
            if len(shape) == 4
            else [np.max(labels, axis=0)]
        )
    elif shape not in ((len(series), *series.plane_shape), series.source_shape[-2 if is_single_frame else 0 :]):
        raise InputError(
            f"{name} has shape {shape}, and its image has shape {series.source_shape}. "
            "Give the frames that it was drawn on, at the same size."
        )
    return attach_images(extract_label_masks(labels, name, series.pixel_size), series)


def split_mask_sequences(
    name: str, masks_by_frame: Mapping[int, Patch], pixel_size: float | None, objects: str = "spine"
) -> list[TrainingMask]:
    """Split the masks of one object into runs of consecutive frames.

    Parameters
    ----------
    name : str
        The name of each result.
    masks_by_frame : Mapping[int, Patch]
        Crops in pixels, by frame index.
    pixel_size : float or None
        In µm, if known.
    objects : str
        The kind of object.

    Returns
    -------
    list[TrainingMask]
        One for each run, in order of time.
    """
    masks = []
    for _, run in groupby(enumerate(sorted(masks_by_frame)), key=lambda pair: pair[1] - pair[0]):
        frames = [frame for _, frame in run]
        origins = [CropOrigin(frame, masks_by_frame[frame].top, masks_by_frame[frame].left) for frame in frames]
        crops = [masks_by_frame[frame].values for frame in frames]
        masks.append(TrainingMask(name, crops, pixel_size, None, objects, origins=origins))
    return masks


def _normalize_background(labels: Array) -> Array:
    """Return `labels` with 0 as background. Fiji also saves binary masks as black objects on white."""
    if (
        labels.dtype == np.uint8
        and len(np.unique(labels)) > 30
        and np.isin(labels, (0, 255)).mean() > 0.8
        and (labels == 255).any()
    ):
        labels = np.asarray(labels > 127, np.uint8)  # anti-aliased edges, from a drawing program
    border = np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])
    if border.all() and (labels == 0).mean() < 0.5 and ((labels == 0) | (labels == border[0])).all():
        return np.asarray(labels == 0, np.uint8)
    return labels.view(np.uint8) if labels.dtype == bool else labels


def _crop_group(label_image: Array) -> Array:
    """Crop `label_image` to its non-zero pixels, with a margin of one pixel."""
    box = Patch.from_mask(label_image > 0)
    return np.pad(box.crop_image(label_image), 1) if box else label_image[:1, :1]


def _renumber_labels(crop: Array) -> Array:
    """Replace the distinct values of `crop` with their ranks, from 0 for the background."""
    return np.asarray(np.searchsorted(np.unique(crop), crop), np.uint8)


def _extract_object_components(mask: Patch, shape: tuple[int, ...]) -> list[Array]:
    """Return one object with its adjacent fragments, or each large component if three or more have similar areas."""
    components = list(crop_label_masks(ndimage.label(mask.values, np.ones((3, 3)))[0]).values())
    components.sort(key=lambda component: -np.count_nonzero(component.values))

    def is_on_border(component: Patch) -> bool:
        corner = np.array([mask.top + component.top, mask.left + component.left])
        return bool(((corner + component.values.shape <= 2) | (corner >= np.subtract(shape, 2))).any())

    components = [component for component in components if not is_on_border(component)]
    large_crops = [
        component.values for component in components if 2 * component.values.sum() > components[0].values.sum()
    ]
    if len(large_crops) > 2 or not components:
        return large_crops
    neighbourhood = components[0].pad_values(max(components[0].values.shape) // 2)
    object_components = [
        component
        for component in components
        if component.overlaps_box(neighbourhood) and 50 * component.values.sum() > components[0].values.sum()
    ]
    return [reduce(Patch.merge_mask, object_components).values]


def _extract_spine_components(mask: Patch, pixel_size: float) -> list[Patch]:
    """Return the connected components of `mask`, largest first, without those that are small enough to be noise."""
    component_labels, _ = ndimage.label(mask.values, np.ones((3, 3)))
    components = [
        Patch(mask.top + component.top, mask.left + component.left, component.values)
        for component in crop_label_masks(component_labels).values()
    ]
    components.sort(key=lambda component: np.count_nonzero(component.values), reverse=True)
    min_area = max(_MIN_COMPONENT_AREA_UM2 / pixel_size**2, 0.05 * components[0].values.sum())
    return components[:1] + [component for component in components[1:] if component.values.sum() > min_area]
