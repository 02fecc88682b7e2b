"""Converts measurement records to and from the named numbers of a project file.

The keys are part of the file format. A stored NaN is read as a missing key.
"""

import math
import re
from collections.abc import Mapping

from spinetrace.core.image.measurement_records import (
    ApertureTerms,
    ChannelMeasurement,
    LegacyChannelMeasurement,
    LegacyMeasurement,
    Measurement,
    NoVolumeReason,
    SpineMeasurement,
    TrackingDiagnostics,
)

_REASON_CODES = {
    None: 0,
    NoVolumeReason.NO_SHAFT: 1,
    NoVolumeReason.CUT_OFF: 2,
    NoVolumeReason.STACK_EDGE: 3,
    NoVolumeReason.SATURATED: 4,
    NoVolumeReason.TOO_FAINT: 5,
}
_REASONS_BY_CODE = {code: reason for reason, code in _REASON_CODES.items()}
_TERM_KEYS = ("weighted_sum", "clipped_light", "background", "shaft_light", "neighbour_light")
_LEGACY_CHANNEL_KEYS = ("intensity", "volume", "ratio")
_CHANNEL_KEY = re.compile(r"channel(\d+)_\w+")


def pack_measurements(diagnostics: TrackingDiagnostics | None, measurement: Measurement | None) -> dict[str, float]:
    """Return one row of the array `outlines/measures`, by key.

    Parameters
    ----------
    diagnostics : TrackingDiagnostics or None
        The tracker's diagnostics for one segmentation.
    measurement : SpineMeasurement, LegacyMeasurement or None
        The same segmentation's measurement. Its `unpooled_volume_px` is stored in `outlines/numbers` instead.
    """
    values = _pack_diagnostics(diagnostics) if diagnostics else {}
    match measurement:
        case SpineMeasurement():
            values |= _pack_spine_measurement(measurement)
        case LegacyMeasurement(has_only_volume=False):
            values |= _pack_legacy_measurement(measurement)
    return {key: float(value) for key, value in values.items() if value is not None}


def unpack_diagnostics(values: Mapping[str, float]) -> TrackingDiagnostics | None:
    """Return the tracker's diagnostics, or None if the row has none, as for a drawn mask.

    Parameters
    ----------
    values : mapping of str to float
        One row of the array `outlines/measures`, by key, without its NaNs.
    """
    if values.keys().isdisjoint(("outline_doubt", "presence", "unregistered")):
        return None
    return TrackingDiagnostics(
        expected_dice_error=values.get("outline_doubt"),
        presence_probability=values.get("presence"),
        is_blurred=values.get("out_of_focus", 0) > 0,
        is_registered=not values.get("unregistered"),
        event_probability=values.get("event_probability"),
    )


def unpack_measurement(values: Mapping[str, float], unpooled_volume_px: float) -> Measurement | None:
    """Return the record of the photometry version that measured a segmentation, or None if none did.

    Parameters
    ----------
    values : mapping of str to float
        One row of the array `outlines/measures`, by key, without its NaNs.
    unpooled_volume_px : float
        The volume in the array `outlines/numbers`.
    """
    if "photometry" in values:
        return _unpack_spine_measurement(values, unpooled_volume_px)
    if "intensity" in values or math.isfinite(unpooled_volume_px):
        return _unpack_legacy_measurement(values, unpooled_volume_px)
    return None


def _pack_diagnostics(diagnostics: TrackingDiagnostics) -> dict[str, float | None]:
    """Return the tracker's diagnostics by stored key."""
    return {
        "outline_doubt": diagnostics.expected_dice_error,
        "presence": diagnostics.presence_probability,
        "out_of_focus": diagnostics.is_blurred,  # a measurement's flag, which includes this one, replaces it
        "unregistered": None if diagnostics.is_registered else 1.0,
        "event_probability": diagnostics.event_probability,
    }


def _pack_common_fields(measurement: Measurement) -> dict[str, float | None]:
    """Return the values that both photometry versions store."""
    return {
        "volume_error": measurement.volume_error_px,
        "intensity": measurement.total_intensity,
        "head_width": measurement.head_width_px,
        "length": measurement.length_px,
        "neck_length": measurement.neck_length_px,
        "at_edge": measurement.is_at_edge,
        "out_of_focus": measurement.is_out_of_focus,
        "touching": measurement.is_touching,
    }


