"""Converts between masks and ImageJ ROIs."""

import itertools
import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from roifile import ROI_OPTIONS, ROI_SUBTYPE, ROI_TYPE, ImagejRoi
from scipy.interpolate import BPoly, CubicSpline
from skimage.draw import polygon
from skimage.measure import find_contours

from spinetrace.analysis.results import Result
from spinetrace.core.image.series import MAX_SIDE_PX, Series
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.patch import Patch
from spinetrace.plotting.overlays import get_spine_colour

ROI_NAME_PATTERN = re.compile(r"spine[ _]?(\d+)(?:-frame(\d+))?", re.IGNORECASE)
INFERRED_SUFFIX = "-inferred"
_AREA_TYPES = {ROI_TYPE.POLYGON, ROI_TYPE.FREEHAND, ROI_TYPE.TRACED, ROI_TYPE.RECT, ROI_TYPE.OVAL}
_CURVE_POINT_COUNT = 400  # approximates a spine-sized curve to within 0.001 pixels
_POINT_COUNTS_BY_SEGMENT_TYPE = (1, 1, 2, 3, 0)  # of a Java path: move, line, quadratic, cubic and close


def write_rois(result: Result, path: Path) -> None:
    """Write one polygon per spine and frame, for ImageJ's ROI Manager.

    Parameters
    ----------
    result : Result
        The name of a segmentation whose state is not "present" gets `INFERRED_SUFFIX`.
    path : Path
        The zip file. Overwritten unconditionally.
    """
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for (spine, frame), segmentation in sorted(result.state.segmentations.items()):
            if segmentation.mask:
                name = f"spine{spine:03d}-frame{frame:04d}" + INFERRED_SUFFIX * (segmentation.state != "present")
                correction = result.series.corrector.get_correction(frame)
                roi = _trace_mask(
                    correction.map_mask(segmentation.mask, segmentation.position.optional_z_slices, to_source=True),
                    name=name,
                    **_build_position_options(frame, segmentation.position.optional_z_slices, result.series),
                )
                roi.stroke_color = bytes([255, *(round(255 * component) for component in get_spine_colour(spine))])
                archive.writestr(f"{name}.roi", roi.tobytes())


def rasterize_roi(roi: ImagejRoi) -> Patch | None:
    """Return the mask of the pixels whose centres lie in an ROI, by the even-odd rule.

    Parameters
    ----------
    roi : ImagejRoi
        None is returned for lines, points, text, and areas that are empty or wider than `MAX_SIDE_PX`.
    """
    if roi.roitype not in _AREA_TYPES or roi.text or roi.subtype == ROI_SUBTYPE.IMAGE:
        return None
    # ImageJ's points are (x, y).
    contours = [np.asarray(contour, float)[:, ::-1] for contour in _compute_polygons(roi) if len(contour) > 2]
    if not contours:
        return None
    corner = np.floor(np.vstack(contours).min(0)).astype(int)
    shape = np.ceil(np.vstack(contours).max(0)).astype(int) - corner + 1
    if shape.max() > MAX_SIDE_PX:
        return None
    mask = np.zeros(shape, bool)
    for contour in contours:
        # ImageJ counts from a pixel's corner. A centre on the line is inside on the right, and outside on the left.
        mask[polygon(*(contour - corner - (0.5 - 1e-9, 0.5 - 1e-6)).T, shape)] ^= True
    return Patch.from_mask(mask, *corner.tolist())


def get_roi_indices(roi: ImagejRoi, *, is_stack: bool) -> tuple[int | None, int | None]:
    """Return the frame and slice indices of `roi`, each None if unspecified. Only a z-stack (`is_stack`) has slices."""
    plane = roi.z_position or roi.position  # ImageJ calls the frames of a plain stack slices
    frame, z = (roi.t_position, plane) if is_stack else (roi.t_position or plane, 0)
    return frame - 1 if frame else None, z - 1 if z else None


