"""Computes the columns of the measurements table that only spines have. `columns` declares them."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from spinetrace.analysis import columns
from spinetrace.analysis.columns import ColumnValues
from spinetrace.core.frames.series_model import SeriesModel
from spinetrace.core.image.measurement_records import collect_values
from spinetrace.core.image.segmentation import Segmentation
from spinetrace.core.measure.pooling import TemporalPooling
from spinetrace.core.measure.volumes import collect_aperture_terms
from spinetrace.core.networks.outline_inputs import CLASS_NAMES
from spinetrace.core.numerics.compiled import Array
from spinetrace.project.state import ProjectState

_LENGTH_3D_BIAS_UM = 0.12  # a neck is not straight, and its fluorescence biases the head's centre inwards
_MIN_FILOPODIUM_LENGTH_UM = 1.5
_MAX_FILOPODIUM_VOLUME_PER_UM = 0.03
_Z_SCORE_90 = 1.645  # half-width of a 90% interval, in σ
_MAX_LEGACY_RADIUS_RATIO = 1.3  # to the shaft's median radius: photometry 1 flagged a higher ratio as out of focus


class SpineColumns:
    """Builds the spine columns from the per-frame measurement records.

    Parameters
    ----------
    rows : sequence of Segmentation
        A segmentation for each spine and frame, ordered by spine and then by frame. A row that is not to be measured is
        `EMPTY_SEGMENTATION`.
    state : ProjectState
        The state that `rows` come from.
    series_model : SeriesModel
        The dendrites of the series.
    """

    def __init__(self, rows: Sequence[Segmentation], state: ProjectState, series_model: SeriesModel) -> None:
        self._rows = rows
        self._state = state
        self._series_model = series_model
        self._series = series_model.series
        self._pixel_size_um = self._series.pixel_size or 1.0
        self._frame_count = len(self._series)
        self._measurements = [row.measurement for row in rows]
        self._current_measurements = [row.current_measurement for row in rows]
        self._pooling = TemporalPooling(rows, self._series)
        self._pooled = self._pooling.compute_volumes()
        self._volume = self._pooled.volume_px * self._pixel_size_um**2

    def compute_values(self) -> ColumnValues:
        """Return the unrounded values of every spine column that applies to the series."""
        values = self._compute_volume_columns()
        values |= self._compute_term_columns()
        values |= self._compute_length_columns()
        values |= self._compute_class_columns(values[columns.LENGTH])
        values |= self._compute_position_columns()
        values |= self._compute_flag_columns()
        for channel_number in self._series.other_channels:
            values |= self._compute_channel_columns(channel_number)
        if self._series.is_stack:
            values |= self._compute_stack_columns()
        self._insert_legacy_values(values)
        return values

    def _compute_volume_columns(self) -> ColumnValues:
        error_px = collect_values(self._measurements, lambda record: record.volume_error_px)
        half_width = error_px * (_Z_SCORE_90 * self._pixel_size_um**2)
        reasons = [record.no_volume_reason if record else None for record in self._current_measurements]
        return {
            columns.VOLUME: self._volume,
            columns.VOLUME_LOW: np.maximum(self._volume - half_width, 0),
            columns.VOLUME_HIGH: self._volume + half_width,
            columns.INTENSITY: self._pooled.net_intensity * self._pooled.aperture_factor,
            columns.NO_VOLUME: [reason.value if reason else math.nan for reason in reasons],
            columns.PHOTOMETRY: collect_values(self._measurements, lambda record: record.PHOTOMETRY_VERSION),
        }

    def _compute_term_columns(self) -> ColumnValues:
        """Return the columns from which a reader can compute a volume by hand."""
        records = self._current_measurements
        mask_sum = collect_values(records, lambda record: record.mask_sum)
        mask_background = collect_values(records, lambda record: record.mask_background)
        reference_intensity = collect_values(records, lambda record: record.reference_intensity)
        mask_volume = (mask_sum - mask_background) / reference_intensity * self._pixel_size_um**2
        return dict(zip(columns.APERTURE_TERM_COLUMNS, collect_aperture_terms(records), strict=True)) | {
            columns.VOLUME_PLAIN: np.where(np.isnan(self._volume), np.nan, mask_volume),
            columns.PLAIN_SUM: mask_sum,
            columns.PLAIN_BACKGROUND: mask_background,
            columns.APERTURE_FACTOR: self._pooled.aperture_factor,
            columns.REFERENCE: reference_intensity,
        }

    def _compute_length_columns(self) -> ColumnValues:
        lengths_px = {
            columns.HEAD_WIDTH: collect_values(self._measurements, lambda record: record.head_width_px),
            columns.LENGTH: collect_values(self._measurements, lambda record: record.length_px),
            columns.NECK_WIDTH: collect_values(self._current_measurements, lambda record: record.neck_width_px),
            columns.PROTRUSION: collect_values(self._current_measurements, lambda record: record.protrusion_px),
        }
        values = {column: length_px * self._pixel_size_um for column, length_px in lengths_px.items()}
        values[columns.NECK_LENGTH] = self._pooling.compute_neck_lengths(self._pixel_size_um)
        return values

    def _compute_class_columns(self, length_um: Array) -> ColumnValues:
        probabilities = self._pooling.compute_class_probabilities()
        class_names = [CLASS_NAMES[row.argmax()] if row[0] >= 0 else math.nan for row in probabilities]
        max_probabilities = probabilities.max(1)
        for row_index in self._find_three_class_filopodia(length_um):
            class_names[row_index] = "filopodium"
            max_probabilities[row_index] = np.nan
        return {columns.CLASS: class_names, columns.CLASS_PROBABILITY: max_probabilities}

    def _find_three_class_filopodia(self, length_um: Array) -> list[int]:
        """Return the rows stored with three classes that are filopodia by the length and volume rule of that format."""
        has_three_classes = self._pooling.has_three_classes
        if not has_three_classes.any():
            return []
        spine_indices, frames = np.divmod(np.arange(len(self._rows)), self._frame_count)
        sizes = pd.DataFrame(
            {"length": columns.LENGTH.round_values(length_um), "volume": columns.VOLUME.round_values(self._volume)}
        )
        medians = sizes.groupby([spine_indices, self._pooling.session_indices[frames]]).transform("median")
        is_long = medians.length >= _MIN_FILOPODIUM_LENGTH_UM
        is_slender = medians.volume < _MAX_FILOPODIUM_VOLUME_PER_UM * medians.length
        return np.flatnonzero(has_three_classes & (is_long & is_slender).to_numpy()).tolist()

    def _compute_position_columns(self) -> ColumnValues:
        """Return each spine's dendrite and its position along it, taken in the frame of its seed."""
        series_model = self._series_model
        locations = []
        for spine, attachment in sorted(series_model.find_attachment_points(self._state.seeds).items()):
            frame = self._state.seeds[spine].frame
            segmentation = self._state.segmentations.get((spine, frame))
            if attachment and segmentation and segmentation.mask:
                mask = segmentation.mask
                mask_grid = self._series.grid.to_grid(np.argwhere(mask.values) + np.array([mask.top, mask.left]))
                mask_in_template = series_model.get_alignment(frame).warp.apply_inverse(mask_grid)
                point_index = attachment.find_base_index(attachment.shaft.line, mask_in_template)
                locations.append(
                    series_model.dendrites.get_dendrite_position(attachment._replace(point_index=point_index))
                )
            else:
                locations.append(series_model.dendrites.get_dendrite_position(attachment))
        dendrites, positions_um = np.repeat(np.reshape(locations, (-1, 2)), self._frame_count, axis=0).T
        return {
            columns.DENDRITE: dendrites if np.isnan(dendrites).any() else dendrites.astype(int),
            columns.POSITION: positions_um,
        }

    def _compute_flag_columns(self) -> ColumnValues:
        return {
            columns.AT_EDGE: collect_values(self._measurements, lambda record: record.is_at_edge) > 0,
            columns.OUT_OF_FOCUS: collect_values(self._measurements, lambda record: record.is_out_of_focus) > 0,
            columns.TOUCHING: collect_values(self._measurements, lambda record: record.is_touching) > 0,
        }

    def _compute_channel_columns(self, channel_number: int) -> ColumnValues:
        records = [record.channels.get(channel_number) if record else None for record in self._current_measurements]
        net_intensity = collect_values(records, lambda record: record.net_intensity)
        reference_intensity = collect_values(records, lambda record: record.reference_intensity)
        valid_reference = np.where(reference_intensity > 0, reference_intensity, np.nan)
        intensity = net_intensity * self._pooled.aperture_factor
        values = {
            columns.CHANNEL_INTENSITY: intensity,
            columns.CHANNEL_VOLUME: intensity * self._pixel_size_um**2 / valid_reference,
            columns.CHANNEL_RATIO: net_intensity / self._pooled.net_intensity,
        }
        return {
            template.bind_channel(channel_number): np.where(np.isnan(self._volume), np.nan, channel_values)
            for template, channel_values in values.items()
        }

    def _compute_stack_columns(self) -> ColumnValues:
        thickness_px = collect_values(self._current_measurements, lambda record: record.shaft_thickness_px)
        head_distance_px = collect_values(self._current_measurements, lambda record: record.head_distance_px)
        volume_um3 = self._volume * self._compute_spine_medians(thickness_px * self._pixel_size_um)
        filled_volume_um3 = np.where(np.isnan(volume_um3), self._compute_spine_medians(volume_um3), volume_um3)
        head_radius_um = np.cbrt(0.75 / math.pi * filled_volume_um3)  # of a sphere of that volume
        return {
            columns.VOLUME_UM3: volume_um3,
            columns.LENGTH_3D: head_distance_px * self._pixel_size_um + head_radius_um + _LENGTH_3D_BIAS_UM,
        }

    def _insert_legacy_values(self, values: ColumnValues) -> None:
        """Write the final values of photometry 1 into `values`, for the columns that are otherwise derived."""
        records = [row.legacy_measurement for row in self._rows]
        shaft_radius_px = collect_values(records, lambda record: record.shaft_radius_px)
        max_radius_px = _MAX_LEGACY_RADIUS_RATIO * self._compute_spine_medians(shaft_radius_px)
        values[columns.OUT_OF_FOCUS] |= shaft_radius_px > max_radius_px
        for row_index, record in enumerate(records):
            if record is None:
                continue
            values[columns.INTENSITY][row_index] = record.total_intensity
            for number in record.channels.keys() & self._series.other_channels.keys():
                channel = record.channels[number]
                values[columns.CHANNEL_INTENSITY.bind_channel(number)][row_index] = channel.intensity
                values[columns.CHANNEL_VOLUME.bind_channel(number)][row_index] = (
                    channel.volume_px * self._pixel_size_um**2
                )
                values[columns.CHANNEL_RATIO.bind_channel(number)][row_index] = channel.ratio

    def _compute_spine_medians(self, values: Array) -> Array:
        """Return (rows,): the median of `values` over the frames of each row's spine, ignoring NaN."""
        spine_indices = np.arange(len(values)) // self._frame_count
        return np.asarray(pd.Series(values).groupby(spine_indices).transform("median"))
