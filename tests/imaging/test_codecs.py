"""Bit depths, transparency, orientation tags and damaged files, through `read_image`."""

from unittest.mock import Mock

import cv2
import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps

from caffe_lite import CaffeError
from caffe_lite.fileio import limits
from caffe_lite.imaging import tiff
from caffe_lite.imaging.codecs import measure_image, read_image

from support.image_files import (
    HEIC_HEADER,
    encode_tiff,
    encode_with_opencv,
    encode_with_pillow,
    make_scene,
)

SCENE = make_scene()
COLOR_SCENE = make_scene(3)
OBJECT_MASK = SCENE == 240
ALPHA = OBJECT_MASK * np.uint8(255)
STRETCHED_SCENE = np.rint(SCENE / 240 * 255)


@pytest.fixture
def decode_content(tmp_path):
    """Return a function that reads an image from bytes, and checks `measure_image` against it."""

    def write_and_read(content):
        (tmp_path / "image").write_bytes(content)
        image = read_image(tmp_path / "image")
        assert image.dtype == np.uint8
        assert image.shape == (*measure_image(tmp_path / "image").size, 3)
        return image

    return write_and_read


def assert_gray_equal(image, expected, tolerance=0):
    np.testing.assert_allclose(image, np.dstack([expected] * 3), rtol=0, atol=tolerance)


