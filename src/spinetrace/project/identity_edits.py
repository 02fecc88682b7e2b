"""Edits of which outlines belong to which spine. Each is one undo step."""

from spinetrace.core.errors import InputError
from spinetrace.core.image.segmentation import Seed, Segmentation
from spinetrace.project.change import Change
from spinetrace.project.change_builders import (
    accept_segmentation,
    build_anchor_change,
    build_removal_change,
    build_stimulus_removal_change,
    get_segmentation_or_absent,
    get_segmentations,
    merge_extents,
    relocate_seed,
    require_spines,
    swap_annotations,
)
from spinetrace.project.project import Project
from spinetrace.project.validation import check_mask_size


def swap_spines(project: Project, first_spine: int, second_spine: int, start_frame: int) -> None:
    """Exchange the identities of two spines from a frame on.

    Parameters
    ----------
    project : Project
        Modified in place.
    first_spine, second_spine : int
        The spine numbers.
    start_frame : int
        The first frame to exchange. It and the frame before it are fixed, so that tracking preserves the edit.

    Raises
    ------
    InputError
        If a spine does not exist, or both are the same.
    """
    require_spines(project, first_spine, second_spine)
    segmentations = project.state.segmentations
    change = swap_annotations(project, first_spine, second_spine, range(start_frame, len(project.series)))
    for spine, other_spine in ((first_spine, second_spine), (second_spine, first_spine)):
        for frame in range(start_frame, len(project.series)):
            change.segmentations[spine, frame] = segmentations.get((other_spine, frame))
        for frame, source_spine in ((start_frame - 1, spine), (start_frame, other_spine)):
            if segmentation := segmentations.get((source_spine, frame)):
                change.segmentations[spine, frame] = accept_segmentation(segmentation)
        change |= relocate_seed(project, spine, change)
    project.apply_edit(f"Swapped spines {first_spine} and {second_spine} from frame {start_frame}", change)


def split_spine(project: Project, spine: int, start_frame: int) -> int:
    """Move the later segmentations of a spine to a new spine.

    Parameters
    ----------
    project : Project
        Modified in place.
    spine : int
        The spine number.
    start_frame : int
        The first frame of the new spine.

    Returns
    -------
    int
        The new spine's number.

    Raises
    ------
    InputError
        If `start_frame` is 0, or the spine is not present in it.
    """
    first_segmentation = project.state.segmentations.get((spine, start_frame))
    if start_frame == 0 or first_segmentation is None or first_segmentation.state != "present":
        raise InputError(
            f"Spine {spine} cannot be split in frame {start_frame}. "
            "Go to a later frame than the first, where it is present. "
            "To cut one outline in two, paint a new number over one part."
        )
    new_spine = project.get_next_spine_number()
    change = swap_annotations(project, spine, new_spine, range(start_frame, len(project.series)))
    for frame in range(len(project.series)):
        present_spine, absent_spine = (new_spine, spine) if frame >= start_frame else (spine, new_spine)
        segmentation = project.state.segmentations.get((spine, frame))
        if segmentation and frame in (start_frame - 1, start_frame):
            segmentation = accept_segmentation(segmentation)
        change.segmentations[present_spine, frame] = segmentation
        change.segmentations[absent_spine, frame] = get_segmentation_or_absent(project, spine, frame).apply_user_state(
            "absent"
        )
    change.seeds[new_spine] = Seed(start_frame, first_segmentation.position)
    project.apply_edit(
        f"Split spine {new_spine} off spine {spine} from frame {start_frame}",
        change | relocate_seed(project, spine, change),
    )
    return new_spine


def merge_spines(project: Project, target_spine: int, source_spine: int, start_frame: int = 0) -> None:
    """Give one spine the pixels of another.

    Parameters
    ----------
    project : Project
        Modified in place.
    target_spine : int
        The spine that receives the pixels.
    source_spine : int
        The spine that loses them. It is deleted if it has no mask left.
    start_frame : int
        The first frame to merge.

    Raises
    ------
    InputError
        If a spine does not exist, both are the same, or a merged mask is too large.
    """
    require_spines(project, target_spine, source_spine)
    segmentations = project.state.segmentations
    change = Change()
    for frame, source in get_segmentations(project, source_spine, range(start_frame, len(project.series))).items():
        change.segmentations[source_spine, frame] = source.apply_user_state("absent")
        if source.mask is None:
            continue
        target = segmentations.get((target_spine, frame))
        if target is None or target.mask is None or (target.state != "present" and source.state == "present"):
            # The first segmentation of each transferred interval is fixed, so that tracking again keeps the merge.
            is_interval_start = (target_spine, frame - 1) not in change.segmentations
            change.segmentations[target_spine, frame] = accept_segmentation(source) if is_interval_start else source
            continue
        if source.state != "present":
            continue
        merged_mask = target.mask.merge_mask(source.mask)
        check_mask_size(target_spine, merged_mask, project.series)
        # The tracker would separate the two again, so each merged mask is fixed.
        change |= build_anchor_change(
            target_spine, frame, Segmentation.from_drawn_mask(merged_mask, merge_extents(target.depth, source.depth))
        )
    if any(segmentation.mask for segmentation in get_segmentations(project, source_spine, range(start_frame)).values()):
        change |= relocate_seed(project, source_spine, change)
    else:
        change |= build_removal_change(project, source_spine) | build_stimulus_removal_change(
            project, [source_spine], replacement_spines=[target_spine]
        )
    frame_description = f"from frame {start_frame}" if start_frame else "in all frames"
    project.apply_edit(
        f"Merged spine {source_spine} into spine {target_spine} {frame_description}",
        change | relocate_seed(project, target_spine, change),
    )
