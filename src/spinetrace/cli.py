"""The `spinetrace` command. It imports the heavy libraries only once a command runs."""

import atexit
import errno
import gc
import json
import logging
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

import click

from spinetrace.core.errors import InputError
from spinetrace.core.image.metadata import METADATA_FIELDS, OPTION_PREFIX
from spinetrace.core.messages import OptionFormatter, format_log_record, format_message
from spinetrace.core.option_flags import SETTINGS_WITH_FLAGS, format_flag
from spinetrace.core.settings import (
    MATCH_TOLERANCE_UM,
    METHODS,
    OBJECT_KIND_NAMES,
    SCORED_MARGIN_UM,
    Settings,
    TrainingSettings,
    parse_pixel_size,
)
from spinetrace.study.command import batch, plot, sheet
from spinetrace.ui.wording import WORDING_VARIABLE, format_control

_PATH_TYPE = click.Path(path_type=Path, readable=False)
_STAGE_POSITION_OPTION = click.option(
    "--stage-position", type=int, metavar="N", help="Which position, scene or series of the file, from 0."
)
_SWC_OPTION = click.option(
    "--swc", type=_PATH_TYPE, metavar="FILE", help="A traced dendrite in µm, from SNT or neuTube, to use as the shaft."
)
_SETTING_HELP = {
    setting.name: setting.metadata["help"] + ("" if setting.default is None else f" Default: {setting.default}.")
    for setting in (*fields(Settings), *fields(TrainingSettings))
}
_DAYS_EPILOG = """\b
Actions for --do, with positions in pixels and slices:
  link SPINE FRAME OTHER FRAME     join two spines into one
  unlink SPINE FRAME               start a new spine from this frame
  add FRAME Y X [Z]                add a missed spine
  place SPINE FRAME Y X [Z]        set its position in this frame
  remove SPINE                     delete a false detection
  mark SPINE FRAME WHAT            new, lost, present, absent or unobservable
  confirm SPINE [FRAME...]         confirm its presence states
  dismiss FRAME Y X [Z]            reject a possibly missed spine
  classify SPINE CLASS [FRAME...]  mushroom, stubby, thin, filopodium or auto
  stretch DENDRITE FRAME Y X Y X   count between these two ends
  unstretch DENDRITE               remove that dendritic segment
  gains sought|unsought            whether every frame was searched for gains
  accept                           accept the next step of guided scoring"""
_DENDRITES_EPILOG = """\b
Actions for --do, with positions in pixels and slices of the first frame:
  add Y X Y X [Z Z]    add a branch between these two ends
  cut Y X [Z]          split a tree at this point
  join Y X Y X [Z Z]   connect the trees at these two points
  delete BRANCH        remove a branch; later branches are renumbered
  root Y X [Z]         measure path distances from this point
  reset                restore the automatic tree"""


def _format_settings_help(settings_type: type[Settings | TrainingSettings]) -> str:
    """Return the help text for the fields of `settings_type` that have no flag."""
    names = [setting.name for setting in fields(settings_type) if setting.name not in SETTINGS_WITH_FLAGS]
    return "Settings for --set:\n\n" + "\n\n".join(f"{name}: {_SETTING_HELP[name]}" for name in names)


def _add_nwb_options[Command: Callable[..., Any]](command: Command) -> Command:
    """Add an option to `command` for each NWB metadata field."""
    for name, spec in reversed(METADATA_FIELDS.items()):
        flag = f"--{OPTION_PREFIX}{name}".replace("_", "-")
        command = click.option(flag, metavar="TEXT", help=spec.description)(command)
    return command


class _CommandGroup(click.Group):
    """A group whose default command for a file is `gui`."""

    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        """Resolve `spinetrace FILE` as `spinetrace gui FILE`."""
        is_file = args[0] not in self.commands and (Path(args[0]).suffix or Path(args[0]).exists())
        return super().resolve_command(ctx, ["gui", *args] if is_file else args)


