"""Edits in a checkout's config.py."""

import pytest

import caffe_lite as caffe

from support.checkouts import CONFIG_SOURCE, configure_training, write_checkout, write_config

FIRST_EDITED_LINE = CONFIG_SOURCE.count("\n") + 1


@pytest.fixture
def model_directory(tmp_path):
    return write_checkout(tmp_path)


@pytest.mark.parametrize(
    ("edits", "key", "expected"),
    [
        ("__C.TRAIN.SCALES = (300, 400)", "TRAIN.SCALES", [300, 400]),
        ("cfg['TEST']['NMS'] = .25", "TEST.NMS", 0.25),
        ("__C.TRAIN.USE_FLIPPED = False", "TRAIN.USE_FLIPPED", False),
        ("__C.TRAIN.BG_THRESH_LO -= 0.2", "TRAIN.BG_THRESH_LO", -0.1),
        ("__C.PIXEL_MEANS = np.array([[[1, 2, 3]]], dtype='float')", "PIXEL_MEANS", [[[1, 2, 3]]]),
        ("__C.TEST.MAX_SIZE = 2 * __C.TEST.SCALES[0]", "TEST.MAX_SIZE", 1200),
        ("__C.TEST.MAX_SIZE = 1001 / 2", "TEST.MAX_SIZE", 500),
        ("a, b = 200, 300\n__C.TRAIN.SCALES = tuple(range(a, b, 50))", "TRAIN.SCALES", [200, 250]),
        ("x = 'a'\nif x == 'b':\n  __C.RNG_SEED = 1\nelse:\n  __C.RNG_SEED = 2", "RNG_SEED", 2),
        ("__C.TEST = edict({'NMS': 0.5, 'CUSTOM': unknown()})", "TEST.NMS", 0.5),
        ("__C.TRAIN.CUSTOM = unknown()\n__C.CUSTOM.SIZE = 1", "RNG_SEED", 3),
        ("__C.ROOT_DIR = '/elsewhere'", "ROOT_DIR", "."),
        ("__C.DATA_DIR = osp.join('/sets', 'voc')", "DATA_DIR", "/sets/voc"),
        ("__C.TRAIN.IMS_PER_BATCH = 8", "TRAIN.IMS_PER_BATCH", 1),
        ("__C.TRAIN.SCALES = (300,)", "TEST.SCALES", [600]),
    ],
)
def test_configure_uses_constants_from_config_py(model_directory, tmp_path, edits, key, expected):
    write_config(tmp_path, edits)
    assert configure_training(model_directory).to_flat_dict()[key] == expected


@pytest.mark.parametrize(
    "edits",
    [
        "__C.TEST.NMS = float(os.environ['NMS'])",
        "if socket.gethostname(): __C.TEST.NMS = 0.5",
        "__C.TEST.NMS = 7",
        "__C.TEST.NMS = 9 ** 9 ** 9",
        "__C.TEST.SCALES = [1] * 10 ** 12",
        "x = {}; " + "x = {'a': x, 'b': x}; " * 60 + "__C.TEST.NMS = [x]",
        "__C.PIXEL_MEANS[0, 0, 1] = 5",
        "__C.EXP_DIR = '../outside'",
        "__C.TEST.update(NMS=0.5)",
        "__C.TEST.NMS = `1`",
    ],
)
def test_configure_reports_line_of_edit_without_valid_constant(model_directory, tmp_path, edits):
    write_config(tmp_path, edits)
    with pytest.raises(caffe.CaffeError, match=rf"config.py:{FIRST_EDITED_LINE}: "):
        configure_training(model_directory)
    assert configure_training(model_directory, overrides=["USE_CHECKOUT", "False"]).TEST.NMS == 0.3


def test_configure_does_not_execute_config_py(model_directory, tmp_path):
    write_config(tmp_path, f"open({str(tmp_path / 'executed')!r}, 'w')")
    configure_training(model_directory)
    assert not (tmp_path / "executed").exists()
