"""Every setting, with its default, its limits and its help text."""

import difflib
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypedDict, get_args

from spinetrace.core.errors import InputError
from spinetrace.core.messages import Option

if TYPE_CHECKING:
    from pydantic import TypeAdapter

Method = Literal["particle", "temporal", "static", "chan-vese"]
Coupling = Literal["pose", "shape", "none"]
ObjectKindName = Literal["spine", "generic", "group"]
ShapeDistance = Literal["weighted", "l2", "overlap"]
TimePointPooling = Literal["auto", "pooled", "separate"]
MATCH_TOLERANCE_UM = 1.2
"""The default distance within which two scorers' marks are of one spine. A tip can be this far from its head."""
SCORED_MARGIN_UM = 3.0
"""The default distance from a scorer's marks within which they are taken to have scored: a long spine's length."""
METHODS, OBJECT_KIND_NAMES = get_args(Method), get_args(ObjectKindName)


def _define_setting(default: Any, label: str, help: str, **limits: Any) -> Any:
    """Return a dataclass field whose metadata holds the label, the help text and the limits."""
    return field(default=default, metadata={"label": label, "help": help, **limits})


@dataclass(frozen=True)
class _ValidatedSettings:
    def __post_init__(self) -> None:
        for setting in fields(self):
            object.__setattr__(self, setting.name, _validate_setting(setting, getattr(self, setting.name)))

    @classmethod
    def from_mapping(cls, values: Mapping[str, Any]) -> Self:
        """Create settings from user input.

        Parameters
        ----------
        values : mapping of str to object
            Values, or their text, by setting name. Case, surrounding spaces and hyphens in names are normalized.

        Returns
        -------
        Self
            Validated settings. An unknown name or an invalid value raises `InputError`.
        """
        names = [setting.name for setting in fields(cls)]
        values = {name.strip().lower().replace("-", "_"): value for name, value in values.items()}
        for name in values:
            if name not in names:
                close_matches = difflib.get_close_matches(name, names, 1)
                hint = (
                    f"Did you mean {close_matches[0]}?" if close_matches else f"The settings are: {', '.join(names)}."
                )
                raise InputError(f"There is no setting named {name!r}. {hint}")
        return cls(**values)


@dataclass(frozen=True, kw_only=True)
class Settings(_ValidatedSettings):
    """Settings of detection and tracking, validated on construction.

    The metadata of each field holds its label, help text and limits.
    """

    method: Method = _define_setting(
        "particle",
        "Method",
        "particle: the full filter. temporal: one curve, conditioned on the previous frame. "
        "static: one curve and the shape prior alone. chan-vese: no shape prior.",
        choices=METHODS,
    )
    particles: int = _define_setting(64, "Particles", "Number of particles (curves) for each spine.", min=2, max=4096)
    random_seed: int = _define_setting(0, "Random seed", "The same seed gives the same result.", min=0, max=2**31 - 1)
    blur: float | None = _define_setting(
        None,
        "Blur (µm)",
        "Standard deviation of the PSF, in µm (FWHM / 2.35). Unset, it comes from the objective or the image.",
        min=0.0,
        max=0.4,
        step=0.01,
    )
    objective_na: float | None = _define_setting(
        None,
        "Objective NA",
        "The numerical aperture. With the laser's wavelength, it gives the blur.",
        min=0.5,
        max=1.5,
        step=0.05,
    )
    laser_nm: float = _define_setting(
        920.0, "Laser (nm)", "The two-photon laser's wavelength.", min=650.0, max=1400.0, step=10.0
    )
    motion: float = _define_setting(
        0.2,
        "Motion (µm)",
        "Displacement of a motile head per frame, after drift correction, in µm.",
        min=0.05,
        max=2.0,
        step=0.05,
    )
    loss_rate: float = _define_setting(
        0.0,
        "Loss rate",
        "Probability per frame that a spine is lost. 0 estimates it between sessions, and is 0.01 within one.",
        min=0.0,
        max=0.5,
        step=0.001,
    )
    sensitivity: float = _define_setting(
        0.5,
        "Sensitivity",
        "Detection sensitivity. Higher values find fainter spines and more false positives.",
        min=0.0,
        max=1.0,
        step=0.05,
    )
    min_protrusion: float = _define_setting(
        0.4,
        "Least protrusion (µm)",
        "On a chosen stretch, and in a dendrite's protruding density, a spine counts only if it protrudes this far "
        "laterally from the shaft, in µm.",
        min=0.0,
        max=3.0,
        step=0.05,
    )
    persistent_days: float = _define_setting(
        8.0, "Persistent after (days)", "A spine that has lasted so many days is persistent.", min=0.0, max=1000.0
    )
    momentum: float = _define_setting(
        0.0,
        "Momentum",
        "The fraction of its last displacement that an object is expected to repeat.",
        min=0.0,
        max=1.0,
        step=0.1,
    )
    estimate_pose: bool = _define_setting(True, "Estimate pose", "Estimate the rotation and scale of curves.")
    intensity_memory: bool = _define_setting(True, "Intensity memory", "Predict the intensity from earlier frames.")
    coupled_neck: bool = _define_setting(False, "Coupled neck", "Follow a spine's head and neck as two coupled curves.")
    coupling: Coupling = _define_setting(
        "pose",
        "Coupling",
        "In a group. pose: shapes and relative poses. shape: shapes alone. none: a prior for each object.",
        choices=get_args(Coupling),
    )
    occlusion: bool = _define_setting(True, "Occlusion", "Allow for part of an object being hidden.")
    iterations: int = _define_setting(6, "Iterations", "Maximum steps of curve evolution per frame.", min=2, max=200)
    sampler_steps: int = _define_setting(
        4, "Sampler steps", "Metropolis-Hastings steps in a spine's first frame.", min=1, max=1000
    )
    smoothing_lag: int = _define_setting(
        8, "Smoothing lag", "Later frames that may revise an outline. 0 is the plain filter.", min=0, max=50
    )
    threads: int = _define_setting(
        0, "Threads", "0 picks them for this machine. The result is the same.", min=0, max=256
    )

    @property
    def specified_blur_um(self) -> float | None:
        """σ of the PSF in µm, or None if it must be estimated from the image.

        From `objective_na` it is ω_xy / √2 (Zipfel, Williams and Webb 2003, box 1).
        """
        if self.blur is not None or self.objective_na is None:
            return self.blur
        aperture = self.objective_na
        return self.laser_nm / 2000 * (0.320 / aperture if aperture <= 0.7 else 0.325 / float(aperture**0.91))


