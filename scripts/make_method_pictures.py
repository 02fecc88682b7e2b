"""Makes the figures of docs/method.md: the diagram, and each step on the sample."""

from collections import defaultdict
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from spinetrace import Result, Settings
from spinetrace.analysis.aperture_overlay import compute_aperture_overlay
from spinetrace.core.image.series import Series
from spinetrace.core.models.spine.evidence import observe_spine
from spinetrace.core.models.spine.windows import locate_heads
from spinetrace.core.numerics.batching import run_task
from spinetrace.core.tracking.candidates import extract_contours
from spinetrace.io.images import ImageSource, open_image
from spinetrace.io.priors import load_builtin_prior
from spinetrace.io.sample import SAMPLE_IMAGE, SAMPLE_SEEDS
from spinetrace.io.tables import read_seeds
from spinetrace.project.project import Project
from spinetrace.project.seeding import parse_seed_table
from spinetrace.project.state import ProjectState

OUTPUT_DIRECTORY = Path(__file__).parent.parent / "docs" / "pictures"
SPINE, FRAME_BEFORE, FRAME_AFTER = 4, 3, 9  # the spine that grows, and a frame before and after its growth
YELLOW, BLUE = "#ffd23f", "#56b4e9"
STEPS = {
    "series": (0, 1, "Image series"),
    "template": (1, 1, "1. Template\nand dendrites"),
    "frame": (2, 1, "2. Each frame,\ndecomposed"),
    "seeds": (2, 2, "3. Spines: detected,\nor clicked"),
    "prior": (3, 2, "4. Shape prior"),
    "filter": (3, 1, "5. Network and\nparticle filter"),
    "edits": (3, 0, "Your corrections"),
    "measure": (4, 1, "6. Volumes\nand lengths"),
    "tables": (5, 1, "Tables and labels"),
}
ARROWS = (
    "series template", "template frame", "template seeds", "frame filter", "seeds filter", "prior filter",
    "edits filter", "filter measure", "measure tables",
)  # fmt: skip


def create_panels(*titles, height):
    """Return a row of axes with `titles`, in a figure `height` inches tall."""
    axes = Figure((9, height), layout="constrained").subplots(1, len(titles), squeeze=False)[0]
    for panel, title in zip(axes, titles, strict=True):
        panel.set_title(title, fontsize=10)
        panel.set_axis_off()
    return axes


def show_image(axes, image, lines=(), colour=YELLOW, **style):
    """Show `image` on the common intensity scale, with a square-root transform so that necks are visible."""
    axes.imshow(np.sqrt(np.clip(image / max_intensity, 0, 1)), cmap="gray", vmin=0, vmax=1)
    axes.autoscale(False)
    draw_lines(axes, lines, colour, **style)


def draw_lines(axes, lines, colour, **style):
    """Plot `lines`, which are (n, 2) arrays of y and x."""
    for line in lines:
        axes.plot(line[:, 1], line[:, 0], color=colour, **{"linewidth": 1} | style)


def zoom_to_spine(axes, frame, radius_um):
    """Limit `axes` to `radius_um` about the example spine's head in `frame`."""
    position = project.state.segmentations[SPINE, frame].position
    radius_px = radius_um / series.pixel_size
    axes.set(
        xlim=(position.x_px - radius_px, position.x_px + radius_px),
        ylim=(position.y_px + radius_px, position.y_px - radius_px),
    )


def read_intensity(frame):
    """Return the pixels of `frame`, less the background."""
    pixels = series.read_plane(frame, 0).astype(float)
    return pixels - np.quantile(pixels, 0.25)


def plot_diagram():
    """Plot the flow chart of the method."""
    (axes,) = create_panels("", height=2.6)
    boxes = {}
    axes.set(xlim=(-0.45, 5.5), ylim=(-0.3, 2.3))
    for name, (x, y, text) in STEPS.items():
        box = {"boxstyle": "round,pad=0.5", "facecolor": "#dcebf7" if text[0].isdigit() else "white"}
        boxes[name] = axes.text(x, y, text, ha="center", va="center", fontsize=9, bbox=box)
    for source, target in map(str.split, ARROWS):
        ends = {"patchA": boxes[source].get_bbox_patch(), "patchB": boxes[target].get_bbox_patch()}
        axes.annotate("", STEPS[target][:2], STEPS[source][:2], arrowprops={"arrowstyle": "-|>", "color": "k", **ends})
    return axes


def plot_template():
    """Plot one frame beside the template and its dendrite."""
    frame_axes, template_axes = create_panels("One frame", "The template, and the dendrite in it", height=3.2)
    template_model = project.series_model.templates[0]
    show_image(frame_axes, read_intensity(0))
    show_image(template_axes, template_model.plane.signal, [tube.line for tube in template_model.shafts.tubes])
    return frame_axes


def plot_frame():
    """Plot a frame's decomposition into shaft and residual."""
    slab = project.series_model.get_frame(FRAME_AFTER).full_decomposition
    shaft_axes, residual_axes = create_panels(
        "The shaft's fluorescence in one frame", "The residual, which holds the spines", height=3.2
    )
    show_image(shaft_axes, slab.shafts.intensity)
    show_image(residual_axes, slab.residual_image)
    return shaft_axes


