"""The model of a series: observed pixels = background + gain × blur(warp(dendrites + spines)) + noise."""

from collections.abc import Mapping, Sequence
from functools import lru_cache, partial
from threading import Lock, RLock
from weakref import WeakKeyDictionary, proxy

import numpy as np

from spinetrace.core.dendrite.shaft import extend_shafts
from spinetrace.core.frames.dendrites import AttachmentPoint, Dendrites, find_attachment_point
from spinetrace.core.frames.occluded_dendrites import estimate_shaft_depths, find_occluded_shafts
from spinetrace.core.frames.registered_frame import RegisteredFrame
from spinetrace.core.frames.template import Alignment, Landmarks, Template, build_templates
from spinetrace.core.image.binned_frame import BinnedFrame, Plane
from spinetrace.core.image.segmentation import Seed
from spinetrace.core.image.series import Series
from spinetrace.core.numerics.compiled import Array
from spinetrace.core.numerics.threads import Threads, open_threads
from spinetrace.core.registration import matching
from spinetrace.core.registration.registration_image import RegistrationImage
from spinetrace.core.registration.warping import Warp

_BYTES_PER_VOXEL = 44
_MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT = 3, 9  # frames in a template: robust to one outlier, and fast to read
_MAX_SAMPLE_VOXELS = 50_000_000  # in all sample frames: limits the time
_MAX_SAMPLE_PIXELS = 9_000_000  # in their projections: limits the memory
_SAMPLE_CACHE_BYTES = 100_000_000  # sample frames are cached for reuse if they fit

DrawnShafts = Mapping[int, Sequence[Array]]
"""Centre lines (n, 2) in pixels, by the frame in which they were drawn. The last entry applies to the whole series."""


def estimate_frame_bytes(series: Series) -> float:
    """Return the approximate memory of one `RegisteredFrame` of `series`."""
    return _count_grid_voxels(series) * _BYTES_PER_VOXEL * (1 + series.is_stack / series.slice_count)


def _count_grid_voxels(series: Series) -> float:
    return series.plane_shape[0] * series.plane_shape[1] * series.grid.zoom**2 * series.slice_count


