"""Four-step alternating training."""

import shutil
import signal
from pathlib import Path

import numpy as np
import pytest

from caffe_lite.datasets.synthetic import write_shapes_dataset
from caffe_lite.detection.proposer import Proposer
from caffe_lite.proto.weights import read_weights
from caffe_lite.solver.solver import Solver

from support.paths import PY_FASTER_RCNN_ROOT, requires_py_faster_rcnn
from support.recipes import parse_mean_ap, replace_in_file, write_recipe

OUTPUT = Path("out")
FINAL_NAME = "tiny_faster_rcnn_final.caffemodel"
STAGE_LENGTHS = "6,4,6,4"
TOTAL_ITERATIONS = 20
IMAGE_COUNT = 6
LAST_STAGE_NET = "stage2_fast_rcnn_train.pt"


@pytest.fixture(scope="module")
def small_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("alternating") / "small"
    write_shapes_dataset(directory, train_count=IMAGE_COUNT, test_count=4)
    return directory


@pytest.fixture
def model(tmp_path):
    return write_recipe(tmp_path / "nets/tiny/faster_rcnn_alt_opt", "alt_opt")


@pytest.fixture
def run_alt_opt(run_command, model, small_directory):
    def run(*overrides, iters=STAGE_LENGTHS, split="trainval"):
        return run_command(
            *("alt-opt", "--net_name", "tiny", "--imdb", f"{small_directory}:{split}"),
            *("--iters", iters, "--output", OUTPUT),
            *("--set", "MODELS_DIR", "nets", "TRAIN.SCALES", 96, *overrides),
        )

    return run


@pytest.fixture
def finished_output(run_alt_opt, small_directory):
    """The output directory of an uninterrupted run. Each test process trains it once."""
    directory = small_directory.parent / "finished"
    if not directory.exists():
        assert run_alt_opt()[0] == 0
        shutil.move(OUTPUT, directory)
    return directory


@pytest.fixture
def finished_run(finished_output):
    """A copy of `finished_output` in OUTPUT."""
    shutil.copytree(finished_output, OUTPUT)


def read_layer_weights(path):
    return {layer.name: layer.blobs[0] for layer in read_weights(path).layers if layer.blobs}


def find_equal_layers(first_path, second_path):
    first = read_layer_weights(first_path)
    second = read_layer_weights(second_path)
    return {name for name in first.keys() & second if np.array_equal(first[name], second[name])}


def count_snapshots():
    return len(list(OUTPUT.glob("*iter*.caffemodel")))


def test_alt_opt_learns_and_ends_with_shared_layers(run_command, model, shapes_directory):
    arguments = "--net_name", model, "--imdb", f"{shapes_directory}:trainval", "--output", OUTPUT
    assert run_command("alt-opt", *arguments, "--iters", "250,300,200,200")[0] == 0

    first_head = OUTPUT / "fast_rcnn_stage1_iter_300.caffemodel"
    second_rpn = OUTPUT / "rpn_stage2_iter_200.caffemodel"
    second_head = OUTPUT / "fast_rcnn_stage2_iter_200.caffemodel"
    backbone = {f"conv{number}" for number in range(1, 6)}
    rpn_layers = {"rpn_conv/3x3", "rpn_cls_score", "rpn_bbox_pred"}
    assert find_equal_layers(first_head, second_rpn) == backbone | {"fc6", "fc7"}
    assert find_equal_layers(second_rpn, second_head) == backbone | rpn_layers
    final_path = OUTPUT / FINAL_NAME
    assert find_equal_layers(second_head, final_path) == read_layer_weights(second_head).keys()

    test_net = model / "faster_rcnn_test.pt"
    command = "test", "--def", test_net, "--net", final_path, "--imdb", f"{shapes_directory}:test"
    assert parse_mean_ap(run_command(*command)) > 0.6
    replace_in_file(test_net, "[2, 3, 4]", "[2, 3, 5]")
    assert "was trained with 32x32, 48x48, 64x64" in run_command(*command)[2]


