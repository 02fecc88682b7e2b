"""Files laid out as each microscope's software writes them."""

import os
import re
import struct
import sys

import numpy as np
import pytest
import tifffile
from hypothesis import example, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from spinetrace.core.errors import InputError
from spinetrace.io.axes import AxesRequiredError
from spinetrace.io.images import ImageSource, describe_image, open_image

SIGNED = np.random.default_rng(0).integers(-99, 4000, (3, 4, 2, 6, 8)).astype("i2")
TZCYX = np.abs(SIGNED).astype("u2")
INVALID_NUMBERS = ["", "0", "-1", "2.5", "1e12", "1e999", "NaN", "x", "<", "/"]
FAST_Z_HEADER = """SI.hChannels.channelSave = [1;3]
SI.hFastZ.discardFlybackFrames = true
SI.hFastZ.enable = true
SI.hFastZ.numDiscardFlybackFrames = 1
SI.hRoiManager.imagingFovUm = [-0.4 -0.3;0.4 -0.3;0.4 0.3;-0.4 0.3]
SI.hRoiManager.scanFrameRate = 10
SI.hStackManager.framesPerSlice = Inf
SI.hStackManager.numSlices = 3
SI.hStackManager.stackZStepSize = -0.5
SI.objectiveResolution = 15"""
SLOW_Z_HEADER = """SI.hChannels.channelSave = [1 2]
SI.hFastZ.enable = false
SI.hScan2D.logAverageFactor = 3
SI.hStackManager.actualNumSlices = 2
SI.hStackManager.enable = true
SI.hStackManager.framesPerSlice = 6"""
VERSION_3_HEADER = (
    "state.acq.numberOfZSlices=4\rstate.acq.zStepSize=0.5\rstate.acq.numberOfFrames=5\rstate.acq.numAvgFramesSave=5\r"
    "state.acq.savingChannel1=1\rstate.acq.savingChannel2=0\rstate.acq.savingChannel3=1\rstate.acq.frameRate=4\r"
)


def write_scanimage(path, header, page_count=24):
    with tifffile.TiffWriter(path, bigtiff=header.startswith("SI")) as file:
        for plane_index, page in enumerate(SIGNED.reshape(-1, 6, 8)[:page_count]):
            if header.startswith("SI"):
                text = f"frameTimestamps_sec = {plane_index // 2 / 10}\nepoch = [2024  5  1 10  0 1.5]\n"
                file.write(page, software=header, description=text, metadata=None)
            else:
                text = f"{header}state.internal.triggerTimeString='7/17/2015 15:0{(plane_index // 8) ** 2}:35.052'\r"
                file.write(page, description=text, metadata=None)
    return ImageSource(path, channel=1)


def test_scanimage_volumes_omit_flyback_frames_and_keep_signed_values(tmp_path):
    image = open_image(write_scanimage(tmp_path / "scan.tif", FAST_Z_HEADER))
    assert_array_equal(image.frames, SIGNED[:, :3, 1])
    assert_allclose([image.pixel_size, image.z_step, *image.times], [0.1, 0.5, 0, 0.4, 0.8], atol=1e-5)
    assert image.description.guessed_fields == ("pixel_size",)
    assert image.description.channel_names == ("Channel 1", "Channel 3")


def test_scanimage_repeats_of_a_slice_are_averaged_unless_stacks_are_off(tmp_path):
    image = open_image(write_scanimage(tmp_path / "scan.tif", SLOW_Z_HEADER))
    assert_array_equal(image.frames, SIGNED[:, :, 1].reshape(3, 2, 2, 6, 8).mean(axis=2))
    unstacked_source = write_scanimage(tmp_path / "off.tif", SLOW_Z_HEADER.replace("enable = true", "enable = false"))
    assert describe_image(unstacked_source).shape == (12, 2, 6, 8)


def test_scanimage_3_repeats_are_time_points_and_an_incomplete_one_is_omitted(tmp_path):
    image = open_image(write_scanimage(tmp_path / "scan.tif", VERSION_3_HEADER))
    assert_array_equal(image.frames, SIGNED[:, :, 1])
    assert list(image.times) == [0, 60, 240]
    assert image.pixel_size is None
    assert image.note is None
    assert_array_equal(open_image(ImageSource(tmp_path / "scan.tif", "TYX")).frames, SIGNED.reshape(-1, 6, 8))
    interrupted_image = open_image(write_scanimage(tmp_path / "stopped.tif", VERSION_3_HEADER, page_count=20))
    assert len(interrupted_image.frames) == 2
    assert "last 4 planes" in interrupted_image.note


