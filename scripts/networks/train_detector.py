"""Trains the network that detects spines. Run it again with the same directory to resume."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from crops import read_crop
from detector_examples import CELL_SIZE_UM, render_field
from detector_marks import convert_marked_stacks, convert_outlined_crop
from detector_model import DetectorNetwork
from torch.nn import functional
from training import DEVICE, build_parser, export_graph, map_in_processes, run_training

from spinetrace.core.detection.context_features import ContextFeatures
from spinetrace.core.detection.network import OUTPUT_STRIDE
from spinetrace.core.detection.normalization import CONTEXT_LEVEL_OFFSETS
from spinetrace.core.networks.runtime import Network

WINDOW_CELLS = 48  # the side of a window, in output pixels
BATCH_FRACTIONS = {"rendered": 13 / 16, "marked": 1 / 16, "crops": 2 / 16}
WINDOWS_PER_FIELD, WINDOWS_PER_STACK, WINDOWS_PER_CROP = 24, 30, 10
OUTPUT_WEIGHTS = torch.tensor([1.0, 0.15, 0.1, 0.7], device=DEVICE)
UNIFORM_FRACTION = 0.2  # of the windows lie anywhere, so that empty background is learned too


def sample_window(rng, example):
    """Return (levels, 96, 96) inputs, and (8, 48, 48) targets and their weights, as float16."""
    level_count, *sides, _ = example.targets.shape
    position = example.positions[rng.integers(len(example.positions))]
    if rng.random() < UNIFORM_FRACTION:
        position = rng.uniform(0, [level_count - 1, *np.multiply(sides, CELL_SIZE_UM)])
    level = int(np.clip(round(position[0] + rng.normal(0, 0.9)), 0, level_count - 1))
    top, left = (
        int(np.clip(coordinate / CELL_SIZE_UM - WINDOW_CELLS * rng.uniform(0.2, 0.8), 0, side - WINDOW_CELLS))
        for coordinate, side in zip(position[1:], sides, strict=True)
    )
    window = example.normalized_image.extract_window(
        level, *(OUTPUT_STRIDE * cells for cells in (top, left, WINDOW_CELLS, WINDOW_CELLS))
    )
    box = level, slice(top, top + WINDOW_CELLS), slice(left, left + WINDOW_CELLS)
    labels = np.concatenate([example.targets[box], example.weights[box]], axis=2)
    return window.astype(np.float16), np.moveaxis(labels, 2, 0)


def sample_rendered_windows(seed):
    """Return training windows from the field that `seed` determines."""
    example, rng = render_field(seed), np.random.default_rng([1, *seed])
    return [sample_window(rng, example) for _ in range(WINDOWS_PER_FIELD)]


def sample_marked_windows(teacher, directory):
    """Return training windows from the marked stacks in `directory`. `teacher` locates the heads."""
    rng = np.random.default_rng(0)
    examples = convert_marked_stacks(directory, teacher)
    return [sample_window(rng, example) for example in examples for _ in range(WINDOWS_PER_STACK)]


def sample_crop_windows(teacher, indexed_directory):
    """Return training windows from one crop, given as (random seed, directory)."""
    rng, crop = np.random.default_rng(indexed_directory[0]), read_crop(indexed_directory[1])
    return [sample_window(rng, convert_outlined_crop(rng, crop, teacher)) for _ in range(WINDOWS_PER_CROP)]


def load_windows(arguments):
    """Return the inputs and the labels of each source."""
    path = arguments.windows or arguments.directory / "windows.pt"
    if not path.exists():
        jobs = {"rendered": (sample_rendered_windows, [(arguments.seed, index) for index in range(arguments.scenes)])}
        if arguments.start:
            constants = {"context_weights": np.zeros(len(ContextFeatures._fields))}
            teacher = Network((arguments.start / "network.onnx").read_bytes(), constants)
            jobs["marked"] = partial(sample_marked_windows, teacher), arguments.marked
            jobs["crops"] = partial(sample_crop_windows, teacher), list(enumerate(arguments.crops))
        sources = {}
        for name, job in jobs.items():
            if windows := [window for group in map_in_processes(*job) for window in group]:
                sources[name] = [torch.from_numpy(np.array(field)) for field in zip(*windows, strict=True)]
        torch.save(sources, path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)
    return torch.load(path, DEVICE)


def compute_losses(network, sources, batch_size):
    """Return the loss of each output for one new batch, whose windows are mirrored and transposed at random."""
    batches = []
    for name, fields in sources.items():
        rows = torch.randint(len(fields[0]), (round(BATCH_FRACTIONS[name] * batch_size),), device=DEVICE)
        batches.append([field[rows] for field in fields])
    windows, labels = (torch.cat(tensors).float() for tensors in zip(*batches, strict=True))
    flags = torch.rand(4, len(windows), 1, 1, 1, device=DEVICE) < 0.5
    for flag, transform in zip(flags, (lambda x: x.flip(2), lambda x: x.flip(3), lambda x: x.mT), strict=False):
        windows, labels = (torch.where(flag, transform(maps), maps) for maps in (windows, labels))
    gain = (0.08 * torch.randn(len(windows), 1, 1, 1, device=DEVICE)).exp()
    logits = network(gain * torch.where(flags[3], windows.flip(1), windows))[1].float()
    targets, weights = labels.chunk(2, 1)
    errors = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return (errors * weights * (1 + targets)).mean((0, 2, 3)) * OUTPUT_WEIGHTS  # heads are rare, so count double


def main():
    """Train the detector, and export it as ONNX."""
    parser = build_parser(__doc__, step_count=20000, learning_rate=1.2e-3, scene_count=3000)
    parser.add_argument("--start", type=Path, help="the directory of an earlier run, to continue from")
    parser.add_argument("--marked", type=Path, nargs="*", default=[], help="directories of marked real stacks")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--windows", type=Path, help="a file of training windows to share between runs")
    arguments = parser.parse_args()
    if (arguments.marked or arguments.crops) and not arguments.start:
        parser.error("--marked and --crops need --start, whose network completes their labels")
    arguments.directory.mkdir(exist_ok=True)
    sources = load_windows(arguments)
    torch.manual_seed(arguments.seed)
    network = DetectorNetwork().to(DEVICE, memory_format=torch.channels_last)
    if arguments.start:
        network.load_state_dict(torch.load(arguments.start / "checkpoint.pt", DEVICE)[1])
    run_training(
        network,
        [network["outputs"]],
        [partial(compute_losses, network, sources, arguments.batch_size)],
        arguments,
        0.02,
    )
    window = torch.zeros(1, len(CONTEXT_LEVEL_OFFSETS), 96, 96)
    export_graph(network, window, ["features", "logits"], arguments.directory / "network.onnx")


if __name__ == "__main__":
    main()
