"""Detects and tracks simulated z-stacks whose true loss rates run from 2% to 30% an interval.

A true rate is the realized rate among all spines of a series. Prints the slopes of measured on true rates.
"""

import numpy as np
import pandas as pd

import spinetrace
from spinetrace.datasets.stacks import StackRecipe, simulate_stacks

rows = []
for seed, rate in enumerate(np.linspace(0.02, 0.3, 8)):
    poor_sessions = (2,) if seed % 4 == 0 else ()
    case = simulate_stacks(
        StackRecipe(size=(9, 10, 90), loss_rate=rate, poor_sessions=poor_sessions, random_seed=100 + seed)
    )
    calibration = {"axes": "TZYX", "pixel_size": case.pixel_size, "z_step": case.z_step, "times": case.times}
    counts = spinetrace.track(case.frames, **calibration).tables()["turnover"][["before", "gained", "lost"]].sum()
    is_present = pd.crosstab(case.truth.spine, case.truth.frame).to_numpy(int)
    changes = np.diff(is_present)
    previous_count = is_present[:, :-1].sum()
    true_rates = {"true loss": (changes < 0).sum() / previous_count, "true gain": (changes > 0).sum() / previous_count}
    rows.append(true_rates | {"loss": counts.lost / counts.before, "gain": counts.gained / counts.before})
table = pd.DataFrame(rows, dtype=float)
print(table.round(3).to_string(index=False))
for name in "loss", "gain":
    print("{}: slope {:.2f}, intercept {:.3f}".format(name, *np.polyfit(table[f"true {name}"], table[name], 1)))
