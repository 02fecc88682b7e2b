"""The classes that a user assigns to spines."""

from collections.abc import Mapping

import pandas as pd

from spinetrace.core.errors import InputError
from spinetrace.core.networks.outline_inputs import CLASS_NAMES


def parse_class_name(text: str) -> str:
    """Return the entry of `CLASS_NAMES` that `text` denotes.

    Parameters
    ----------
    text : str
        Case and surrounding whitespace are ignored, and "filopodia" is accepted.

    Raises
    ------
    InputError
        If there is no such class.
    """
    name = text.strip().lower().replace("filopodia", "filopodium")
    if name not in CLASS_NAMES:
        raise InputError(f"There is no class named {text[:30]!r}. Choose from: {', '.join(CLASS_NAMES)}.")
    return name


def apply_user_classes(measurements: pd.DataFrame, user_classes: Mapping[tuple[int, int], str]) -> pd.DataFrame:
    """Return a copy of the table in which the user's classes replace the network's, with a probability of 1.

    Parameters
    ----------
    measurements : DataFrame
        One row for each spine and frame. Rows that are excluded or not present are unchanged.
    user_classes : mapping of (int, int) to str
        The class name by spine and frame.
    """
    cells = zip(measurements.spine, measurements.frame, strict=True)
    names = pd.Series([user_classes.get(cell) for cell in cells], measurements.index, object)
    is_assigned = names.notna() & (measurements.state == "present") & measurements.excluded.isna()
    classes = measurements["class"].astype(object).mask(is_assigned, names).infer_objects()
    return measurements.assign(
        **{"class": classes, "class_probability": measurements.class_probability.mask(is_assigned, 1.0)}
    )
