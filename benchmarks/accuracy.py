"""Scores the four methods, and the gain in Dice in the frames adjacent to one frame of anchors."""

import numpy as np
import pandas as pd
from cases import compute_dice, load_cases

import spinetrace
from spinetrace.core.settings import METHODS


def score_tracking(case, seeds, **options):
    """Track `case` and return the measurements of its true spines, with a column `dice`."""
    result = spinetrace.track(case.frames, seeds, pixel_size=case.pixel_size, **options)
    table = case.truth.merge(result.measurements, on=["spine", "frame"], suffixes=("_true", ""))
    keys = zip(table.spine, table.frame, strict=True)
    return table.assign(
        dice=[compute_dice(result.labels[frame] == spine, case.labels[frame] == spine) for spine, frame in keys]
    )


rows, tables = {}, []
for name, case, seeds in load_cases(__doc__):
    by_method = {method: score_tracking(case, seeds, method=method) for method in METHODS}
    table = by_method["particle"]
    anchor_frame = len(case.frames) // 2
    ratio = table.volume / table.volume_true
    baseline_ratios = ratio[table.frame < 4].groupby(table.spine).mean()
    error = (ratio / table.spine.map(baseline_ratios) - 1)[table.frame >= 4]
    anchors = case.labels * (np.arange(len(case.frames)) == anchor_frame)[:, None, None]
    anchored = score_tracking(case, seeds, anchors=anchors)
    dice_gain = (anchored.dice - table.dice)[(table.frame - anchor_frame).abs() == 1].mean()
    rows[name] = {method: method_table.dice.mean() for method, method_table in by_method.items()}
    rows[name] |= {"V/V0 error": error.abs().clip(upper=1).mean(), "gain beside anchor": dice_gain}
    tables.append(table)
print(pd.DataFrame(rows).T.round(3).to_string())
all_rows = pd.concat(tables)
confidence_bins = all_rows.groupby(
    pd.cut(all_rows.confidence, [0, 0.4, 0.6, 0.8, 1], include_lowest=True), observed=True
).dice
print(
    confidence_bins.agg(["size", "mean"])
    .assign(wrong=confidence_bins.agg(lambda scores: (scores < 0.7).mean()))
    .round(3)
)