@pytest.mark.parametrize("suffix", [".jpg", ".png", ".bmp", ".tif", ".webp", ".jp2"])
@pytest.mark.parametrize("pixels", [SCENE, COLOR_SCENE, COLOR_SCENE // 32])
def test_read_image_matches_opencv_for_8_bit_files(decode_content, suffix, pixels):
    content = encode_with_opencv(pixels, suffix)
    expected = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR)
    np.testing.assert_array_equal(decode_content(content), expected)


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pnm"])
@pytest.mark.parametrize("bit_depth", [8, 10, 12, 14, 16])
@pytest.mark.parametrize("pixels", [SCENE, COLOR_SCENE])
def test_read_image_keeps_top_8_bits_of_data_in_16_bit_file(
    decode_content, suffix, bit_depth, pixels
):
    step = 1 << (bit_depth - 8)
    low_bits = np.random.default_rng(1).integers(0, step, pixels.shape, np.uint16)
    image = decode_content(encode_with_opencv(pixels * np.uint16(step) + low_bits, suffix))
    np.testing.assert_array_equal(image, np.broadcast_to(np.atleast_3d(pixels), image.shape))


@pytest.mark.parametrize("factor", [np.uint16(1), np.uint16(256), np.uint16(257), 1 / 255])
def test_read_image_does_not_brighten_dark_8_bit_data_in_wider_type(decode_content, factor):
    assert_gray_equal(decode_content(encode_tiff(SCENE // 8 * factor)), SCENE // 8)


@pytest.mark.parametrize(
    "samples",
    [
        SCENE + np.uint16(29_000),
        SCENE * np.uint16(3) + np.uint16(7_000),
        SCENE * np.int16(10) - np.int16(1024),
        SCENE * np.int32(100_000),
        SCENE.astype(np.int64) + 2**40,
        SCENE / np.float32(20) + np.float32(290),
        SCENE / 120 - 1,
        SCENE * 1e-9,
    ],
    ids=lambda samples: f"{samples.dtype}-{samples.max():g}",
)
def test_read_image_stretches_narrow_signed_or_large_range(decode_content, samples):
    assert_gray_equal(decode_content(encode_tiff(samples)), STRETCHED_SCENE, tolerance=1)


def test_read_image_stretches_integer_mask(decode_content):
    assert_gray_equal(decode_content(encode_tiff(OBJECT_MASK * np.uint16(3))), ALPHA)


@pytest.mark.parametrize("samples", [SCENE * np.uint16(16), SCENE + np.uint16(29_000)])
def test_read_image_ignores_hot_and_dead_pixels_when_scaling(decode_content, samples):
    expected = decode_content(encode_tiff(samples))
    expected[30, [30, 40]] = [[255], [0]]
    defective = samples.copy()
    defective[30, [30, 40]] = [65535, 0]
    np.testing.assert_array_equal(decode_content(encode_tiff(defective)), expected)


@pytest.mark.parametrize("region", [np.s_[100, :], np.s_[100:104, 100:104]])
def test_read_image_does_not_take_thin_line_or_small_object_for_outliers(decode_content, region):
    samples = np.random.default_rng(0).integers(0, 500, (200, 200), np.uint16)
    samples[region] = 60_000
    assert_gray_equal(decode_content(encode_tiff(samples)), samples >> 8)


@pytest.mark.parametrize("no_data", [np.nan, np.inf, -np.inf, -9999, -3.4e38, -5000])
def test_read_image_makes_no_data_black(decode_content, no_data):
    samples = SCENE / np.float32(255)
    samples[20:] = no_data
    expected = SCENE.copy()
    expected[20:] = 0
    assert_gray_equal(
        decode_content(encode_tiff(samples, extratags=[(42113, "s", 0, "-5000")])), expected
    )


@pytest.mark.parametrize(("value", "expected"), [(np.nan, 0), (0, 0), (1, 255), (-7.5, 128)])
def test_read_image_accepts_constant_float_image(decode_content, value, expected):
    assert (decode_content(encode_tiff(np.full((4, 5), value, np.float32))) == expected).all()


@pytest.mark.parametrize(("maxval", "dtype", "factor"), [(2047, ">u2", 8), (85, "u1", 1 / 3)])
def test_read_image_scales_pgm_by_maxval(decode_content, maxval, dtype, factor):
    pixels = SCENE // 3 * 3
    samples = np.rint(pixels * float(factor)).astype(dtype)
    assert_gray_equal(decode_content(b"P5\n# 7\n60 40\n%d\n" % maxval + samples.tobytes()), pixels)


@pytest.mark.parametrize("dtype", ["u1", ">u2", "i2", "u4", "f2", "f4", "f8"])
@pytest.mark.parametrize("photometric", ["rgb", "minisblack"])
def test_read_image_reads_tiff_with_separate_planes(decode_content, dtype, photometric):
    planes = COLOR_SCENE.transpose(2, 0, 1)[::-1].astype(dtype)
    content = encode_tiff(planes, photometric=photometric, planarconfig="separate")
    np.testing.assert_array_equal(decode_content(content), COLOR_SCENE)


def test_read_image_inverts_16_bit_white_is_zero_tiff(decode_content):
    content = encode_tiff(SCENE * np.uint16(257), photometric="miniswhite")
    assert_gray_equal(decode_content(content), 255 - SCENE)


def test_read_image_does_not_take_unspecified_tiff_band_for_alpha(decode_content):
    bands = np.dstack([COLOR_SCENE[..., ::-1], ALPHA])
    content = encode_tiff(bands, photometric="rgb", extrasamples=["unspecified"])
    np.testing.assert_array_equal(decode_content(content), COLOR_SCENE)


@pytest.mark.parametrize("compression", [None, "lzw"])
def test_read_image_opens_multipage_tiff_once_and_warns(tmp_path, monkeypatch, caplog, compression):
    path = tmp_path / "a.tif"
    path.write_bytes(encode_tiff(np.stack([SCENE, ALPHA]), compression=compression))
    open_tiff = Mock(wraps=tifffile.TiffFile)
    monkeypatch.setattr(tiff, "tifffile", Mock(TiffFile=open_tiff))
    assert_gray_equal(read_image(path), SCENE)
    assert open_tiff.call_count == 1
    assert "only the first page is read" in caplog.text


def draw_on_transparent(level):
    return Image.fromarray(np.dstack([np.full_like(COLOR_SCENE, level), ALPHA]))


@pytest.mark.parametrize(("level", "expected"), [(0, 255 - ALPHA), (255, ALPHA)])
@pytest.mark.parametrize(
    ("format_name", "mode"),
    [
        *(("PNG", mode) for mode in ("RGBA", "LA", "P")),
        *(("TIFF", mode) for mode in ("RGBA", "LA")),
        *((format_name, "RGBA") for format_name in ("WEBP", "GIF", "AVIF")),
    ],
)
def test_read_image_shows_drawing_on_transparent(
    decode_content, level, expected, format_name, mode
):
    drawing = draw_on_transparent(level).convert(mode)
    options = {"quality": 100} if format_name == "AVIF" else {}
    content = encode_with_pillow(drawing, format_name, **options)
    assert_gray_equal(decode_content(content), expected)


def test_read_image_honors_transparent_level_of_gray_png(decode_content):
    content = encode_with_pillow(np.uint8(~OBJECT_MASK), "PNG", transparency=1)
    assert_gray_equal(decode_content(content), 255 - ALPHA)


def test_read_image_composites_16_bit_alpha(decode_content):
    samples = np.asarray(draw_on_transparent(0)) * np.uint16(257)
    assert_gray_equal(decode_content(encode_with_opencv(samples, ".png")), 255 - ALPHA)


def test_read_image_uses_gray_background_for_black_and_white_drawing(decode_content):
    samples = np.array(draw_on_transparent(0))
    samples[25:35, 30:50] = 255
    expected = np.where(samples[..., 3], samples[..., 0], 128)
    assert_gray_equal(decode_content(encode_with_opencv(samples, ".png")), expected)


@pytest.mark.parametrize(("band_type", "stored"), [("unassalpha", 100), ("assocalpha", 20)])
def test_read_image_blends_partial_alpha(decode_content, band_type, stored):
    samples = np.dstack([OBJECT_MASK * np.uint8(stored)] * 3 + [ALPHA // 5])
    content = encode_tiff(samples, photometric="rgb", extrasamples=[band_type])
    assert_gray_equal(decode_content(content), np.where(OBJECT_MASK, 0.2 * 100 + 0.8 * 255, 255))


@pytest.mark.parametrize("alpha", [0, 255])
def test_read_image_ignores_constant_alpha(decode_content, alpha):
    samples = np.dstack([COLOR_SCENE, np.full_like(SCENE, alpha)])
    np.testing.assert_array_equal(decode_content(encode_with_opencv(samples, ".png")), COLOR_SCENE)


@pytest.mark.parametrize(
    ("format_name", "mode"),
    [
        *((format_name, "RGB") for format_name in ("JPEG", "PNG", "TIFF", "WEBP", "AVIF")),
        *(("PNG", mode) for mode in ("I;16", "RGBA")),
        *(("TIFF", mode) for mode in ("I;16", "F", "P")),
    ],
)
def test_read_image_applies_and_reports_every_orientation(
    decode_content, tmp_path, format_name, mode
):
    for orientation in range(1, 9):
        tagged = Image.fromarray(ALPHA)
        tagged.getexif()[ExifTags.Base.Orientation] = orientation
        expected = np.asarray(ImageOps.exif_transpose(tagged))
        stored = Image.fromarray(ALPHA).convert(mode)
        image = decode_content(encode_with_pillow(stored, format_name, orientation))
        np.testing.assert_array_equal(image[..., 0] > 127, expected > 127)
        assert measure_image(tmp_path / "image") == (expected.shape, orientation)


JPEG_MODES = {
    "baseline": (),
    "progressive": (cv2.IMWRITE_JPEG_PROGRESSIVE, 1),
    "restarts": (cv2.IMWRITE_JPEG_RST_INTERVAL, 2),
}


@pytest.mark.parametrize("mode", JPEG_MODES)
@pytest.mark.parametrize("missing_bytes", [1, 2])
def test_read_image_accepts_jpeg_without_end_marker(decode_content, capfd, mode, missing_bytes):
    content = encode_with_opencv(COLOR_SCENE, ".jpg", *JPEG_MODES[mode])
    np.testing.assert_array_equal(decode_content(content[:-missing_bytes]), decode_content(content))
    assert capfd.readouterr().err == ""


@pytest.mark.parametrize("mode", JPEG_MODES)
def test_read_image_rejects_truncated_jpeg(decode_content, mode):
    content = encode_with_opencv(COLOR_SCENE, ".jpg", *JPEG_MODES[mode])
    marker_offsets = [offset for offset, byte in enumerate(content[:-8]) if byte == 0xFF]
    for length in [*marker_offsets, *range(3, len(content) - 8, 37)]:
        with pytest.raises(CaffeError, match="image: cannot be decoded: the file is truncated"):
            decode_content(content[:length])


def test_measure_image_rejects_jpeg_with_corrupt_huffman_table(tmp_path):
    content = bytearray(encode_with_opencv(COLOR_SCENE, ".jpg"))
    code_counts_offset = content.index(b"\xff\xc4") + 5
    content[code_counts_offset : code_counts_offset + 16] = b"\xff" * 16
    (tmp_path / "a.jpg").write_bytes(content)
    with pytest.raises(CaffeError, match="cannot be decoded"):
        measure_image(tmp_path / "a.jpg")


@pytest.mark.parametrize("compression", [None, "lzw"])
def test_read_image_rejects_truncated_tiff(decode_content, compression):
    with pytest.raises(CaffeError, match="truncated"):
        decode_content(encode_tiff(SCENE, compression=compression)[:-50])


@pytest.mark.parametrize("format_name", ["TIFF", "AVIF"])
def test_read_image_enforces_pixel_limit(decode_content, monkeypatch, format_name):
    monkeypatch.setattr(limits, "MAX_IMAGE_PIXELS", SCENE.size - 1)
    with pytest.raises(CaffeError, match="more than the limit"):
        decode_content(encode_with_pillow(SCENE, format_name))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [("a.jpg", HEIC_HEADER, "HEIC"), ("a.NEF", encode_tiff(SCENE), "camera raw")],
    ids=["heic", "raw"],
)
def test_read_image_names_unsupported_format(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CaffeError, match=f"{name}: {cause} images are not supported; convert"):
        read_image(tmp_path / name)
