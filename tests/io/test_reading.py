"""Plain, ImageJ and OME images, sets of files, and arrays."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import dask.array
import numpy as np
import PIL.Image
import pytest
import tifffile
import zarr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from spinetrace.core.errors import InputError
from spinetrace.io.axes import AxesRequiredError, ChannelRequiredError
from spinetrace.io.images import ImageSource, describe_image, open_array, open_image
from spinetrace.io.readers.file_names import infer_numbered_axis, make_natural_sort_key

TZCYX = np.random.default_rng(0).integers(0, 4000, (3, 5, 2, 12, 16)).astype("u2")
ZYX = TZCYX[0, :, 0]
PHYSICAL_SIZES = {"PhysicalSizeX": 100, "PhysicalSizeXUnit": "nm", "PhysicalSizeY": 0.2, "PhysicalSizeZ": 0.5}


def write_imagej(path, pixels, axes, pixel_size=0.1, **extra_metadata):
    metadata = {"axes": axes, "unit": "um", **extra_metadata}
    tifffile.imwrite(path, pixels, imagej=True, resolution=(1 / pixel_size, 1 / pixel_size), metadata=metadata)
    return path


def write_zarr(path, version):
    axes = [{"name": "t", "unit": "minute"}, {"name": "c"}, *({"name": name, "unit": "micrometer"} for name in "zyx")]
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [2, 1, 0.5, 0.2, 0.1]}]}
    attributes = {"multiscales": [{"axes": axes, "datasets": [level]}]}
    group = zarr.create_group(path, zarr_format=version, attributes=attributes if version == 2 else {"ome": attributes})
    pixels = TZCYX.swapaxes(1, 2)
    group.create_array("0", shape=pixels.shape, dtype=pixels.dtype)[:] = pixels


HYPERSTACK_WRITERS = {
    "imagej.tif": lambda path: tifffile.imwrite(
        path,
        TZCYX,
        imagej=True,
        resolution=(10, 5),
        metadata={"axes": "TZCYX", "unit": "micron", "spacing": 0.5, "finterval": 2, "tunit": "min"},
    ),
    "big.ome.tif": lambda path: tifffile.imwrite(
        path,
        TZCYX,
        bigtiff=True,
        compression="zlib",
        metadata={
            "axes": "TZCYX",
            "Plane": {"DeltaT": [7 + index // 10 * 120 + index % 10 for index in range(30)]},
            **PHYSICAL_SIZES,
        },
    ),
    "v04.zarr": lambda path: write_zarr(path, 2),
    "v05.ome.zarr": lambda path: write_zarr(path, 3),
}


@pytest.mark.parametrize("name", HYPERSTACK_WRITERS)
def test_hyperstack_gives_its_channels_and_calibration(tmp_path, name):
    HYPERSTACK_WRITERS[name](tmp_path / name)
    with pytest.raises(ChannelRequiredError):
        open_image(ImageSource(tmp_path / name))
    image = open_image(ImageSource(tmp_path / name, channel=1))
    assert_array_equal(image.frames, TZCYX[:, :, 1])
    assert_array_equal(image.other_channels[0][2, 3], TZCYX[2, 3, 0])
    description = describe_image(ImageSource(tmp_path / name)).to_dict()
    assert list(description) == ["axes", "shape", "pixel_size", "z_step", "times", "guessed"]
    assert description["pixel_size"] == pytest.approx([0.2, 0.1])
    assert description["z_step"] == 0.5
    assert description["times"] == [0, 120, 240]
    assert description["guessed"] == []


@pytest.mark.parametrize(
    ("metadata", "axes"), [({}, "TYX"), ({"spacing": 1}, "ZYX"), ({"spacing": 1, "finterval": 0.1}, "TYX")]
)
def test_imagej_slice_axis_is_reported_as_guessed_unless_axes_are_given(tmp_path, metadata, axes):
    path = write_imagej(tmp_path / "stack.tif", ZYX, "ZYX", **metadata)
    assert f"Axes: {axes} (guessed)" in describe_image(ImageSource(path)).format_lines()
    assert "axes=" in open_image(ImageSource(path)).note
    image = open_image(ImageSource(path, "zyx"))
    assert image.frames.shape == (1, *ZYX.shape)
    assert image.z_step == 1
    assert image.description.guessed_fields == (() if metadata else ("z_step",))


def test_unnamed_axes_are_guessed_in_the_description_but_required_to_open(tmp_path):
    tifffile.imwrite(tmp_path / "stack.tif", TZCYX[:, :, 0], resolution=(72, 72))
    description = describe_image(ImageSource(tmp_path / "stack.tif"))
    assert description.axes == "TZYX"
    assert description.guessed_fields == ("axes",)
    assert description.pixel_size is None
    with pytest.raises(AxesRequiredError, match="axes=TZYX"):
        open_image(ImageSource(tmp_path / "stack.tif"))


def test_axes_may_put_rows_across_pages(tmp_path):
    tifffile.imwrite(tmp_path / "stack.tif", ZYX.transpose(1, 2, 0), photometric="minisblack")
    assert_array_equal(open_image(ImageSource(tmp_path / "stack.tif", "YXT")).frames, ZYX)


def test_greyscale_saved_as_rgb_needs_no_channel(tmp_path):
    grey = ZYX.astype("u1")
    colour = np.stack([grey] * 3, axis=-1)
    tifffile.imwrite(tmp_path / "grey.tif", colour)
    for source in (ImageSource(tmp_path / "grey.tif"), ImageSource(tmp_path / "grey.tif", "TYXC", 2)):
        assert_array_equal(open_image(source).frames, grey)
    PIL.Image.fromarray(colour[0]).save(tmp_path / "grey.png")
    np.testing.assert_allclose(open_image(ImageSource(tmp_path / "grey.png")).frames, grey[:1], atol=1e-3)
    tifffile.imwrite(tmp_path / "colour.tif", colour // np.array([1, 2, 1], "u1"))
    with pytest.raises(ChannelRequiredError):
        open_image(ImageSource(tmp_path / "colour.tif"))


def test_directory_is_read_in_natural_order_concurrently_without_leaking_descriptors(tmp_path):
    directory = tmp_path / "expérience 1"
    frames = np.arange(-200, 280, dtype="i2").reshape(40, 3, 4)
    directory.mkdir()
    for name, frame in [
        *((f"t{index}.tif", frames[index]) for index in range(40)),
        ("labels.tif", ZYX),
        ("._t1.tif", ZYX),
    ]:
        tifffile.imwrite(directory / name, frame)
    initial_descriptor_count = len(list(Path("/dev/fd").glob("*")))
    image = open_image(ImageSource(directory))
    with ThreadPoolExecutor(4) as pool:
        assert_array_equal(list(pool.map(image.frames.read_frame, list(range(40)) * 3)), [*frames] * 3)
    assert image.frames.dtype == np.int16
    assert image.note is None
    assert image.times is None
    assert len(list(Path("/dev/fd").glob("*"))) < initial_descriptor_count + 10
    file_list_source = ImageSource(
        directory / "t10.tif", additional_paths=(directory / "t9.tif", directory / "t11.tif")
    )
    assert_array_equal(open_image(file_list_source).frames, frames[9:12])


def test_smaller_time_points_are_padded_with_nan(tmp_path):
    write_imagej(tmp_path / "day1.tif", ZYX[:3, :, :10], "ZYX")
    write_imagej(tmp_path / "day8.tif", ZYX, "ZYX")
    expected = np.stack([ZYX, ZYX]).astype("f4")
    expected[0, 3:] = expected[0, :, :, 10:] = np.nan
    assert_array_equal(open_image(ImageSource(tmp_path)).frames, expected)
    write_imagej(tmp_path / "day9.tif", ZYX, "ZYX", pixel_size=0.2)
    with pytest.raises(InputError, match=r"0\.2 in day9"):
        describe_image(ImageSource(tmp_path))


def test_movies_are_concatenated_unless_axes_say_they_are_stacks(tmp_path):
    for index in range(3):
        write_imagej(tmp_path / f"part{index}.tif", TZCYX[index, :, 0], "TYX")
    description = describe_image(ImageSource(tmp_path))
    assert description.shape == (15, 12, 16)
    assert description.guessed_fields == ("axes",)
    assert_array_equal(open_image(ImageSource(tmp_path, "TZYX")).frames, TZCYX[:, :, 0])


def test_time_point_may_be_a_directory_of_slices(tmp_path):
    for frame, z in np.ndindex(3, 5):
        (tmp_path / f"t{frame}").mkdir(exist_ok=True)
        PIL.Image.fromarray(TZCYX[frame, z, 0]).save(tmp_path / f"t{frame}" / f"{z}.png")
    assert_array_equal(open_image(ImageSource(tmp_path)).frames, TZCYX[:, :, 0])


@pytest.mark.parametrize(("days", "times"), [((1, 3), [0, 2 * 86400]), ((1, 1), None), ((3, 1), None)])
def test_acquisition_dates_give_times_only_if_increasing(tmp_path, days, times):
    for index, day in enumerate(days):
        metadata = {"axes": "ZYX", "AcquisitionDate": f"2024-05-0{day}T10:00:00"}
        tifffile.imwrite(tmp_path / f"{index}.ome.tif", ZYX, metadata=metadata)
    assert describe_image(ImageSource(tmp_path)).times == times


@pytest.mark.parametrize(
    ("names", "expected_message"),
    [
        ("t008 t009 t011", "t010.tif is missing"),
        ("t1 t3", "t2.tif is missing"),
        ("0 5 15", "10.tif is missing"),
        ("t1 t01", "same number"),
        ("t1_ch1 t1_ch2 t2_ch1 t2_ch2", "each channel"),
        ("t1 t2 MAX_t", "MAX_t.tif is not named like"),
    ],
)
def test_incomplete_or_inconsistent_file_numbering_is_rejected(tmp_path, names, expected_message):
    for name in names.split():
        tifffile.imwrite(tmp_path / f"{name}.tif", ZYX[0])
    with pytest.raises(InputError, match=expected_message):
        describe_image(ImageSource(tmp_path))


@pytest.mark.parametrize(
    "names", ["day1 day2 day7", "0min 1min 30min", "20240130 20240131 20240201", "2024-01-03 2024-01-04 2024-01-09"]
)
def test_times_in_file_names_may_be_unevenly_spaced(tmp_path, names):
    for name in names.split():
        tifffile.imwrite(tmp_path / f"{name}.tif", ZYX[0])
    assert describe_image(ImageSource(tmp_path)).shape[0] == 3


def test_multi_file_ome_tiff_is_read_from_any_file_or_the_directory(tmp_path):
    tiff_data = "".join(
        f'<TiffData FirstT="{index}" PlaneCount="5"><UUID FileName="{index}.ome.tif">urn:uuid:{index}</UUID></TiffData>'
        for index in range(3)
    )
    for index in range(3):
        xml = (
            f'<?xml version="1.0"?><OME UUID="urn:uuid:{index}"><Image><Pixels DimensionOrder="XYZCT" Type="uint16" '
            f'SizeX="16" SizeY="12" SizeZ="5" SizeC="1" SizeT="3">{tiff_data}</Pixels></Image></OME>'
        )
        tifffile.imwrite(tmp_path / f"{index}.ome.tif", TZCYX[index, :, 0], description=xml, metadata=None, ome=False)
    for path in (tmp_path, tmp_path / "1.ome.tif"):
        assert_array_equal(open_image(ImageSource(path)).frames, TZCYX[:, :, 0])
    (tmp_path / "2.ome.tif").unlink()
    with pytest.raises(InputError, match=r"2\.ome\.tif.*missing"):
        describe_image(ImageSource(tmp_path))


def test_array_is_read_lazily():
    large_array = dask.array.ones((1000, 50, 4096, 4096), dtype="u2", chunks=(100, 1, 4096, 4096))
    with pytest.raises(AxesRequiredError):
        open_array(large_array)
    assert open_array(large_array, "TZYX").frames.shape == large_array.shape
    transposed_array = dask.array.from_array(TZCYX.transpose(1, 0, 3, 4, 2))
    assert_array_equal(open_array(transposed_array, "ZTYXC", 1).frames, TZCYX[:, :, 1])


@pytest.mark.parametrize("name", ["imagej.tif", "big.ome.tif", "image.png", "image.jpg"])
@pytest.mark.parametrize("fraction", [0.05, 0.3, 0.6])
def test_truncated_file_is_rejected_before_any_frame_is_read(tmp_path, name, fraction):
    path = tmp_path / name
    HYPERSTACK_WRITERS.get(name, PIL.Image.fromarray(TZCYX.reshape(60, -1).astype("u1")).save)(path)
    os.truncate(path, int(fraction * path.stat().st_size))
    with pytest.raises(InputError, match="cut off"):
        describe_image(ImageSource(path))


@pytest.mark.parametrize(
    ("name", "original_text", "corrupt_text"),
    [("imagej.tif", "frames=3", "frames=3000000000"), ("big.ome.tif", 'SizeT="3"', 'SizeT="3000000000"')],
)
def test_header_that_declares_terabytes_is_rejected(tmp_path, name, original_text, corrupt_text):
    HYPERSTACK_WRITERS[name](tmp_path / name)
    tifffile.tiffcomment(
        tmp_path / name, tifffile.tiffcomment(tmp_path / name).replace(original_text, corrupt_text).encode()
    )
    with pytest.raises(InputError, match="damaged"):
        describe_image(ImageSource(tmp_path / name))


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.sets(st.integers(0, 30), min_size=3), st.sampled_from(["t{}.tif", "cell2_{:03d}.png", "é {} x4.tif"]))
def test_numbering_is_sorted_and_accepted_only_if_evenly_spaced(numbers, pattern):
    names = sorted(map(pattern.format, numbers), key=make_natural_sort_key)
    assert names == [pattern.format(number) for number in sorted(numbers)]
    if len(set(np.diff(sorted(numbers)))) == 1:
        assert infer_numbered_axis(names) == "T"
    else:
        with pytest.raises(InputError, match="is missing") as error_info:
            infer_numbered_axis(names)
        assert not str(error_info.value).startswith(tuple(names))
