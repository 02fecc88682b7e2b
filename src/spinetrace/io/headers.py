"""Header schemas of models, priors and projects.

The stored key of a field is its alias, or else its name, so renaming a field changes the file format. A field that was
added in a later format version has a default.
"""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field, NonNegativeInt, PositiveFloat, PositiveInt

from spinetrace.core.image.corrections.options import CorrectionName
from spinetrace.core.image.corrections.record import FrameCorrection
from spinetrace.core.image.metadata import Metadata
from spinetrace.core.measure.experiment import Experiment
from spinetrace.core.measure.spine_classes import parse_class_name
from spinetrace.project.project import MAX_SPINE_NUMBER

SpineNumber = Annotated[int, Field(ge=1, le=MAX_SPINE_NUMBER)]
FrameIndex = NonNegativeInt
Coordinate = Annotated[float, Field(ge=-1e6, le=1e6)]
"""In pixels or slices."""
NetworkKind = Literal["detector", "outline"]


class Header(BaseModel, allow_inf_nan=False, defer_build=True, serialize_by_alias=True):
    """Base class of the schemas. It rejects NaN and infinity, which JSON cannot represent."""


class ModelHeader(Header):
    """Header of a model file."""

    kind: NetworkKind


class AdaptationHeader(Header):
    """The fields of `Adaptation`, except its readout array."""

    spine_count: PositiveInt
    dice_before: float
    dice_after: float | None


class PoseStatisticsHeader(Header):
    """The fields of `PoseStatistics`, with their stored keys as aliases."""

    zoom: float
    angle_sigma: float = Field(alias="turn")
    log_scale_sigma: float = Field(alias="scaling")


class PriorHeader(Header):
    """Header of a prior file, and of the prior embedded in a project."""

    classes: tuple[str, ...]
    kernel_size: PositiveFloat
    persistence: float = Field(ge=0, lt=1)
    pose_statistics: PoseStatisticsHeader | None = Field(alias="habit")
    component_count: PositiveInt = Field(alias="parts")
    fine_tuning_keys: list[str] = Field(default_factory=list, alias="lessons")
    """Keys of the arrays `lessons/...`. The arrays `detector/...` hold the network that computed their features."""
    adaptation: AdaptationHeader | None = None
    """Describes the array `readout`. The arrays `outline/...` hold the network that it was fitted to."""


class CorrectionsHeader(Header):
    """The user's choice of corrections, and those that were estimated for the frames that have been read."""

    skipped: list[CorrectionName]
    omitted_frames: list[FrameIndex]
    is_legacy: bool
    unchanged_frames: list[FrameIndex]
    corrected_frames: list[tuple[FrameIndex, FrameCorrection]]


class ImageHeader(Header):
    """Location, read options, fingerprint and calibration of a project's image. Units are µm and seconds."""

    path: str | None
    relative_path: str | None
    additional_paths: list[str] = Field(alias="more")
    axes: str | None
    channel: int | None
    stage_position: int | None = None
    fingerprint: str
    pixel_size: PositiveFloat | tuple[PositiveFloat, PositiveFloat] | None
    z_step: float | None
    times: list[float] | None
    metadata: dict[str, str] | None = None
    """As `nwb_*` options. None in a project that predates them, which takes those of its image."""
    corrections: CorrectionsHeader | None = None
    """None before format 5. Such a project is opened with every correction off, so its numbers do not change."""

    def parse_metadata(self) -> Metadata | None:
        """Return the stored acquisition metadata, or None if the file predates that entry."""
        return None if self.metadata is None else Metadata.from_options(self.metadata)


class MaskHeader(Header):
    """Properties and pose of one training mask."""

    name: str
    frame_count: PositiveInt = Field(alias="frames")
    pixel_size: PositiveFloat | None
    given_class: str | None
    inferred_class: str = Field(alias="class")
    head: tuple[Coordinate, Coordinate]
    angle: float
    is_used: bool = Field(alias="used")
    objects: Literal["spine", "generic", "group"]
    spine: str | None = None
    window_count: NonNegativeInt = 0
    """Its rows of the array `training/windows`."""


class TreeHeader(Header):
    """The coordinate system of the user's dendrite tree. The arrays `tree/...` hold its nodes."""

    frame: FrameIndex
    voxel_size_um: tuple[PositiveFloat, PositiveFloat, PositiveFloat]


class ProjectHeader(Header):
    """Header of a project file. Coordinates are in the order y, x, z."""

    image: ImageHeader
    settings: dict[str, Any]
    prior: PriorHeader
    seeds: list[tuple[SpineNumber, FrameIndex, Coordinate, Coordinate, Coordinate | None]]
    proposed: list[SpineNumber] = []
    """The spines whose seeds the detector proposed."""
    references: list[tuple[SpineNumber, FrameIndex, Coordinate, Coordinate, Coordinate | None]] = []
    rejected: list[tuple[FrameIndex, Coordinate, Coordinate, Coordinate | None]] = []
    exclusions: list[tuple[SpineNumber, str]]
    shafts: list[tuple[FrameIndex, list[list[tuple[Coordinate, Coordinate]]]]]
    tree: TreeHeader | None = None
    added_shafts: list[
        tuple[FrameIndex, list[Annotated[list[tuple[Coordinate, Coordinate]], Field(min_length=2)]]]
    ] = []
    landmarks: list[tuple[int, FrameIndex, Coordinate, Coordinate]]
    experiment: Experiment | None
    stretches: list[
        tuple[int, Annotated[list[tuple[FrameIndex, Coordinate, Coordinate, Coordinate | None]], Field(min_length=2)]]
    ] = []
    given_classes: list[tuple[SpineNumber, FrameIndex, Annotated[str, AfterValidator(parse_class_name)]]] = []
    searches: dict[str, bool] = {}
    scored_frames: list[FrameIndex] = []
    pending: list[tuple[SpineNumber, int]]
    outdated_frames: list[tuple[SpineNumber, list[FrameIndex]]] = []
    """The frames to measure, for each spine whose pending measurement is not of all frames."""
    log: list[tuple[str, str]]
    training: list[MaskHeader]
    classes: list[str]
    """`classes`, `measures` and `depths` name the columns of the arrays `outlines/...`."""
    measures: list[str]
    depths: list[str]
