"""One scale for all images of more than 8 bits that a model is trained on or run on."""

import numpy as np
import pytest
import tifffile

import caffe_lite as caffe
from caffe_lite.datasets.opening import open_imdb
from caffe_lite.detection.training.data_settings import DataDefaults
from caffe_lite.detection.training.pixel_range import fit_pixel_range
from caffe_lite.detection.training.snapshot_files import get_folded_weights
from caffe_lite.detection.workflows.alternating import AlternatingTrainer
from caffe_lite.imaging.codecs import read_image
from caffe_lite.proto.weights import read_weights

from support.detectors import create_tiny_trainer
from support.image_files import encode_tiff, make_scene
from support.labeled import create_file, create_voc_xml
from support.paths import TINY_MODEL_DIRECTORY
from support.recipes import write_recipe

SCENE = make_scene()
BRIGHT = SCENE * np.uint16(16)
DARK = SCENE * np.uint16(4)
THERMAL = SCENE + np.uint16(29_000)


def write_dataset(directory, *images):
    for index, samples in enumerate(images):
        create_file(directory / f"{index}.tif", encode_tiff(samples))
        create_voc_xml(directory / f"{index}.xml")
    return open_imdb(str(directory), "")


def read_gray(directory, samples, *pixel_range):
    create_file(directory / "a.tif", encode_tiff(samples))
    return read_image(directory / "a.tif", *pixel_range)[..., 0]


@pytest.mark.parametrize(
    ("images", "expected"),
    [
        ([BRIGHT, DARK], (0, 4095)),
        ([THERMAL, THERMAL + 100], (29_000, 29_340)),
        ([THERMAL, THERMAL + 20_000], (0, 0)),
        ([SCENE, SCENE * np.uint16(257)], None),
    ],
)
def test_fit_pixel_range_covers_all_images_unless_that_flattens_them(tmp_path, images, expected):
    assert fit_pixel_range(write_dataset(tmp_path, *images).examples) == expected


@pytest.mark.parametrize("samples", [SCENE, SCENE.astype(np.uint16), SCENE * np.uint16(257)])
def test_read_image_ignores_pixel_range_of_other_bit_depth(tmp_path, samples):
    np.testing.assert_array_equal(read_gray(tmp_path, samples, (0, 4095)), SCENE)


def test_read_image_does_not_stretch_empty_frame_within_pixel_range(tmp_path):
    assert (read_gray(tmp_path, SCENE // 16 + np.uint16(800), (0, 4095)) == 50).all()


def test_dark_frame_stays_dark_in_training_and_detection(tmp_path):
    frames = (np.tile(samples, (3, 3)) for samples in (BRIGHT, DARK))
    write_dataset(tmp_path / "data/trainval", *frames)
    trainer = create_tiny_trainer(tmp_path / "data", tmp_path, "TRAIN.USE_FLIPPED", "False")
    path = tmp_path / "data/trainval/1.tif"
    expected = np.tile(SCENE // 4, (3, 3))
    np.testing.assert_array_equal(trainer.data_loader._read_image(path)[0][..., 0], expected)
    detector = caffe.Detector(
        TINY_MODEL_DIRECTORY / "test.prototxt", get_folded_weights(trainer.solver.net)
    )
    results = detector.stream([path, tifffile.imread(path)])
    np.testing.assert_array_equal([result.image[..., 0] for result in results], [expected] * 2)


def test_alt_opt_proposes_with_refitted_range_instead_of_that_of_initial_weights(
    tmp_path, trained_weights, caplog
):
    dataset = write_dataset(tmp_path / "data", np.tile(BRIGHT, (3, 3)))
    weights = read_weights(trained_weights)
    weights.info.settings["PIXEL_RANGE"] = [0, 1023]
    model = write_recipe(tmp_path / "model", "alt_opt")
    trainer = AlternatingTrainer(model, dataset, caffe.Config(), [1] * 4, weights=weights)
    final_path = trainer.run_stages(tmp_path / "out", "tiny")
    assert read_weights(final_path).info.settings["PIXEL_RANGE"] == [0, 4095]
    assert "but the weights were made for" not in caplog.text


def test_data_defaults_keep_explicit_pixel_range(tmp_path):
    cfg = caffe.Config()
    cfg.update({"PIXEL_RANGE": [0, 65535], "TRAIN.USE_FLIPPED": False})
    adapted = DataDefaults(write_dataset(tmp_path, BRIGHT)).adapt_settings(cfg)
    assert adapted.PIXEL_RANGE == (0, 65535)


def test_config_rejects_reversed_pixel_range():
    with pytest.raises(caffe.CaffeError, match=r"PIXEL_RANGE.*black below white"):
        caffe.Config().update({"PIXEL_RANGE": [4095, 0]})


@pytest.mark.parametrize(
    ("samples", "region", "fill_value", "expected"),
    [
        (THERMAL, np.s_[-4:], 0, (SCENE + 240.0) / 480 * 255),
        (THERMAL, np.s_[-4:, -4:], 65535, SCENE / 480 * 255),
        (BRIGHT, np.s_[:, -1], 65535, SCENE // 4),
    ],
)
def test_read_image_keeps_contrast_beside_fill_values(
    tmp_path, samples, region, fill_value, expected
):
    samples = samples.copy()
    samples[region] = fill_value
    expected = expected.copy()
    expected[region] = min(fill_value, 255)
    np.testing.assert_allclose(read_gray(tmp_path, samples), expected, atol=0.51)


def test_read_image_does_not_take_black_object_for_padding(tmp_path):
    samples = np.where(SCENE == 240, 0, SCENE + np.uint16(3900))
    np.testing.assert_array_equal(read_gray(tmp_path, samples), samples >> 4)


@pytest.mark.parametrize(("subfile_type", "is_reported"), [(0, True), (1, False)])
def test_read_image_reports_second_tiff_page_but_not_thumbnail(
    tmp_path, caplog, subfile_type, is_reported
):
    with tifffile.TiffWriter(tmp_path / "a.tif") as writer:
        writer.write(SCENE)
        writer.write(SCENE[::2, ::2], subfiletype=subfile_type)
    np.testing.assert_array_equal(read_image(tmp_path / "a.tif")[..., 0], SCENE)
    assert ("a.tif: only the first page" in caplog.text) == is_reported
