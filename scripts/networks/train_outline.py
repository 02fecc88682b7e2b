"""Trains the network that outlines spines. Run it again with the same directory to resume."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from crops import read_crop
from outline_augmentation import augment_batch, build_plain_windows
from outline_examples import convert_crop, render_flat_scene, render_solid_scene
from outline_model import OutlineNetwork
from torch.nn import functional
from training import DEVICE, build_parser, export_graph, map_in_processes, run_training

from spinetrace.core.networks.outline_inputs import (
    WIDE_WINDOW_SIDE,
    WINDOW_SIDE,
    get_window_coordinates,
)

SMALL_WINDOW_SIDE = 48  # only in training, where it holds most spines at half the cost
BATCH_FRACTIONS = {SMALL_WINDOW_SIDE: 1.2, WINDOW_SIDE: 1.0, WIDE_WINDOW_SIDE: 0.4}
CONVENTION_WEIGHTS = torch.tensor([1.0, 0.1, 0.1, 0.35, 0.1], device=DEVICE)
DICE_BIAS = 0.35  # the expected Dice is highest for pixels over a probability of half the Dice, about 0.42
PRESENCE_WEIGHT, CLASS_WEIGHT = 0.08, 0.12


def collate_examples(examples):
    """Return one tensor for each field of `examples`."""
    return [torch.from_numpy(np.array(field)) for field in zip(*examples, strict=True)]


def render_scene(crop_directories, seed):
    """Return the examples of one scene: 3D for an even last element of `seed`, and planar for an odd one."""
    if seed[-1] % 2 == 0:
        return render_solid_scene(seed)
    indices = np.random.default_rng(seed).permutation(len(crop_directories))[:6]
    return render_flat_scene(seed, [read_crop(crop_directories[index]) for index in indices])


def load_rendered_examples(arguments):
    """Load the rendered examples, first rendering them if their file does not exist."""
    path = arguments.rendered or arguments.directory / "rendered.pt"
    if not path.exists():
        seeds = [(arguments.seed, index) for index in range(arguments.scenes)]
        scenes = map_in_processes(partial(render_scene, arguments.crops), seeds)
        torch.save(collate_examples([example for scene in scenes for example in scene]), path.with_suffix(".partial"))
        path.with_suffix(".partial").replace(path)
    return torch.load(path, DEVICE)


def compute_losses(network, real, rendered, arguments, side, coordinates):
    """Return the mask, presence and class losses of one new batch."""
    batch_size = round(arguments.batch_size * BATCH_FRACTIONS[side])
    real_count = round(arguments.real_fraction * batch_size)
    real_rows = torch.randint(len(real[0]), (real_count,), device=DEVICE)
    rendered_rows = torch.randint(len(rendered[0]), (batch_size - real_count,), device=DEVICE)
    images, layers, neighbours_um, classes = (
        torch.cat([real_field[real_rows], rendered_field[rendered_rows]])
        for real_field, rendered_field in zip(real, rendered, strict=True)
    )
    is_real = (torch.arange(len(images), device=DEVICE) < real_count).view(-1, 1, 1, 1)
    with torch.autocast(DEVICE.type, enabled=False):
        windows, targets = augment_batch(images, layers, neighbours_um, is_real, side, coordinates)
    features, logits = network(windows)
    mask_logits, logits = network.readout(features).float(), logits.float()
    is_present, valid = classes.any(1).float(), windows[:, 1:2]
    entropy = functional.binary_cross_entropy_with_logits(mask_logits, targets, reduction="none")
    probabilities, targets = mask_logits.sigmoid() * valid, targets * valid
    areas = targets.sum((2, 3))
    dice = (2 * (probabilities * targets).sum((2, 3)) + 2) / (probabilities.sum((2, 3)) + areas + 2)
    mask_losses = (entropy * valid).sum((2, 3)) / (areas[:, :1] + 60) + 0.5 * (1 - dice)
    mask_loss = ((mask_losses * CONVENTION_WEIGHTS).sum(1) * is_present).mean()
    presence_loss = functional.binary_cross_entropy_with_logits(logits[:, 0], is_present)
    log_classes = logits[:, 1:].log_softmax(1)
    class_losses = -(log_classes - 30 * ~classes).logsumexp(1) - 0.01 * log_classes.mean(1)
    return torch.stack([mask_loss, PRESENCE_WEIGHT * presence_loss, CLASS_WEIGHT * (class_losses * is_present).mean()])


@torch.no_grad()
def report_validation(network, directories, side):
    """Print the Dice coefficient and class accuracy on the crops in `directories`."""
    images, layers, _, classes = collate_examples([convert_crop(read_crop(path)) for path in directories])
    windows, targets = build_plain_windows(images, layers, side)
    features, logits = network(windows)
    masks = (network.readout(features)[:, 0] > 0) * windows[:, 1]
    dice = 2 * (masks * targets).sum((1, 2)) / (masks + targets).sum((1, 2))
    accuracy = classes.gather(1, logits[:, 1:].argmax(1, keepdim=True)).float().mean()
    print(f"side {side}: Dice {dice.mean():.4f}, under 0.7 {(dice < 0.7).float().mean():.3f}, classes {accuracy:.3f}")


def main():
    """Train the outline network, and export it as ONNX with its readout weights."""
    parser = build_parser(__doc__, step_count=20000, learning_rate=3e-3, scene_count=3600)
    parser.add_argument("--validation", type=Path, nargs="*", default=[], help="crops to report on, and not learn")
    parser.add_argument("--start", type=Path, help="the directory of an earlier run, to continue from")
    parser.add_argument("--rendered", type=Path, help="a file of rendered examples to share between runs")
    parser.add_argument("--freeze-statistics", action="store_true", help="of batch normalization, with --start")
    parser.add_argument("--widths", type=int, nargs=4, default=[24, 32, 48, 64])
    parser.add_argument("--batch-size", type=int, default=96)
    parser.add_argument("--real-fraction", type=float, default=0.6, help="of each batch")
    arguments = parser.parse_args()
    arguments.directory.mkdir(exist_ok=True)
    arguments.crops = sorted(set(arguments.crops) - set(arguments.validation))
    rendered = load_rendered_examples(arguments)
    real = [field.to(DEVICE) for field in collate_examples([convert_crop(read_crop(path)) for path in arguments.crops])]
    torch.manual_seed(arguments.seed)
    network = OutlineNetwork(arguments.widths).to(DEVICE, memory_format=torch.channels_last)
    if arguments.start:
        network.load_state_dict(torch.load(arguments.start / "checkpoint.pt", DEVICE)[1])
    if arguments.freeze_statistics:
        for module in network.modules():
            module.train(not isinstance(module, torch.nn.BatchNorm2d))
    small, narrow, wide = (
        partial(compute_losses, network, real, rendered, arguments, side, coordinates.to(DEVICE))
        for side in BATCH_FRACTIONS
        for coordinates in [torch.tensor(get_window_coordinates(side))]
    )
    output_layers = network.readout, network.classifier[-1], network.features
    run_training(network, output_layers, [small, narrow, small] * 3 + [wide], arguments, weight_decay=0.1)
    example_windows = build_plain_windows(real[0][:2], real[1][:2], WINDOW_SIDE)[0]
    export_graph(network, example_windows, ["features", "logits"], arguments.directory / "network.onnx")
    readouts = torch.cat([network.readout.weight.flatten(1), network.readout.bias[:, None] + DICE_BIAS], 1)
    np.save(arguments.directory / "readouts.npy", readouts.detach().numpy())
    if arguments.validation:
        for side in BATCH_FRACTIONS:
            report_validation(network, arguments.validation, side)


if __name__ == "__main__":
    main()