def plot_detection():
    """Plot the heads detected in the first frame."""
    (axes,) = create_panels("Detected heads", height=3.2)
    show_image(axes, read_intensity(0))
    seeds = [(seed.position.x_px, seed.position.y_px) for seed in project.detect_spines() if seed.frame == 0]
    axes.scatter(*np.transpose(seeds), 200, "none", edgecolors=YELLOW)
    return axes


def plot_prior():
    """Plot five samples of each shape class."""
    rng = np.random.default_rng(0)
    all_axes = create_panels(*project.prior.class_names, height=1.3)
    for axes, name in zip(all_axes, project.prior.class_names, strict=True):
        shapes = np.hstack([distance[4:48, 5:-5] for distance in project.prior.sample_shapes(name, 5, rng)])
        axes.contourf(shapes, [-99, 0], colors="k")
        axes.set(aspect=1, ylim=(len(shapes), 0))
    return axes


def plot_network():
    """Plot the outline network's input and output, and the resulting outline."""
    image, logits, outline = create_panels("The frame", "The network's probability", "The outline", height=2.9)
    segmentation = project.state.segmentations[SPINE, FRAME_AFTER]
    registered_frame = project.series_model.get_frame(FRAME_AFTER)
    head_grid = series.grid.to_grid(segmentation.position.yx_px)
    heads = locate_heads(project.state.get_frame_segmentations(FRAME_AFTER).values(), series.grid)
    patch = run_task(observe_spine(project.prior.segmenter, registered_frame, head_grid, 0, heads, [0])).probabilities
    probability = np.zeros_like(registered_frame.full_decomposition.signal)
    patch.add_to(probability)
    logits.imshow(
        probability, cmap="magma", extent=(-0.5, series.plane_shape[1] - 0.5, series.plane_shape[0] - 0.5, -0.5)
    )
    for axes in image, outline:
        show_image(axes, read_intensity(FRAME_AFTER))
    outline.contour(result.labels[FRAME_AFTER] == SPINE, [0.5], colors=YELLOW, linewidths=1)
    for axes in image, logits, outline:
        zoom_to_spine(axes, FRAME_AFTER, 1.8)
    return image


def plot_particles():
    """Plot the curve evolution, and the particles before and after the growth."""
    titles = (
        "Frame 0: curves evolve",
        f"Frame {FRAME_BEFORE}: particles",
        f"Frame {FRAME_AFTER}: particles",
        "Its outline",
    )
    all_axes = create_panels(*titles, height=2.5)
    evolving = [states for states in recorded_states[0] if len(states) == 1]
    panel_states = np.vstack(evolving), recorded_states[FRAME_BEFORE][-1], recorded_states[FRAME_AFTER][-1], []
    for axes, frame, states in zip(all_axes, (0, FRAME_BEFORE, FRAME_AFTER, FRAME_AFTER), panel_states, strict=True):
        show_image(
            axes,
            read_intensity(frame),
            extract_contours(project.prior.space, series.grid, states),
            linewidth=0.5,
            alpha=0.5,
        )
        zoom_to_spine(axes, frame, 1.8)
    axes.contour(result.labels[FRAME_AFTER] == SPINE, [0.5], colors=YELLOW, linewidths=1)
    return axes


def plot_volume():
    """Plot the photometry aperture, and each spine's relative volume."""
    image, plot_axes = create_panels("The weights (yellow) and the reference (blue)", "Each spine's volume", height=3.2)
    overlay = compute_aperture_overlay(project, SPINE, FRAME_AFTER)
    show_image(image, read_intensity(FRAME_AFTER), overlay.weight_contours_px)
    draw_lines(image, [overlay.reference_line_px], BLUE, linewidth=2)
    for spine, rows in result.measurements.groupby("spine"):
        style = {"color": "#d55e00", "zorder": 3} if spine == SPINE else {"color": "0.7"}
        plot_axes.plot(rows.frame, rows.volume / rows.volume[rows.frame <= FRAME_BEFORE].mean(), **style)
    plot_axes.set_axis_on()
    plot_axes.set(xlabel="Frame", ylabel="V/V₀", xticks=range(0, len(series), 5))
    return image


def record_states(spine, frame, space, states):
    """Record the example spine's curves. This is a `CurveObserver`."""
    if spine == SPINE:
        recorded_states[frame].append(states)


opened_image = open_image(ImageSource(SAMPLE_IMAGE))
series = Series(opened_image.frames, opened_image.pixel_size, opened_image.times)
project = Project(
    series, Settings(), load_builtin_prior(), ProjectState(parse_seed_table(read_seeds(SAMPLE_SEEDS), series))
)
project.track_all_spines()
job = project.create_next_job()
recorded_states = defaultdict(list)
for update in job.run(observer=record_states):
    project.apply_job_update(job, update)
project.finish_job(job)
result = Result(project)
max_intensity = np.quantile(read_intensity(0), 0.999)
for plot_step in (
    plot_diagram,
    plot_template,
    plot_frame,
    plot_detection,
    plot_prior,
    plot_network,
    plot_particles,
    plot_volume,
):
    step_name = plot_step.__name__.removeprefix("plot_")
    plot_step().figure.savefig(OUTPUT_DIRECTORY / f"method-{step_name}.png", dpi=90, bbox_inches="tight")
