"""Interrupted scans, units, companion files, ThorImage directories and HDF5 files."""

import json
import os
import struct
from datetime import UTC, datetime

import numpy as np
import pytest
import tifffile
import zarr
from numpy.testing import assert_allclose, assert_array_equal

from spinetrace.core.errors import InputError
from spinetrace.io.axes import AxesRequiredError, StagePositionRequiredError
from spinetrace.io.images import ImageSource, describe_image, open_image
from spinetrace.study.drafts import new_sheet

TZCYX = np.random.default_rng(2).integers(1, 4000, (4, 3, 2, 6, 8)).astype("u2")
TZYX = TZCYX[:, :, 0]
START = datetime(2024, 5, 1, 10, tzinfo=UTC)


def read_image(path, **options):
    return open_image(ImageSource(path, **options))


def write_interrupted_lif(path, plane_count, planes_per_timestamp):
    pixels = TZCYX.copy()
    pixels.reshape(-1, 6, 8)[plane_count:] = 0
    seconds = [
        START.timestamp() + 90 * (index // 6) + index % 6 for index in range(0, plane_count, planes_per_timestamp)
    ]
    file_times = " ".join(f"{int(value + 11_644_473_600) * 10**7:x}" for value in seconds)
    channels = "".join(
        '<ChannelDescription DataType="0" ChannelTag="0" Resolution="16" NameOfMeasuredQuantity="" Min="0" Max="1" '
        f'Unit="" LUTName="" IsLUTInverted="0" BytesInc="{offset}" BitInc="0"/>'
        for offset in (0, 96)
    )
    dimensions = "".join(
        f'<DimensionDescription DimID="{axis}" NumberOfElements="{count}" Origin="0" Length="{length}" Unit="m" '
        f'BytesInc="{stride}" BitInc="0"/>'
        for axis, count, length, stride in [(1, 8, 7e-7, 2), (2, 6, 5e-7, 16), (3, 3, 1e-6, 192), (4, 4, 180, 576)]
    )
    xml = (
        '<LMSDataContainerHeader Version="2"><Element Name="all"><Children><Element Name="cell"><Data><Image>'
        f"<ImageDescription><Channels>{channels}</Channels><Dimensions>{dimensions}</Dimensions></ImageDescription>"
        f'<TimeStampList>{file_times}</TimeStampList></Image></Data><Memory Size="{pixels.nbytes}" MemoryBlockID="M"/>'
        "</Element></Children></Element></LMSDataContainerHeader>"
    )
    header = struct.pack("<IIBI", 0x70, 2 * len(xml) + 5, 0x2A, len(xml)) + xml.encode("utf-16-le")
    path.write_bytes(header + struct.pack("<IIBQBI2s", 0x70, 16, 0x2A, pixels.nbytes, 0x2A, 1, b"M") + pixels.tobytes())


@pytest.mark.parametrize("planes_per_timestamp", [1, 2, 6])
@pytest.mark.parametrize(("plane_count", "frame_count"), [(24, 4), (23, 3), (18, 3), (14, 2)])
def test_interrupted_lif_keeps_complete_time_points(tmp_path, plane_count, frame_count, planes_per_timestamp):
    pytest.importorskip("liffile")
    write_interrupted_lif(tmp_path / "cell.lif", plane_count, planes_per_timestamp)
    image = read_image(tmp_path / "cell.lif", channel=1)
    assert_array_equal(image.frames, TZCYX[:frame_count, :, 1])
    assert image.times.tolist() == [0, 90, 180, 270][:frame_count]
    assert image.metadata.start_time == START
    assert (image.note is None) == (frame_count == 4)


def test_oir_movie_interrupted_within_its_last_plane_omits_that_plane(tmp_path):
    pytest.importorskip("oirfile")

    def encode_xml(prefix, body):
        return f'<?xml version="1.0"?><{prefix}:root xmlns:{prefix}="urn:{prefix}">{body}</{prefix}:root>'.encode()

    blocks = [(0, encode_xml("lsmimage", '<channel id="a" order="1"><name>green</name></channel>'))]
    for frame, pixels in enumerate([*TZYX[:3, 0], TZYX[3, 0, :2]]):
        time = f"<axisValue><axisType>TIMELAPSE</axisType><position>{5000 * frame}</position></axisValue>"
        name = f"t{frame + 1:03d}_0_1_a_0".encode()
        blocks.append((1, encode_xml("frame", f"<width>8</width><height>6</height><depth>2</depth>{time}")))
        blocks += [(3, struct.pack("<III", 0, pixels.nbytes, len(name)) + name), (4, pixels.tobytes())]
    body = b""
    index = b"\xff" * 4
    for block_type, data in blocks:
        index += struct.pack("<Q", 96 + len(body))
        body += struct.pack("<II", len(data), block_type) + data
    header = struct.pack("<16s16xQQ48x", b"OLYMPUSRAWFORMAT", 96 + len(body) + len(index), 96 + len(body))
    (tmp_path / "cell.oir").write_bytes(header + body + index)
    image = read_image(tmp_path / "cell.oir")
    assert_array_equal(image.frames, TZYX[:3, 0])
    assert image.times.tolist() == [0, 5, 10]
    assert "3 of its 4" in image.note


def build_ome_xml(children, attributes="", uuid=""):
    return (
        f'<?xml version="1.0"?><OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" {uuid}><Image><Pixels '
        f'DimensionOrder="XYZCT" Type="uint16" SizeX="8" SizeY="6" SizeZ="3" SizeC="1" SizeT="4" {attributes}>'
        f"{children}</Pixels></Image></OME>"
    )


def write_pages(path, pixels, xml):
    with tifffile.TiffWriter(path, ome=False) as writer:
        for index, plane in enumerate(pixels.reshape(-1, 6, 8)):
            writer.write(plane, description=None if index else xml.encode(), metadata=None)


@pytest.mark.parametrize("tiff_data", ["<TiffData/>", '<TiffData IFD="0" PlaneCount="12"/>'])
@pytest.mark.parametrize("plane_count", [6, 8])
def test_interrupted_ome_tiff_keeps_complete_time_points(tmp_path, tiff_data, plane_count):
    path = tmp_path / "cell.ome.tif"
    write_pages(path, TZYX.reshape(-1, 6, 8)[:plane_count], build_ome_xml(tiff_data, 'TimeIncrement="30"'))
    image = read_image(path)
    assert_array_equal(image.frames, TZYX[:2])
    assert image.times.tolist() == [0, 30]
    assert "cell.ome.tif" in image.note
    for size in (path.stat().st_size - 20, path.stat().st_size // 2):
        os.truncate(path, size)
        with pytest.raises(InputError, match="cut off"):
            describe_image(ImageSource(path))


def test_preallocated_ome_tiff_omits_time_points_without_timestamps_or_pixels(tmp_path):
    planes = "".join(f'<Plane TheT="{frame}" DeltaT="{7 * frame}"/>' for frame in range(3))
    pixels = TZYX * (np.arange(4) < 3).astype("u2")[:, None, None, None]
    write_pages(tmp_path / "cell.ome.tif", pixels, build_ome_xml("<TiffData/>" + planes))
    image = read_image(tmp_path / "cell.ome.tif")
    assert_array_equal(image.frames, TZYX[:3])
    assert image.times.tolist() == [0, 7, 14]


@pytest.mark.parametrize(
    ("length", "length_unit", "interval", "time_unit"),
    [(1000, "Å", 2e6, "µs"), (1e5, "pm", 2e9, "ns"), (1e-6, "dm", 0.002, "ks"), (1e-13, "Mm", 2e-6, "Ms")],
)
def test_ome_units_are_converted(tmp_path, length, length_unit, interval, time_unit):
    sizes = f'PhysicalSizeX="{length}" PhysicalSizeXUnit="{length_unit}" TimeIncrement="{interval}"'
    write_pages(tmp_path / "a.ome.tif", TZYX, build_ome_xml("<TiffData/>", f'{sizes} TimeIncrementUnit="{time_unit}"'))
    description = describe_image(ImageSource(tmp_path / "a.ome.tif"))
    assert_allclose([description.pixel_size, description.times[1]], [0.1, 2])


@pytest.mark.parametrize("metadata_name", ["set.companion.ome", "t0.ome.tif"])
def test_binary_only_files_are_read_with_the_metadata_file(tmp_path, metadata_name):
    tiff_data = "".join(
        f'<TiffData FirstT="{frame}" PlaneCount="3">'
        f'<UUID FileName="t{frame}.ome.tif">urn:uuid:{frame}</UUID></TiffData>'
        for frame in range(4)
    )
    for frame, stack in enumerate(TZYX):
        xml = f'<?xml version="1.0"?><OME UUID="urn:uuid:{frame}"><BinaryOnly MetadataFile="{metadata_name}"/></OME>'
        write_pages(tmp_path / f"t{frame}.ome.tif", stack, xml)
    attributes = 'PhysicalSizeX="0.2" TimeIncrement="45"'
    if metadata_name.endswith(".tif"):
        write_pages(tmp_path / metadata_name, TZYX[0], build_ome_xml(tiff_data, attributes, 'UUID="urn:uuid:0"'))
    else:
        (tmp_path / metadata_name).write_text(build_ome_xml(tiff_data, attributes, 'UUID="urn:uuid:9"'))
    for path in (tmp_path, tmp_path / metadata_name, tmp_path / "t2.ome.tif"):
        image = read_image(path)
        assert_array_equal(image.frames, TZYX)
        assert image.pixel_size == 0.2
        assert image.times[1] == 45
        assert image.note is None
        assert tmp_path / metadata_name in image.files
    (tmp_path / metadata_name).unlink()
    assert f"{metadata_name} has the axes and the calibration" in read_image(tmp_path / "t2.ome.tif").note


def write_czi(path, metadata_xml, timestamps):
    def pack_segment(segment_id, data):
        return struct.pack("<16sqq", segment_id, len(data), len(data)) + data

    xml = f"<ImageDocument><Metadata>{metadata_xml}</Metadata></ImageDocument>".encode()
    body = pack_segment(b"ZISRAWMETADATA", struct.pack("<ii248x", len(xml), 0) + xml)
    entries = b""
    for frame, pixels in enumerate(TZYX[:3, 0]):
        entry = struct.pack("<2siqiiBB4xi", b"DV", 1, 112 + len(body), 0, 0, 0, 0, 3)
        for axis, start, size in ((b"X", 0, 8), (b"Y", 0, 6), (b"T", frame, 1)):
            entry += struct.pack("<4siifi", axis, start, size, 0, size)
        entries += entry
        body += pack_segment(b"ZISRAWSUBBLOCK", struct.pack("<iiq240s", 0, 0, 96, entry) + pixels.tobytes())
    data = struct.pack(f"<ii{len(timestamps)}d", 0, len(timestamps), *timestamps)
    attachment = struct.pack("<2s10xqi16x8s80s", b"A1", 112 + len(body), 0, b"CZTIMS", b"TimeStamps")
    body += pack_segment(b"ZISRAWATTACH", struct.pack("<i12x128s112x", len(data), attachment) + data)
    attachments_offset = 112 + len(body)
    body += pack_segment(b"ZISRAWATTDIR", struct.pack("<i252x", 1) + attachment)
    offsets = struct.pack("<iiii32xiqqiq", 1, 0, 0, 0, 0, 112 + len(body), 112, 0, attachments_offset)
    directory = pack_segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", 3) + entries)
    path.write_bytes(pack_segment(b"ZISRAWFILE", offsets) + body + directory)


CZI_DATE = "<AcquisitionDateAndTime>2024-05-01T10:00:00Z</AcquisitionDateAndTime>"
CZI_INTERVAL = "<Interval><TimeSpan><Value>0.5</Value><DefaultUnitFormat>ms</DefaultUnitFormat></TimeSpan></Interval>"


@pytest.mark.parametrize(
    ("metadata_xml", "timestamps", "interval", "is_guessed"),
    [
        (CZI_DATE, [45413.4, 45414.4, 45415.4], 86400, False),
        (CZI_DATE, [50000, 50001, 50002], 1, False),
        (CZI_INTERVAL, [45413.4, 45413.9, 45414.4], 0.5, False),
        (CZI_INTERVAL, [], 0.5, False),
        ("", [45413.4, 45413.401, 45413.402], 86.4, True),
        ("", [10, 30, 50, 70], 20, False),
    ],
)
def test_czi_times_are_in_seconds(tmp_path, metadata_xml, timestamps, interval, is_guessed):
    pytest.importorskip("czifile")
    write_czi(tmp_path / "cell.czi", metadata_xml, timestamps)
    description = describe_image(ImageSource(tmp_path / "cell.czi"))
    assert_allclose(description.times, interval * np.arange(3), atol=0.002)
    assert ("times" in description.guessed_fields) == is_guessed


@pytest.mark.parametrize(
    ("depths", "z_step", "order"), [("8 6 4", 2, [0, 1, 2]), ("0;4;2", 2, [0, 2, 1]), ("0 1 5", None, [0, 1, 2])]
)
def test_scanimage_depths_override_a_stale_step(tmp_path, depths, z_step, order):
    header = f"SI.hStackManager.numSlices = 3\nSI.hStackManager.stackZStepSize = 9\nSI.hStackManager.zs = [{depths}]"
    with tifffile.TiffWriter(tmp_path / "cell.tif", bigtiff=True) as writer:
        for plane in TZYX.reshape(-1, 6, 8):
            writer.write(plane, software=header, metadata=None)
    image = read_image(tmp_path / "cell.tif")
    assert_array_equal(image.frames, TZYX[:, order])
    assert image.z_step == z_step


@pytest.mark.parametrize("axes", ["tzxy", "xyzt", "tyzx", "ztyx"])
def test_ome_zarr_axes_may_be_in_any_order_and_unit_scales_are_guesses(tmp_path, axes):
    scales = {"t": 1, "z": 1, "y": 0.2, "x": 0.1}
    level = {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [scales[axis] for axis in axes]}]}
    axis_metadata = [{"name": axis, "unit": "minute" if axis == "t" else "micrometer"} for axis in axes]
    group = zarr.create_group(
        tmp_path / "a.zarr", attributes={"multiscales": [{"axes": axis_metadata, "datasets": [level]}]}
    )
    group.create_array("0", data=np.einsum(f"tzyx->{axes}", TZYX))
    image = read_image(tmp_path / "a.zarr")
    assert_array_equal(image.frames, TZYX)
    assert image.pixel_size == (0.2, 0.1)
    assert image.description.guessed_fields == ("times", "z_step")


