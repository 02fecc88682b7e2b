"""The experimental design: which group, experimental unit and cell each series belongs to."""

import logging
import re
from collections.abc import Sequence

import pandas as pd

from spinetrace.core.errors import InputError
from spinetrace.study.manifest import Manifest
from spinetrace.study.sheet import find_column

_GROUP_HEADERS = ("group", "genotype", "condition")
_ANIMAL_HEADERS = tuple(name + suffix for suffix in ("", " id") for name in ("animal", "mouse", "rat", "subject"))
_WITHIN_ANIMAL_HEADERS = ("cell", "neuron", "dendrite", "slice")
_STANDARD_UNIT_HEADERS = (*_ANIMAL_HEADERS, *_WITHIN_ANIMAL_HEADERS, *(f"{name} id" for name in _WITHIN_ANIMAL_HEADERS))
_CELL_HEADERS = ("cell", "neuron")
# A trait is a property that one animal cannot change, so two values of it mean two animals.
_TRAIT_HEADERS = ("genotype", "sex", "strain", "line")
_TRAIT_PATTERN = r"\b(?:wt|wild.?type|c?ko|knock.?(?:out|in)|het|tg|mutant|(?:fe)?male)s?\b|[+-]/[+-]"
logger = logging.getLogger("spinetrace")


def resolve_design_columns(headers: list[str], by: Sequence[str], unit: str | None) -> tuple[list[str], str | None]:
    """Find the sheet's columns that define the groups and the experimental unit.

    Parameters
    ----------
    headers : list of str
        The sheet's column headers.
    by : sequence of str
        The requested grouping columns. If empty, those named group, genotype or condition are used.
    unit : str or None
        The requested unit column. If None, the animal's is used, or else the cell's.

    Returns
    -------
    group_headers : list of str
        As the sheet spells them.
    unit_header : str or None
        None if each series is a unit.

    Raises
    ------
    InputError
        If the sheet lacks a requested column.
    """
    for name in (*by, unit):
        if name and name != "series" and not find_column(name, headers):
            raise InputError(f"The sheet has no column {name}. Choose from: {', '.join(headers)}.")
    group_headers = _find_columns(by or _GROUP_HEADERS, headers)
    unit_headers = _find_columns([unit] if unit else (*_ANIMAL_HEADERS, "cell"), headers)
    return group_headers, next(iter(unit_headers), None)


def build_design(sheet: pd.DataFrame, manifest: Manifest) -> pd.DataFrame:
    """Assign each series to a group, an experimental unit and a cell.

    Parameters
    ----------
    sheet : DataFrame
        The sheet's text, indexed by series name.
    manifest : Manifest
        Its `by`, `unit` and `paired` are used.

    Returns
    -------
    DataFrame
        Indexed like `sheet`, with the text columns group, unit and cell, and the integer column individual. A unit
        that is measured in several groups has the same `individual` in all, which pairs its values.
    """
    sheet_text = sheet.map(str.strip)
    series_names = sheet.index.to_series()

    def get_labels(header: str | None) -> pd.Series:
        """Return a column's text, with the series' name where it is empty or there is no such column."""
        return series_names if header is None else sheet_text[header].where(sheet_text[header] != "", series_names)

    groups = sheet_text[manifest.by].replace("", "none").agg(", ".join, axis=1) if manifest.by else "all"
    unlabelled = list(series_names[sheet_text[manifest.unit] == ""]) if manifest.unit else []
    if unlabelled:
        logger.warning("No %s is given for %s. Each counts as one of its own.", manifest.unit, ", ".join(unlabelled))
    _warn_about_spellings(sheet_text, manifest)
    design = pd.DataFrame({"group": groups, "unit": get_labels(manifest.unit or None)})
    traits = _get_traits(sheet_text, design, manifest)
    if manifest.unit and find_column(manifest.unit, _STANDARD_UNIT_HEADERS):
        design["unit"] = _disambiguate_units(design, traits)

    identity_keys = [design.unit]
    if not manifest.paired:  # animals are often numbered from 1 in each genotype
        identity_keys += [traits[header].str.casefold() for header in traits.columns]
    if manifest.paired is False:
        identity_keys.append(design.group)
    individuals = design.groupby(identity_keys).ngroup()
    individuals = individuals.groupby([design.group, design.unit]).transform("first")
    cell_header = next(iter(_find_columns(_CELL_HEADERS, list(sheet_text.columns))), None)
    return design.assign(cell=get_labels(cell_header), individual=individuals)


def _get_traits(sheet_text: pd.DataFrame, design: pd.DataFrame, manifest: Manifest) -> pd.DataFrame:
    """Return, by series, the columns that cannot differ within one unit. An empty entry takes its unit's only value."""
    headers = list(sheet_text.columns)
    is_within_animal = find_column((manifest.unit or "").lower().removesuffix("id"), _WITHIN_ANIMAL_HEADERS)
    trait_names = (*_ANIMAL_HEADERS, *_TRAIT_HEADERS) if is_within_animal else _TRAIT_HEADERS
    traits = sheet_text[_find_columns(trait_names, headers)].copy()
    if manifest.paired is None:  # a group's name may state a trait, as in "KO, treated"
        for header in _find_columns([*_GROUP_HEADERS, *manifest.by], headers):
            if header not in traits:
                traits[header] = sheet_text[header].str.findall(_TRAIT_PATTERN, re.IGNORECASE).str.join(" ")
    for header in traits.columns:
        values = traits[header].groupby(traits[header].str.casefold()).transform("first")
        by_unit = values.mask(values == "").groupby([design.group, design.unit])
        traits[header] = values.mask(by_unit.transform("nunique") == 1, by_unit.transform("first"))
    return traits


def _disambiguate_units(design: pd.DataFrame, traits: pd.DataFrame) -> pd.Series:
    """Return the units' names, followed by each trait that distinguishes units of one name and group: "1 (F)"."""
    names = design.unit
    for header in traits.columns:
        is_ambiguous = traits[header].groupby([design.group, names]).transform("nunique") > 1
        needs_suffix = names.isin(names[is_ambiguous]) & (traits[header] != "")
        names = names.mask(needs_suffix, names + " (" + traits[header] + ")")
    return names


def _warn_about_spellings(sheet_text: pd.DataFrame, manifest: Manifest) -> None:
    """Warn about entries that may split a group or a unit by mistake: empty ones, and those that differ in case."""
    for header in manifest.by:
        is_empty = sheet_text[header] == ""
        if is_empty.any() and not is_empty.all():
            series = ", ".join(sheet_text.index[is_empty])
            logger.warning("No %s is given for %s, which form the group none. Fill in every row.", header, series)
    for header in filter(None, (*manifest.by, manifest.unit)):
        for spellings in sheet_text[header].groupby(sheet_text[header].str.casefold()).unique():
            if len(spellings) > 1:
                logger.warning("The column %s has %s, which count as different.", header, " and ".join(spellings))


def _find_columns(names: Sequence[str], headers: list[str]) -> list[str]:
    """Return the headers that match `names`, in that order and without duplicates."""
    matches = [find_column(name, headers) for name in names]
    return list(dict.fromkeys(filter(None, matches)))
