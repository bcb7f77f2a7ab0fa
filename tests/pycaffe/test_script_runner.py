"""`caffe-lite run` on pycaffe and py-faster-rcnn scripts."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import caffe_lite as caffe

from support.nets import assert_close, format_inputs, format_python_layer
from support.paths import GOLDEN_DIRECTORY

DEMO_SCRIPT = """
    import _init_paths
    import sys, caffe, cv2, numpy as np
    from fast_rcnn.config import cfg, cfg_from_file
    from fast_rcnn.test import im_detect
    from utils.timer import Timer

    case = sys.argv[1]
    net = caffe.Net(case + "/net.prototxt", case + "/weights.caffemodel", caffe.TEST)
    cfg_from_file(case + "/cfg.yml")
    proposals = np.load(case + "/arrays.npz").get("detect:proposals")
    timer = Timer()
    timer.tic()
    scores, boxes = im_detect(net, cv2.imread(case + "/image.png"), proposals)
    assert timer.toc() > 0
    np.savez("results", scores=scores, boxes=boxes, blob=net.blobs["cls_prob"].data)
"""


def assert_same_record(actual, expected):
    """Compare the JSON values that tour.py records. An array is a dict of shape and values."""
    if isinstance(expected, dict) and "shape" in expected:
        assert actual["shape"] == expected["shape"]
        assert_close(actual["values"], expected["values"])
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_same_record(actual_item, expected_item)
    else:
        assert actual == expected


def test_tour_of_pycaffe_gives_results_recorded_with_caffe(device, write_file, run_command):
    status, stdout, stderr = run_command("run", GOLDEN_DIRECTORY / "pycaffe/tour.py", "tour.json")
    assert (status, stdout) == (0, "")
    assert "Testing net" in stderr
    actual = json.loads(Path("tour.json").read_text())
    expected = json.loads((GOLDEN_DIRECTORY / "pycaffe/tour.json").read_text())
    assert list(actual) == list(expected)
    for name in expected:
        assert_same_record(actual[name], expected[name])


@pytest.mark.parametrize("case_name", ["vgg_detect", "fast_rcnn_detect"])
def test_demo_script_gives_py_faster_rcnn_results(device, write_file, run_command, case_name):
    case = GOLDEN_DIRECTORY / "e2e" / case_name
    write_file("lib/fast_rcnn/__init__.py", "")
    write_file("lib/fast_rcnn/test.py", "print 'Python 2'")
    write_file("tools/_init_paths.py", "import sys; sys.path.insert(0, 'lib')")
    status, _, stderr = run_command("run", write_file("tools/demo.py", DEMO_SCRIPT), case)
    assert status == 0
    assert "give --own fast_rcnn.test" in stderr
    actual = np.load("results.npz")
    expected = np.load(case / "arrays.npz")
    assert_close(actual["scores"], expected["detect:scores"], 1e-4)
    assert_close(actual["boxes"], expected["detect:boxes"], 1e-4)
    assert np.isin(actual["scores"], actual["blob"]).all()


def test_script_keeps_arguments_exit_status_and_sibling_modules(write_file, run_command, capsys):
    write_file("tools/utils.py", "NAME = 'sibling'")
    script = write_file("tools/a.py", "import sys, utils; print(utils.NAME, sys.argv); sys.exit(3)")
    with pytest.raises(SystemExit, match="3"):
        run_command("run", script, "--gpu", "0", "-h")
    assert capsys.readouterr().out == "sibling ['tools/a.py', '--gpu', '0', '-h']\n"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("print 'x'", "If this code is Python 2"),
        ("import caffe\ncaffe.Net('no.prototxt', 1)", "line 2.*no.prototxt: cannot read"),
        ("import caffe.coord_map", "does not provide caffe.coord_map"),
    ],
)
def test_failing_script_gets_traceback_from_its_first_frame(
    write_file, run_command, source, message
):
    status, _, stderr = run_command("run", write_file("script.py", source))
    assert status == 1
    assert re.search(message, stderr, re.DOTALL)
    assert "runpy" not in stderr


def test_traceback_of_caffe_error_omits_library_frames(write_file, run_command):
    _, _, stderr = run_command("run", write_file("script.py", "import caffe; caffe.Net('net')"))
    assert re.findall(r'File "(.*)"', stderr) == ["script.py"]


def test_missing_script_is_reported_as_unreadable(write_file, run_command):
    _, _, stderr = run_command("run", "script.py")
    assert stderr.startswith("error: script.py: cannot read")


def test_builtin_layers_follow_config_module_of_script(write_file, run_command):
    write_file("fast_rcnn/__init__.py", "")
    write_file(
        "fast_rcnn/config.py", "cfg = {'EXTRA': 1, 'TEST': {'RPN_POST_NMS_TOP_N': 3, 'EXTRA': 2}}"
    )
    inputs = format_inputs(scores=(1, 18, 9, 9), deltas=(1, 36, 9, 9), im_info=(1, 3))
    proposal = format_python_layer(
        "rpn.proposal_layer.ProposalLayer", "scores deltas im_info", "rois", "feat_stride: 16"
    )
    write_file("net.prototxt", inputs + proposal)
    source = """
        import caffe
        from fast_rcnn.config import cfg
        net = caffe.Net("net.prototxt", caffe.TEST)
        for _ in range(2):
            print(len(net.forward(im_info=[[150, 150, 1]])["rois"]))
            cfg["TEST"]["RPN_POST_NMS_TOP_N"] = 2
    """
    status, stdout, _ = run_command("run", "--own", "fast_rcnn.config", write_file("a.py", source))
    assert (status, stdout) == (0, "3\n2\n")


def test_builtin_config_rejects_misspelled_key():
    with pytest.raises(AttributeError, match="Did you mean 'SCALES'"):
        caffe.cfg.TEST.SCALE = 3


def test_spawned_worker_can_import_module_aliases(write_file):
    source = """
        import multiprocessing
        from fast_rcnn.config import cfg
        from caffe import *

        def print_values():
            print(cfg.TEST.get("NMS"), params.Pooling.AVE)

        if __name__ == "__main__":
            multiprocessing.get_context("spawn").Process(target=print_values).start()
    """
    command = [sys.executable, "-m", "caffe_lite", "run", write_file("script.py", source)]
    assert subprocess.check_output(command, text=True) == "0.3 1\n"