@pytest.mark.parametrize("interrupted_iteration", [3, 6, 8, 14, 19])
def test_alt_opt_resumes_interrupted_stage(
    run_alt_opt, finished_output, monkeypatch, interrupted_iteration
):
    iterations = []
    run_iteration = Solver.run_iteration

    def count_and_interrupt(solver):
        run_iteration(solver)
        if OUTPUT.exists():  # The dry run precedes the output directory.
            iterations.append(solver.iter)
            if len(iterations) == interrupted_iteration:
                signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(Solver, "run_iteration", count_and_interrupt)
    assert run_alt_opt()[0] == 130
    assert not (OUTPUT / FINAL_NAME).exists()

    monkeypatch.setattr(
        "caffe_lite.detection.workflows.alternating.AlternatingTrainer.check_stages", lambda _: None
    )
    assert run_alt_opt()[0] == 0
    assert len(iterations) == TOTAL_ITERATIONS
    assert (OUTPUT / FINAL_NAME).read_bytes() == (finished_output / FINAL_NAME).read_bytes()
    assert count_snapshots() == 4


def test_alt_opt_resumes_interrupted_proposal_generation(run_alt_opt, finished_output, monkeypatch):
    propose_examples = Proposer.propose_examples

    def interrupt_after_three_images(proposer, examples, **options):
        for index, proposals in enumerate(propose_examples(proposer, examples, **options)):
            if index == 3:
                raise KeyboardInterrupt
            yield proposals

    with monkeypatch.context() as patch:
        patch.setattr(Proposer, "propose_examples", interrupt_after_three_images)
        assert run_alt_opt()[0] == 130
    status, stdout, _ = run_alt_opt()
    assert status == 0
    assert "stage1_rpn is done already" in stdout
    assert f"Resuming after 3 of {IMAGE_COUNT} images" in stdout
    assert (OUTPUT / FINAL_NAME).read_bytes() == (finished_output / FINAL_NAME).read_bytes()
    assert not list(OUTPUT.glob("incomplete*"))


def test_alt_opt_repeats_nothing_of_finished_run(run_alt_opt, finished_run):
    expected_paths = sorted(OUTPUT.iterdir())
    status, stdout, _ = run_alt_opt()
    assert status == 0
    assert stdout.count("is done already") == 4
    assert sorted(OUTPUT.iterdir()) == expected_paths


def test_alt_opt_keeps_only_the_last_snapshot_of_each_stage(run_alt_opt):
    assert run_alt_opt("TRAIN.SNAPSHOT_ITERS", 2)[0] == 0
    assert count_snapshots() == 4


def test_alt_opt_extends_last_stage(run_alt_opt, finished_run):
    status, stdout, _ = run_alt_opt(iters="6,4,6,5")
    assert status == 0
    assert stdout.count("is done already") == 3
    assert "at iteration 4" in stdout
    assert (OUTPUT / f"{FINAL_NAME}.1").exists()


def test_alt_opt_does_not_need_weights_of_earlier_stages(run_alt_opt, finished_run):
    for path in OUTPUT.glob("*stage1*.caffemodel"):
        path.unlink()
    assert run_alt_opt()[1].count("is done already") == 4


def test_alt_opt_regenerates_proposals_of_retrained_rpn(run_alt_opt, finished_run):
    for path in OUTPUT.glob("*.caffemodel"):
        path.unlink()
    assert run_alt_opt("RNG_SEED", 5)[1].count("proposals per image") == 2


@pytest.mark.parametrize(
    ("overrides", "options", "difference"),
    [
        (("TRAIN.BATCH_SIZE", 32), {}, "TRAIN.BATCH_SIZE was 64 and is 32"),
        ((), {"split": "test"}, "the data's checksum"),
        ((), {"iters": "7,4,6,4"}, "the length of stage1_rpn was 6 and is 7"),
    ],
)
def test_alt_opt_rejects_stages_of_another_run(
    run_alt_opt, finished_run, overrides, options, difference
):
    expected_contents = {path: path.read_bytes() for path in OUTPUT.iterdir()}
    status, _, stderr = run_alt_opt(*overrides, **options)
    assert status == 1
    assert difference in stderr
    assert "--output" in stderr
    assert {path: path.read_bytes() for path in OUTPUT.iterdir()} == expected_contents


