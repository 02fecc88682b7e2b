"""A snapshot of a project's results, as label images and tables."""

import math
from collections.abc import Iterable
from copy import copy
from dataclasses import replace
from functools import cached_property

import numpy as np
import pandas as pd

from spinetrace.analysis import columns
from spinetrace.analysis.columns import ColumnValues, build_table
from spinetrace.analysis.counting import (
    assign_dendritic_segments,
    count_low_protrusion_spines,
    mark_spines_off_tree,
    select_counted_rows,
)
from spinetrace.analysis.dendrite_labels import DendriteLabelFrames
from spinetrace.analysis.dendrite_table import build_dendrite_table, locate_spines
from spinetrace.analysis.fates import TimeAxis, build_cohort_survival_table, build_fates_table
from spinetrace.analysis.label_frames import LabelFrames
from spinetrace.analysis.plasticity import build_plasticity_tables
from spinetrace.analysis.sessions import MINUTES_PER_DAY
from spinetrace.analysis.spatial import build_clustering_table, build_profile_table, compute_neighbour_distances
from spinetrace.analysis.spine_columns import SpineColumns
from spinetrace.analysis.turnover import build_events_table, build_turnover_tables
from spinetrace.core.dendrite.centre_lines import get_voxel_size
from spinetrace.core.dendrite.tree import DendriteTree
from spinetrace.core.errors import InputError
from spinetrace.core.frames.series_model import SeriesModel
from spinetrace.core.frames.tree_mapping import resolve_tree
from spinetrace.core.image.grid import GRID_PITCH_UM
from spinetrace.core.measure.dendritic_segments import DendriticSegment, trace_dendritic_segments
from spinetrace.core.measure.pooling import EMPTY_SEGMENTATION, is_measurable
from spinetrace.core.measure.spine_classes import apply_user_classes
from spinetrace.core.numerics.compiled import Array
from spinetrace.project.project import Project