@click.group(cls=_CommandGroup, invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="napari-spinetrace")
@click.pass_context
def command_group(context: click.Context) -> None:
    """Outline and measure dendritic spines through a time series. With no command, opens napari."""
    if context.invoked_subcommand is None:
        context.invoke(gui)


@command_group.command()
@click.argument("file", type=_PATH_TYPE, required=False)
def gui(file: Path | None = None, track_immediately: bool = False) -> None:
    """Open napari on an image or a project, or on the simulated sample."""
    if not _has_display():
        raise InputError("There is no screen to open a window on. Use `spinetrace track`, or try `spinetrace demo`.")
    try:
        import qtpy  # noqa: F401
    except ImportError as error:
        raise InputError('The window needs Qt. In your clone of Spinetrace, run: pip install ".[all]"') from error
    from spinetrace.ui.app import run_application

    run_application(file, track_immediately=track_immediately)


@command_group.command(epilog=_format_settings_help(Settings))
@click.argument("image", type=_PATH_TYPE, nargs=-1, required=True)
@click.option(
    "--out", type=_PATH_TYPE, required=True, metavar="DIR", help="Directory for labels.tif and measurements.csv."
)
@click.option(
    "--seeds", type=_PATH_TYPE, metavar="CSV", help="A click on each head: spine, frame, y, x, z. Default: detect."
)
@click.option(
    "--start", type=_PATH_TYPE, metavar="FILE", help="Another tool's labels, probabilities or ROIs, as seeds."
)
@click.option("--start-frame", type=int, default=0, metavar="N", help="The frame that --start belongs to.")
@click.option(
    "--landmarks", type=_PATH_TYPE, metavar="CSV", help="Corresponding points in several frames: landmark, frame, y, x."
)
@click.option(
    "--marks",
    type=_PATH_TYPE,
    metavar="CSV",
    help="Fixed marks for every frame: spine, frame, y, x, z, state.",
)
@click.option(
    "--stretch", type=_PATH_TYPE, metavar="CSV", help="The ends of each stretch to count on: dendrite, frame, y, x, z."
)
@_SWC_OPTION
@click.option(
    "--reference-stretches", type=_PATH_TYPE, metavar="CSV", help="Like --seeds: the shaft to measure a spine against."
)
@click.option(
    "--anchors", type=_PATH_TYPE, metavar="LABELS", help="A label stack, or ImageJ ROIs. Each is kept as it is."
)
@click.option("--prior", type=_PATH_TYPE, metavar="FILE", help="From `spinetrace train`. Default: the built-in prior.")
@click.option("--method", metavar="|".join(METHODS), help=_SETTING_HELP["method"])
@click.option("--particles", metavar="N", help=_SETTING_HELP["particles"])
@click.option("--random-seed", metavar="N", help=_SETTING_HELP["random_seed"])
@click.option("--pixel-size", type=parse_pixel_size, metavar="UM", help="In µm, or YxX. Default: from the file.")
@click.option("--z-step", type=float, metavar="UM", help="In µm. Default: from the file.")
@click.option("--axes", metavar="TCYX", help="The order of the file's axes. Default: from the file.")
@click.option("--channel", type=int, metavar="N", help="Counted from 0.")
@_STAGE_POSITION_OPTION
@click.option(
    "--skip-corrections",
    multiple=True,
    metavar="NAMES",
    help="Turn off scan-offset, repeat-motion, slice-motion, stimulation-light, padding or all.",
)
@click.option("--omit-frames", metavar="3,7-9", help="Frames to exclude, from 0. Spines are unobservable in them.")
@click.option("--times", type=_PATH_TYPE, metavar="CSV", help="frame, and seconds, minutes, hours, days or dates.")
@click.option("--frame-interval", metavar="TIME", help="Instead of --times: seconds, or as in 2min or 4d.")
@click.option(
    "--also",
    multiple=True,
    metavar="KIND",
    help="tables, xlsx, plots, report, overlay, movie, heads, necks, ome, rois, nwb, swc or dendrites.",
)
@click.option("--stimulus", metavar="TIME", help="In minutes from the first frame, or in frames if there are no times.")
@click.option("--stimulated", metavar="3,7", help="The stimulated spines.")
@click.option("--baseline", metavar="TIME", help="How long before the stimulus counts towards V0. Default: all.")
@click.option("--transient", metavar="0-5", help="A window after the stimulus.")
@click.option("--sustained", metavar="15-60", help="A later window.")
@click.option("--neighbourhood", metavar="UM", help="Along the dendrite, from a stimulated spine. Default: 5.")
@_add_nwb_options
@click.option("--project", type=_PATH_TYPE, metavar="FILE", help="Save a new project too, to review in napari.")
@click.option("--set", "assignments", multiple=True, metavar="NAME=VALUE", help="Any setting below. Repeatable.")
def track(image: tuple[Path, ...], assignments: tuple[str, ...], **options: Any) -> None:
    """Track the spines in IMAGE: a file, a directory, or a file for each time point."""
    flag_values = {name: value for name in SETTINGS_WITH_FLAGS if (value := options.pop(name, None)) is not None}
    assigned_values = {
        name.strip().lower().replace("-", "_"): value for name, value in _parse_assignments(assignments).items()
    }
    user_values = assigned_values | flag_values
    settings = {name: value for name, value in vars(Settings.from_mapping(user_values)).items() if name in user_values}
    from spinetrace.api import tracking

    with _show_progress_bar() as progress:
        result = tracking.track(image, **options, progress=progress, **settings)
    click.echo(f"Tracked {len(result.state.seeds)} spines through {len(result.series)} frames into {options['out']}")


