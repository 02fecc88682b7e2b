"""Adds a known scan offset or slice motion to calibrated TIFFs, and measures how well it is removed."""

import argparse
import logging
from pathlib import Path

import numpy as np
from scipy import fft

import spinetrace
from spinetrace.core.image.series import Series
from spinetrace.io.images import ImageSource, open_image

OFFSETS_PX = 1.5, -3.3, 6.0
MARGIN_UM = 1.2  # is cropped after a circular shift, so that no wrapped pixel remains
MIN_SLICE_CONTRAST = 0.4  # of the best slice's standard deviation: fainter slices have no structure to align


def shift_planes(planes, shifts_px):
    """Shift (..., Y, X) `planes` circularly by (..., 2) `shifts_px`, by Fourier interpolation, which adds no blur."""
    y, x = np.moveaxis(np.asarray(shifts_px, float), -1, 0)[..., None, None]
    phases = y * fft.fftfreq(planes.shape[-2])[:, None] + x * fft.rfftfreq(planes.shape[-1])
    shifted = fft.irfft2(fft.rfft2(planes) * np.exp(-2j * np.pi * phases), planes.shape[-2:])
    return shifted.round().clip(planes.min(), planes.max()).astype(np.float32)  # saturated pixels stay saturated


def add_scan_offset(frames, offset_px):
    """Return `frames` with the odd lines displaced from the even lines by `offset_px`."""
    disturbed = shift_planes(frames, (0, -offset_px / 2))
    disturbed[..., 1::2, :] = shift_planes(frames[..., 1::2, :], (0, offset_px / 2))
    return disturbed


def draw_motion(kind, has_structure, rng):
    """Return (slices, 2) shifts in µm: two displaced slices, one lasting jump, or jitter of every slice."""
    shifts_um = np.zeros((len(has_structure), 2))
    slices = rng.choice(np.flatnonzero(has_structure)[1:], 2, replace=False)
    angles = rng.uniform(0, 2 * np.pi, 2)
    jumps_um = rng.uniform(0.5, 1.0, (2, 1)) * np.column_stack([np.sin(angles), np.cos(angles)])
    if kind == "displaced":
        shifts_um[slices] = jumps_um
    elif kind == "jump":
        shifts_um[slices[0] :] = jumps_um[0]
    else:
        shifts_um = rng.normal(0, 0.3, shifts_um.shape)
    return shifts_um - np.median(shifts_um, axis=0)


def measure_case(path, arguments, rng, results):
    """Append to the lists in `results` the errors of the estimates, and of the volumes, for the image at `path`."""
    image = open_image(ImageSource(path, axes=arguments.axes))
    pixel_size = image.pixel_size
    side = round(arguments.field_um / pixel_size)
    top, left = (max(size - side, 0) // 2 for size in image.frames.shape[-2:])
    frames = image.frames[: arguments.frames][..., top : top + side, left : left + side].astype(np.float32)
    is_stack = frames.ndim == 4
    margin = 2 * round(MARGIN_UM / pixel_size / 2) if is_stack else 4
    crop = np.s_[..., margin:-margin, margin:-margin]
    options = {"pixel_size": pixel_size} | ({"z_step": image.z_step, "axes": "TZYX"} if is_stack else {})
    if arguments.volumes:
        seeds = spinetrace.detect(frames[crop][:1], **options).drop(columns="detected")
        expected = spinetrace.track(frames[crop], seeds, **options).measurements.volume

    def record_volumes(name, disturbed, shifts_px=None):
        moved_seeds = seeds.copy()
        if shifts_px is not None:
            moved_seeds[["y", "x"]] += shifts_px[seeds.z.round().astype(int)]
            moved_seeds[["y", "x"]] = moved_seeds[["y", "x"]].clip(0, list(np.subtract(disturbed.shape[-2:], 1)))
        for label, skipped in (("volume", None), ("uncorrected volume", "all"))[: 1 + arguments.uncorrected]:
            actual = spinetrace.track(disturbed, moved_seeds, skip_corrections=skipped, **options).measurements.volume
            errors = (actual.reindex(expected.index) / expected - 1).abs()[expected.notna()]
            results.setdefault(f"{name}: {label}", []).extend(errors.fillna(np.inf))

    for offset_px in OFFSETS_PX:
        disturbed = add_scan_offset(frames, offset_px)[crop]
        corrector = Series(disturbed, pixel_size, z_step=image.z_step).corrector
        errors_px = [abs(corrector.get_correction(index).scan_offset_px - offset_px) for index in range(len(frames))]
        results.setdefault("scan offset: px", []).extend(errors_px)
    if arguments.volumes:
        record_volumes("scan offset", disturbed)
    for kind in ("displaced", "jump", "jitter") if is_stack else ():
        contrasts = frames[crop].std((2, 3))
        has_structure = contrasts > MIN_SLICE_CONTRAST * contrasts.max(1, keepdims=True)
        shifts_px = np.array([draw_motion(kind, flags, rng) for flags in has_structure]) / pixel_size
        disturbed = shift_planes(frames, shifts_px)[crop]
        corrector = Series(disturbed, pixel_size, z_step=image.z_step).corrector
        for index, flags in enumerate(has_structure):
            errors_px = (np.array(corrector.get_correction(index).slice_shifts_px or 0) - shifts_px[index])[flags]
            errors_um = np.hypot(*(errors_px - np.median(errors_px, axis=0)).T) * pixel_size
            results.setdefault(f"{kind}: µm", []).extend(errors_um)
        if arguments.volumes:
            record_volumes(kind, disturbed, shifts_px[0])


def main():
    """Print the fraction of estimates within 0.25 pixel or 0.1 µm, and of volumes within 10%."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path, nargs="+")
    parser.add_argument("--axes", help="if the files do not name them")
    parser.add_argument("--frames", type=int, default=6, help="use so many from the start")
    parser.add_argument("--field-um", type=float, default=200, help="side of the central crop")
    parser.add_argument("--volumes", action="store_true", help="also track the spines of the first frame")
    parser.add_argument("--uncorrected", action="store_true", help="also track with the corrections off")
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    rng = np.random.default_rng(0)
    results = {}
    for path in arguments.images:
        measure_case(path, arguments, rng, results)
    for name, errors in results.items():
        tolerance = 0.25 if name.endswith("px") else 0.1
        fraction = np.mean(np.less_equal(errors, tolerance))
        print(f"{name}: {fraction:.3f} of {len(errors)} within {tolerance}, median {np.median(errors):.3f}")


if __name__ == "__main__":
    main()
