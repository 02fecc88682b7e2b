"""One scorer's marks of an image, in the form in which two scorers are compared."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from spinetrace.analysis.counting import OFF_SEGMENT_REASON
from spinetrace.analysis.results import Result
from spinetrace.core.errors import InputError
from spinetrace.core.numerics.compiled import Array
from spinetrace.project.marks import MAX_CELL_COUNT, MIN_UNSCORED_SPINES, parse_mark_state
from spinetrace.project.seeding import SEED_COLUMNS, select_columns
from spinetrace.project.validation import MAX_SPINE_COUNT

OUTSIDE_SPINE = 0
"""The number of a mark on a dendrite that the scorer did not score. It may be repeated in a frame."""
UNSCORED = "unscored"
"""The state of a spine in a frame in which its dendrite was not scored."""
MAX_COORDINATE = 1_000_000  # of a spine number, a frame index, or a position in pixels or slices
_MAX_NEIGHBOUR_GAP_UM = 8.0  # marks that are nearer than this are taken to be on one dendritic segment
_NEIGHBOUR_COUNT = 12  # of each mark, in the graph whose components are the dendritic segments
_MARK_COLUMNS = ["spine", "frame", "state", "z", "y", "x"]


@dataclass(frozen=True, eq=False)
class Scoring:
    """The spines that one scorer, a person or the detector, reports in each frame.

    Attributes
    ----------
    name : str
        Identifies the scorer in messages.
    marks : DataFrame
        The columns spine, frame, state, z (slices, or NaN), y and x (pixels). A spine with no row in a scored frame is
        absent there. Rows of `OUTSIDE_SPINE` only delimit the scored region.
    is_whole_field : bool
        Whether the whole field was searched. Otherwise the scored region is the neighbourhood of the marks.
    gains_sought : bool
        Whether spines that appear after the first frame were searched for.
    """

    name: str
    marks: pd.DataFrame
    is_whole_field: bool = False
    gains_sought: bool = True

    @classmethod
    def from_result(cls, result: Result, name: str) -> Self:
        """Return the counted spines of a project. Those off its dendritic segments become `OUTSIDE_SPINE`.

        Parameters
        ----------
        result : Result
            A cell that is not tracked counts as unobservable.
        name : str
            See the class.
        """
        state = result.state
        reasons = {}
        if state.stretches:  # only then is the slow model of the dendrites needed
            reasons = result.measurements.groupby("spine").uncounted.first().dropna().to_dict()
        rows: list[tuple[object, ...]] = []
        for spine in state.seeds:
            is_outside = spine in state.exclusions or reasons.get(spine) == OFF_SEGMENT_REASON
            if spine in reasons and not is_outside:
                continue
            for frame in range(len(result.series)):
                if segmentation := state.segmentations.get((spine, frame)):
                    y, x, z = result.series.convert_to_source(frame, segmentation.position).to_yx()  # as in a table
                    rows.append((OUTSIDE_SPINE if is_outside else spine, frame, segmentation.state, z, y, x))
                elif not is_outside:
                    rows.append((spine, frame, "unobservable", None, None, None))
        marks = pd.DataFrame(rows, columns=_MARK_COLUMNS).astype(dict.fromkeys("zyx", float))
        is_detected = any(seed.is_proposed for seed in state.seeds.values())
        return cls(name, marks, is_detected, state.gains_sought)

    @classmethod
    def from_table(cls, table: pd.DataFrame, name: str) -> Self:
        """Validate a table of marks.

        Parameters
        ----------
        table : DataFrame
            With the columns spine, frame, y, x and optionally z and state, in pixels and slices.
        name : str
            See the class.

        Raises
        ------
        InputError
            If a row is invalid, a spine has two rows in a frame, or the table exceeds the size limits.
        """
        table = select_columns(table, SEED_COLUMNS, ("z", "state"), f"marks of {name}")
        marks = table[["spine", "frame", "z", "y", "x"]].apply(pd.to_numeric, errors="coerce").astype(float)
        marks["state"] = [parse_mark_state(cell, number) for number, cell in enumerate(table.state, 1)]
        keys = marks[["spine", "frame"]]
        is_valid = ((keys % 1 == 0) & (keys >= 0)).all(axis=1)
        is_valid &= marks[["y", "x"]].notna().all(axis=1) | (marks.state != "present")
        is_valid &= ~(marks.drop(columns="state").abs() > MAX_COORDINATE).any(axis=1)
        if not is_valid.all():
            raise InputError(
                f"Mark {is_valid.to_numpy().argmin() + 1} of {name} has an empty or invalid cell. Give y and x in "
                f"pixels, and integers from 0 to {MAX_COORDINATE:,} for spine and frame."
            )
        marks = marks.astype({"spine": int, "frame": int})[_MARK_COLUMNS].reset_index(drop=True)
        duplicates = marks[marks.duplicated(["spine", "frame"]) & (marks.spine != OUTSIDE_SPINE)]
        if len(duplicates):
            raise InputError(
                f"Spine {duplicates.spine.iloc[0]} has two marks in frame {duplicates.frame.iloc[0]} of {name}. "
                "Keep one, or give the other a new number."
            )
        spine_count = marks.spine.nunique()
        if spine_count > MAX_SPINE_COUNT or max(spine_count * marks.frame.nunique(), len(marks)) > MAX_CELL_COUNT:
            raise InputError(
                f"{name} has {spine_count} spines in {marks.frame.nunique()} frames, over the limit of "
                f"{MAX_SPINE_COUNT} spines and {MAX_CELL_COUNT:,} spines times frames. Compare them in parts."
            )
        return cls(name, marks)

    @cached_property
    def scored_frames(self) -> set[int]:
        """The frames in which some spine is reported as present or as absent."""
        marks = self.marks
        return set(marks.frame[(marks.state != "unobservable") & (marks.spine != OUTSIDE_SPINE)].tolist())

    @cached_property
    def present_marks(self) -> pd.DataFrame:
        """The rows whose state is present, including those of `OUTSIDE_SPINE`, with a default index."""
        return self.marks[self.marks.state == "present"].reset_index(drop=True)

    def select_frames(self, frames: list[int]) -> Self:
        """Return the scoring of `frames` alone."""
        return replace(self, marks=self.marks[self.marks.frame.isin(frames)])

    def build_state_table(self, frames: list[int], pixel_sizes_um: Array) -> pd.DataFrame:
        """Return the state of every spine that is ever present, in every frame.

        A dendritic segment with at least `MIN_UNSCORED_SPINES` in each of its scored frames, and with no present or
        absent row in another frame, is `UNSCORED` there. This is the rule by which marks are imported.

        Parameters
        ----------
        frames : list of int
            The columns.
        pixel_sizes_um : ndarray, (2,)
            The height and the width of a pixel.

        Returns
        -------
        DataFrame of str
            Indexed by spine number.
        """
        present_marks = self.present_marks[self.present_marks.spine != OUTSIDE_SPINE]
        spines = pd.Index(np.unique(present_marks.spine), name="spine")
        marks = self.marks[self.marks.spine.isin(spines)]
        states = marks.pivot(index="spine", columns="frame", values="state").reindex(index=spines, columns=frames)
        points_um = convert_to_points(present_marks, pixel_sizes_um, _MAX_NEIGHBOUR_GAP_UM)
        _, neighbours = KDTree(points_um).query(points_um, _NEIGHBOUR_COUNT, distance_upper_bound=_MAX_NEIGHBOUR_GAP_UM)
        mark_indices, ranks = np.nonzero(neighbours < len(points_um))
        spine_indices = spines.get_indexer(pd.Index(present_marks.spine))
        edges = spine_indices[mark_indices], spine_indices[neighbours[mark_indices, ranks]]
        _, segments = connected_components(sparse.coo_array((np.ones(len(ranks)), edges), (len(spines),) * 2))
        counts = states.isin(["present", "absent"]).groupby(segments).transform("sum")
        is_large = counts.where(counts > 0).min(axis=1) >= MIN_UNSCORED_SPINES
        return states.astype(object).fillna("absent").mask((counts == 0) & is_large.to_numpy()[:, None], UNSCORED)


def convert_to_points(marks: pd.DataFrame, pixel_sizes_um: Array, radius_um: float) -> Array:
    """Return points for a neighbour search that never pairs marks of different frames.

    Parameters
    ----------
    marks : DataFrame
        With the columns frame, y and x.
    pixel_sizes_um : ndarray, (2,)
        The height and the width of a pixel.
    radius_um : float
        The finite radius of the search.

    Returns
    -------
    ndarray, (marks, 3)
        The frame index times twice `radius_um`, and y and x in µm.
    """
    return np.asarray(marks[["frame", "y", "x"]].to_numpy(float) * [2 * radius_um, *pixel_sizes_um])