def _pack_spine_measurement(measurement: SpineMeasurement) -> dict[str, float | None]:
    """Return a measurement of the current photometry by stored key."""
    values = _pack_common_fields(measurement) | {
        "photometry": measurement.PHOTOMETRY_VERSION,
        "no_volume": _REASON_CODES[measurement.no_volume_reason],
        "weights_seen": measurement.aperture_efficiency,
        "reference": measurement.reference_intensity,
        "plain_sum": measurement.mask_sum,
        "plain_background": measurement.mask_background,
        "neck_width": measurement.neck_width_px,
        "protrusion": measurement.protrusion_px,
        "head_distance": measurement.head_distance_px,
        "shaft_thickness": measurement.shaft_thickness_px,
        "aperture_factor": measurement.accepted_aperture_factor,
    }
    values.update(zip(_TERM_KEYS, measurement.aperture_terms, strict=True))
    for number, channel in measurement.channels.items():
        values[f"channel{number}_sum"] = channel.net_intensity
        values[f"channel{number}_reference"] = channel.reference_intensity
    return values


def _pack_legacy_measurement(measurement: LegacyMeasurement) -> dict[str, float | None]:
    """Return a measurement of photometry version 1 by stored key."""
    values = _pack_common_fields(measurement)
    values["shaft_radius"] = measurement.shaft_radius_px
    for number, channel in measurement.channels.items():
        for key, value in zip(_LEGACY_CHANNEL_KEYS, channel, strict=True):
            values[f"channel{number}_{key}"] = value
    return values


def _unpack_spine_measurement(values: Mapping[str, float], unpooled_volume_px: float) -> SpineMeasurement:
    channels = {
        number: ChannelMeasurement(
            net_intensity=values.get(f"channel{number}_sum", math.nan),
            reference_intensity=values.get(f"channel{number}_reference"),
        )
        for number in _list_channel_numbers(values)
    }
    return SpineMeasurement(
        unpooled_volume_px=unpooled_volume_px,
        volume_error_px=values.get("volume_error", math.nan),
        no_volume_reason=_REASONS_BY_CODE.get(int(values.get("no_volume", 0))),
        total_intensity=values.get("intensity", math.nan),
        aperture_terms=ApertureTerms._make(values.get(key, math.nan) for key in _TERM_KEYS),
        aperture_efficiency=values.get("weights_seen", math.nan),
        reference_intensity=values.get("reference", math.nan),
        mask_sum=values.get("plain_sum", math.nan),
        mask_background=values.get("plain_background", math.nan),
        channels=channels,
        head_width_px=values.get("head_width", math.nan),
        length_px=values.get("length", math.nan),
        neck_length_px=values.get("neck_length", math.nan),
        neck_width_px=values.get("neck_width"),
        protrusion_px=values.get("protrusion"),
        head_distance_px=values.get("head_distance"),
        shaft_thickness_px=values.get("shaft_thickness"),
        is_at_edge=values.get("at_edge", 0) > 0,
        is_out_of_focus=values.get("out_of_focus", 0) > 0,
        is_touching=values.get("touching", 0) > 0,
        accepted_aperture_factor=values.get("aperture_factor"),
    )


def _unpack_legacy_measurement(values: Mapping[str, float], unpooled_volume_px: float) -> LegacyMeasurement:
    channels = {
        number: LegacyChannelMeasurement._make(
            values.get(f"channel{number}_{key}", math.nan) for key in _LEGACY_CHANNEL_KEYS
        )
        for number in _list_channel_numbers(values)
    }
    return LegacyMeasurement(
        unpooled_volume_px=unpooled_volume_px,
        volume_error_px=values.get("volume_error", math.nan),
        total_intensity=values.get("intensity", math.nan),
        channels=channels,
        head_width_px=values.get("head_width", math.nan),
        length_px=values.get("length", math.nan),
        neck_length_px=values.get("neck_length", math.nan),
        shaft_radius_px=values.get("shaft_radius", math.nan),
        is_at_edge=values.get("at_edge", 0) > 0,
        is_out_of_focus=values.get("out_of_focus", 0) > 0,
        is_touching=values.get("touching", 0) > 0,
    )


def _list_channel_numbers(values: Mapping[str, float]) -> list[int]:
    """Return the sorted numbers of the additional channels that a row has keys for."""
    matches = map(_CHANNEL_KEY.fullmatch, values)
    return sorted({int(match[1]) for match in matches if match})