@dataclass(frozen=True, kw_only=True)
class TrainingSettings(_ValidatedSettings):
    """Settings for training a shape prior, validated on construction."""

    objects: ObjectKindName = _define_setting(
        "spine",
        "Objects",
        "spine. generic: any object, with no shaft and no pixel size. group: the values 1 to n are n coupled objects.",
        choices=OBJECT_KIND_NAMES,
    )
    blend: float | None = _define_setting(
        None, "Blend", "For spines, the built-in prior's weight. Unset, it is 0 from 30 masks on.", min=0.0, max=0.95
    )
    augment: bool = _define_setting(
        True, "Augment", "Add mirrored copies of spines, and deformed copies of other objects."
    )
    distance: ShapeDistance = _define_setting(
        "weighted",
        "Distance",
        "Between shapes. l2: of the signed distances. weighted: the same, near outlines. overlap: of the areas.",
        choices=get_args(ShapeDistance),
    )
    time_points: TimePointPooling = _define_setting(
        "auto",
        "Time points",
        "Not for spines. separate: a training set for each. pooled: one for all. auto: whichever predicts better.",
        choices=get_args(TimePointPooling),
    )


class SettingsKeywords(TypedDict, total=False):
    """The fields of `Settings`, for editors and type checkers."""

    method: Method
    particles: int
    random_seed: int
    blur: float | None
    objective_na: float | None
    laser_nm: float
    motion: float
    loss_rate: float
    sensitivity: float
    min_protrusion: float
    persistent_days: float
    momentum: float
    estimate_pose: bool
    intensity_memory: bool
    coupled_neck: bool
    coupling: Coupling
    occlusion: bool
    iterations: int
    sampler_steps: int
    smoothing_lag: int
    threads: int


class TrainingKeywords(TypedDict, total=False):
    """The fields of `TrainingSettings`, for editors and type checkers."""

    objects: ObjectKindName
    blend: float | None
    augment: bool
    distance: ShapeDistance
    time_points: TimePointPooling


@cache
def _get_validator(setting: Field[Any]) -> TypeAdapter[Any]:
    import pydantic  # deferred: the import takes longer than all of `--help`

    limits = pydantic.Field(ge=setting.metadata.get("min"), le=setting.metadata.get("max"))
    annotation: Any = Annotated[setting.type, limits]
    return pydantic.TypeAdapter(annotation)


def _validate_setting(setting: Field[Any], value: Any) -> Any:
    """Return `value` converted to the type of `setting`, or raise `InputError`."""
    metadata = setting.metadata
    try:
        normalized = value.strip().lower().replace("_", "-") if isinstance(value, str) else value
        return _get_validator(setting).validate_python(normalized)
    except ValueError as error:
        if "min" in metadata:
            remedy = f"Give a {'whole ' * (setting.type is int)}number from {metadata['min']} to {metadata['max']}"
        elif "choices" in metadata:
            remedy = f"Choose one of: {', '.join(metadata['choices'])}"
        else:
            remedy = "Give on or off"
        raise InputError(t"{Option(setting.name, str(value))} is not valid. {remedy}.") from error


def parse_pixel_size(text: str) -> float | tuple[float, ...]:
    """Parse a pixel size in µm from user input.

    Parameters
    ----------
    text : str
        Such as ``0.05``, or ``0.1x0.05`` for y and x. A decimal comma is accepted.

    Returns
    -------
    float or tuple of float
        One number per component. The range is not checked.
    """
    try:
        sizes = tuple(float(component.replace(",", ".")) for component in text.lower().replace("×", "x").split("x"))
    except ValueError as error:
        raise InputError(f"The pixel size cannot be {text!r}. Give µm with no unit, as in 0.05 or 0.1x0.05.") from error
    return sizes[0] if len(sizes) == 1 else sizes