@pytest.mark.parametrize(
    ("file_name", "old", "new", "cause"),
    [
        (LAST_STAGE_NET, 'type: "ROIPooling"', 'type: "RoiPooling"', "unknown layer"),
        (LAST_STAGE_NET, "num_output: 16\n", "num_output: 12\n", "bbox_pred"),
        (LAST_STAGE_NET, "lr_mult: 0 decay", "lr_mult: 1 decay", "would change it"),
        (LAST_STAGE_NET, "'num_classes': 4", "'num_classes': 21", "num_classes"),
        (LAST_STAGE_NET, 'relu2"\n  type: "ReLU"', 'relu2"\n  type: "BatchNorm"', "global_stats"),
        ("stage2_rpn_train.pt", "num_output: 48", "num_output: 40", "conv3"),
        ("stage2_rpn_solver60k80k.pt", '"fixed"', '"fast"', "lr_policy"),
        ("stage2_rpn_solver60k80k.pt", "stage2_rpn_train", "stage2_fast_rcnn_train", "only rpn"),
        ("stage1_fast_rcnn_solver30k40k.pt", 'x: "fast_rcnn"', 'x: "rpn"', "snapshot_prefix"),
        ("rpn_test.pt", "[2, 3, 4]", "[2, 3, 5]", "anchors"),
        ("faster_rcnn_test.pt", "[2, 3, 4]", "[2, 3, 5]", "anchors"),
        ("faster_rcnn_test.pt", 'name: "fc7"', 'name: "fc8"', "no weights"),
    ],
)
def test_alt_opt_locates_error_in_any_stage_before_training(
    run_alt_opt, model, file_name, old, new, cause
):
    replace_in_file(model / file_name, old, new)
    status, _, stderr = run_alt_opt()
    assert status == 1
    assert cause in stderr
    assert f"{file_name}:" in stderr
    assert not OUTPUT.exists()


def test_alt_opt_output_ignores_exp_dir_of_weights_and_unrelated_files(
    run_command, model, small_directory, trained_weights
):
    output = Path("output/faster_rcnn_alt_opt/small_trainval")
    output.mkdir(parents=True)
    (output / "2024.caffemodel").touch()
    status, _, _ = run_command(
        *("alt-opt", "--net_name", model, "--imdb", f"{small_directory}:trainval"),
        *("--iters", "1,1,1,1", "--weights", trained_weights),
        *("--set", "TRAIN.SCALES", 128, "TEST.SCALES", 128),
    )
    assert status == 0
    assert (output / FINAL_NAME).exists()


def test_alt_opt_rejects_unknown_net_name(run_command):
    _, _, stderr = run_command("alt-opt", "--net_name", "VGG19")
    assert "there is no stage1_rpn_solver60k80k.pt" in stderr


@pytest.mark.parametrize("iters", ["10,10", "1,1,1,0"])
def test_alt_opt_rejects_invalid_stage_lengths(run_alt_opt, iters):
    with pytest.raises(SystemExit):
        run_alt_opt(iters=iters)


@requires_py_faster_rcnn
def test_alt_opt_completes_py_faster_rcnn_zf_stages(run_command, small_directory):
    status, stdout, _ = run_command(
        *("alt-opt", "--net_name", "ZF", "--imdb", f"{small_directory}:test"),
        *("--iters", "2,2,2,2", "--init", "msra"),
        *("--cfg", PY_FASTER_RCNN_ROOT / "experiments/cfgs/faster_rcnn_alt_opt.yml"),
        *("--set", "MODELS_DIR", PY_FASTER_RCNN_ROOT / "models/pascal_voc"),
        *("TRAIN.SCALES", 160, "TRAIN.BATCH_SIZE", 16),
    )
    assert status == 0
    assert str(PY_FASTER_RCNN_ROOT) in stdout
    assert Path("output/faster_rcnn_alt_opt/small_test/ZF_faster_rcnn_final.caffemodel").exists()
