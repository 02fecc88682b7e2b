"""Forms generated from a dataclass of settings."""

from collections.abc import Callable, Collection
from dataclasses import Field, fields
from functools import partial
from typing import Any

from magicgui.widgets import Container, create_widget
from superqt import QCollapsible


def create_settings_form(
    settings_class: type, on_change: Callable[[str, Any], None], excluded_fields: Collection[str] = ()
) -> Any:
    """Create a form with a control for each field, set to its default.

    Parameters
    ----------
    settings_class : type
        A dataclass whose field metadata has "label" and "help", and optionally "choices", "min", "max" and "step".
    on_change : Callable[[str, Any], None]
        Called with the field's name and its new value, which is None if it is unset.
    excluded_fields : Collection[str]
        Names of the fields to omit.

    Returns
    -------
    Any
        A magicgui `Container`.
    """
    controls = []
    for setting in fields(settings_class):
        if setting.name not in excluded_fields:
            metadata = setting.metadata
            options = {name: metadata[name] for name in ("choices", "min", "max", "step") if name in metadata}
            options["tooltip"] = metadata["help"]
            value = setting.default
            if value is None:  # represented by one step below the minimum, which Qt shows as "unset"
                options["min"] -= options["step"]
                value = options["min"]
            controls.append(create_widget(value, name=setting.name, label=metadata["label"], options=options))
            if setting.default is None:
                controls[-1].native.setSpecialValueText("unset")
            controls[-1].changed.connect(partial(_forward_change, on_change, setting))
    form = Container(widgets=controls)
    form.margins = 0, 0, 0, 0
    return form


def update_settings_form(form: Any, settings: Any) -> None:
    """Display settings without calling the form's `on_change`.

    Parameters
    ----------
    form : Any
        Result of `create_settings_form`, with no excluded fields.
    settings : Any
        Instance of the form's dataclass.
    """
    for name, value in vars(settings).items():
        displayed_value = form[name].min if value is None else value
        if form[name].value != displayed_value:
            with form[name].changed.blocked():
                form[name].value = displayed_value


def _forward_change(on_change: Callable[[str, Any], None], setting: Field[Any], value: Any) -> None:
    """Pass a control's `value` to `on_change`, mapping the unset sentinel to None and removing rounding noise."""
    is_unset = setting.default is None and value < setting.metadata["min"] - setting.metadata["step"] / 2
    if is_unset:
        value = None
    elif isinstance(value, float):
        value = round(value, 9)
    on_change(setting.name, value)


def create_collapsible(form: Any, tooltip: str) -> QCollapsible:
    """Wrap a form in a collapsible section titled "Settings".

    Parameters
    ----------
    form : Any
        A magicgui `Container`.
    tooltip : str
        Tooltip of the section.
    """
    collapsible = QCollapsible("Settings")
    collapsible.addWidget(form.native)
    collapsible.setToolTip(tooltip)
    return collapsible
