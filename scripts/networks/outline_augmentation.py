"""Turns stored examples into batches for the outline network, on the training device."""

import math

import torch
from outline_examples import PITCH_UM, SIDE
from torch.nn import functional

from spinetrace.core.networks.outline_inputs import NEIGHBOUR_SIGMA_UM, get_window_coordinates


def blur_planes(planes, sigmas):
    """Blur each of (N, 1, H, W) `planes` by its own σ, in pixels."""
    indices = torch.arange(planes.shape[-1], device=planes.device)
    offsets = (indices[:, None] - indices) / sigmas.clamp(min=0.05)
    matrices = torch.exp(-0.5 * offsets.clamp(-8, 8) ** 2)
    matrices = matrices / matrices.sum(3, keepdim=True)
    return matrices @ planes @ matrices.mT


def augment_batch(images, layers, neighbours_um, is_real, side, coordinates):
    """Return (N, 5, side, side) windows and (N, conventions, side, side) targets.

    `coordinates` is `get_window_coordinates(side)` on the device, and `is_real` is (N, 1, 1, 1) boolean.
    """
    count, device = len(images), images.device

    def draw_uniform(low=0.0, high=1.0):
        return low + (high - low) * torch.rand(count, 1, 1, 1, device=device)

    def draw_log_uniform(low, high):
        return low * (high / low) ** draw_uniform()

    def draw_normal(sigma):
        return sigma * torch.randn(count, 1, 1, 1, device=device)

    def draw_flag(probability):
        return draw_uniform() < probability

    def draw_field(channel_count, knot_count):
        knots = torch.randn(count, channel_count, knot_count, knot_count, device=device)
        return functional.interpolate(knots, side, mode="bicubic", align_corners=True)

    y, x = coordinates[None, :1], coordinates[None, 1:]
    angle, mirror = draw_uniform(0, math.tau), draw_flag(0.5) * 2 - 1
    scale = draw_normal(torch.where(is_real, 0.13, 0.06)).exp()
    stretch, shear = draw_normal(0.08).exp(), draw_normal(0.08)
    turn = draw_uniform(0, math.tau)
    prompt_sigma = torch.where(draw_flag(0.15), 0.2, 0.08)
    prompt = torch.cat([draw_normal(prompt_sigma), draw_normal(prompt_sigma)], 1).flatten(1)
    # A prompt stays nearer to its own head than to any other.
    limit = (0.4 * neighbours_um[:, 0].norm(dim=1, keepdim=True)).clamp(max=0.5)
    prompt = prompt * (limit / prompt.norm(dim=1, keepdim=True)).clamp(max=1)

    def rotate(first, second, by):
        return first * by.cos() - second * by.sin(), first * by.sin() + second * by.cos()

    bend = draw_field(2, side // 16 + 1) * draw_uniform(0, 0.09)
    bend = bend - bend[..., side // 2, side // 2, None, None]
    along, across = rotate(y + bend[:, :1], x + bend[:, 1:], turn)
    source_y, source_x = rotate(scale * (along * stretch + shear * across), scale * mirror * across / stretch, angle)
    source = torch.cat([source_y, source_x], 1) + prompt[:, :, None, None]
    grid = source.flip(1).permute(0, 2, 3, 1) / (PITCH_UM * SIDE / 2)
    image = functional.grid_sample(images[:, None].float(), grid, align_corners=False)
    sampled = functional.grid_sample(layers.float(), grid, align_corners=False) / 255
    valid, targets = (sampled[:, :1] > 0.98).float(), sampled[:, 1:]

    gaps = (source[:, None] - neighbours_um[:, :, :, None, None]).square().sum(2) / scale**2
    is_marked = torch.rand(count, neighbours_um.shape[1], 1, 1, device=device) < draw_uniform(-0.7, 1.3)
    neighbours = (torch.exp(-0.5 * (gaps / NEIGHBOUR_SIGMA_UM**2).clamp(max=40)) * is_marked).amax(1, keepdim=True)

    sigmas = draw_flag(0.25) * draw_uniform(0.3, 0.9)
    image = blur_planes(image * valid, sigmas) / (blur_planes(valid, sigmas) + 1e-6)
    image = image.clamp(min=0) ** draw_normal(0.06).exp()
    image = image * (draw_field(1, 3) * draw_uniform(0, 0.2)).exp()
    head = image[..., side // 2 - 2 : side // 2 + 2, side // 2 - 2 : side // 2 + 2].mean((2, 3), keepdim=True)
    head = torch.maximum(head, 0.05 * image.amax((2, 3), keepdim=True)) + 1e-4
    image = image + draw_flag(0.35) * head * draw_log_uniform(0.01, 0.5) * (0.25 * draw_field(1, 4)).exp()

    photons = draw_log_uniform(torch.where(is_real, 12.0, 5.0), 1000)
    noise = torch.randn_like(image) * (image / head / photons + (draw_log_uniform(0.2, 2) / photons) ** 2).sqrt()
    noise = noise + (noise.square() - noise.square().mean((2, 3), keepdim=True)) * draw_uniform(0, 0.3)
    noise = blur_planes(noise, draw_flag(0.4) * draw_uniform(0.3, 0.9))
    image = image + head * noise * draw_flag(torch.where(is_real, 0.5, 0.9))
    image = torch.minimum(image, torch.where(draw_flag(0.08), head * draw_log_uniform(0.7, 3), 1e9))
    image = torch.maximum(image, torch.where(draw_flag(0.06), head * draw_uniform(0, 0.15), -1e9))

    # Padding that is black and not flagged, then borders and dropped scan lines that are.
    is_padding_unflagged = draw_flag(0.5) & is_real
    image = image * valid
    valid = torch.where(is_padding_unflagged, 1.0, valid)
    for _ in range(2):
        direction = torch.where(draw_flag(0.7), (draw_uniform(0, 4)).floor() * math.pi / 2, draw_uniform(0, math.tau))
        valid = valid * (
            draw_flag(torch.where(is_real, 0.85, 0.65))
            | (rotate(y, x, direction)[0] < draw_uniform(0.05, 1) ** 0.5 * 3.2)
        )
    line = torch.where(draw_flag(0.5), y, x)
    valid = valid * (draw_flag(0.9) | ((line - draw_normal(1.0)).abs() > draw_uniform(0.05, 0.4)))
    windows = torch.cat([image * valid, valid, neighbours, y.expand_as(image), x.expand_as(image)], 1)
    return windows, targets


def build_plain_windows(images, layers, side):
    """Return the windows and the default targets of examples, with no augmentation."""
    coordinates = torch.tensor(get_window_coordinates(side), device=images.device).expand(len(images), -1, -1, -1)
    grid = coordinates.flip(1).permute(0, 2, 3, 1) / (PITCH_UM * SIDE / 2)
    stored = torch.cat([images[:, None].float(), layers / 255], 1)
    sampled = functional.grid_sample(stored, grid, align_corners=False)
    valid = (sampled[:, 1:2] > 0.98).float()
    return torch.cat([sampled[:, :1] * valid, valid, 0 * valid, coordinates], 1), sampled[:, 2]
