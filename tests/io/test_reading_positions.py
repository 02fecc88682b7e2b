"""Files with several positions, scenes or series, and acquisitions that were split, appended to or stopped."""

import json
import struct

import numpy as np
import pytest
import tifffile
import zarr
from numpy.testing import assert_allclose, assert_array_equal

from spinetrace.core.errors import InputError
from spinetrace.io.axes import StagePositionRequiredError
from spinetrace.io.images import ImageSource, describe_image, open_image

PTZYX = np.random.default_rng(1).integers(1, 4000, (2, 4, 3, 6, 8)).astype("u2")
TZYX = PTZYX[0]
ALL_PLANES = list(np.ndindex(2, 4, 3))


def read_frames(path, **options):
    return np.asarray(open_image(ImageSource(path, **options)).frames)


def write_ome(directory):
    with tifffile.TiffWriter(directory / "cell.ome.tif") as file:
        for pixels, pixel_size in zip(PTZYX, (0.2, 0.1), strict=True):
            file.write(pixels, photometric="minisblack", metadata={"axes": "TZYX", "PhysicalSizeX": pixel_size})
    return directory / "cell.ome.tif"


def write_ome_days(directory):
    for day in range(4):
        with tifffile.TiffWriter(directory / f"session{day}.ome.tif") as file:
            for pixels in PTZYX[:, day]:
                file.write(pixels, photometric="minisblack", metadata={"axes": "ZYX", "PhysicalSizeX": 0.1})
    return directory


def make_file_set_writer(pattern):
    def write_files(directory):
        for position, frame in np.ndindex(2, 4):
            path = directory / pattern.format(position + 1, frame + 1)
            path.parent.mkdir(exist_ok=True)
            metadata = {"axes": "ZYX", "unit": "um", "spacing": 1}
            tifffile.imwrite(path, PTZYX[position, frame], imagej=True, resolution=(10, 10), metadata=metadata)
        return directory

    return write_files


def write_zarr(directory):
    axes = [{"name": "t", "type": "time", "unit": "minute"}, *({"name": name, "unit": "nanometer"} for name in "zyx")]
    steps = [{"type": "scale", "scale": [2, 500, 100, 100]}, {"type": "translation", "translation": [0, 0, 9, 9]}]
    to_stage = {"type": "sequence", "transformations": steps, "input": {"path": "0"}, "output": {"name": "stage"}}
    systems = [{"name": "atlas", "axes": axes[::-1]}, {"name": "stage", "axes": axes}]
    levels = {"coordinateSystems": systems, "datasets": [{"path": "0", "coordinateTransformations": [to_stage]}]}
    root = zarr.create_group(directory / "cell.zarr")
    for name, pixels in zip(("2", "10"), PTZYX, strict=True):
        root.create_group(name, attributes={"ome": {"multiscales": [levels]}}).create_array("0", data=pixels)
    return directory / "cell.zarr"


def write_micro_manager(directory, acquired_planes=ALL_PLANES, names=("apical", "basal")):
    summary = {"MicroManagerVersion": "2", "Prefix": "cell", "Frames": 4, "Positions": 2, "Slices": 3, "Channels": 1}
    summary = json.dumps(summary | {"PixelSize_um": 0.1, "z-step_um": -0.5, "Interval_ms": 120_000}).encode().ljust(200)
    for position, name in enumerate(names):
        position_planes = [plane_key for plane_key in acquired_planes if plane_key[0] == position]
        body = b""
        index = b""
        for plane_key in position_planes:
            page_offset = 240 + len(body)
            sizes = {256: 8, 257: 6, 258: 16, 259: 1, 262: 1, 274: 1, 277: 1, 278: 6, 284: 1, 296: 1}
            tags = [(tag, 3, 1, value) for tag, value in sizes.items()]
            tags += [(273, 4, 1, page_offset + 162), (279, 4, 1, 96), (51123, 2, 10, page_offset + 258)]
            body += struct.pack("<H", 13) + b"".join(struct.pack("<HHII", *tag) for tag in sorted(tags))
            body += (
                struct.pack("<I", (page_offset + 268) * (plane_key != position_planes[-1]))
                + PTZYX[plane_key].tobytes()
                + b'{"a": 12}\0'
            )
            index += struct.pack("<5I", 0, plane_key[2], plane_key[1], position, page_offset)
        header = struct.pack(
            "<2sH9I", b"II", 42, 240, 54773648, 240 + len(body), 483765892, 0, 99384722, 0, 2355492, 200
        )
        index = struct.pack("<II", 3453623, len(position_planes)) + index
        (directory / f"cell_MMStack_{name}.ome.tif").write_bytes(header + summary + body + index + bytes(200))
    return directory


