"""A range of frames over which one spine is tracked, starting from a seed or an anchor."""

from dataclasses import dataclass

from spinetrace.core.image.segmentation import Seed


@dataclass(frozen=True, eq=False)
class TrackingInterval:
    """One spine, tracked in one direction from one start.

    Attributes
    ----------
    spine : int
        The spine's number.
    frames : range
        Ascending or descending. The first is the frame of `start`.
    start : Seed
        The initial position, and the mask if there is one.
    is_anchored : bool
        Whether the mask of `start` is exact.
    far_anchor_frame : int or None
        The anchor at the other end, if the existing segmentations were tracked from it.
    seed_frame : int or None
        For an interval that starts at an anchor: the frame of the spine's seed, if results were tracked from it.
    """

    spine: int
    frames: range
    start: Seed
    is_anchored: bool = False
    far_anchor_frame: int | None = None
    seed_frame: int | None = None

    def get_blend_weight(self, frame: int) -> float:
        """Return this interval's weight against the existing result in `frame`: 1 at the start, 0 at the far anchor."""
        if self.far_anchor_frame is None:
            return 1.0
        return abs(frame - self.far_anchor_frame) / abs(self.start.frame - self.far_anchor_frame)

    def is_nearest_start(self, frame: int) -> bool:
        """Return whether no other start is nearer to `frame`. If two results conflict, the nearer start's is used."""
        other_starts = [
            other_start
            for other_start in (self.far_anchor_frame, self.seed_frame)
            if other_start is not None and other_start != self.start.frame
        ]
        return all(abs(frame - self.start.frame) <= abs(frame - other_start) for other_start in other_starts)