def test_split_movie_is_concatenated_and_keeps_its_interval(tmp_path):
    movie = TZCYX.reshape(-1, 2, 6, 8)
    for index, chunk in enumerate(np.split(movie, [5, 10])):
        tifffile.imwrite(tmp_path / f"part{index}.tif", chunk, imagej=True, metadata={"axes": "ZCYX", "finterval": 3})
    image = read_image(tmp_path, axes="TCYX", channel=1)
    assert_array_equal(image.frames, movie[:, 1])
    assert image.times.tolist() == list(range(0, 36, 3))
    assert image.description.guessed_fields == ("times",)


def write_thorimage_header(directory, elements):
    (directory / "Experiment.xml").write_text(
        f'<ThorImageExperiment><Date uTime="{START.timestamp():.0f}"/><ZStage steps="3" stepSizeUM="-0.5"/>'
        '<LSM pixelX="8" pixelY="6" pixelSizeUM="0.1" frameRate="8" averageMode="1" averageNum="4"/>'
        f'<Timelapse intervalSec="120"/>{elements}</ThorImageExperiment>'
    )
    tifffile.imwrite(directory / "ChanA_Preview.tif", TZYX[0, 0])


def test_thorimage_planes_are_ordered_by_their_names(tmp_path):
    write_thorimage_header(tmp_path, "")
    for frame, z, channel in list(np.ndindex(4, 3, 2))[:-1]:
        name = f"Chan{'AC'[channel]}_0001_0001_{z + 1:04d}_{frame + 1:04d}.tif"
        tifffile.imwrite(tmp_path / name, TZCYX[frame, z, channel])
    image = read_image(tmp_path / "Experiment.xml", channel=1)
    assert_array_equal(image.frames, TZCYX[:3, :, 1])
    assert image.pixel_size == 0.1
    assert image.z_step == 0.5
    assert image.times.tolist() == [0, 120, 240]
    assert image.metadata.start_time == START
    assert image.description.channel_names == ("ChanA", "ChanC")
    assert new_sheet(tmp_path).image.tolist() == [str(tmp_path)]
    (tmp_path / "ChanA_0001_0001_0002_0002.tif").unlink()
    with pytest.raises(InputError, match="frame 1, slice 1 and channel 0"):
        describe_image(ImageSource(tmp_path))