def write_czi(directory, acquired_planes=ALL_PLANES):
    def pack_segment(segment_id, data):
        return struct.pack("<16sqq", segment_id, len(data), len(data)) + data

    items = "".join(f'<Distance Id="{axis}"><Value>1e-7</Value></Distance>' for axis in "XYZ")
    xml = f"<ImageDocument><Scaling><Items>{items}</Items></Scaling></ImageDocument>".encode()
    body = pack_segment(b"ZISRAWMETADATA", struct.pack("<ii248x", len(xml), 0) + xml)
    entries = b""
    for scene, t, z in acquired_planes:
        entry = struct.pack("<2siqiiBB4xi", b"DV", 1, 112 + len(body), 0, 0, 0, 0, 5)
        for axis, start, size in ((b"X", 50 * scene, 8), (b"Y", -9, 6), (b"Z", z, 1), (b"T", t, 1), (b"S", scene, 1)):
            entry += struct.pack("<4siifi", axis, start, size, 0, size)
        entries += entry
        body += pack_segment(b"ZISRAWSUBBLOCK", struct.pack("<iiq240s", 0, 0, 96, entry) + PTZYX[scene, t, z].tobytes())
    header = pack_segment(b"ZISRAWFILE", struct.pack("<iiii32xiqqiq", 1, 0, 0, 0, 0, 112 + len(body), 112, 0, 0))
    block_directory = pack_segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", len(acquired_planes)) + entries)
    (directory / "cell.czi").write_bytes(header + body + block_directory)
    return directory / "cell.czi"


def write_lif_tiles(directory):
    pixels = np.ascontiguousarray(PTZYX.swapaxes(0, 1))
    axes = zip((4, 10, 3, 2, 1), pixels.shape, (360, 1, 1e-6, 5e-7, 7e-7), pixels.strides, strict=True)
    xml = (
        '<LMSDataContainerHeader Version="2"><Element Name="all"><Children><Element Name="cell"><Data><Image>'
        '<ImageDescription><Channels><ChannelDescription DataType="0" ChannelTag="0" Resolution="16" Min="0" Max="1" '
        'NameOfMeasuredQuantity="" Unit="" LUTName="" IsLUTInverted="0" BytesInc="0" BitInc="0"/></Channels>'
    )
    xml += "<Dimensions>" + "".join(
        f'<DimensionDescription DimID="{axis}" NumberOfElements="{count}" Origin="0" Length="{length}" Unit="m" '
        f'BytesInc="{stride}" BitInc="0"/>'
        for axis, count, length, stride in axes
    )
    xml += f'</Dimensions></ImageDescription></Image></Data><Memory Size="{pixels.nbytes}" MemoryBlockID="M"/>'
    xml += "</Element></Children></Element></LMSDataContainerHeader>"
    header = struct.pack("<IIBI", 0x70, 2 * len(xml) + 5, 0x2A, len(xml)) + xml.encode("utf-16-le")
    block = struct.pack("<IIBQBI2s", 0x70, 16, 0x2A, pixels.nbytes, 0x2A, 1, b"M")
    (directory / "cell.lif").write_bytes(header + block + pixels.tobytes())
    return directory / "cell.lif"


