"""Rejects options that cannot affect a run, since the user expects a result that the run will not give."""

from collections.abc import Collection
from string.templatelib import Template

from spinetrace.core.errors import InputError
from spinetrace.core.image.metadata import OPTIONS as NWB_OPTIONS
from spinetrace.core.messages import Option
from spinetrace.core.settings import Settings

_SPINE_OPTIONS = ("landmarks", "stretch", "swc", "reference_stretches")
_SPINE_SETTINGS = ("blur", "objective_na", "coupled_neck")
_TABLE_EXPORTS = {"tables", "xlsx", "nwb"}
_DENDRITE_EXPORTS = ("swc", "dendrites")
_SEED_OPTIONS = {"seeds", "anchors", "start", "marks"}


def reject_unused_options(options: Collection[str], settings: Settings, objects: str, exports: Collection[str]) -> None:
    """Raise an `InputError` for the first option of `track` that has no effect.

    Parameters
    ----------
    options : collection of str
        The keywords that were given, other than settings.
    settings : Settings
        A setting at its default is never rejected.
    objects : str
        The prior's object type: spine, generic or group.
    exports : collection of str
        The kinds of export that were requested.
    """
    for export in _DENDRITE_EXPORTS:
        if export in exports and objects != "spine":
            raise InputError(t"{Option('also', export)} has no effect with a prior of {objects} objects. Omit it.")
    causes: dict[str, Template] = {}
    if "start" not in options:
        causes["start_frame"] = t"without {Option('start')}. Give that too"
    if objects != "spine":
        causes |= dict.fromkeys(_SPINE_OPTIONS, t"with a prior of {objects} objects. Use a prior of spines")
    if "project" not in options:  # a project stores the rest, for later runs and exports
        causes |= _explain_unused_settings(options, settings, objects, exports)
        if "nwb" not in exports:
            causes |= dict.fromkeys(NWB_OPTIONS, t"without an NWB export. Give {Option('also', 'nwb')}")
    defaults = vars(Settings())
    changed_settings = {name: value for name, value in vars(settings).items() if value != defaults[name]}
    for name, cause in causes.items():
        if name in options or name in changed_settings:
            unused_option = Option(name, changed_settings.get(name))
            raise InputError(t"{unused_option} has no effect {cause}, or omit {Option(name)}.")


def _explain_unused_settings(
    options: Collection[str], settings: Settings, objects: str, exports: Collection[str]
) -> dict[str, Template]:
    """Return the cause and the remedy for each setting that would have no effect, by name."""
    causes: dict[str, Template] = {}
    method_cause = t"with {Option('method', settings.method)}. Use {Option('method', 'particle')}"
    if settings.method != "particle":
        causes |= dict.fromkeys(("particles", "sampler_steps"), method_cause)
    if not _SEED_OPTIONS.isdisjoint(options):
        causes["sensitivity"] = t"when the spines are given. Let them be detected"
    if "stretch" not in options and _TABLE_EXPORTS.isdisjoint(exports):
        causes["min_protrusion"] = (
            t"without a stretch or the dendrites table. Give {Option('stretch')} or {Option('also', 'tables')}"
        )
    if settings.blur is not None:
        causes["objective_na"] = t"with {Option('blur', settings.blur)}, which overrides it. Omit {Option('blur')}"
    if settings.objective_na is None and "nwb" not in exports:
        causes["laser_nm"] = t"without {Option('objective_na')} or an NWB export. Give one of them"
    if objects == "spine" and settings.method in ("static", "chan-vese"):
        causes["occlusion"] = t"on spines {method_cause}"
    if objects != "spine":
        causes |= dict.fromkeys(_SPINE_SETTINGS, t"with a prior of {objects} objects. Use a prior of spines")
    return causes
