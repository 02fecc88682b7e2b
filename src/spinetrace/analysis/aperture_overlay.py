"""The contours of a spine's photometry aperture and its reference segment, for display over the image."""

from typing import NamedTuple

import numpy as np
from skimage.measure import find_contours

from spinetrace.core.numerics.compiled import Array
from spinetrace.project.object_kinds import SPINE_KIND
from spinetrace.project.project import Project

_WEIGHT_LEVELS = 0.6, 0.135  # of the highest weight: at 1σ and 2σ of a Gaussian


class ApertureOverlay(NamedTuple):
    """Polylines that show which pixels a spine's volume is measured from.

    Attributes
    ----------
    weight_contours_px : list of ndarray, each (n, 2)
        Contours of the aperture weights, as (y, x) in image pixels. The background is summed with the same weights.
    reference_line_px : ndarray, (n, 2)
        The centre line of the shaft's reference segment. Empty if the spine has none.
    """

    weight_contours_px: list[Array]
    reference_line_px: Array


def compute_aperture_overlay(project: Project, spine: int, frame: int) -> ApertureOverlay | None:
    """Return the aperture of one spine in one frame.

    This analyses the frame, which is too slow for the GUI thread.

    Parameters
    ----------
    project : Project
        Supplies the series and the segmentations.
    spine, frame : int
        The spine's number and the frame's index.

    Returns
    -------
    ApertureOverlay or None
        None if the spine is not present in `frame`, or the objects are not spines.
    """
    segmentations = project.state.get_frame_segmentations(frame)
    grid = project.series.grid
    segmentation = segmentations.get(spine)
    if not (segmentation and segmentation.mask and segmentation.state == "present" and project.object_kind.is_spine):
        return None
    model = SPINE_KIND.create_model(project.get_model_inputs())
    analysed_frame = model.analyse_frame(frame)
    measurer = model.create_measurer(analysed_frame, segmentation.position.z_slices, segmentations, [spine])
    weights = measurer.aperture_photometry.compute_sum(spine, segmentation).weights.pad_values(1)
    contours = [
        line for level in _WEIGHT_LEVELS for line in find_contours(weights.values, level * weights.values.max())
    ]
    attachment = model.find_attachment_points(analysed_frame, {spine: segmentation})[spine][1]
    if attachment:
        tube = analysed_frame.full_decomposition.shafts.tubes[attachment.tube_index]
        reference_line = tube.line[attachment.reference_slice]
    else:
        reference_line = np.empty((0, 2))
    corner = np.array([weights.top, weights.left])
    return ApertureOverlay([grid.to_pixels(line + corner) for line in contours], grid.to_pixels(reference_line))
