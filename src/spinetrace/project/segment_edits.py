"""Edits of the dendritic segments on which turnover is counted. Each is one undo step."""

from collections.abc import Mapping

from spinetrace.core.errors import InputError
from spinetrace.core.measure.dendritic_segments import DendriticSegment, SegmentEndpoints, trace_dendritic_segments
from spinetrace.project.change import Change
from spinetrace.project.project import Project
from spinetrace.project.validation import check_stretch_ends


def trace_stretches(project: Project, endpoints: Mapping[int, SegmentEndpoints]) -> dict[int, DendriticSegment]:
    """Trace dendritic segments along their shafts. Any thread may call it.

    Parameters
    ----------
    project : Project
        It is not modified.
    endpoints : Mapping[int, SegmentEndpoints]
        The ends and waypoints of each new segment, by the user's dendrite number.

    Returns
    -------
    dict[int, DendriticSegment]
        The new segments and the project's other ones, by dendrite number.

    Raises
    ------
    InputError
        If the objects are not spines, or the endpoints are invalid.
    """
    if not project.object_kind.is_spine:
        raise InputError("These objects have no dendrite to choose a stretch of.")
    for dendrite, segment_ends in endpoints.items():
        check_stretch_ends(dendrite, segment_ends, project.series)
    return trace_dendritic_segments(project.series_model, project.state.stretches | dict(endpoints))


def set_stretches(project: Project, endpoints: Mapping[int, SegmentEndpoints]) -> None:
    """Restrict the counts to dendritic segments. It is fast after `trace_stretches` with the same arguments.

    Parameters
    ----------
    project : Project
        Modified in place.
    endpoints : Mapping[int, SegmentEndpoints]
        The ends and waypoints of each segment, by the user's dendrite number.

    Raises
    ------
    InputError
        As for `trace_stretches`.
    """
    stretches = trace_stretches(project, endpoints)
    description = ", ".join(f"{stretches[dendrite].length:.1f} µm of dendrite {dendrite}" for dendrite in endpoints)
    project.apply_edit(f"Restricted the counts to {description}", Change(stretches={**endpoints}))


def remove_stretch(project: Project, dendrite: int) -> None:
    """Remove the counting segment of a dendrite.

    Parameters
    ----------
    project : Project
        Modified in place.
    dendrite : int
        The user's dendrite number.

    Raises
    ------
    InputError
        If the dendrite has no segment.
    """
    if dendrite not in project.state.stretches:
        raise InputError(f"No stretch is chosen on dendrite {dendrite}.")
    project.apply_edit(f"Removed the segment of dendrite {dendrite}", Change(stretches={dendrite: None}))
