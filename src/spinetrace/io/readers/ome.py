"""Parses the OME-XML of an OME-TIFF, or of its companion file."""

import math
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import tifffile

from spinetrace.core.errors import InputError
from spinetrace.core.image.metadata import Metadata
from spinetrace.io.readers.lazy_image import MAX_PLANE_COUNT
from spinetrace.io.readers.units import (
    convert_to_seconds,
    convert_to_um,
    convert_voxel_size,
    convert_wavelength,
    parse_iso_time,
)

COMPANION_SUFFIX = ".ome"


def parse_image_elements(xml: str | None) -> list[ElementTree.Element]:
    """Return the `Image` elements of an OME-XML document.

    Parameters
    ----------
    xml : str or None
        With None the list is empty.

    Raises
    ------
    EOFError
        If an image declares more than `MAX_PLANE_COUNT` planes, for which tifffile would allocate a list.
    """
    elements = ElementTree.fromstring(xml).findall("{*}Image") if xml else []
    if any(math.prod(get_size(element, axis) for axis in "TZC") > MAX_PLANE_COUNT for element in elements):
        raise EOFError(f"the header declares more than {MAX_PLANE_COUNT} planes")
    return elements


def get_size(image_element: ElementTree.Element, axis: str) -> int:
    """Return the declared length of an axis, or 1 if it is not stated.

    Parameters
    ----------
    image_element : xml.etree.ElementTree.Element
        From `parse_image_elements`.
    axis : str
        One letter of TZCYX.
    """
    return int(image_element.findall("{*}Pixels")[0].get(f"Size{axis}", 1))


def parse_calibration(image_element: ElementTree.Element) -> dict[str, Any]:
    """Parse the voxel size, the times and the channels of one image.

    Parameters
    ----------
    image_element : xml.etree.ElementTree.Element
        From `parse_image_elements`.

    Returns
    -------
    dict
        Fields of `LazyImage`. The time of a frame is that of its earliest plane.
    """
    pixels = image_element.findall("{*}Pixels")[0]
    sizes_um = {
        axis: convert_to_um(pixels.get(f"PhysicalSize{axis}"), pixels.get(f"PhysicalSize{axis}Unit", "µm"))
        for axis in "ZYX"
    }
    time_by_frame: dict[int, float] = {}
    for plane in pixels.iterfind("{*}Plane[@DeltaT]"):
        frame = int(plane.get("TheT", 0))
        unit_seconds = convert_to_seconds(1, plane.get("DeltaTUnit", "s")) or math.nan
        time_by_frame[frame] = min(float(plane.attrib["DeltaT"]) * unit_seconds, time_by_frame.get(frame, math.inf))
    # Schemas before 2012 call it AcquiredDate or CreationDate, and ThorImage writes it as an attribute.
    dates = [image_element.findtext(f"{{*}}{tag}") for tag in ("AcquisitionDate", "AcquiredDate", "CreationDate")]
    channels = pixels.findall("{*}Channel")
    return convert_voxel_size(sizes_um) | {
        "times": [time_by_frame[frame] for frame in sorted(time_by_frame)],
        "interval": convert_to_seconds(pixels.get("TimeIncrement"), pixels.get("TimeIncrementUnit", "s")),
        "start_time": parse_iso_time(next(filter(None, dates), image_element.get("AcquiredDate", ""))),
        "channel_names": tuple(channel.get("Name", "") for channel in channels),
        "channel_metadata": tuple(map(_parse_channel_metadata, channels)),
    }


def find_companion(description: str, path: Path) -> Path | None:
    """Find the file that has the metadata of a `BinaryOnly` OME-TIFF.

    Parameters
    ----------
    description : str
        The ImageDescription tag of the first page.
    path : Path
        Of the TIFF.

    Returns
    -------
    Path or None
        None for any other TIFF. The file may not exist.
    """
    if "BinaryOnly" not in description or not description.rstrip().endswith("OME>"):
        return None
    reference = ElementTree.fromstring(description).find("{*}BinaryOnly[@MetadataFile]")
    return None if reference is None else _resolve_sibling(path, reference.attrib["MetadataFile"])


def read_companion(path: Path) -> str:
    """Read the OME-XML of a multi-file series, in a form that is valid for any of its files.

    Parameters
    ----------
    path : Path
        A companion file, or the first TIFF of the series.
    """
    is_tiff = path.suffix.lower() in (".tif", ".tiff", ".btf", ".tf8")
    root = ElementTree.fromstring(tifffile.tiffcomment(path) or "") if is_tiff else ElementTree.parse(path).getroot()
    root.attrib.pop("UUID", None)  # tifffile would interpret it as the UUID of the open file
    return ElementTree.tostring(root, "unicode")


def find_first_tiff(companion: Path) -> Path:
    """Return the path of the first TIFF that a companion file lists.

    Parameters
    ----------
    companion : Path
        The TIFF is in the same directory.

    Raises
    ------
    InputError
        If it lists none.
    """
    reference = ElementTree.parse(companion).find(".//{*}TiffData/{*}UUID[@FileName]")
    if reference is None:
        raise InputError(f"{companion.name} lists no TIFF files. Give one of the OME-TIFF files, or their directory.")
    return _resolve_sibling(companion, reference.attrib["FileName"])


def _resolve_sibling(path: Path, name: str) -> Path:
    """Use only the last component of `name`, so that a header cannot point outside its directory."""
    return path.with_name(Path(name.replace("\\", "/")).name)


def _parse_channel_metadata(channel: ElementTree.Element) -> Metadata:
    excitation_nm, emission_nm = (
        convert_wavelength(channel.get(f"{prefix}Wavelength"), channel.get(f"{prefix}WavelengthUnit", "nm"))
        for prefix in ("Excitation", "Emission")
    )
    return Metadata(indicator=channel.get("Fluor") or None, excitation_nm=excitation_nm, emission_nm=emission_nm)