@command_group.command(epilog=_DAYS_EPILOG)
@click.argument("file", type=_PATH_TYPE)
@click.option("--do", "actions", multiple=True, metavar="ACTION", help="One of those below, in quotes. Repeatable.")
@click.option("--project", type=_PATH_TYPE, metavar="FILE", help="Save the work as a new project.")
@click.option("--out", type=_PATH_TYPE, metavar="DIR", help="Write the results, as `track` does.")
@click.option("--also", multiple=True, metavar="KIND", help="As for `track`.")
@click.option(
    "--doubts", is_flag=True, help="Print the review queue, by descending error probability, instead of the table."
)
@click.option("--next-step", is_flag=True, help="Print the next step of guided scoring instead of the table.")
def days(file: Path, actions: tuple[str, ...], doubts: bool, next_step: bool, **outputs: Any) -> None:
    """Print a project's table of spines by day as CSV, after any corrections. FILE itself is never changed."""
    if actions and not (outputs["out"] or outputs["project"]):
        raise InputError("--do has no effect without --out or --project. Give one of them.")
    if doubts and next_step:
        raise InputError("--doubts and --next-step each replace the table. Give one of them.")
    from spinetrace.api.days import Days

    review = Days.open(file)
    for action in actions:
        review.do(action)
    if next_step:
        table = review.get_step().table()
    elif doubts:
        table = review.doubts()
    else:
        table = review.spines.table()
    review.save(**outputs)
    click.echo(table.to_csv(index=False, lineterminator="\n"), nl=False)


@command_group.command(epilog=_DENDRITES_EPILOG)
@click.argument("file", type=_PATH_TYPE)
@_SWC_OPTION
@click.option("--do", "actions", multiple=True, metavar="ACTION", help="One of those below, in quotes. Repeatable.")
@click.option("--project", type=_PATH_TYPE, metavar="FILE", help="Save the work as a new project.")
@click.option("--out", type=_PATH_TYPE, metavar="DIR", help="Write the results, as `track` does.")
@click.option("--also", multiple=True, metavar="KIND", help="As for `track`.")
@click.option("--ends", is_flag=True, help="Print the positions of each branch's ends instead of the table.")
def dendrites(file: Path, swc: Path | None, actions: tuple[str, ...], ends: bool, **outputs: Any) -> None:
    """Print a project's table of dendrites as CSV, after any corrections to its tree. FILE itself is never changed."""
    from spinetrace.api.dendrites import Dendrites
    from spinetrace.core.frames.tree_mapping import NO_DENDRITE_MESSAGE

    editor = Dendrites.open(file)
    if swc is not None:
        editor.load_swc(swc)
    for action in actions:
        editor.do(action)
    table = editor.list_branches() if ends else editor.result.dendrites
    editor.save(**outputs)
    if table.empty and editor.project.state.tree is None:
        click.echo(NO_DENDRITE_MESSAGE, err=True)
    click.echo(table.to_csv(index=False, lineterminator="\n"), nl=False)