def build_prairie_xml(sequence_type):
    def build_depth_xml(z):
        value = f'<SubindexedValues index="ZAxis"><SubindexedValue value="90"/><SubindexedValue value="{z / 2}"/>'
        value += "</SubindexedValues>"
        return f'<PVStateShard><PVStateValue key="positionCurrent">{value}</PVStateValue></PVStateShard>'

    sizes = "".join(f'<IndexedValue index="{axis}Axis" value="0.1"/>' for axis in "XYZ")
    xml = f'<PVScan><PVStateShard><PVStateValue key="micronsPerPixel">{sizes}</PVStateValue></PVStateShard>'
    for cycle in range(3):
        xml += f'<Sequence type="TSeries {sequence_type} Element" cycle="{cycle + 1}">'
        for plane_index in range(4):
            files = "".join(
                f'<File filename="{format_plane_name(cycle, plane_index, channel)}"/>' for channel in range(2)
            )
            depth_xml = build_depth_xml(3 - plane_index if cycle == 1 else plane_index)
            xml += f'<Frame absoluteTime="{5 + 60 * cycle + plane_index}">{files}{depth_xml}</Frame>'
        xml += "</Sequence>"
    return xml + "</PVScan>"


def format_plane_name(cycle, plane_index, channel):
    return f"TSeries-001_Cycle{cycle + 1:05d}_Ch{channel + 1}_{plane_index + 1:06d}.ome.tif"


@pytest.fixture(scope="module")
def prairie_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("prairie")
    for plane_key in np.ndindex(3, 4, 2):
        tifffile.imwrite(directory / format_plane_name(*plane_key), TZCYX[plane_key], ome=False)
    return directory


def test_prairie_cycles_are_frame_sequences_or_bidirectional_stacks(prairie_directory):
    (prairie_directory / "scan.xml").write_text(build_prairie_xml("Timed"))
    image = open_image(ImageSource(prairie_directory, channel=1))
    assert_array_equal(image.frames, TZCYX[:, :, 1].reshape(12, 6, 8))
    assert list(image.times[2:6]) == [2, 3, 60, 61]
    assert image.pixel_size == 0.1
    assert image.note is None
    (prairie_directory / "scan.xml").write_text(build_prairie_xml("ZSeries"))
    image = open_image(ImageSource(prairie_directory / "scan.xml", channel=0))
    assert_array_equal(image.frames, [TZCYX[0, :, 0], TZCYX[1, ::-1, 0], TZCYX[2, :, 0]])
    assert list(image.times) == [0, 60, 120]
    assert image.z_step == 0.5


def test_prairie_without_xml_requires_axes(prairie_directory):
    (prairie_directory / "scan.xml").unlink(missing_ok=True)
    with pytest.raises(AxesRequiredError):
        open_image(ImageSource(prairie_directory, channel=0))
    assert_array_equal(open_image(ImageSource(prairie_directory, "TZCYX", 0)).frames, TZCYX[:, :, 0])
    assert open_image(ImageSource(prairie_directory, "TCYX", 0)).frames.shape == (12, 6, 8)


def test_prairie_missing_files_are_reported(tmp_path):
    (tmp_path / "scan.xml").write_text(build_prairie_xml("Timed"))
    with pytest.raises(InputError, match="12 frames, but their images are missing"):
        describe_image(ImageSource(tmp_path))
    for plane_key in set(np.ndindex(3, 4, 2)) - {(1, 2, 1)}:
        tifffile.imwrite(tmp_path / format_plane_name(*plane_key), TZCYX[plane_key], ome=False)
    for _ in ("with its XML", "without"):
        with pytest.raises(InputError, match=f"{format_plane_name(1, 2, 1)} is missing"):
            describe_image(ImageSource(tmp_path))
        (tmp_path / "scan.xml").unlink(missing_ok=True)


def write_lif(path):
    dimensions = [(1, 8, 7e-7, 2), (2, 6, 5e-7, 16), (3, 4, 1.5e-6, 192), (4, 3, 120, 768)]
    xml = '<LMSDataContainerHeader Version="2"><Element Name="all"><Children><Element Name="cell"><Data><Image>'
    xml += "<ImageDescription><Channels>" + "".join(
        f'<ChannelDescription DataType="0" ChannelTag="0" Resolution="16" NameOfMeasuredQuantity="" Min="0" Max="1" '
        f'Unit="" LUTName="" IsLUTInverted="0" BytesInc="{96 * channel}" BitInc="0"/>'
        for channel in range(2)
    )
    xml += "</Channels><Dimensions>" + "".join(
        f'<DimensionDescription DimID="{axis}" NumberOfElements="{count}" Origin="0" Length="{length}" Unit="m" '
        f'BytesInc="{stride}" BitInc="0"/>'
        for axis, count, length, stride in dimensions
    )
    xml += f'</Dimensions></ImageDescription></Image></Data><Memory Size="{TZCYX.nbytes}" MemoryBlockID="M"/>'
    xml += "</Element></Children></Element></LMSDataContainerHeader>"
    header = struct.pack("<IIBI", 0x70, 2 * len(xml) + 5, 0x2A, len(xml)) + xml.encode("utf-16-le")
    path.write_bytes(header + struct.pack("<IIBQBI2s", 0x70, 16, 0x2A, TZCYX.nbytes, 0x2A, 1, b"M") + TZCYX.tobytes())