class Result:
    """An immutable snapshot of a project's results. Labels and tables are computed on first use.

    Parameters
    ----------
    project : Project
        Its state is copied, so later edits do not change the result.
    name : str, optional
        The name of the series, for titles and reports.

    Attributes
    ----------
    label_frames : LabelFrames
        The same values as `labels`, rendered one frame at a time.
    time_axis : TimeAxis
        The time axis of the fates and cohorts.
    series_model : SeriesModel or None
        The dendrites and the registration of the series. None unless the objects are spines.
    """

    def __init__(self, project: Project, name: str = "") -> None:
        self.series = project.series
        self.state = project.state.copy()
        self.name = name
        self.settings = project.settings
        self.prior = project.prior
        self.experiment = project.state.experiment
        self.label_frames = LabelFrames(self.series, self.state)
        self.time_axis = TimeAxis.from_series(self.series, self.settings.persistent_days)
        self.object_kind = project.object_kind
        self.series_model = project.series_model if project.object_kind.is_spine else None
        self._tables: dict[str, pd.DataFrame] = {}

    @cached_property
    def labels(self) -> Array:
        """TYX or TZYX uint16 on the image's grid. The value is the spine's number."""
        return np.asarray(self.label_frames)

    @property
    def psf_sigma_um(self) -> float | None:
        """The σ of the point spread function: the user's value, or else the estimate from the brightest shaft."""
        templates = self.series_model.templates if self.series_model else []
        if not templates or not templates[0].shafts.tubes:
            return None
        if self.settings.specified_blur_um is not None:
            return self.settings.specified_blur_um
        return templates[0].blur_sigma * GRID_PITCH_UM

    def select_spines(self, spines: Iterable[int]) -> Result:
        """Return the result of a subset of the spines, in which only `neighbour_distance` can differ.

        Parameters
        ----------
        spines : iterable of int
            The numbers of the spines to keep.
        """
        subset = copy(self)
        subset.state = replace(self.state, seeds={spine: self.state.seeds[spine] for spine in spines})
        subset.label_frames = LabelFrames(self.series, subset.state)
        subset._tables = {}
        for property_name in ("labels", "measurements", "dendrites", "profile", "clustering", "_base_measurements"):
            vars(subset).pop(property_name, None)
        return subset

    @cached_property
    def stretches(self) -> dict[int, DendriticSegment]:
        """The dendritic segments that the user chose for counting, by dendrite number."""
        return trace_dendritic_segments(self.series_model, self.state.stretches) if self.series_model else {}

    @cached_property
    def tree(self) -> DendriteTree:
        """The centre lines of the dendrites. Empty unless the objects are spines."""
        if self.series_model is None:
            return DendriteTree.create_empty(get_voxel_size(self.series))
        return resolve_tree(self.series_model, self.state.tree)

    @property
    def dendrite_label_frames(self) -> DendriteLabelFrames:
        """The shafts as a lazy array like `labels`, whose value is the branch's number. Spines are left out."""
        return DendriteLabelFrames(self._require_series_model(), self.tree, self.label_frames)

    @cached_property
    def dendrites(self) -> pd.DataFrame:
        """The dendrites table, with a row for every branch and frame. See `DENDRITE_COLUMNS`."""
        self._require_series_model()
        return build_dendrite_table(
            self.measurements, self.tree, self._is_later_session, self.settings.min_protrusion, self.state.gains_sought
        )

    @cached_property
    def profile(self) -> pd.DataFrame:
        """The spine density against the distance from the root, with a row for every tree, frame and bin."""
        return build_profile_table(self.measurements, self.tree, self.state.gains_sought, self._is_later_session)

    @cached_property
    def clustering(self) -> pd.DataFrame:
        """The tests of whether new spines, and grown spines, are closer together than chance on each tree."""
        return build_clustering_table(
            self.measurements, self.tree, self.series.frame_times, self.experiment, self.settings.random_seed
        )

    @property
    def _is_later_session(self) -> Array:
        """(frames,) bool: whether each frame is after the first imaging session."""
        frame_count = len(self.series)
        return np.arange(frame_count) >= min(self.series.session_starts, default=frame_count)

    @cached_property
    def measurements(self) -> pd.DataFrame:
        """The measurements table, with a row for every spine and frame. See `columns`."""
        if self.series_model is None:
            return self._base_measurements
        table = self.assign_neighbour_distances(apply_user_classes(self._base_measurements, self.state.classes))
        if self.stretches:
            attachment_indices = self.series_model.dendrites.find_point_indices(
                table.dendrite.to_numpy(), table.position.to_numpy()
            )
            table = assign_dendritic_segments(table, attachment_indices, self.stretches, self.settings.min_protrusion)
        return table if self.state.tree is None else mark_spines_off_tree(table)

    def assign_neighbour_distances(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return a copy of a measurements table with `neighbour_distance`, the one column that depends on all spines.

        Parameters
        ----------
        table : DataFrame
            The rows of every spine.
        """
        distances_um = compute_neighbour_distances(table, self.tree)
        return table.assign(neighbour_distance=columns.NEIGHBOUR_DISTANCE.round_values(distances_um))

    @cached_property
    def _base_measurements(self) -> pd.DataFrame:
        """The measurements before the user's classes and stretches are applied."""
        series = self.series
        state = self.state
        spines = np.repeat(sorted(state.seeds), len(series))
        frames = np.tile(np.arange(len(series)), len(state.seeds))
        keys = list(zip(spines.tolist(), frames.tolist(), strict=True))
        rows = [state.segmentations.get(key, EMPTY_SEGMENTATION) for key in keys]
        measured_rows = [
            row if is_measurable(row) and spine not in state.exclusions else EMPTY_SEGMENTATION
            for row, (spine, _) in zip(rows, keys, strict=True)
        ]
        pixel_area = (series.pixel_size or 1) ** 2
        values: ColumnValues = {
            columns.SPINE: spines,
            columns.FRAME: frames,
            columns.STATE: [math.nan if row is EMPTY_SEGMENTATION else row.state for row in rows],
            columns.VOLUME: np.full(len(rows), np.nan),
            columns.AREA: [
                np.count_nonzero(row.mask.values) * pixel_area if row.mask else math.nan for row in measured_rows
            ],
            columns.SATURATED: [row.is_saturated for row in rows],
            columns.CONFIDENCE: [row.confidence for row in rows],
            columns.PRESENCE: [math.nan if row is EMPTY_SEGMENTATION else row.presence_probability for row in rows],
            columns.EFFECTIVE_PARTICLES: [row.effective_sample_size for row in rows],
            columns.EDITED: [row.source if row.is_fixed else math.nan for row in rows],
            columns.EXCLUDED: [state.exclusions.get(spine, math.nan) for spine, _ in keys],
        }
        event_probabilities = [row.event_probability for row in rows]
        if np.isfinite(event_probabilities).any():
            values[columns.EVENT_PROBABILITY] = event_probabilities
        if series.times is not None:
            values[columns.SECONDS] = series.times[frames]
        coordinates = [
            series.convert_to_source(frame, row.position).to_yx() if row.mask or row.is_mark else (math.nan,) * 3
            for row, (_, frame) in zip(rows, keys, strict=True)
        ]
        axes = (columns.Y, columns.X, columns.Z) if series.is_stack else (columns.Y, columns.X)
        for index, axis in enumerate(axes):
            values[axis] = [row_coordinates[index] or 0 for row_coordinates in coordinates]
        column_groups = self.object_kind.get_column_groups(self.prior)
        if "spine_measurements" in column_groups:
            assert self.series_model is not None
            values |= SpineColumns(measured_rows, state, self.series_model).compute_values()
            attachment_indices = self.series_model.dendrites.find_point_indices(
                values[columns.DENDRITE], values[columns.POSITION]
            )
            values |= locate_spines(self.series_model, self.tree, attachment_indices)
            values[columns.NEIGHBOUR_DISTANCE] = np.full(len(rows), np.nan)  # `measurements` fills it in
            values[columns.OUT_OF_FOCUS] |= np.array([row.is_out_of_focus for row in rows], bool)
        if "shape_classes" in column_groups:
            row_classes = [row.class_probabilities if row.mask else {} for row in rows]
            values[columns.CLASS] = [max(classes, key=classes.__getitem__, default=math.nan) for classes in row_classes]
            values[columns.CLASS_PROBABILITY] = [max(classes.values(), default=math.nan) for classes in row_classes]
        return build_table(values, series.other_channels)

    def tables(self) -> dict[str, pd.DataFrame]:
        """Return the measurements table and the tables derived from it.

        Returns
        -------
        dict of str to DataFrame
            The tables by name. Those whose name ends in "-wide" have a row for each frame and a column for each spine.
        """
        if not self._tables:
            table = self.measurements
            tables = {"measurements": table, "volume-wide": self._pivot_by_spine(table, "volume")}
            tables |= self._build_turnover_tables()
            if self.series_model is not None:
                tables["dendrites"] = self.dendrites
                tables["profile"] = self.profile
                tables["clustering"] = self.clustering
            if self.experiment:
                tables["change"], tables["plasticity"] = build_plasticity_tables(
                    self._add_position_columns(table),
                    self.series.frame_times,
                    self.experiment,
                    self._add_position_columns(self._base_measurements),
                )
                change = tables["change"].sort_values(["role", "spine"], ascending=[False, True])
                tables["change-wide"] = self._pivot_by_spine(change, "change", self.experiment.stimulus)
            self._tables = tables
        return self._tables

    def _require_series_model(self) -> SeriesModel:
        if self.series_model is None:
            raise InputError("These objects have no dendrite. Use a prior of spines.")
        return self.series_model

    def _add_position_columns(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return `table` with `dendrite` and `position`, which are NaN unless the objects are spines."""
        return table if self.object_kind.is_spine else table.assign(dendrite=math.nan, position=math.nan)

    def _build_turnover_tables(self) -> dict[str, pd.DataFrame]:
        """Return the turnover, survival, events, cohorts and fates tables, by name."""
        series = self.series
        table = self._add_position_columns(self.measurements)
        segments = self.stretches
        lengths_um = {dendrite: segment.length for dendrite, segment in segments.items()}
        lengths_um = lengths_um or (self.series_model.dendrites.lengths_um if self.series_model else {})
        counted_rows = select_counted_rows(table)
        rates, survival = build_turnover_tables(
            counted_rows,
            len(series),
            lengths_um,
            gains_sought=self.state.gains_sought,
            has_chosen_segments=bool(segments),
            session_starts=series.session_starts,
        )
        if segments:
            low_protrusion_counts = pd.Series(count_low_protrusion_spines(table, rates), dtype="Int64")
            rates["left_out"] = low_protrusion_counts.where(rates.present.notna())
        if series.times is not None:
            for frame_table in (rates, survival):
                minutes = series.frame_times[frame_table.frame.to_numpy(int)]
                frame_table.insert(2, "days", (minutes / MINUTES_PER_DAY).round(6))
        return {
            "turnover": rates,
            "survival": survival,
            "events": build_events_table(counted_rows),
            "cohorts": build_cohort_survival_table(counted_rows, self.time_axis),
            "fates": build_fates_table(table, self.time_axis),
        }

    def _pivot_by_spine(self, table: pd.DataFrame, column_name: str, start_time: float = 0.0) -> pd.DataFrame:
        """Pivot one column of `table` to a row for each frame and a column for each spine."""
        names = "spine " + table.spine.astype(str) + (" " + table.role if "role" in table else "")
        wide_table = (
            table.assign(name=names)
            .pivot(index="frame", columns="name", values=column_name)
            .reindex(columns=names.unique())
        )
        wide_table.insert(0, self.series.time_unit, (self.series.frame_times[wide_table.index] - start_time).round(6))
        return wide_table.reset_index(drop=True).rename_axis(columns=None)