def test_thorimage_raw_stream_skips_flyback_frames(tmp_path):
    channels = '<Wavelengths><Wavelength name="ChanA"/><Wavelength name="ChanB"/></Wavelengths>'
    write_thorimage_header(tmp_path, channels + '<Streaming enable="1" frames="16" zFastEnable="1" flybackFrames="1"/>')
    raw_path = tmp_path / "Image_001_001.raw"
    np.concatenate([TZCYX, np.zeros_like(TZCYX[:, :1])], axis=1).tofile(raw_path)
    image = read_image(tmp_path, channel=1)
    assert_array_equal(image.frames, TZCYX[:, :, 1])
    assert image.times.tolist() == [0, 2, 4, 6]
    os.truncate(raw_path, raw_path.stat().st_size - 10)
    with pytest.raises(InputError, match="does not fit"):
        describe_image(ImageSource(tmp_path))


@pytest.fixture
def h5py():
    return pytest.importorskip("h5py", reason="h5py has no build for Python 3.15")


def test_hdf5_datasets_are_chosen_and_their_axes_are_named_or_guessed(tmp_path, h5py):
    path = tmp_path / "cell.h5"
    with h5py.File(path, "w") as file:
        file["data"] = TZYX[:, 0].astype(">u2")
        file["mean"] = TZYX[0, 0]
        file["shifts"] = np.zeros((400, 2))
    image = read_image(path)
    assert_array_equal(image.frames, TZYX[:, 0])
    assert "axes" in image.description.guessed_fields
    path = tmp_path / "several.h5"
    with h5py.File(path, "w") as file:
        file["volumes/tagged"] = TZYX.swapaxes(2, 3)
        file["volumes/unnamed"] = TZYX
        file["volumes/tagged"].attrs["axistags"] = json.dumps({"axes": [{"key": axis} for axis in "tzxy"]})
        file["volumes/tagged"].attrs["element_size_um"] = [0.5, 0.1, 0.1]
    with pytest.raises(StagePositionRequiredError):
        read_image(path)
    image = read_image(path, stage_position=0)
    assert_array_equal(image.frames, TZYX)
    assert image.pixel_size == 0.1
    assert image.z_step == 0.5
    assert image.note is None
    with pytest.raises(AxesRequiredError):
        read_image(path, stage_position=1)
    (tmp_path / "truncated.h5").write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InputError, match="cut off"):
        describe_image(ImageSource(tmp_path / "truncated.h5"))


