"""Prevents two spines from being assigned to one head."""

from spinetrace.core.errors import InputError
from spinetrace.core.image.segmentation import Seed, Segmentation
from spinetrace.core.image.series import Series
from spinetrace.project.change import Change
from spinetrace.project.project import Project

SAME_HEAD_RADIUS_UM = 0.25
"""µm in the plane. Two positions that are closer, and at the same depth, are on one head."""
_SAME_HEAD_DEPTH_UM = 2.0  # the largest axial distance between two positions on one head


def is_same_head(
    first: Seed | Segmentation, second: Seed | Segmentation, series: Series, radius_um: float = SAME_HEAD_RADIUS_UM
) -> bool:
    """Return whether two positions in one frame are on one head.

    Parameters
    ----------
    first, second : Seed or Segmentation
        The positions to compare.
    series : Series
        Provides the pixel size and the z step.
    radius_um : float
        The maximum lateral distance.

    Returns
    -------
    bool
        True if they are within `radius_um` laterally, and at the same depth.
    """
    is_same_depth = first.position.get_depth_distance_um(second.position, series.z_step) < _SAME_HEAD_DEPTH_UM
    return (
        is_same_depth and first.position.get_lateral_distance_px(second.position) * series.grid.pixel_size < radius_um
    )


def check_distinct_heads(project: Project, change: Change) -> None:
    """Check that an edit puts no spine on the head of another.

    Parameters
    ----------
    project : Project
        The project before the edit.
    change : Change
        The edit, which is not applied.

    Raises
    ------
    InputError
        If `change` marks a spine as present on the head of another spine that stays present.
    """
    state = project.state
    for (spine, frame), segmentation in change.segmentations.items():
        if segmentation is None or not segmentation.is_mark or segmentation.mask:
            continue
        for other_spine, stored_segmentation in state.get_frame_segmentations(frame).items():
            head = change.segmentations.get((other_spine, frame), stored_segmentation)
            if (
                other_spine != spine
                and head
                and head.state == "present"
                and is_same_head(head, segmentation, project.series)
            ):
                raise InputError(
                    f"In frame {frame}, spine {spine} would be on the head of spine {other_spine}. "
                    f"Link the two, or first mark spine {other_spine} absent."
                )
