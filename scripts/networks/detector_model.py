"""The detector: a U-Net from five levels of a normalised image to the logits of heads and shafts."""

from torch import nn
from torch.nn import functional

from spinetrace.core.detection.normalization import CONTEXT_LEVEL_OFFSETS

WIDTHS = 32, 48, 64, 64  # channels at each scale, from 0.2 µm a pixel to 1.6 µm


class DetectorNetwork(nn.ModuleDict):
    """Map (N, levels, H, W) windows to the last layer's features and its 4 logits, both at half the size."""

    def __init__(self):
        shapes = {"features": (1, WIDTHS[0], WIDTHS[0]), "outputs": (1, WIDTHS[0], 4)}
        for scale, (previous_width, width) in enumerate(
            zip((len(CONTEXT_LEVEL_OFFSETS), *WIDTHS), WIDTHS, strict=False)
        ):
            shapes |= {f"down{scale}": (2 if scale else 4, previous_width, width), f"across{scale}": (3, width, width)}
            if scale:
                shapes |= {
                    f"narrow{scale - 1}": (1, width, previous_width),
                    f"up{scale - 1}": (3, previous_width, previous_width),
                }
        super().__init__()
        for name, (size, input_count, output_count) in shapes.items():
            stride = 2 if name.startswith("down") else 1
            self[name] = nn.Conv2d(input_count, output_count, size, stride, (size - stride) // 2)
            nn.init.kaiming_normal_(self[name].weight)
            nn.init.constant_(self[name].bias, -4.0 if name == "outputs" else 0.0)

    def forward(self, maps):
        """Return the features and the logits of the windows `maps`."""
        skips = []
        for scale in range(len(WIDTHS)):
            maps = self[f"across{scale}"](self[f"down{scale}"](maps).relu()).relu()
            skips.append(maps)
        for scale in reversed(range(len(WIDTHS) - 1)):
            coarse = functional.interpolate(self[f"narrow{scale}"](maps).relu(), scale_factor=2.0)
            maps = self[f"up{scale}"](coarse + skips[scale]).relu()
        features = self["features"](maps).relu()
        return features, self["outputs"](features)
