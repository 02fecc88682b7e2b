"""The geometry and the output channels of the detector's U-Net."""

OUTPUT_STRIDE = 2
"""Input pixels for each output pixel."""
INPUT_SIDE_MULTIPLE = 16
"""The sides of an input are a multiple of this."""
HEAD_CHANNEL, SHAFT_CHANNEL, SPINE_FRACTION_CHANNEL, ANY_HEAD_CHANNEL = range(4)
"""The logits: the centre of a head that a person would count; a shaft's centre line; the fraction of the intensity
that is a spine's, which only helps training; and the centre of any head, even if faint or over the shaft."""
