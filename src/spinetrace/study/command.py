"""`spinetrace batch`, `sheet` and `plot`. They import the numerical libraries only when they run."""

import sys
from pathlib import Path
from typing import Any

import click

_PATH = click.Path(path_type=Path, readable=False)


@click.command()
@click.argument("sheet", type=_PATH, required=False)
@click.option(
    "--out", type=_PATH, required=True, metavar="DIR", help="Output directory, with a subdirectory for each row."
)
@click.option("--workers", type=int, metavar="N", help="Processes on this computer. Default: one for each core.")
@click.option(
    "--scheduler", metavar="ADDRESS", help="A Dask cluster that sees the same files, such as tcp://host:8786."
)
@click.option(
    "--by", multiple=True, metavar="COLUMN", help="The groups. Repeatable. Default: group, genotype, condition."
)
@click.option("--unit", metavar="COLUMN", help="The experimental unit. Default: animal, mouse, cell or series.")
@click.option(
    "--paired/--unpaired",
    default=None,
    help="Does an animal's name mean the same one in every group? Default: yes, unless the genotypes differ.",
)
def batch(**options: Any) -> None:
    """Track a study. SHEET has a row for each series: image, seeds, any option of `track`, and your own columns.

    Run it again to resume. With no SHEET, it only brings corrections into the tables.
    """
    from spinetrace.study import running

    study = running.batch(**options, progress=_show_progress)
    if study.tables:
        click.echo(
            f"The tables of {len(study.series)} series are in {options['out']}. "
            f"Groups: {', '.join(study.by) or 'none'}. Each {study.unit or 'series'} counts once in the summaries."
        )
    for failure in study.failures.values():
        click.echo(f"Error: {failure}", err=True)
    if study.failures:
        sys.exit(1)


@click.command()
@click.argument("images", type=_PATH, nargs=-1, required=True)
@click.option("--out", type=_PATH, required=True, metavar="CSV", help="The sheet to write.")
def sheet(images: tuple[Path, ...], out: Path) -> None:
    """Start a sheet for `batch`. IMAGES are files, or folders to search, perhaps laid out as group/animal/file."""
    from spinetrace.study.drafts import new_sheet

    click.echo(f"{out} lists {len(new_sheet(images, out))} series. Check its groups and animals, and fill in the rest.")


@click.command()
@click.argument("source", type=_PATH)
@click.argument("name")
@click.option("--out", type=_PATH, required=True, metavar="FILE", help="Ending in .svg, .pdf or .png.")
@click.option("--spine", type=int, metavar="N", help="The spine to highlight.")
@click.option("--frame", type=int, default=0, metavar="N", help="For summed. Default: 0.")
def plot(**options: Any) -> None:
    """Save a plot of SOURCE: a project, or the folder of a batch.

    NAME is figure, summed, any column, or for a study groups. An invalid name lists the valid ones.
    """
    from spinetrace.study.saved_plots import save_plot

    save_plot(**options)


def _show_progress(finished_count: int, row_count: int) -> None:
    """Print the progress to stderr. On a terminal, each report overwrites the previous one."""
    is_terminal = sys.stderr.isatty()
    prefix = "\r" if is_terminal else ""
    ends_line = finished_count == row_count or not is_terminal
    click.echo(f"{prefix}{finished_count} of {row_count} rows", err=True, nl=ends_line)
