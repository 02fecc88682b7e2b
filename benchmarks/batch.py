"""Measures the speedup of a batch on two workers: python benchmarks/batch.py [SERIES_COUNT]"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import tifffile

import spinetrace
from spinetrace.datasets.series import Recipe, simulate


def write_study(directory: Path, series_count: int) -> Path:
    """Write `series_count` simulated series to `directory`, and return the path of their sheet."""
    rows = []
    for number in range(series_count):
        case = simulate(Recipe(frames=20, height=10, width=14, pixel_size=0.08, spines=6, random_seed=number))
        tifffile.imwrite(directory / f"{number}.tif", case.frames, imagej=True, metadata={"axes": "TYX"})
        case.seeds.round().to_csv(directory / f"{number}.csv", index=False)
        rows.append({"image": f"{number}.tif", "seeds": f"{number}.csv", "pixel_size": case.pixel_size})
    pd.DataFrame(rows).to_csv(directory / "sheet.csv", index=False)
    return directory / "sheet.csv"


def main(series_count: int) -> None:
    """Print the time on one worker and on two, and whether the tables are identical."""
    with TemporaryDirectory() as temporary_directory:
        directory = Path(temporary_directory)
        seconds = []
        sheet = write_study(directory, series_count)
        spinetrace.track(directory / "0.tif", directory / "0.csv", pixel_size=0.08)  # so that neither run compiles
        for workers in (1, 2):
            start = time.perf_counter()
            study = spinetrace.batch(sheet, directory / f"on-{workers}", workers=workers)
            seconds.append(time.perf_counter() - start)
            print(f"{workers} worker(s): {seconds[-1]:.1f} s for {series_count} series, {len(study.failures)} failed")
        serial_table, parallel_table = (
            (directory / f"on-{workers}" / "measurements.csv").read_bytes() for workers in (1, 2)
        )
        print(
            f"Two workers are {seconds[0] / seconds[1]:.2f} times as fast. Same table: {serial_table == parallel_table}"
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100)
