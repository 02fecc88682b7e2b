"""Measures the accuracy of volumes on simulated series, and of turnover on real data if a directory is given."""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd

import spinetrace
from spinetrace.analysis.turnover import build_turnover_tables
from spinetrace.datasets.series import Recipe, simulate


def measure_simulation(**recipe):
    """Track a series simulated with the options in `recipe`, and join its measurements to the truth."""
    case = simulate(Recipe(frames=10, spines=8, **recipe))
    table = spinetrace.track(case.frames, case.seeds, pixel_size=case.pixel_size).measurements
    return table.merge(case.truth, on=["spine", "frame"], suffixes=("", "_true"))


def report_simulations():
    """Print the linearity, timing, interval coverage and bleaching drift of the volume."""
    factors = [0.5, 0.7, 1.0, 1.5, 2, 2.5, 3, 4]
    tables = []
    for seed, photons in enumerate([120, 120, 60, 60, 25, 25, 12, 250], 200):
        steps = {spine: (5, factor) for spine, factor in enumerate(np.roll(factors, seed), 1)}
        tables.append(measure_simulation(steps=steps, photons=photons, random_seed=seed).assign(case=seed))
    table = pd.concat(tables)
    measured_volumes, true_volumes = (
        table.pivot(index=["case", "spine"], columns="frame", values=column).to_numpy()
        for column in ("volume", "volume_true")
    )
    changes = [
        np.nanmean(volumes[:, 5:], 1) / np.nanmean(volumes[:, :5], 1) - 1
        for volumes in (true_volumes, measured_volumes)
    ]
    print(f"Slope of measured against true change: {np.polyfit(*changes, 1)[0]:.3f}")
    is_step = np.abs(np.log1p(changes[0])) > 0.3
    jumps = np.nanargmax(np.abs(np.diff(np.log(measured_volumes[is_step]))), axis=1) + 1
    print(f"Steps whose largest jump is in their own frame: {np.sum(jumps == 5)} of {len(jumps)}")
    is_covered = table.volume_true.between(table.volume_low, table.volume_high)
    print(f"90% intervals that hold the truth: {is_covered.mean():.3f}")
    table = pd.concat(
        [measure_simulation(bleaching=0.5, photons=photons, random_seed=photons) for photons in (30, 60, 120, 240)]
    )
    ratios = (table.volume / table.volume_true).groupby(table.frame).mean()
    print(f"Drift under 50% bleaching: {9 * np.polyfit(ratios.index, ratios / ratios[0], 1)[0]:+.3f}")


def report_sessions(directory):
    """Print the turnover of each case in `directory`. Seeds cover only the first frame, so gains need detection."""
    for case in sorted(directory.iterdir()):
        annotations = pd.read_csv(case / "truth.csv")
        true_states = (
            pd.crosstab(annotations.spine, annotations.frame)
            .drop(0)
            .stack()
            .map({0: "absent", 1: "present"})
            .rename("state")
            .reset_index()
        )
        seeded = spinetrace.track(case / "image.tif", case / "seeds.csv", times=case / "times.csv").measurements
        detected = spinetrace.track(case / "image.tif", times=case / "times.csv").measurements
        nearest_rows = _find_nearest_rows(detected.dropna(subset="y"), annotations)
        annotated_dendrite = detected.dendrite[detected.y.notna()].iloc[nearest_rows].mode()[0]
        detected = detected[detected.dendrite == annotated_dendrite]
        for name, table in (("marks", true_states), ("seeded", seeded), ("detected", detected)):
            counts, curve = build_turnover_tables(
                table.assign(dendrite=1, position=np.nan, presence=1.0), annotations.frame.nunique(), {}
            )
            print(
                f"{case.name} {name:8} present {counts.present.tolist()} gained {counts.gained.sum()} "
                f"lost {counts.lost.sum()} survival {curve.survival.round(2).tolist()}"
            )


def _find_nearest_rows(table, annotations):
    """Return the index of the row nearest to each annotated spine of the first frame."""
    positions = annotations.query("frame == 0 and spine > 0")[["y", "x"]].to_numpy()
    return (
        np.linalg.norm(positions[:, None] - table[["y", "x"]].to_numpy(), axis=2) + 1e3 * table.frame.to_numpy()
    ).argmin(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, help="a directory with invivo")
    data_directory = parser.parse_args().data
    report_simulations()
    if data_directory:
        report_sessions(data_directory / "invivo")