def write_oif(path):
    path.write_text(
        '[ProfileSaveInfo]\nName="cell"\nVersion="1"\n'
        '[Axis 3 Parameters Common]\nAxisCode="Z"\nMaxSize=4\nInterval=500.0\nPixUnit="nm"\n'
        '[Axis 4 Parameters Common]\nAxisCode="T"\nMaxSize=3\nStartPosition=0.0\nEndPosition=120000.0\nPixUnit="ms"\n'
        '[Reference Image Parameter]\nWidthConvertValue=0.1\nWidthUnit="um"\nHeightConvertValue=0.1\nHeightUnit="um"\n',
        "utf-16",
        newline="\r\n",
    )
    directory = path.with_suffix(".oif.files")
    directory.mkdir()
    for t, z, c in np.ndindex(3, 4, 2):
        tifffile.imwrite(directory / f"s_C{c + 1:03d}Z{z + 1:03d}T{t + 1:03d}.tif", TZCYX[t, z, c])


def write_czi(path):
    def pack_segment(segment_id, data):
        return struct.pack("<16sqq", segment_id, len(data), len(data)) + data

    steps = zip("XYZ", (1e-7, 1e-7, 5e-7), strict=True)
    items = "".join(f'<Distance Id="{axis}"><Value>{step}</Value></Distance>' for axis, step in steps)
    xml = f"<ImageDocument><Scaling><Items>{items}</Items></Scaling></ImageDocument>".encode()
    body = pack_segment(b"ZISRAWMETADATA", struct.pack("<ii248x", len(xml), 0) + xml)
    entries = b""
    blocks_start = 112 + len(body) + 32 + 128 + 24 * 132
    blocks = b""
    for t, z, c in np.ndindex(3, 4, 2):
        entry = struct.pack("<2siqiiBB4xi", b"DV", 1, blocks_start + len(blocks), 0, 0, 0, 0, 5)
        for axis, start, size in ((b"X", 0, 8), (b"Y", 0, 6), (b"C", c, 1), (b"Z", z, 1), (b"T", t, 1)):
            entry += struct.pack("<4siifi", axis, start, size, 0, size)
        entries += entry
        blocks += pack_segment(b"ZISRAWSUBBLOCK", struct.pack("<iiq240s", 0, 0, 96, entry) + TZCYX[t, z, c].tobytes())
    header = pack_segment(b"ZISRAWFILE", struct.pack("<iiii32xiqqiq", 1, 0, 0, 0, 0, 112 + len(body), 112, 0, 0))
    path.write_bytes(header + body + pack_segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", 24) + entries) + blocks)


@pytest.mark.parametrize(
    ("name", "library", "write_file", "times"),
    [
        ("cell.lif", "liffile", write_lif, [0, 60, 120]),
        ("cell.oif", "oiffile", write_oif, [0, 60, 120]),
        ("cell.czi", "czifile", write_czi, None),
    ],
)
def test_vendor_format_is_read_and_rejected_if_truncated(tmp_path, name, library, write_file, times):
    pytest.importorskip(library)
    write_file(tmp_path / name)
    image = open_image(ImageSource(tmp_path / name, channel=1))
    assert_array_equal(image.frames, TZCYX[:, :, 1])
    assert_allclose([image.pixel_size, image.z_step], [0.1, 0.5])
    assert image.description.times == times
    last_path = max(path for path in tmp_path.rglob("*") if path.is_file())
    os.truncate(last_path, last_path.stat().st_size - 20)
    with pytest.raises(InputError, match="cut off"):
        describe_image(ImageSource(tmp_path / name))


def test_missing_library_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "nd2", None)
    monkeypatch.delitem(sys.modules, "spinetrace.io.readers.nikon", raising=False)
    (tmp_path / "cell.nd2").touch()
    with pytest.raises(InputError, match=r"package nd2.*\[formats\]"):
        describe_image(ImageSource(tmp_path / "cell.nd2"))


@pytest.mark.parametrize(
    "header",
    [FAST_Z_HEADER, SLOW_Z_HEADER, VERSION_3_HEADER, build_prairie_xml("Timed"), build_prairie_xml("ZSeries")],
    ids=["fast-z", "slow-z", "version-3", "prairie-timed", "prairie-z-series"],
)
@settings(max_examples=30)
@example(replacements={})
@given(replacements=st.dictionaries(st.integers(0, 40), st.sampled_from(INVALID_NUMBERS), max_size=3))
def test_modified_header_gives_valid_frames_or_an_input_error(prairie_directory, header, replacements):
    tokens = re.split(r"(\b[\d.]*\d\b)", header)  # the numbers are at the odd indices
    for number_index, text in replacements.items():
        tokens[(2 * number_index + 1) % (len(tokens) - 1)] = text
    modified_header = "".join(tokens)
    if header.startswith("<"):
        path = prairie_directory / "scan.xml"
        path.write_text(modified_header)
    else:
        path = prairie_directory / "scan.btf"
        write_scanimage(path, modified_header)
    try:
        image = open_image(ImageSource(path, channel=0))
        frames = np.asarray(image.frames)
    except InputError:
        assert replacements, "The unmodified header must be accepted."
    else:
        assert 0 < frames.size <= TZCYX.size
        assert np.isfinite(frames).any()
        assert image.times is None or (np.diff(image.times) > 0).all()
        assert np.isfinite(np.hstack([image.pixel_size or 1, image.z_step or 1])).all()