@command_group.command()
@click.argument("a", type=_PATH_TYPE)
@click.argument("b", type=_PATH_TYPE)
@click.option("--out", type=_PATH_TYPE, metavar="DIR", help="Write the scores and the lists of disagreements.")
@click.option("--pixel-size", type=parse_pixel_size, metavar="UM", help="In µm, or YxX. Required for two tables.")
@click.option("--z-step", type=float, metavar="UM", help="For two tables. Without it, depths are ignored.")
@click.option(
    "--tolerance",
    default=MATCH_TOLERANCE_UM,
    metavar="UM",
    help=f"The maximum lateral distance between two marks of one spine. Default: {MATCH_TOLERANCE_UM:g}.",
)
@click.option(
    "--margin",
    default=SCORED_MARGIN_UM,
    metavar="UM",
    help=f"The scored region extends this far from a scorer's marks, or inf. Default: {SCORED_MARGIN_UM:g}.",
)
@click.option("--image", type=_PATH_TYPE, metavar="IMAGE", help="The projects' image, if it has moved.")
def compare(**options: Any) -> None:
    """Print the agreement of scorer B with scorer A. Each is a project or a table of marks, of one image."""
    from spinetrace.api import agreement

    click.echo(agreement.compare(**options).format_summary())


@command_group.command("measure-again")
@click.argument("file", type=_PATH_TYPE)
@click.option(
    "--out", type=_PATH_TYPE, required=True, metavar="DIR", help="Directory for labels.tif and measurements.csv."
)
@click.option("--also", multiple=True, metavar="KIND", help="As for track.")
@click.option("--project", type=_PATH_TYPE, metavar="FILE", help="Save a new project with the new measurements too.")
def measure_again(**options: Any) -> None:
    """Measure a project with the current photometry. Its outlines and edits stay, and its file is not changed."""
    from spinetrace.api import measurement

    result = measurement.measure_again(**options)
    click.echo(f"Measured {len(result.state.seeds)} spines again into {options['out']}")


@command_group.command()
@click.argument("image", type=_PATH_TYPE, nargs=-1, required=True)
@click.option("--axes", metavar="TCYX", help="Read the file's axes in this order.")
@_STAGE_POSITION_OPTION
@click.option("--json", "as_json", is_flag=True, help="For programs, in µm and seconds.")
def info(image: tuple[Path, ...], axes: str | None, stage_position: int | None, as_json: bool) -> None:
    """Show how IMAGE is read: its axes, pixel size and times, with guesses marked."""
    from spinetrace.io.images import ImageSource, describe_image

    description = describe_image(ImageSource(image[0], axes, None, image[1:], stage_position))
    if as_json:
        click.echo(json.dumps(description.to_dict()))
        return
    for line in description.format_lines():
        click.echo(format_message(line, format_flag))


@command_group.command(epilog=_format_settings_help(TrainingSettings))
@click.argument("masks", type=_PATH_TYPE, nargs=-1, required=True)
@click.option(
    "--out", type=_PATH_TYPE, required=True, metavar="FILE", help="The prior to write, such as lab.spineprior."
)
@click.option(
    "--images",
    type=_PATH_TYPE,
    multiple=True,
    metavar="IMAGES",
    help="What the masks were drawn on: a directory, paired by file name, or repeat it for each mask in order.",
)
@click.option("--objects", metavar="|".join(OBJECT_KIND_NAMES), help=_SETTING_HELP["objects"])
@click.option("--pixel-size", type=float, metavar="UM", help="Of the masks, in µm. Default: from the files.")
@click.option("--set", "assignments", multiple=True, metavar="NAME=VALUE", help="Any setting below. Repeatable.")
def train(masks: tuple[Path, ...], assignments: tuple[str, ...], objects: str | None, **options: Any) -> None:
    """Learn a prior from MASKS: files, directories or zips of TIFF, PNG or ImageJ ROIs. Subdirectories are classes.

    Masks with their images also adapt the outline network. A project gives its corrected outlines with their images,
    and its points adapt the detector.
    """
    settings = TrainingSettings.from_mapping(
        _parse_assignments(assignments) | ({"objects": objects} if objects else {})
    )
    from spinetrace.api import training

    options["images"] = options["images"] or None
    click.echo(training.train(masks, **options, **vars(settings)).summary())


