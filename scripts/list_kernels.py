"""Write `io/kernels.json`: the kernels that a typical run calls from Python. Run it after changing one's arguments."""

import json
from pathlib import Path

import spinetrace
from spinetrace.datasets.series import Recipe, simulate
from spinetrace.io import kernels


def list_kernel_signatures() -> list[list[object]]:
    """Track a small series, and list the kernels loaded. With a full cache, these are the ones that Python calls."""
    case = simulate(Recipe(frames=4, spines=10, height=8, width=10, random_seed=3))
    spinetrace.track(case.frames, case.seeds, pixel_size=case.pixel_size).tables()
    return sorted(kernels.list_compiled_signatures(), key=json.dumps)


if __name__ == "__main__":
    kernels._is_warm.set()
    Path(str(kernels.SIGNATURES_FILE)).write_text(
        "[\n" + ",\n".join(map(json.dumps, list_kernel_signatures())) + "\n]\n"
    )