def write_lsm(directory, scan_type=6):
    lsm_info = np.zeros(1, tifffile.TIFF.CZ_LSMINFO)
    sizes = dict(zip(("P", "Time", "Z", "Y", "X", "Channels"), (*PTZYX.shape, 1), strict=True))
    values = {"MagicNumber": 67127628, "StructureSize": lsm_info.nbytes, "ScanType": scan_type, "TimeIntervall": 120}
    values |= {"VoxelSizeX": 1e-7, "VoxelSizeY": 1e-7, "VoxelSizeZ": 5e-7}
    for name, value in (values | {f"Dimension{axis}": size for axis, size in sizes.items()}).items():
        lsm_info[name] = value
    with tifffile.TiffWriter(directory / "cell.lsm") as file:
        for plane_index, plane in enumerate(PTZYX.reshape(-1, 6, 8)):
            file.write(
                plane, metadata=None, extratags=[(34412, "B", lsm_info.nbytes, lsm_info.tobytes(), False)][plane_index:]
            )
            file.write(np.zeros((3, 2, 2), "u1"), metadata=None, subfiletype=1, photometric="rgb", planarconfig=2)
    return directory / "cell.lsm"


def write_prairie(directory, cycles, sequence_type="TSeries ZSeries Element", date=""):
    """A cycle is a list of (plane, stage x, stage z). The field is 8 µm wide."""
    sizes = "".join(f'<IndexedValue index="{axis}Axis" value="1"/>' for axis in "XY")
    xml = f'<PVScan date="{date}"><PVStateShard><PVStateValue key="micronsPerPixel">{sizes}</PVStateValue>'
    xml += "</PVStateShard>"
    directory.mkdir(exist_ok=True)
    for cycle, planes in enumerate(cycles):
        xml += f'<Sequence type="{sequence_type}" cycle="{cycle + 1}" bidirectionalZ="True">'
        for plane_index, (plane, x, z) in enumerate(planes):
            name = f"scan_Cycle{cycle + 1:05d}_Ch1_{plane_index + 1:06d}.tif"
            tifffile.imwrite(directory / name, plane)
            position_xml = f'<IndexedValue index="XAxis" value="{x}"/><IndexedValue index="ZAxis" value="{z}"/>'
            xml += f'<Frame absoluteTime="{60 * cycle + plane_index + 1}"><File filename="{name}"/><PVStateShard>'
            xml += f'<PVStateValue key="positionCurrent">{position_xml}</PVStateValue></PVStateShard></Frame>'
        xml += "</Sequence>"
    (directory / "scan.xml").write_text(xml + "</PVScan>")
    return directory


def make_sweep(stack, x=0, top=0, order=range(3)):
    return [(stack[z], x, top + z) for z in order]


@pytest.mark.parametrize(
    ("write_files", "z_step", "interval"),
    [
        (write_ome, None, None),
        (write_ome_days, None, None),
        (make_file_set_writer("Pos{}/t{}.tif"), 1, None),
        (make_file_set_writer("cell_s{}_t{}.tif"), 1, None),
        (make_file_set_writer("cell_t{1}xy{0}.tif"), 1, None),
        (write_zarr, 0.5, 120),
        (write_micro_manager, 0.5, 120),
        (lambda directory: write_micro_manager(directory, names=("Pos0", "Pos1")), 0.5, 120),
        (write_czi, 0.1, None),
        (write_lif_tiles, 0.5, 120),
        (write_lsm, 0.5, 120),
    ],
)
def test_stage_position_is_required_and_selects_the_pixels(tmp_path, write_files, z_step, interval):
    path = write_files(tmp_path)
    description = describe_image(ImageSource(path))
    assert len(description.to_dict()["stage_positions"]) == 2
    assert "stage_position" in description.guessed_fields
    for invalid_position in (None, 2, -1):
        with pytest.raises(StagePositionRequiredError, match="stage_position=0 to 1"):
            read_frames(path, stage_position=invalid_position)
    assert_array_equal(read_frames(path, stage_position=0), PTZYX[0])
    image = open_image(ImageSource(path, stage_position=1))
    assert_array_equal(image.frames, PTZYX[1])
    assert image.pixel_size == pytest.approx(0.1)
    assert image.z_step == pytest.approx(z_step)
    assert image.note is None
    assert image.description.times == (interval and pytest.approx([0, 120, 240, 360]))


