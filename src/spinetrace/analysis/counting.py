"""Which spines count towards density, turnover and survival."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from spinetrace.analysis.columns import POSITION
from spinetrace.core.measure.dendritic_segments import DendriticSegment
from spinetrace.core.numerics.compiled import Array

OFF_SEGMENT_REASON = "off the stretch"
LOW_PROTRUSION_REASON = "too little protrusion"
OFF_TREE_REASON = "off the tree"


def assign_dendritic_segments(
    measurements: pd.DataFrame,
    attachment_indices: Array,
    segments: Mapping[int, DendriticSegment],
    min_protrusion_um: float,
) -> pd.DataFrame:
    """Assign each row to a dendritic segment, and give the reason if it is not counted.

    Parameters
    ----------
    measurements : DataFrame
        The measurements table.
    attachment_indices : ndarray of int, (rows,)
        Each spine's attachment point among the centre-line points of the first template, or -1.
    segments : mapping of int to DendriticSegment
        The segments, by dendrite number.
    min_protrusion_um : float
        A spine with a lower median protrusion is not counted.

    Returns
    -------
    DataFrame
        A copy in which `dendrite` and `position` refer to the segments, with the added column `uncounted`.
    """
    dendrites, positions_um = np.full((2, len(measurements)), np.nan)
    for dendrite, segment in segments.items():
        segment_positions_um = segment.get_positions_um(attachment_indices)
        # A shared point belongs to the first segment.
        is_on_segment = np.isfinite(segment_positions_um) & np.isnan(dendrites)
        dendrites[is_on_segment], positions_um[is_on_segment] = dendrite, segment_positions_um[is_on_segment]
    protrusions = compute_median_protrusions(measurements)
    reasons = pd.Series(np.nan, measurements.index, "str").mask(protrusions < min_protrusion_um, LOW_PROTRUSION_REASON)
    is_off_segment = np.isnan(dendrites)
    return measurements.assign(
        dendrite=dendrites if is_off_segment.any() else dendrites.astype(int),
        position=POSITION.round_values(positions_um),
        uncounted=reasons.mask(is_off_segment, OFF_SEGMENT_REASON),
    )


def compute_median_protrusions(measurements: pd.DataFrame) -> pd.Series:
    """Return the median protrusion in µm of each row's spine, so that one near a threshold is not gained and lost."""
    return measurements.protrusion.fillna(measurements.length).groupby(measurements.spine).transform("median")


def mark_spines_off_tree(measurements: pd.DataFrame) -> pd.DataFrame:
    """Return `measurements` with a reason in `uncounted` for each spine on no branch that has none yet."""
    reasons = measurements.get("uncounted", pd.Series(np.nan, measurements.index, "str"))
    return measurements.assign(uncounted=reasons.mask(reasons.isna() & measurements.branch.isna(), OFF_TREE_REASON))


def select_counted_rows(measurements: pd.DataFrame) -> pd.DataFrame:
    """Return the rows that enter density, turnover and survival.

    Parameters
    ----------
    measurements : DataFrame
        The measurements table. Rows with a reason in `excluded` or `uncounted` are dropped.
    """
    return measurements[measurements.reindex(columns=["excluded", "uncounted"]).isna().all(axis=1)]


def count_low_protrusion_spines(measurements: pd.DataFrame, counts: pd.DataFrame) -> list[int]:
    """Count the present spines that are uncounted because they protrude too little.

    Parameters
    ----------
    measurements : DataFrame
        The result of `assign_dendritic_segments`.
    counts : DataFrame
        A table with the columns `dendrite` and `frame`.

    Returns
    -------
    list of int
        A count for each row of `counts`.
    """
    is_short = (
        (measurements.uncounted == LOW_PROTRUSION_REASON)
        & (measurements.state == "present")
        & measurements.excluded.isna()
    )
    spine_counts = measurements[is_short].groupby(["dendrite", "frame"]).size().to_dict()
    return [spine_counts.get(key, 0) for key in zip(counts.dendrite, counts.frame, strict=True)]
