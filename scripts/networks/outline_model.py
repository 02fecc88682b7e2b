"""The outline network: a U-Net that segments the spine whose head is at the centre of its window."""

import torch
from torch import nn
from torch.nn import functional

from spinetrace.core.networks.outline_inputs import CLASS_NAMES, CONVENTIONS

FEATURE_COUNT = 16


def build_convolution(input_count, output_count, size=3, stride=1):
    convolution = nn.Conv2d(input_count, output_count, size, stride, (size - stride + 1) // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(output_count), nn.ReLU())


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layers = nn.Sequential(build_convolution(width, width), build_convolution(width, width)[:2])

    def forward(self, maps):
        return functional.relu(maps + self.layers(maps))


def normalize_windows(windows):
    """Return the U-Net's input, which does not depend on the gain or the offset of the intensities."""
    intensity, valid, neighbours, y, x = (windows[:, index : index + 1] for index in range(5))
    block_fraction = functional.avg_pool2d(valid, 8)
    block_mean = functional.avg_pool2d(intensity * valid, 8) / (block_fraction + 1e-6)
    highest_block = block_mean.amax((2, 3), keepdim=True)
    is_usable = torch.clamp(block_fraction * 100 - 40, 0, 1)
    background = (block_mean * is_usable + highest_block * (1 - is_usable)).amin((2, 3), keepdim=True)
    signal = (intensity - background) * valid
    highest = functional.avg_pool2d(signal, 4).amax((2, 3), keepdim=True) + 1e-6
    weights = torch.exp(torch.clamp(y * y + x * x, 0.0, 2.0) * -12.5) * valid  # σ = 0.2 µm
    head = (signal * weights).mean((2, 3), keepdim=True) / (weights.mean((2, 3), keepdim=True) + 1e-9)
    scale = functional.relu(head) + 0.02 * highest
    ratio = torch.clamp(signal / scale, -1.0, 30.0)
    compressed = torch.log(functional.relu(ratio) * 4 + 1) * 0.6 - functional.relu(-ratio) * 2.4
    relative = torch.clamp(signal / highest, -1.0, 2.0)
    return torch.cat([compressed, torch.clamp(ratio, -1.0, 2.0), relative, valid, neighbours, y / 3, x / 3, weights], 1)


class OutlineNetwork(nn.Module):
    """Map (N, 5, H, W) windows to (N, `FEATURE_COUNT`, H, W) features and (N, 1 + classes) logits.

    `readout` turns the features into a logit for each convention. It is stored beside the graph, since users refit it.
    """

    def __init__(self, widths):
        super().__init__()
        self.encoders = nn.ModuleList(
            nn.Sequential(
                build_convolution(before, width, 4 if scale == 0 else 2, 2),
                Residual(width) if scale else build_convolution(width, width),
            )
            for scale, (before, width) in enumerate(zip((8, *widths), widths, strict=False))
        )
        pairs = list(zip(widths[:0:-1], widths[-2::-1], strict=True))
        self.projections = nn.ModuleList(build_convolution(coarse, fine, 1) for coarse, fine in pairs)
        self.decoders = nn.ModuleList(build_convolution(fine, fine) for _, fine in pairs)
        self.features = nn.Sequential(nn.Conv2d(widths[0], 4 * FEATURE_COUNT, 1), nn.ReLU(), nn.PixelShuffle(2))
        self.readout = nn.Conv2d(FEATURE_COUNT, len(CONVENTIONS), 1)
        nn.init.constant_(self.readout.bias, -3.0)  # most pixels are outside
        self.classifier = nn.Sequential(
            nn.Dropout(0.2), nn.Conv2d(widths[-1], 64, 1), nn.ReLU(), nn.Conv2d(64, 1 + len(CLASS_NAMES), 1)
        )

    def forward(self, windows):
        with torch.autocast(windows.device.type, enabled=False):
            maps = normalize_windows(windows)
        skips = []
        for encoder in self.encoders:
            maps = encoder(maps)
            skips.append(maps)
        y, x = (functional.avg_pool2d(windows[:, index : index + 1], 16) for index in (3, 4))
        weights = torch.exp(-(y * y + x * x))
        pooled = (maps * weights).mean((2, 3), keepdim=True) / weights.mean((2, 3), keepdim=True)
        for projection, decoder, skip in zip(self.projections, self.decoders, skips[-2::-1], strict=True):
            maps = decoder(functional.interpolate(projection(maps), scale_factor=2.0) + skip)
        return self.features(maps), self.classifier(pooled).flatten(1)