def test_single_position_file_rejects_a_second_position(tmp_path):
    tifffile.imwrite(tmp_path / "cell.tif", TZYX[:, 0], photometric="minisblack")
    assert_array_equal(read_frames(tmp_path / "cell.tif", stage_position=0), TZYX[:, 0])
    with pytest.raises(StagePositionRequiredError):
        read_frames(tmp_path / "cell.tif", stage_position=1)


def test_micro_manager_file_selects_its_stage_position(tmp_path):
    path = write_micro_manager(tmp_path) / "cell_MMStack_basal.ome.tif"
    assert_array_equal(read_frames(path), PTZYX[1])
    (tmp_path / "cell_MMStack_apical.ome.tif").unlink()
    assert_array_equal(read_frames(path), PTZYX[1])


@pytest.mark.parametrize("write_files", [write_micro_manager, write_czi])
def test_incomplete_last_time_point_is_omitted_and_a_missing_plane_is_rejected(tmp_path, write_files):
    image = open_image(ImageSource(write_files(tmp_path, ALL_PLANES[:-1]), stage_position=1))
    assert_array_equal(image.frames, PTZYX[1, :3])
    assert "unfinished" in image.note
    with pytest.raises(InputError, match="frame 1, slice 2"):
        read_frames(write_files(tmp_path, ALL_PLANES[:5] + ALL_PLANES[6:]), stage_position=0)


@pytest.mark.parametrize("options", [{}, {"metadata": None}, {"metadata": {"axes": "TYX"}}])
def test_appended_frames_are_all_read(tmp_path, options):
    movie = TZYX.reshape(-1, 6, 8)
    for batch in np.split(movie, [7, 9]):
        tifffile.imwrite(tmp_path / "cell.tif", batch, append=True, photometric="minisblack", **options)
    assert_array_equal(read_frames(tmp_path / "cell.tif"), movie)


def test_appended_stacks_are_time_points(tmp_path):
    for stack in TZYX:
        tifffile.imwrite(tmp_path / "plain.tif", stack, append=True, photometric="minisblack")
        tifffile.imwrite(tmp_path / "named.tif", stack, append=True, photometric="minisblack", metadata={"axes": "ZYX"})
    assert_array_equal(read_frames(tmp_path / "plain.tif", axes="TZYX"), TZYX)
    assert_array_equal(read_frames(tmp_path / "named.tif", axes="TZYX"), TZYX)


@pytest.mark.parametrize("tiff_format", ["imagej", "ome"])
def test_planes_beyond_the_header_are_not_dropped(tmp_path, tiff_format):
    path = tmp_path / "cell.tif"
    movie = TZYX.reshape(-1, 6, 8)
    tifffile.imwrite(path, movie[:10], metadata={"axes": "TYX"}, **{tiff_format: True})
    tifffile.imwrite(path, movie[10:], append="force", metadata=None, photometric="minisblack")
    with pytest.raises(InputError, match="12 planes, but its header describes 10"):
        read_frames(path)
    assert_array_equal(read_frames(path, axes="TYX"), movie)


def test_preview_is_not_a_stage_position_but_a_second_movie_is(tmp_path):
    for name, second_series in (("preview.tif", TZYX[0, 0, :3]), ("two.tif", TZYX[:2, 0, :3])):
        for pixels in (TZYX[:, 0], second_series):
            tifffile.imwrite(tmp_path / name, pixels, append=True, photometric="minisblack")
    assert_array_equal(read_frames(tmp_path / "preview.tif"), TZYX[:, 0])
    with pytest.raises(StagePositionRequiredError):
        read_frames(tmp_path / "two.tif")


