"""Explains the aperture photometry of one spine in one frame, as text and as a figure."""

from typing import TYPE_CHECKING

import numpy as np

from spinetrace.analysis.aperture_overlay import compute_aperture_overlay
from spinetrace.core.errors import InputError
from spinetrace.core.image.measurement_records import APERTURE_TERM_SIGNS, NoVolumeReason
from spinetrace.core.measure.volumes import compute_pooled_volumes
from spinetrace.core.messages import Option
from spinetrace.plotting.figures import FigureSpecification
from spinetrace.plotting.overlays import DISPLAY_GAMMA, compute_contrast_limits, find_mask_contours
from spinetrace.project.project import Project

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MARGIN_UM = 1.5  # around the plotted lines
_MIN_TERM_FRACTION = 0.001  # of the spine's net intensity; smaller terms are omitted from the text
_TERM_LABELS = ("sum", "clipped", "background", "shaft", "neighbour")  # in the order of `ApertureTerms`
_REASON_TEXTS = {
    NoVolumeReason.NO_SHAFT: "there is no shaft to measure it against. Choose a reference, or draw the shaft",
    NoVolumeReason.CUT_OFF: "too much of it, or of its reference, is outside the field or on missing pixels",
    NoVolumeReason.STACK_EDGE: "its head is at the top or the bottom of the stack",
    NoVolumeReason.SATURATED: "too much of it is at the detector's ceiling",
    NoVolumeReason.TOO_FAINT: "its signal-to-noise ratio is too low",
}


def describe_photometry(project: Project, spine: int, frame: int) -> str:
    """Return the formula of a relative volume with its values, or the reason that there is no volume.

    Parameters
    ----------
    project : Project
        Holds the measurements.
    spine : int
        Spine number.
    frame : int
        Frame index.
    """
    segmentations = [project.state.segmentations.get((spine, index)) for index in range(len(project.series))]
    segmentation = segmentations[frame]
    pixel_area_um2 = (project.series.pixel_size or 1) ** 2
    if reason := project.state.exclusions.get(spine):
        return f"Spine {spine} has no volume: it is excluded ({reason})."
    if segmentation is None or segmentation.state != "present":
        return f"Spine {spine} has no volume here: it is {segmentation.state if segmentation else 'not tracked'}."
    measurement = segmentation.current_measurement
    if measurement and measurement.no_volume_reason:
        return f"Spine {spine} has no volume here: {_REASON_TEXTS[measurement.no_volume_reason]}."
    pooled_volumes = compute_pooled_volumes(segmentations)
    volume = pooled_volumes.volume_px[frame] * pixel_area_um2
    if not np.isfinite(volume):
        return f"Spine {spine} has no volume here."
    if measurement is None:
        return f"Spine {spine}: relative volume {volume:.3g} µm², by the earlier photometry."
    terms = " ".join(
        f"{'+' if sign > 0 else '−'} {label} {_format_intensity(term)}"
        for label, sign, term in zip(_TERM_LABELS, APERTURE_TERM_SIGNS, measurement.aperture_terms, strict=True)
        if abs(term) > _MIN_TERM_FRACTION * abs(pooled_volumes.net_intensity[frame]) or label == "background"
    )
    return (
        f"Spine {spine}: relative volume {volume:.3g} µm² = ({terms[2:]}) "
        f"× aperture {pooled_volumes.aperture_factor[frame]:.3g} "
        f"/ reference {_format_intensity(measurement.reference_intensity)} × {pixel_area_um2:.3g} µm²"
    )


def _format_intensity(number: float) -> str:
    return f"{number:.0f}" if abs(number) >= 100 else f"{number:.3g}"


def make_photometry_plot(project: Project, spine: int | None, frame: int) -> FigureSpecification:
    """Return a figure of the outline, the aperture weights and the reference line over the image.

    Parameters
    ----------
    project : Project
        Holds the measurements.
    spine : int or None
        Spine number.
    frame : int
        Frame index.

    Raises
    ------
    InputError
        If `spine` or `frame` is invalid, or has no aperture photometry.
    """
    series = project.series
    if spine not in project.state.seeds or spine is None or not 0 <= frame < len(series):
        raise InputError(
            t"Give one of the project's spines with {Option('spine')}, "
            t"and a frame from 0 to {len(series) - 1} with {Option('frame')}."
        )
    segmentation = project.state.segmentations.get((spine, frame))
    description = describe_photometry(project, spine, frame)
    overlay = segmentation and not segmentation.legacy_measurement and compute_aperture_overlay(project, spine, frame)
    if not (overlay and segmentation and segmentation.mask):
        raise InputError(f"There is no sum to show. {description}")
    lines_by_label = {
        "outline": find_mask_contours(segmentation.mask),
        "weights": overlay.weight_contours_px,
        "reference": [overlay.reference_line_px],
    }
    projection = series.compute_max_projection(frame, segmentation.depth.slices if segmentation.depth else None)
    pixel_sizes_um = np.array(series.grid.pixel_sizes)
    points = np.concatenate([line for lines in lines_by_label.values() for line in lines])
    top, left = points.min(0) - _MARGIN_UM / pixel_sizes_um
    bottom, right = points.max(0) + _MARGIN_UM / pixel_sizes_um

    def draw_figure(figure: Figure) -> None:
        from matplotlib.colors import PowerNorm

        axes = figure.subplots()
        axes.imshow(
            projection,
            "gray",
            PowerNorm(DISPLAY_GAMMA, *compute_contrast_limits(projection)),
            aspect=pixel_sizes_um[0] / pixel_sizes_um[1],
        )
        for (name, lines), colour in zip(lines_by_label.items(), ("#e69f00", "#56b4e9", "#cc79a7"), strict=True):
            for index, line in enumerate(lines):
                axes.plot(*line.T[::-1], color=colour, lw=1.2, label=name if index == 0 else "")
        axes.set_facecolor("black")
        axes.set(xlim=(left, right), ylim=(bottom, top), xlabel="x (pixels)", ylabel="y (pixels)")
        axes.legend(fontsize="small")
        figure.suptitle(description, fontsize="small", wrap=True)

    return FigureSpecification(draw_figure, (5.5, 4.5))
