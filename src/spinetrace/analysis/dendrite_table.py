"""Each spine's location on the dendrite tree, and the table with a row for each branch and frame."""

import numpy as np
import pandas as pd

from spinetrace.analysis import columns
from spinetrace.analysis.columns import Column, ColumnValues
from spinetrace.analysis.counting import compute_median_protrusions
from spinetrace.analysis.turnover import STATE_VALUES, count_spines
from spinetrace.core.dendrite.tree import DendriteTree
from spinetrace.core.frames.series_model import SeriesModel
from spinetrace.core.frames.tree_mapping import MAX_SHAFT_DISTANCE_UM, get_shaft_lines
from spinetrace.core.networks.outline_inputs import CLASS_NAMES
from spinetrace.core.numerics.compiled import Array

BRANCH = Column("branch", "", "The branch's number, as in `measurements.csv` and `dendrites.tif`")
FRAME = Column("frame", "", "The frame in which the spines were counted")
TREE = Column("tree", "", "The connected tree that the branch belongs to, longest first")
PARENT_BRANCH = Column("parent_branch", "", "The branch that it forks from. Empty if it starts at the root")
BRANCH_ORDER = Column("branch_order", "", "1 at the root, and 1 more after each fork")
START_DISTANCE = Column("start_distance", "µm", "Path distance from the root to the start of the branch", 2)
LENGTH = Column("length", "µm", "Length of the centre line, in 3D for a z-stack", 2)
SPINES = Column("spines", "", "The spines that are present and not excluded. Empty if none of them is observable")
DENSITY = Column(
    "density",
    "per µm",
    "`spines` over `length`. If some spines are unobservable, the length is reduced by their fraction",
    4,
)
PROTRUDING_DENSITY = Column(
    "protruding_density",
    "per µm",
    "`density` of the spines whose median `protrusion` is at least the setting `min_protrusion`. It leaves out those "
    "above and below the shaft, of which many are not resolved",
    4,
)
CLASS_FRACTIONS = {
    name: Column(f"{name}_fraction", "", f"The fraction of `spines` whose `class` is `{name}`", 4)
    for name in CLASS_NAMES
}
MEDIANS = {
    column.name: Column(f"median_{column.name}", column.unit, f"Median `{column.name}`{remark}", column.decimals)
    for column, remark in (
        (columns.VOLUME, " of the spines: the head's volume, relative to the shaft"),
        (columns.VOLUME_UM3, ". Only for z-stacks"),
        (columns.LENGTH, " of the spines, seen from above"),
        (columns.LENGTH_3D, ". Only for z-stacks"),
        (columns.NECK_LENGTH, ""),
    )
}
"""By the name of the column of the measurements table."""
DENDRITE_COLUMNS = (
    *(BRANCH, FRAME, TREE, PARENT_BRANCH, BRANCH_ORDER, START_DISTANCE, LENGTH, SPINES, DENSITY, PROTRUDING_DENSITY),
    *CLASS_FRACTIONS.values(),
    *MEDIANS.values(),
)
"""The columns of the dendrites table, in order. docs/dendrites.md lists them: see `scripts/write_column_lists.py`."""


def locate_spines(series_model: SeriesModel, tree: DendriteTree, attachment_indices: Array) -> ColumnValues:
    """Find the point of the tree at the base of each spine.

    Parameters
    ----------
    series_model : SeriesModel
        Holds the fitted shafts.
    tree : DendriteTree
        The centre lines.
    attachment_indices : (rows,) int
        Each spine's base among the centre-line points of the main template's shafts, or -1.

    Returns
    -------
    ColumnValues
        `tree`, `branch` and `path_distance`. They are NaN where the tree does not follow the spine's shaft.
    """
    tree_numbers, branch_numbers, path_distances_um = np.full((3, len(attachment_indices)), np.nan)
    rows = np.flatnonzero(attachment_indices >= 0)
    if len(rows) and tree.branches and series_model.get_alignment(tree.frame).template is series_model.templates[0]:
        locations = tree.locate_points(
            np.vstack(get_shaft_lines(series_model, tree.frame))[attachment_indices[rows], :3]
        )
        is_on_tree = locations.distances_um < MAX_SHAFT_DISTANCE_UM
        rows = rows[is_on_tree]
        tree_numbers[rows] = tree.tree_numbers[locations.node_indices[is_on_tree]]
        branch_numbers[rows] = tree.branch_numbers[locations.node_indices[is_on_tree]]
        path_distances_um[rows] = locations.path_distances_um[is_on_tree]
    number_type = float if np.isnan(branch_numbers).any() else int
    return {
        columns.TREE: tree_numbers.astype(number_type),
        columns.BRANCH: branch_numbers.astype(number_type),
        columns.PATH_DISTANCE: path_distances_um,
    }


