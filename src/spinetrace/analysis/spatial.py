"""The distribution of spines along the dendrite tree: nearest neighbours, density by distance, and clustering."""

import math
from itertools import pairwise

import numpy as np
import pandas as pd

from spinetrace.analysis.clustering import SpineGraph, run_clustering_test
from spinetrace.analysis.counting import select_counted_rows
from spinetrace.analysis.turnover import STATE_VALUES, build_events_table, count_spines, get_rate_terms
from spinetrace.core.dendrite.tree import DendriteTree
from spinetrace.core.measure.experiment import Experiment
from spinetrace.core.numerics.compiled import Array

BIN_WIDTH_UM = 10.0
"""Of the density profile: holds about ten spines."""
MIN_GROWTH_RATIO = 1.25
"""A spine has grown if its median volume has risen by this factor."""
_MIN_BIN_FRACTION = 0.5  # a shorter last bin is merged into the previous one, as its density would be mostly noise
_PROFILE_COLUMNS = ("tree", "frame", "start_distance", "end_distance", "length", "spines", "density")
_CLUSTERING_COLUMNS = (
    *("tree", "event", "spines", "candidates"),
    *("nearest_distance", "expected_distance", "p_value", "permutations"),
)


def compute_neighbour_distances(measurements: pd.DataFrame, tree: DendriteTree) -> pd.Series:
    """Return each row's path distance in µm to the nearest other spine that is present in its frame.

    Parameters
    ----------
    measurements : DataFrame
        The measurements table, with `branch` and `path_distance`.
    tree : DendriteTree
        The dendrites that those columns refer to.

    Returns
    -------
    Series
        NaN if the spine is not present or is excluded, is alone on its tree, or has an unobservable spine nearer.
    """
    rows = _select_attached_rows(measurements)
    distances_um = pd.Series(np.nan, measurements.index)
    if rows.empty:
        return distances_um
    spines = _get_attachments(rows)
    states = _get_states(rows).loc[spines.index]
    is_present = states.to_numpy() == 1
    graph = _build_graph(tree, spines)
    to_present_um = graph.compute_nearest_distances(is_present)
    to_possible_um = graph.compute_nearest_distances(states.to_numpy() != 0)
    is_known = is_present & np.isfinite(to_present_um) & (to_present_um <= to_possible_um)
    cells = spines.index.get_indexer(pd.Index(rows.spine)), states.columns.get_indexer(pd.Index(rows.frame))
    distances_um[rows.index] = np.where(is_known, to_present_um, np.nan)[cells]
    return distances_um


def build_profile_table(
    measurements: pd.DataFrame, tree: DendriteTree, gains_sought: bool, is_later_session: Array
) -> pd.DataFrame:
    """Return the spine density in bins of path distance from the root, for each connected tree and frame.

    Parameters
    ----------
    measurements : DataFrame
        The measurements table, with `tree`, `branch` and `path_distance`.
    tree : DendriteTree
        The dendrites. A bin's length is summed over all branches that pass through it.
    gains_sought, is_later_session
        See `count_spines`.
    """
    rows = _select_attached_rows(measurements)
    spines = _get_attachments(rows)
    frames = np.arange(len(is_later_session))
    states = _get_states(rows).reindex(index=spines.index, columns=frames).to_numpy(float)
    extents = pd.DataFrame(
        columns=["tree", "start", "end"],
        data=[
            (branch.tree_number, *tree.path_distances_um[branch.node_indices[[0, -1]]])
            for branch in tree.branches.values()
        ],
    )
    bin_tables = []
    for tree_number, branches in extents.groupby("tree"):
        edges_um = _choose_bin_edges(branches.end.max())
        bin_indices = np.searchsorted(edges_um[1:-1], spines.path_distance, side="right")
        for index, (start_um, end_um) in enumerate(pairwise(edges_um)):
            length_um = (branches.end.clip(start_um, end_um) - branches.start.clip(start_um, end_um)).sum()
            is_in_bin = (spines.tree == tree_number).to_numpy(bool) & (bin_indices == index)
            counts = count_spines(states[is_in_bin], length_um, gains_sought, is_later_session)
            keys = {"tree": tree_number, "frame": frames, "start_distance": start_um, "end_distance": end_um}
            bin_tables.append(counts.assign(**keys, length=length_um))
    if not bin_tables:
        return pd.DataFrame(columns=_PROFILE_COLUMNS)
    table = pd.concat(bin_tables).sort_values(["tree", "frame"], kind="stable", ignore_index=True)
    spine_counts, observed_lengths_um = get_rate_terms(table)["density"]
    table = table.assign(spines=table.present.astype("Int64"), density=spine_counts / observed_lengths_um)
    return table[list(_PROFILE_COLUMNS)].round(4)