@command_group.command()
@click.option("--out", type=_PATH_TYPE, default="sample-results", metavar="DIR", help="With no screen, write here.")
@click.pass_context
def demo(context: click.Context, out: Path) -> None:
    """Track the simulated sample: in napari, or with no screen into a directory."""
    from spinetrace.io.sample import SAMPLE_IMAGE, SAMPLE_SEEDS

    if _has_display():
        context.invoke(gui, track_immediately=True)
    else:
        command_group.main(
            ["track", str(SAMPLE_IMAGE), f"--seeds={SAMPLE_SEEDS}", f"--out={out}", "--also=overlay"],
            standalone_mode=False,
        )


@command_group.command()
@click.option("--out", type=_PATH_TYPE, default="sample", metavar="DIR", help="Default: sample.")
def sample(out: Path) -> None:
    """Copy the simulated samples into a directory, to try the other commands on."""
    from spinetrace.io.sample import copy_sample

    copy_sample(out)
    click.echo(f"Copied the samples into {out}")


command_group.add_command(batch)
command_group.add_command(plot)
command_group.add_command(sheet)


class _LogFormatter(logging.Formatter):
    """Formats a record as its message alone, with each option named by `format_option`."""

    def __init__(self, format_option: OptionFormatter) -> None:
        super().__init__()
        self._format_option = format_option

    def formatMessage(self, record: logging.LogRecord) -> str:  # noqa: N802
        """Return the message of `record`, with no level or logger name."""
        return format_log_record(record, self._format_option)


def main() -> None:
    """Run the command line. Report input errors and a full disk as one line, with a non-zero exit status."""
    # The libraries create a million long-lived objects. Scanning them for garbage takes a fifth of a short run.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    format_option = format_control if os.environ.get(WORDING_VARIABLE) == "window" else format_flag
    log_handler = logging.StreamHandler()
    log_handler.setFormatter(_LogFormatter(format_option))
    log_handler.addFilter(lambda record: not record.name.startswith("distributed"))  # Dask's start-up messages
    logging.basicConfig(handlers=[log_handler])
    try:
        sys.exit(command_group.main(prog_name="spinetrace", standalone_mode=False))
    except InputError as error:
        sys.exit(f"Error: {format_message(error.message, format_option)}")
    except click.ClickException as error:
        click.echo(f"Error: {error.format_message()} See --help.", err=True)
        sys.exit(error.exit_code)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit reports it again
        sys.exit(f"Error: Cannot write {error.filename or 'the output'}: {error.strerror}. Free some space.")
    except click.Abort:
        sys.exit("Stopped.")


def _has_display() -> bool:
    return sys.platform in ("win32", "darwin") or bool(os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY"))


def _parse_assignments(assignments: tuple[str, ...]) -> dict[str, str]:
    """Return the values of the `--set NAME=VALUE` options, by name."""
    if invalid_assignments := [assignment for assignment in assignments if "=" not in assignment]:
        raise InputError(f"--set {invalid_assignments[0]} has no value. Write it as NAME=VALUE.")
    return dict(assignment.split("=", 1) for assignment in assignments)


@contextmanager
def _show_progress_bar() -> Iterator[Callable[[int, int], None] | None]:
    """Yield a callback that updates a progress bar, or None if stderr is not a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    with click.progressbar(length=100, label="Tracking (the first run also compiles)", file=sys.stderr) as bar:
        yield lambda completed_step_count, step_count: bar.update(100 * completed_step_count // step_count - bar.pos)
