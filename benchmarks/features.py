"""Times each feature through each interface, on a small input and on one ten times as large.

Run it on a screen, or under xvfb-run. It prints one table of ratios.
"""

import gc
import os
import sys
import tempfile
import time
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path

from feature_inputs import InputFiles
from feature_steps import WindowBenchmark, iterate_command_steps, iterate_python_steps

import spinetrace


def measure_seconds(action):
    """Return the wall time of one call of `action`."""
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def time_steps(steps):
    """Run the (name, action) pairs in `steps`, and return the seconds by name."""
    return {name: measure_seconds(action) for name, action in steps}


def measure_features(directory):
    """Time every feature, with the input files in `directory`.

    Returns
    -------
    baseline_seconds : float
        The time to track the small input in Python.
    times : dict
        By interface, the seconds by feature on the small input and on the large input.
    """
    warm_up_files, small, large = (
        InputFiles(size, directory / name) for name, size in (("spare", 1), ("small", 1), ("large", 10))
    )
    time_steps(iterate_python_steps(warm_up_files))  # loads the libraries and the compiled code
    baseline_seconds = min(
        measure_seconds(partial(spinetrace.track, small.plane_series, small.seeds)) for _ in range(3)
    )
    times = {}
    for name, steps in (("Python", iterate_python_steps), ("Command", iterate_command_steps)):
        print(f"{name}…")
        times[name] = time_steps(steps(small)), time_steps(steps(large))
    print("Widget…")
    window = WindowBenchmark()
    gc.freeze()  # as the spinetrace command does
    try:
        window.warm_up(warm_up_files)
        times["Widget"] = time_steps(window.iterate_steps(small)), time_steps(window.iterate_steps(large))
    finally:
        window.close()
    return baseline_seconds, times


def format_table(baseline_seconds, times):
    """Return the result of `measure_features` as a Markdown table of ratios."""
    rows = [["", *(title for name in times for title in (name, "×10"))], ["---"] * (1 + 2 * len(times))]
    for feature in times["Python"][0]:
        rows.append([feature])
        for small, large in times.values():
            ratios = (small[feature] / baseline_seconds, large[feature] / small[feature]) if feature in small else ()
            rows[-1] += [f"{ratio:.1f}" if ratio >= 1 else f"{ratio:.1g}" for ratio in ratios] or ["", ""]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory, redirect_stdout(sys.stderr):  # napari prints its notices
        os.environ["SPINETRACE_RECOVERY"] = str(Path(temporary_directory) / "recovery")
        baseline_seconds, times = measure_features(Path(temporary_directory))
    print(f"Each time is over that of tracking the small input in Python ({baseline_seconds:.2f} s).")
    print("×10 is the large input's time over the small one's. The command's report includes its tracking.\n")
    print(format_table(baseline_seconds, times))
