"""The simulated samples that ship with the package."""

import shutil
from functools import partial
from pathlib import Path

from spinetrace.io.output_writer import Destination, OutputSet

_SAMPLE_DIRECTORY = Path(__file__).parent.parent / "sample_data"
SAMPLE_IMAGE = _SAMPLE_DIRECTORY / "simulated-dendrite.tif"
SAMPLE_SEEDS = _SAMPLE_DIRECTORY / "simulated-dendrite-seeds.csv"
SAMPLE_STACK = _SAMPLE_DIRECTORY / "simulated-days.tif"
SAMPLE_BRANCHES = _SAMPLE_DIRECTORY / "simulated-branches.tif"
SAMPLE_OUTPUT_SET_NAME = "the sample"


def copy_sample(output_directory: Path) -> None:
    """Copy the sample series, its seeds and the sample stacks.

    Parameters
    ----------
    output_directory : Path
        Created if missing. Modified files in it are not overwritten.
    """
    paths = SAMPLE_IMAGE, SAMPLE_SEEDS, SAMPLE_STACK, SAMPLE_BRANCHES
    writers = {path.name: partial(shutil.copyfile, path) for path in paths}
    Destination(output_directory, OutputSet(SAMPLE_OUTPUT_SET_NAME, list(writers))).write_files(writers)