class SeriesModel:
    """The templates of a series and its registered frames, computed on demand. Thread-safe.

    Parameters
    ----------
    series : Series
        The source of the frames.
    drawn_shafts : DrawnShafts
        Centre lines that the user drew.
    landmarks : Landmarks
        Corresponding points that the user gave.
    cache_bytes : int
        Capacity of the LRU cache of `get_frame`.
    thread_count : int
        Threads that build the templates.
    added_shafts : DrawnShafts, optional
        Centre lines to fit in addition to the traced or drawn ones, from the user's dendrite tree.
    """

    def __init__(
        self,
        series: Series,
        drawn_shafts: DrawnShafts,
        landmarks: Landmarks,
        cache_bytes: int = 0,
        thread_count: int = 1,
        added_shafts: DrawnShafts | None = None,
    ) -> None:
        self._thread_count = thread_count
        self.series = series
        self.drawn_shafts = drawn_shafts
        self.added_shafts = added_shafts or {}
        self.landmarks = landmarks
        self.frame_bytes = estimate_frame_bytes(series)
        # Every operation on a series of one frame needs that frame, so caching it adds nothing to the peak memory.
        # The proxy avoids a reference cycle, which would keep the cached frames until the next garbage collection.
        cache_size = max(int(cache_bytes / self.frame_bytes), len(series) == 1)
        self._get_cached_frame = lru_cache(cache_size)(partial(SeriesModel._analyse_frame, proxy(self)))
        self._alignments: dict[int, Alignment] = {}
        self._samples: dict[int, BinnedFrame] = {}
        self._templates: list[Template] | None = None
        self._attachments: WeakKeyDictionary[Seed, AttachmentPoint | None] = WeakKeyDictionary()
        self._depths: dict[Template, list[Array]] = {}
        self._dendrites: Dendrites | None = None
        # Workers share this object. The frames are in an lru_cache, and the dictionaries are only changed atomically.
        self._templates_lock = RLock()
        self._dendrites_lock = Lock()
        self._attachments_lock = Lock()

    @property
    def templates(self) -> list[Template]:
        """The templates, built on first use. The one with the most frames comes first."""
        with self._templates_lock:
            if self._templates is None:
                with open_threads(self._thread_count) as threads:
                    self._templates = self._build_templates(threads)
            return self._templates

    def get_frame(self, index: int) -> RegisteredFrame:
        """Return frame `index`, binned and registered, from the cache if it is there."""
        return self._get_cached_frame(index)

    def get_alignment(self, index: int) -> Alignment:
        """Return the registration of frame `index` to its template, computing it if necessary."""
        return self._alignments.get(index) or self._align_frame(
            self._samples.get(index) or BinnedFrame(self.series, index), self.templates
        )

    def register_frame(self, index: int) -> tuple[Plane, Alignment]:
        """Register a frame without fitting its shafts.

        Parameters
        ----------
        index : int
            Index of the frame.

        Returns
        -------
        Plane
            The image that was registered.
        Alignment
            Its registration to the template.
        """
        templates = self.templates
        binned = self._samples.get(index) or BinnedFrame(self.series, index)
        return binned.registration_plane, self._alignments.get(index) or self._align_frame(binned, templates)

    def get_centre_lines(self, index: int, z: float = 0.0) -> list[Array]:
        """Return the observed span of the centre line of each dendritic shaft.

        Parameters
        ----------
        index : int
            Index of the frame.
        z : float
            Depth of the slab, in slices.

        Returns
        -------
        list of (points, 2) float
            (y, x) in image pixels.
        """
        shafts = self.get_frame(index).get_slab(z).shafts
        observed_lines = [
            (tube.line, np.flatnonzero(tube.observed_fraction)) for tube in shafts.tubes if tube.observed_fraction.any()
        ]
        return [self.series.grid.to_pixels(line[indices[0] : indices[-1] + 1]) for line, indices in observed_lines]

    @property
    def dendrites(self) -> Dendrites:
        """The dendrites of all templates, computed once."""
        with self._dendrites_lock:
            if self._dendrites is None:
                self._dendrites = self._build_dendrites()
            return self._dendrites

    def _build_dendrites(self) -> Dendrites:
        for template in set(self.templates) - self._depths.keys():
            depths = [np.zeros(len(tube.line)) for tube in template.shafts.tubes]
            if (
                self.series.is_stack
                and (first_frame := self.get_frame(min(template.warps))).alignment.template is template
            ):
                depths = [depths_slices * first_frame.z_step for depths_slices in first_frame.shaft_depths]
            self._depths[template] = depths
        return Dendrites({template: self._depths[template] for template in self.templates})

    def find_attachment_points[Key](
        self, seeds: Mapping[Key, Seed], loaded_frame: RegisteredFrame | None = None
    ) -> dict[Key, AttachmentPoint | None]:
        """Find where each spine attaches to its parent shaft. The result is cached, and depends only on the seed.

        Parameters
        ----------
        seeds : mapping of key to Seed
            The spines.
        loaded_frame : RegisteredFrame, optional
            A frame that is already in memory, used for the seeds in it.

        Returns
        -------
        dict of key to AttachmentPoint or None
            None for a spine with no parent.
        """
        with self._attachments_lock:
            new_seeds = [seed for seed in seeds.values() if seed not in self._attachments]
        for seed in sorted(new_seeds, key=lambda seed: seed.frame):  # unlocked, as this may analyse a frame
            if self.series.is_stack and not (loaded_frame and loaded_frame.index == seed.frame):
                loaded_frame = self.get_frame(seed.frame)
            if loaded_frame and loaded_frame.index == seed.frame:
                attachment = loaded_frame.find_attachment_point(seed.position)
            else:
                template, warp, *_ = self.get_alignment(seed.frame)
                attachment = find_attachment_point(
                    template, warp.apply_inverse(self.series.grid.to_grid(seed.position.yx_px))
                )
            with self._attachments_lock:
                self._attachments[seed] = attachment
        with self._attachments_lock:
            return {key: self._attachments[seed] for key, seed in seeds.items()}

    def _build_templates(self, threads: Threads) -> list[Template]:
        """Build the templates from evenly spaced frames and those with landmarks."""
        series = self.series
        max_count = min(_MAX_SAMPLE_VOXELS, _MAX_SAMPLE_PIXELS * series.slice_count) / _count_grid_voxels(series)
        sample_count = int(np.clip(max_count, _MIN_SAMPLE_COUNT, _MAX_SAMPLE_COUNT))
        sample_indices = np.linspace(0, len(series) - 1, sample_count).round().astype(int).tolist()
        frames = sorted({*sample_indices, *(frame for _, frame in self.landmarks)})

        def read_sample_plane(frame: int) -> Plane:
            """Return the registration plane of `frame`, caching the binned frame if all samples fit."""
            binned = BinnedFrame(series, frame)
            if len(frames) == 1 or len(frames) * self.frame_bytes < _SAMPLE_CACHE_BYTES:
                self._samples[frame] = binned
            return binned.registration_plane

        planes = dict(zip(frames, threads.map(read_sample_plane, frames), strict=True))
        templates = build_templates(series, planes, self.landmarks, threads)
        for frame, lines in self.drawn_shafts.items():
            template, warp, *_ = self._align_frame(BinnedFrame(series, frame), templates)
            template.drawn_lines = [warp.apply_inverse(series.grid.to_grid(line)) for line in lines]
        for template in templates[:1]:
            _ = template.shafts  # fills the cache before the worker threads read it
            if series.is_stack and not template.drawn_lines:
                self._add_occluded_shafts(template)
        for frame, lines in self.added_shafts.items():
            template, warp, *_ = self._align_frame(BinnedFrame(series, frame), templates)
            lines_grid = [warp.apply_inverse(series.grid.to_grid(line)) for line in lines]
            template.shafts = extend_shafts(template.plane, template.shafts, lines_grid, series.is_stack)
        return templates

    def _add_occluded_shafts(self, template: Template) -> None:
        frame = min(template.warps)
        binned = self._samples.get(frame) or BinnedFrame(self.series, frame)
        warp = template.warps[frame]
        known_tubes = [tube._replace(line=warp(tube.line)) for tube in template.shafts.tubes]
        occluded_tubes = find_occluded_shafts(binned, known_tubes, estimate_shaft_depths(binned, known_tubes))
        template.shafts.tubes.extend(tube._replace(line=warp.apply_inverse(tube.line)) for tube in occluded_tubes)

    def _align_frame(self, binned: BinnedFrame, templates: Sequence[Template]) -> Alignment:
        """Register `binned` to the best template. A frame that matches none becomes a template of its own."""
        frame = binned.index
        plane = binned.registration_plane
        registration_image = RegistrationImage.from_plane(plane)
        candidates: list[Alignment] = []
        for template in templates if registration_image.observed.any() else ():
            candidates.append(template.align_frame(self.series, frame, plane, registration_image))
            if candidates[-1].correlation >= matching.PARAMETERS.reliable_correlation:
                break
        alignment = max(candidates, key=lambda candidate: candidate.correlation, default=None)
        if alignment is not None and alignment.correlation > 0:
            return self._alignments.setdefault(frame, alignment)
        identity = Warp(np.eye(2, 3))
        return Alignment(Template(plane, {frame: identity}), identity, float(registration_image.observed.any()), 0.0)

    def _analyse_frame(self, index: int) -> RegisteredFrame:
        """Bin and register frame `index`, masking the rows that a flash corrupted."""
        templates = self.templates
        binned = self._samples.pop(index, None) or BinnedFrame(self.series, index)
        alignment = self._alignments.get(index) or self._align_frame(binned, templates)
        flash_rows = alignment.template.find_flash_rows(binned.registration_plane, alignment)
        if flash_rows is not None and self.series.corrector.options.masks_flashes:
            binned = BinnedFrame(self.series, index, flash_rows)
        registered_frame = RegisteredFrame(binned, alignment)
        if binned.is_stack and alignment.template in templates and index == min(alignment.template.warps):
            self._depths[alignment.template] = [
                depths_slices * binned.z_step for depths_slices in registered_frame.shaft_depths
            ]
        return registered_frame