def test_fiji_hdf5_has_a_dataset_for_each_time_point_and_channel(tmp_path, h5py):
    with h5py.File(tmp_path / "cell.h5", "w") as file:
        for frame, channel in np.ndindex(4, 2):
            file[f"t{frame}/channel{channel}"] = TZCYX[frame, :, channel]
    assert_array_equal(read_image(tmp_path, channel=1).frames, TZCYX[:, :, 1])
    tifffile.imwrite(tmp_path / "movie.tif", TZYX[:, 0], photometric="minisblack")
    assert_array_equal(read_image(tmp_path).frames, TZYX[:, 0])


@pytest.mark.parametrize(
    ("voxel_size", "interval", "guessed_fields"), [(100, 50, ()), (1000, 1, ("pixel_size", "times", "z_step"))]
)
def test_imaris_padding_is_cropped_and_default_scales_are_guesses(tmp_path, h5py, voxel_size, interval, guessed_fields):
    def set_attributes(group_name, **values):
        for name, value in values.items():
            file.require_group(group_name).attrs[name] = np.frombuffer(str(value).encode(), "S1")

    with h5py.File(tmp_path / "cell.ims", "w") as file:
        for frame, channel in np.ndindex(4, 2):
            group_name = f"DataSet/ResolutionLevel 0/TimePoint {frame}/Channel {channel}"
            file[f"{group_name}/Data"] = np.pad(TZCYX[frame, :, channel], [(0, 1), (0, 2), (0, 8)])
            set_attributes(group_name, ImageSizeX=8, ImageSizeY=6, ImageSizeZ=3)
            timestamp = f"2024-05-01 10:{interval * frame // 60:02d}:{interval * frame % 60:02d}.000"
            set_attributes("DataSetInfo/TimeInfo", **{f"TimePoint{frame + 1}": timestamp})
        for index, size in enumerate((8, 6, 3)):
            extents = {f"ExtMin{index}": -200, f"ExtMax{index}": size * voxel_size - 200}
            set_attributes("DataSetInfo/Image", Unit="nm", **extents)
        set_attributes("DataSetInfo/Channel 1", LSMExcitationWavelength="488 nm")
    image = read_image(tmp_path / "cell.ims", channel=1)
    assert_array_equal(image.frames, TZCYX[:, :, 1])
    assert_allclose([image.pixel_size, image.z_step, image.times[3]], [voxel_size / 1000] * 2 + [3 * interval])
    assert image.description.guessed_fields == guessed_fields
    assert image.metadata.start_time == START
    assert image.metadata.excitation_nm == 488
