"""The parent dendrite of a spine, and the position of the spine along it."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.spatial.distance import cdist

from spinetrace.core.dendrite.tree import compute_arc_lengths
from spinetrace.core.dendrite.tube import MAX_SPINE_DISTANCE, Tube
from spinetrace.core.frames.template import Template
from spinetrace.core.image.grid import GRID_PITCH_UM, MICRON
from spinetrace.core.numerics.compiled import Array


class Parameters(NamedTuple):
    """Fixed parameters of the choice of a parent shaft. Lengths are in grid pixels."""

    reference_radius: int = round(4.0 * MICRON)  # points on each side of an attachment: fewer give a noisier reference
    max_intensity_ratio: float = 3.5  # a shaft this many times dimmer than an adjacent one is an axon, not a parent
    adjacent_distance: float = 3.2 * MICRON  # from the head to the surface of an adjacent shaft
    min_neck_length: float = 0.5 * MICRON  # a dim shaft is still a candidate if a neck this long connects to it
    neck_score_margin: float = 0.5  # and that neck's score exceeds those of the brighter shafts by this much
    depth_weight: float = 0.7  # of a distance in z, which is less precise than a lateral one
    neck_intensity_fraction: float = 0.3  # of the head's intensity: a path this bright has a neck score of 1
    neck_discount: float = 0.6  # fraction by which a neck score of 1 reduces the distance cost
    base_tolerance: float = 0.15 * MICRON  # mask pixels within this of the minimum distance to the shaft form the base


PARAMETERS = Parameters()
REFERENCE_POINT_COUNT = 2 * PARAMETERS.reference_radius + 1
"""Centre-line points in an untruncated reference segment."""


class AttachmentPoint(NamedTuple):
    """A point on the centre line of one of a template's shafts.

    Attributes
    ----------
    template : Template
        Holds the shaft.
    tube_index, point_index : int
        Indices into `template.shafts.tubes`, and into the centre line of that tube.
    """

    template: Template
    tube_index: int
    point_index: int

    @property
    def shaft(self) -> Tube:
        """The parent shaft, in template coordinates."""
        return self.template.shafts.tubes[self.tube_index]

    @property
    def reference_slice(self) -> slice:
        """The centre-line points that give the reference intensity."""
        return slice(
            max(self.point_index - PARAMETERS.reference_radius, 0), self.point_index + PARAMETERS.reference_radius + 1
        )

    def find_base_index(self, line: Array, mask_points: Array) -> int:
        """Return the index of the point of the reference segment that is nearest to the base of a spine.

        Parameters
        ----------
        line : (points, 2) float
            The shaft's centre line in the spine's frame, in grid pixels.
        mask_points : (pixels, 2) float
            The pixels of the spine, in the same coordinates.
        """
        distances = cdist(line[self.reference_slice], mask_points[:: len(mask_points) // 100 + 1])
        min_distances = distances.min(0)
        base_indices = distances.argmin(0)[min_distances < min_distances.min() + PARAMETERS.base_tolerance]
        return round(float(self.reference_slice.start + base_indices.mean()))


def find_attachment_point(
    template: Template, head: Array, z_offsets_um: Sequence[Array] = ()
) -> AttachmentPoint | None:
    """Choose the parent shaft of a spine by distance, shaft intensity and evidence of a neck.

    Parameters
    ----------
    template : Template
        Holds the candidate shafts.
    head : (2,) float
        (y, x) on the grid of the template.
    z_offsets_um : sequence of (points,) float
        In a stack, the depth along each shaft relative to the head.

    Returns
    -------
    AttachmentPoint or None
        None if no shaft is within `MAX_SPINE_DISTANCE`.
    """
    tree, tube_indices, start_indices = template.shaft_points
    neighbours = np.array(tree.query_ball_point(head, MAX_SPINE_DISTANCE + MICRON), int)
    candidates = []
    for index in np.unique(tube_indices[neighbours]).tolist():
        tube = template.shafts.tubes[index]
        points = neighbours[tube_indices[neighbours] == index] - start_indices[index]
        distances = np.hypot(*(tube.line[points] - head).T)
        if len(z_offsets_um):
            distances = np.hypot(distances, PARAMETERS.depth_weight * MICRON * z_offsets_um[index][points])
        point = int(points[distances.argmin()])
        distance = distances.min() - tube.edge_radius * tube.width[point]
        if distance < MAX_SPINE_DISTANCE:
            attachment = AttachmentPoint(template, index, point)
            candidates.append((attachment, distance, float(np.median(tube.brightness[attachment.reference_slice]))))
    max_intensity = max(
        (shaft_intensity for _, distance, shaft_intensity in candidates if distance < PARAMETERS.adjacent_distance),
        default=0,
    )
    # A long spine's head can be nearer to another dendrite than to its own, which its neck leads to.
    neck_scores = {attachment: _compute_neck_score(attachment, head) for attachment, _, _ in candidates}
    bright_candidates = {
        attachment
        for attachment, _, shaft_intensity in candidates
        if shaft_intensity * PARAMETERS.max_intensity_ratio >= max_intensity
    }
    best_neck_score = max((neck_scores[attachment] for attachment in bright_candidates), default=0)
    costs = {
        attachment: distance * (1 - PARAMETERS.neck_discount * neck_scores[attachment])
        for attachment, distance, _ in candidates
        if attachment in bright_candidates
        or (
            distance > PARAMETERS.min_neck_length
            and neck_scores[attachment] > best_neck_score + PARAMETERS.neck_score_margin
        )
    }
    return min(costs, key=costs.__getitem__, default=None)


def _compute_neck_score(attachment: AttachmentPoint, head: Array) -> float:
    """Score from 0 to 1 the minimum intensity on the straight path from `head` to `attachment`."""
    intensity = attachment.template.plane.smoothed_signal
    path = np.linspace(head, attachment.shaft.line[attachment.point_index], 12)
    path = path.round().astype(int).clip(0, np.subtract(intensity.shape, 1))
    profile = intensity[path[:, 0], path[:, 1]]
    return float(np.clip(profile.min() / (PARAMETERS.neck_intensity_fraction * max(profile[0], 1e-30)), 0, 1))


class Dendrites:
    """The shafts of a series, numbered from 1 in order of decreasing length.

    Parameters
    ----------
    depths : mapping of Template to sequence of (points,) float
        The depth in µm along each shaft of each template. The main template comes first.
    """

    def __init__(self, depths: Mapping[Template, Sequence[Array]]) -> None:
        lengths_by_start = {
            AttachmentPoint(template, index, 0): _compute_shaft_positions(tube.line, shaft_depths[index])
            for template, shaft_depths in depths.items()
            for index, tube in enumerate(template.shafts.tubes)
        }
        self._arc_lengths = dict(enumerate(sorted(lengths_by_start.items(), key=lambda item: -item[1].max()), 1))
        self._main_template = next(iter(depths), None)
        self._numbers = {start: number for number, (start, _) in self._arc_lengths.items()}
        self.lengths_um = {number: float(arc_lengths.max()) for number, (_, arc_lengths) in self._arc_lengths.items()}
        """µm, in 3D for a stack."""

    def get_dendrite_position(self, attachment: AttachmentPoint | None) -> tuple[float, float]:
        """Return the number of the dendrite and the arc length along it in µm.

        Parameters
        ----------
        attachment : AttachmentPoint or None
            None, or a point on no numbered dendrite, gives (NaN, NaN).
        """
        number = attachment and self._numbers.get(attachment._replace(point_index=0))
        if not (attachment and number):
            return math.nan, math.nan
        _, arc_lengths = self._arc_lengths[number]
        return number, float(arc_lengths[attachment.point_index])

    def find_point_indices(self, numbers: Array, positions: Array) -> Array:
        """Convert positions along dendrites to indices into the `shaft_points` of the main template.

        Parameters
        ----------
        numbers, positions : (n,) array
            Dendrite numbers and arc lengths in µm.

        Returns
        -------
        (n,) int
            -1 for a position on no dendrite of the main template.
        """
        points = np.full(len(numbers), -1)
        for number, (start, arc_lengths) in self._arc_lengths.items():
            if start.template is self._main_template:
                order = arc_lengths.argsort()
                local_indices = np.interp(positions[numbers == number], arc_lengths[order], order).round()
                points[numbers == number] = start.template.shaft_points[2][start.tube_index] + local_indices
        return points


def _compute_shaft_positions(line: Array, depths: Array) -> Array:
    """Return the 3D arc length in µm from the left end of `line`, or from the top if it is nearer to vertical."""
    arc_lengths = compute_arc_lengths(np.column_stack([line * GRID_PITCH_UM, depths]))
    return np.asarray(arc_lengths if max(line[-1] - line[0], key=abs) > 0 else arc_lengths[-1] - arc_lengths)