def build_dendrite_table(
    measurements: pd.DataFrame,
    tree: DendriteTree,
    is_later_session: Array,
    min_protrusion_um: float,
    gains_sought: bool,
) -> pd.DataFrame:
    """Return the length, the spine density and the spines' morphology of each branch in each frame.

    Parameters
    ----------
    measurements : DataFrame
        The measurements table, ordered by spine and then by frame. The segments chosen for turnover do not apply.
    tree : DendriteTree
        The tree that its column `branch` refers to.
    is_later_session : (frames,) bool
        Whether each frame is after the first imaging session.
    min_protrusion_um : float
        For `protruding_density`.
    gains_sought : bool
        Whether new spines were searched for. If not, the density in later sessions is unknown.

    Returns
    -------
    DataFrame
        The `DENDRITE_COLUMNS`, ordered by branch and then by frame.
    """
    frame_count = len(is_later_session)
    branches = list(tree.branches.values())
    values: ColumnValues = {
        BRANCH: [branch.number for branch in branches],
        TREE: [branch.tree_number for branch in branches],
        PARENT_BRANCH: [branch.parent_number or np.nan for branch in branches],
        BRANCH_ORDER: [branch.order for branch in branches],
        START_DISTANCE: [tree.path_distances_um[branch.node_indices[0]] for branch in branches],
        LENGTH: [branch.length_um for branch in branches],
    }
    values = {column: np.repeat(branch_values, frame_count) for column, branch_values in values.items()}
    values[FRAME] = np.tile(np.arange(frame_count), len(branches))

    rows = measurements[measurements.excluded.isna() & measurements.branch.notna()].astype({"branch": int})
    rows_by_branch = dict(list(rows.groupby("branch")))
    counts = np.empty((len(branches), frame_count, 2))
    for index, branch in enumerate(branches):
        states = rows_by_branch.get(branch.number, rows[:0]).state.map(STATE_VALUES).to_numpy(float)
        branch_counts = count_spines(states.reshape(-1, frame_count), branch.length_um, gains_sought, is_later_session)
        counts[index] = branch_counts[["present", "observed_length"]]
    values[SPINES], observed_lengths_um = counts.reshape(-1, 2).T
    observed_lengths_um = np.where(observed_lengths_um > 0, observed_lengths_um, np.nan)
    values[DENSITY] = values[SPINES] / observed_lengths_um

    keys = pd.MultiIndex.from_arrays([values[BRANCH], values[FRAME]])
    present_rows = rows.assign(is_protruding=compute_median_protrusions(rows) >= min_protrusion_um)
    present_rows = present_rows[present_rows.state == "present"]
    groups = present_rows.groupby(["branch", "frame"])
    protruding_counts = groups.is_protruding.sum().reindex(keys, fill_value=0).to_numpy(float)
    values[PROTRUDING_DENSITY] = protruding_counts / observed_lengths_um
    for name, column in CLASS_FRACTIONS.items():
        is_member = (present_rows["class"] == name).astype(float).where(present_rows["class"].notna())
        values[column] = is_member.groupby([present_rows.branch, present_rows.frame]).mean().reindex(keys).to_numpy()
    for name in measurements.columns.intersection(list(MEDIANS)):
        values[MEDIANS[name]] = groups[name].median().reindex(keys).to_numpy(float)

    table = pd.DataFrame(
        {column.name: column.round_values(values[column]) for column in DENDRITE_COLUMNS if column in values}
    )
    integer_types = dict.fromkeys((BRANCH.name, TREE.name, BRANCH_ORDER.name), "int64")
    return table.astype(integer_types | {PARENT_BRANCH.name: "Int64", SPINES.name: "Int64"})
