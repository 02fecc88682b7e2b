"""The text of the caption beside each spine on the canvas."""

from collections.abc import Collection

from spinetrace.core.image.segmentation import Seed, Segmentation
from spinetrace.project.project import Project

_MAX_SLICE_DISTANCE = 2  # a spine with no pixels in the displayed slice has a caption only this near its head


def list_captions(
    project: Project, frame: int, z: int | None, ringed_spines: Collection[int]
) -> dict[int, tuple[Seed | Segmentation, str]]:
    """Return the caption of each spine that has a seed or a segmentation in a frame.

    Parameters
    ----------
    project : Project
        Supplies the seeds and the segmentations.
    frame : int
        The displayed frame.
    z : int or None
        The displayed slice. If it is given, spines far from it have no caption.
    ringed_spines : collection of int
        The spines that have a ring, and so a caption in every slice.

    Returns
    -------
    dict of int to (Seed or Segmentation, str)
        By spine: what the caption names, and its text.
    """
    state = project.state
    captions: dict[int, tuple[Seed | Segmentation, str]] = {
        spine: (seed, str(spine)) for spine, seed in state.seeds.items() if seed.frame == frame
    }
    for spine, segmentation in state.get_frame_segmentations(frame).items():
        captions[spine] = segmentation, _format_caption(spine, segmentation, spine in state.exclusions)
    if z is not None:
        for spine in captions.keys() - ringed_spines:
            head = captions[spine][0]
            is_drawn = isinstance(head, Segmentation) and head.mask and head.get_slice_mask(z)
            if not is_drawn and head.position.has_depth and abs(head.position.z_slices - z) > _MAX_SLICE_DISTANCE:
                del captions[spine]
    return captions


def _format_caption(spine: int, segmentation: Segmentation, is_excluded: bool) -> str:
    """Return the spine's number with a symbol for its status. A word would not fit between the spines."""
    if is_excluded:
        return f"{spine}×"
    if segmentation.state == "present":
        return f"{spine}*" if segmentation.is_checked else str(spine)
    return f"({spine})" if segmentation.state == "absent" else f"{spine}?"