def write_scanimage(directory, numbers, average_count, flyback, pages_per_file=None):
    """Volumes of 3 slices at 10 scans a second. Each page holds the number of its last scan."""
    header = (
        "SI.hFastZ.enable = true\nSI.hStackManager.enable = true\nSI.hStackManager.actualNumSlices = 3\n"
        f"SI.hFastZ.numDiscardFlybackFrames = {flyback}\nSI.hRoiManager.scanFrameRate = 10\n"
        f"SI.hScan2D.logAverageFactor = {average_count}\nSI.hStackManager.framesPerSlice = {average_count}\n"
        f"SI.hScan2D.logFramesPerFile = {pages_per_file or 'Inf'}\n"
    )
    for page, number in enumerate(numbers):
        text = f"frameNumbers = {number}\nframeTimestamps_sec = {number / 10}\nepoch = [2025 3 4 10 30 0]\n"
        path = directory / f"cell_00001_{page // (pages_per_file or 999) + 1:05d}.tif"
        with tifffile.TiffWriter(path, bigtiff=True, append=True) as file:
            file.write(np.full((6, 8), number, "i2"), software=header, description=text, metadata=None)
    return directory


@pytest.mark.parametrize("pages_per_file", [None, 1, 6, 20])
@pytest.mark.parametrize("scans", [[2, 4, 6, 8], [2, 4, 6, 7, 8], [2, 4, 6]])
def test_scanimage_volumes_are_assembled_for_any_file_split_and_flyback(tmp_path, scans, pages_per_file):
    numbers = [8 * volume + scan for volume in range(7) for scan in scans]
    image = open_image(ImageSource(write_scanimage(tmp_path, numbers, 2, 2, pages_per_file)))
    assert_array_equal(np.asarray(image.frames)[..., 0, 0], np.reshape(numbers, (7, -1))[:, :3])
    assert_allclose(image.times, 0.8 * np.arange(7), atol=1e-4)


def test_scanimage_missing_file_and_dropped_frames_are_reported(tmp_path):
    (write_scanimage(tmp_path, range(1, 17), 1, 1, 6) / "cell_00001_00001.tif").unlink()
    with pytest.raises(InputError, match=r"cell_00001_00001\.tif is missing"):
        read_frames(tmp_path)
    write_scanimage(tmp_path, [*range(1, 7), *range(8, 18)], 1, 1)
    with pytest.raises(InputError, match="dropped"):
        read_frames(tmp_path / "cell_00001_00001.tif")


@pytest.mark.parametrize(("x", "top"), [(3, 0), (500, 0), (0, 20)])
def test_prairie_interleaved_positions_are_separated(tmp_path, x, top):
    cycles = [
        make_sweep(PTZYX[position, t], position * x + 0.1 * t, position * top)
        for t in range(4)
        for position in range(2)
    ]
    write_prairie(tmp_path, [*cycles[:-1], cycles[-1][:1]])
    with pytest.raises(StagePositionRequiredError):
        read_frames(tmp_path)
    image = open_image(ImageSource(tmp_path, stage_position=1))
    assert_array_equal(np.asarray(image.frames).reshape(12, 6, 8)[:10], PTZYX[1].reshape(12, 6, 8)[:10])
    assert list(image.times) == [0, 120, 240, 360]


def test_prairie_stage_that_follows_a_drift_is_one_position(tmp_path):
    assert_array_equal(read_frames(write_prairie(tmp_path, [make_sweep(TZYX[t], 3 * t, t) for t in range(4)])), TZYX)


