"""The kernel signatures that the first run compiles in parallel."""

import json
import subprocess
import sys

from spinetrace.io import kernels

TRACKING_SCRIPT = """
import json, spinetrace
from spinetrace.datasets.series import Recipe, simulate
from spinetrace.io import kernels
simulation = simulate(Recipe(frames=3, spines=4, height=8, width=10, random_seed=5))
initial_signatures = list(kernels.list_compiled_signatures())
spinetrace.track(simulation.frames, simulation.seeds, pixel_size=simulation.pixel_size).tables()
print(json.dumps([entry for entry in kernels.list_compiled_signatures() if entry not in initial_signatures]))
"""


def test_default_tracking_calls_only_listed_kernels(tracked_result):
    """If this fails, run `scripts/list_kernels.py`."""
    listed_signatures = json.loads(kernels.SIGNATURES_FILE.read_text())
    compiled_signatures = json.loads(
        subprocess.run([sys.executable, "-c", TRACKING_SCRIPT], capture_output=True, check=True).stdout
    )
    assert len(compiled_signatures) > 40
    assert [entry for entry in compiled_signatures if entry not in listed_signatures] == []
