"""Change in volume and in fluorescence after a stimulus."""

import numpy as np
import pandas as pd

from spinetrace.core.measure.experiment import Experiment
from spinetrace.core.numerics.compiled import Array

ROLES = ("stimulated", "neighbour", "distant")


def build_plasticity_tables(
    measurements: pd.DataFrame, times: Array, experiment: Experiment, shaft_measurements: pd.DataFrame | None = None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Compute ΔV/V₀ and ΔF/F₀, relative to the baseline before the stimulus.

    Parameters
    ----------
    measurements : DataFrame
        The measurements table. Excluded spines are left out of the results.
    times : ndarray, (frames,)
        The time of each frame, in the unit of `experiment`.
    experiment : Experiment
        The stimulus time, the stimulated spines and the analysis windows.
    shaft_measurements : DataFrame, optional
        The same rows with `dendrite` and `position` on the whole shafts. It gives the distance between spines that are
        not on the same dendritic segment.

    Returns
    -------
    changes : DataFrame
        A row for each spine and frame, with the time from the stimulus and the relative changes.
    summary : DataFrame
        A row for each spine, with its role, its distance in µm from the nearest stimulated spine, its baseline volume,
        and its mean change in each window.
    """
    positions = _get_positions(measurements)
    table = measurements[measurements.excluded.isna()]
    table = table.assign(time=np.round(times[table.frame.to_numpy(int)] - experiment.stimulus, 6))
    is_baseline = pd.Series(experiment.is_baseline(times)[table.frame.to_numpy(int)], table.index)
    spines = positions.loc[table.spine.unique()]
    distances_um = _compute_distances(positions, spines.index, experiment)
    if shaft_measurements is not None:
        distances_um = np.where(
            np.isnan(distances_um),
            _compute_distances(_get_positions(shaft_measurements), spines.index, experiment),
            distances_um,
        )
    is_stimulated = spines.index.isin(experiment.stimulated)
    nearest_distance_um = np.where(is_stimulated, 0, np.fmin.reduce(distances_um, axis=1, initial=np.nan))
    roles = np.select([is_stimulated, nearest_distance_um <= experiment.neighbourhood], ROLES[:2], ROLES[2])
    baseline = table.volume.where(is_baseline).groupby(table.spine).mean()
    summary = spines.assign(role=roles, distance=nearest_distance_um, baseline_volume=baseline.where(baseline > 0))
    table = table.assign(
        role=table.spine.map(summary.role), change=table.volume / table.spine.map(summary.baseline_volume) - 1
    )
    summary["baseline_frames"] = table.volume.where(is_baseline).groupby(table.spine).count()
    for name, window in (("transient", experiment.transient), ("sustained", experiment.sustained)):
        changes = table.change.where(table.time.between(*window)).groupby(table.spine)
        summary[name], summary[f"{name}_frames"] = changes.mean(), changes.count()
    by_frame = table[["spine", "frame", "time", "role", "change"]].assign(
        **_compute_fluorescence_changes(table, is_baseline)
    )
    return by_frame.round(5), summary.reset_index().round(5)


def _get_positions(measurements: pd.DataFrame) -> pd.DataFrame:
    """Return the columns `dendrite` and `position`, indexed by spine."""
    return measurements.drop_duplicates("spine").set_index("spine")[["dendrite", "position"]]


def _compute_distances(positions: pd.DataFrame, spines: pd.Index, experiment: Experiment) -> Array:
    """Return (spines, stimulated spines): the µm along the dendrite, or NaN between different dendrites."""
    dendrite, position = positions.loc[spines].to_numpy(float, na_value=np.nan).T[:, :, None]
    stimulated = positions[positions.index.isin(experiment.stimulated)].to_numpy(float, na_value=np.nan)
    return np.where(dendrite == stimulated[:, 0], np.abs(position - stimulated[:, 1]), np.nan)


def _compute_fluorescence_changes(table: pd.DataFrame, is_baseline: pd.Series) -> dict[str, pd.Series]:
    """Return ΔF/F₀ of each channel's intensity and ratio, by output column name."""
    changes = {}
    for column in table.columns[table.columns.str.fullmatch(r"intensity|channel\d+_(intensity|ratio)")]:
        baseline = table[column].where(is_baseline).groupby(table.spine).transform("mean")
        changes[f"{column}_dff".replace("intensity_", "")] = table[column] / baseline.where(baseline > 0) - 1
    return changes