@pytest.mark.parametrize("has_depths", [True, False])
@pytest.mark.parametrize("plane_count", [1, 2])
def test_prairie_interrupted_reverse_sweep_keeps_its_depths(tmp_path, plane_count, has_depths):
    orders = [[0, 1, 2], [2, 1, 0], [0, 1, 2], [2, 1][:plane_count]]
    cycles = [[(TZYX[t, z], 0, z * has_depths) for z in order] for t, order in enumerate(orders)]
    expected = TZYX.astype("f4")
    expected[3, : 3 - plane_count] = np.nan
    assert_array_equal(read_frames(write_prairie(tmp_path, cycles)), expected)


@pytest.mark.parametrize(
    ("date", "times"),
    [("3/{}/2025 2:30:00 PM", [0, 86400]), ("{}.03.2025 14:30:00", [0, 86400]), ("03/{}/2025 14:30:00", None)],
)
def test_prairie_dates_give_times_only_if_unambiguous(tmp_path, date, times):
    for day in range(2):
        write_prairie(tmp_path / f"session{day}", [make_sweep(TZYX[day])], date=date.format(day + 4))
    assert describe_image(ImageSource(tmp_path)).times == times


def test_line_scans_are_rejected(tmp_path):
    for path in (
        write_prairie(tmp_path / "lines", [make_sweep(TZYX[0])], "Linescan"),
        write_lsm(tmp_path, scan_type=2),
    ):
        with pytest.raises(InputError, match="line scan"):
            describe_image(ImageSource(path))


def write_oir(path, scans):
    def encode_xml(prefix, body):
        return f'<?xml version="1.0"?><{prefix}:root xmlns:{prefix}="urn:{prefix}">{body}</{prefix}:root>'.encode()

    image_xml = (
        '<channel id="b" order="1"><name>red</name></channel><channel id="a" order="2"><name>green</name></channel>'
    )
    image_xml += (
        '<length><x>0.1</x><y>0.1</y></length><axis enable="true"><axis>TIMELAPSE</axis><maxSize>4</maxSize></axis>'
    )
    blocks = [(0, encode_xml("lsmimage", image_xml))]
    for t, z in list(np.ndindex(4, 3))[:scans]:
        frame_xml = "<width>8</width><height>6</height><depth>2</depth>"
        for axis, axis_position in (("TIMELAPSE", 120_000 * t + 100 * z), ("ZSTACK", 70 + z / 2)):
            frame_xml += f"<axisValue><axisType>{axis}</axisType><position>{axis_position}</position></axisValue>"
        blocks.append((1, encode_xml("frame", frame_xml)))
        for channel, pixels in zip("ba", PTZYX[:, t, z], strict=True):
            name = f"t{t + 1:03d}z{z + 1:03d}_0_1_{channel}_0".encode()
            blocks += [(3, struct.pack("<III", 0, 96, len(name)) + name), (4, pixels.tobytes())]
    body = b""
    index = b"\xff" * 4
    for block_type, data in blocks:
        index += struct.pack("<Q", 96 + len(body))
        body += struct.pack("<II", len(data), block_type) + data
    header = struct.pack("<16s16xQQ48x", b"OLYMPUSRAWFORMAT", 96 + len(body) + len(index), 96 + len(body))
    path.write_bytes(header + body + index)
    return ImageSource(path, channel=1)


@pytest.mark.parametrize(("scans", "frame_count", "note"), [(12, 4, ""), (11, 3, "unfinished"), (9, 3, "3 of its 4")])
def test_olympus_oir_gives_the_complete_volumes(tmp_path, scans, frame_count, note):
    image = open_image(write_oir(tmp_path / "cell.oir", scans))
    assert_array_equal(image.frames, PTZYX[1, :frame_count])
    assert image.pixel_size == 0.1
    assert image.z_step == 0.5
    assert list(image.times) == [0, 120, 240, 360][:frame_count]
    assert image.description.channel_names == ("red", "green")
    if note:
        assert note in image.note
    else:
        assert image.note is None