def build_clustering_table(
    measurements: pd.DataFrame, tree: DendriteTree, times: Array, experiment: Experiment | None, random_seed: int
) -> pd.DataFrame:
    """Test on each connected tree whether new spines, and grown spines, are closer together than chance.

    Parameters
    ----------
    measurements : DataFrame
        The measurements table, with `tree`, `branch` and `path_distance`. Only the spines that count towards turnover
        are tested.
    tree : DendriteTree
        The dendrites.
    times : (frames,) float
        The time of each frame, in the unit of `experiment`.
    experiment : Experiment or None
        Defines growth. See `_find_grown_spines`.
    random_seed : int
        Seeds each test separately, so that an edit on one tree does not change the p-value of another.

    Returns
    -------
    DataFrame
        A row for each tree and kind of event that has candidates. A single frame has none.
    """
    rows = _select_attached_rows(select_counted_rows(measurements))
    attachments = _get_attachments(rows)
    selections = {"new": _find_new_spines(rows), "grown": _find_grown_spines(rows, times, experiment)}
    records = []
    for event, is_selected in selections.items():
        for tree_number, spines in attachments.loc[is_selected.index].groupby("tree"):
            labels = is_selected[spines.index].to_numpy(bool)
            graph = _build_graph(tree, spines)
            rng = np.random.default_rng(random_seed)
            test = run_clustering_test(graph, spines.branch.to_numpy(int), labels, rng)
            records.append((tree_number, event, labels.sum(), len(labels), *test))
    table = pd.DataFrame(records, columns=_CLUSTERING_COLUMNS).astype({"tree": int})
    table = table.round({"nearest_distance": 3, "expected_distance": 3, "p_value": 6})
    return table.sort_values("tree", kind="stable", ignore_index=True)


def _find_new_spines(rows: pd.DataFrame) -> pd.Series:
    """Return whether each spine was ever gained, for the spines that were observed twice and were ever present."""
    states = _get_states(rows)
    candidates = states.index[(states.count(axis=1) > 1) & (states == 1).any(axis=1)]
    events = build_events_table(rows)
    return pd.Series(candidates.isin(events.spine[events.event == "gain"]), candidates)


def _find_grown_spines(rows: pd.DataFrame, times: Array, experiment: Experiment | None) -> pd.Series:
    """Return whether each spine has grown, for the spines that have a volume in both periods.

    The periods are the baseline and all frames after the stimulus, or else the first and the last third of the frames.
    Stimulated spines are left out, since the experimenter chose their positions.
    """
    if experiment:
        rows = rows[~rows.spine.isin(experiment.stimulated)]
        is_before = experiment.is_baseline(times)
        is_after = np.round(times - experiment.stimulus, 6) >= 0
    else:
        is_before = np.arange(len(times)) < math.ceil(len(times) / 3)
        is_after = is_before[::-1] & ~is_before
    frames = rows.frame.to_numpy(int)
    volumes_before = rows.volume.where(is_before[frames]).groupby(rows.spine).median()
    volumes_after = rows.volume.where(is_after[frames]).groupby(rows.spine).median()
    return (volumes_after / volumes_before.where(volumes_before > 0)).dropna() >= MIN_GROWTH_RATIO


def _choose_bin_edges(max_distance_um: float) -> Array:
    """Return the multiples of `BIN_WIDTH_UM` from 0, and last `max_distance_um`."""
    bin_count = max(int(max_distance_um / BIN_WIDTH_UM + 1 - _MIN_BIN_FRACTION), 1)
    return np.append(BIN_WIDTH_UM * np.arange(bin_count), max_distance_um)


def _select_attached_rows(measurements: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of the spines that are on a branch and not excluded, as in the dendrites table."""
    return measurements[measurements.branch.notna() & measurements.excluded.isna()]


def _get_attachments(rows: pd.DataFrame) -> pd.DataFrame:
    """Return `tree`, `branch` and `path_distance`, indexed by spine."""
    return rows.groupby("spine")[["tree", "branch", "path_distance"]].first()


def _get_states(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the state array of `turnover`, with a row for each spine and a column for each frame."""
    values = rows.state.map(STATE_VALUES).astype(float)
    return rows.assign(value=values).pivot(index="spine", columns="frame", values="value")


def _build_graph(tree: DendriteTree, spines: pd.DataFrame) -> SpineGraph:
    return SpineGraph.from_tree(tree, spines.branch.to_numpy(int), spines.path_distance.to_numpy(float))