def _compute_polygons(roi: ImagejRoi) -> list[Array]:
    """Return closed polygons, each (point_count, 2) x and y, with curves approximated by line segments."""
    if roi.multi_coordinates is not None:
        return ImagejRoi.path2coords(_flatten_path(roi.multi_coordinates.tolist()))
    if roi.roitype == ROI_TYPE.OVAL or (roi.roitype == ROI_TYPE.RECT and roi.rounded_rect_arc_size):
        size = np.array([roi.right - roi.left, roi.bottom - roi.top])
        radii = (size if roi.roitype == ROI_TYPE.OVAL else np.minimum(size, roi.rounded_rect_arc_size)) / 2
        angles = (np.arange(_CURVE_POINT_COUNT) + 0.5) * 2 * np.pi / _CURVE_POINT_COUNT
        circle = np.c_[np.cos(angles), np.sin(angles)]
        return [(roi.left, roi.top) + size / 2 + np.sign(circle) * (size / 2 - radii) + circle * radii]
    points = np.asarray(roi.coordinates(), float)
    if roi.options & ROI_OPTIONS.SPLINE_FIT and len(points) > 2:
        # The file has only the nodes. ImageJ parameterizes them by the square root of the chord length.
        nodes = np.vstack([points, points[:1]])
        knots = np.r_[0, np.cumsum(np.maximum(np.hypot(*np.diff(nodes, axis=0).T) ** 0.5, 1e-3))]
        return [CubicSpline(knots, nodes, bc_type="periodic")(np.linspace(0, knots[-1], _CURVE_POINT_COUNT))]
    return [points]


def _flatten_path(path: list[float]) -> Array:
    """Replace the Bézier curves of a composite ROI's path, which roifile cannot read, by line segments."""
    flattened_path = []
    current_point = [0.0, 0.0]
    numbers = iter(path)
    for segment_type in numbers:
        control_points = list(itertools.islice(numbers, 2 * _POINT_COUNTS_BY_SEGMENT_TYPE[int(segment_type)]))
        if len(control_points) > 2:
            curve = BPoly(np.reshape(current_point + control_points, (-1, 1, 2)), [0, 1])(
                np.linspace(0, 1, _CURVE_POINT_COUNT // 4)
            )
            flattened_path += np.insert(curve, 0, 1, axis=1).ravel().tolist()
        else:
            flattened_path += [segment_type, *control_points]
        current_point = control_points[-2:] or current_point
    return np.array(flattened_path, np.float32)


def _build_position_options(frame: int, z: float | None, series: Series) -> dict[str, int]:
    """Return roifile's position keywords. ImageJ ignores a plain stack's `position` if T or Z is set."""
    z_options = {} if z is None else {"z": max(round(z), 0)}
    if series.other_channels or (series.is_stack and len(series) > 1):
        return {"t": frame, **z_options}
    return {"position": z_options.get("z", frame)}


def _trace_mask(mask: Patch, **roi_options: Any) -> ImagejRoi:
    """Return a polygon along the pixel edges. Zero-width cuts join holes and islands to the outer contour."""
    contours = []
    for contour in find_contours(mask.pad_values(1).values, 0.5, fully_connected="high"):
        # Each point is the middle of an edge. The corner between two of them keeps the half-integer part of each.
        midpoints, next_midpoints = contour[:-1], contour[1:]
        corners = np.where(midpoints % 1 != 0, midpoints, next_midpoints)
        corners = np.where((midpoints % 1 == 0) & (next_midpoints % 1 == 0), (midpoints + next_midpoints) / 2, corners)
        contours.append(np.round(corners + np.array([mask.top - 0.5, mask.left - 0.5])).astype(np.int32))
    vertices = (
        np.concatenate([np.vstack([contour, contour[:1], contours[0][:1]]) for contour in contours])
        if len(contours) > 1
        else contours[0]
    )
    roi = ImagejRoi.frompoints(vertices[:, ::-1], **roi_options)
    roi.roitype = ROI_TYPE.POLYGON
    roi.options = ROI_OPTIONS(0)
    roi.top, roi.left, roi.bottom, roi.right = mask.top, mask.left, mask.bottom, mask.right
    return roi
