"""Commands and solvers on two real MPI processes."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from caffe_lite.backends import get_cpu_ops
from caffe_lite.cli.launching import find_mpiexec
from caffe_lite.cli.main import main
from caffe_lite.proto.weights import read_weights

from support import rank_jobs
from support.detectors import (
    copy_tiny_model,
    create_tiny_trainer,
    format_voc_object,
    get_train_arguments,
    write_voc,
)
from support.nets import assert_close
from support.paths import REPOSITORY_ROOT, TINY_MODEL_DIRECTORY
from support.recipes import parse_mean_ap, write_recipe

SMALL_RUN = ("--cpu", "--set", "TRAIN.SCALES", "[80, 96]", "TRAIN.SNAPSHOT_ITERS", 2)


@dataclass
class Launch:
    """One run of mpiexec over all jobs. Each job's output directory has the job's name."""

    directory: Path
    train_argv: tuple
    """A training command, for two ranks."""
    doubled_train_argv: tuple
    """The same with twice the iter_size. Its single-process output is in "single"."""
    detector_argv: tuple
    corrupted_image: Path
    process: subprocess.CompletedProcess = None

    def read_results(self, job_name):
        paths = [self.directory / f"{job_name}.{rank}.json" for rank in (0, 1)]
        assert all(path.exists() for path in paths), self.process.stdout + self.process.stderr
        return [json.loads(path.read_text()) for path in paths]

    def read_command_result(self, job_name):
        """Return rank 0's status and output. Rank 1 must have that status and print nothing."""
        main_result, second_result = self.read_results(job_name)
        assert second_result == [main_result[0], "", ""]
        return main_result

    def get_snapshot(self, job_name, iteration):
        return self.directory / job_name / f"tiny_faster_rcnn_iter_{iteration}.caffemodel"


def copy_small_dataset(source, destination):
    """Copy the dataset with tiny splits. "odd" exceeds one round of sharding, and is uneven."""
    shutil.copytree(source, destination, copy_function=os.link)
    image_ids = (source / "ImageSets/Main/test.txt").read_text().split()
    splits = {"odd": image_ids[:19], "trainval": image_ids[:5], "test": image_ids[5:8]}
    for name, split_ids in splits.items():
        path = destination / f"ImageSets/Main/{name}.txt"
        path.unlink(missing_ok=True)  # Writing to the hard link would change the source.
        path.write_text("\n".join(split_ids))
    return destination


def write_dataset_to_corrupt(directory):
    """Return a dataset, and the image that rank 1 reads in its second iteration."""
    objects = dict.fromkeys("abcdef", format_voc_object("x", (5, 5, 40, 40)))
    dataset = write_voc(directory / "data", objects)
    trainer = create_tiny_trainer(
        dataset, directory / "unused", "TRAIN.USE_FLIPPED", "False", device=get_cpu_ops()
    )
    return dataset, trainer.data_loader.get_sample(3).example.image_path


def run_jobs(directory, commands, failures):
    jobs = dict.fromkeys(["small_net", "failure_between_steps", "different_images"])
    for name, argv in commands.items():
        jobs[name] = {"argv": [*map(str, argv), "--output", name], "failure": failures.get(name)}
    python_path = os.pathsep.join([str(REPOSITORY_ROOT), str(REPOSITORY_ROOT / "tests")])
    return subprocess.run(
        [find_mpiexec(), "-n", "2", sys.executable, "-m", "support.rank_jobs", json.dumps(jobs)],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": python_path},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=300,
    )


@pytest.fixture(scope="module")
def thread_count():
    """Give this process one rank's number of threads, so that it rounds as the ranks do."""
    pool = get_cpu_ops().thread_pool
    count = pool.thread_count if "OMP_NUM_THREADS" in os.environ else max(pool.thread_count // 2, 1)
    with mock.patch.object(pool, "thread_count", count):
        yield count


@pytest.fixture(scope="module")
def launch(tmp_path_factory, shapes_directory, trained_weights, thread_count):
    """Run every job on two ranks. The last job kills a rank, which ends the launch."""
    pytest.importorskip("mpi4py")
    if not find_mpiexec():
        pytest.skip("install the mpi extra")
    directory = tmp_path_factory.mktemp("ranks")
    data = copy_small_dataset(shapes_directory, directory / "small")
    doubled_model = copy_tiny_model(directory, solver=[("iter_size: 1", "iter_size: 2")])
    corrupted_data, corrupted_image = write_dataset_to_corrupt(directory)
    options = ("--weights", trained_weights, "--val", f"{data}:test", "--iters", 4, *SMALL_RUN)
    train = ("train", *get_train_arguments(data), *options)
    doubled_train = ("train", *get_train_arguments(data, doubled_model), *options)
    detector = ("--def", TINY_MODEL_DIRECTORY / "test.prototxt", "--net", trained_weights)
    # With larger batches, the shards would be batched, and therefore rounded, differently.
    detector += ("--imdb", f"{data}:odd", "--cpu", "--batch-size", 1)
    launch = Launch(directory, train, doubled_train, detector, corrupted_image)
    assert main([*map(str, doubled_train), "--output", str(directory / "single")]) == 0

    resume = (*train, "--resume", launch.get_snapshot("single", 2))
    unflipped = (*SMALL_RUN, "--set", "TRAIN.USE_FLIPPED", "False")
    stages = ("--net_name", write_recipe(directory / "stages", "alt_opt"), "--iters", "1,1,1,1")
    commands = {
        "train": train,
        "resumed": resume,
        "terminated": train,
        "out_of_memory": resume,
        "corrupted": ("train", *get_train_arguments(corrupted_data), *unflipped, "--iters", 3),
        "unknown_key": (*train, "--set", "TRAIN.NO_SUCH", 1),
        "test": ("test", *detector),
        "rpn-generate": ("rpn-generate", *detector),
        "alt-opt": ("alt-opt", *stages, "--imdb", f"{data}:trainval", *SMALL_RUN),
        "finetune": ("finetune", data, "--backbone", "tiny", "--minutes", 0.001, *SMALL_RUN),
        "killed": train,
    }
    failures = {
        "corrupted": {"iteration": 0, "truncated_file": str(corrupted_image)},
        "terminated": {"iteration": 0, "signal": signal.SIGTERM},
        "out_of_memory": {"iteration": 2, "out_of_memory": True},
        "killed": {"iteration": 3, "signal": signal.SIGKILL},
    }
    launch.process = run_jobs(directory, commands, failures)
    return launch


def assert_final_weights_match_single_process(launch, job_name):
    actual = read_weights(launch.get_snapshot(job_name, 4))
    expected = read_weights(launch.get_snapshot("single", 4))
    for actual_layer, expected_layer in zip(actual.layers, expected.layers, strict=True):
        for actual_blob, expected_blob in zip(actual_layer.blobs, expected_layer.blobs):
            assert_close(actual_blob, expected_blob, 1e-5)


def assert_same_archive(actual_directory, expected_directory):
    actual = np.load(next(actual_directory.glob("*.npz")))
    expected = np.load(next(expected_directory.glob("*.npz")))
    for key in expected:
        np.testing.assert_array_equal(actual[key], expected[key])


def read_metrics(directory):
    return [json.loads(line) for line in (directory / "metrics.jsonl").read_text().splitlines()]


def test_train_logs_effective_batch_size_and_threads_of_one_rank(launch, thread_count):
    status, stdout, stderr = launch.read_command_result("train")
    assert (status, stderr) == (0, "")
    assert re.search(r"Effective batch size: 2 \(1 .* x iter_size 1 x 2 ranks\)", stdout)
    assert f"Using the CPU ({thread_count} thread" in stdout


def test_train_on_two_ranks_equals_one_process_with_double_iter_size(launch):
    launch.read_command_result("train")
    parallel = launch.directory / "train"
    single = launch.directory / "single"
    assert sorted(os.listdir(parallel)) == sorted(os.listdir(single))
    assert_final_weights_match_single_process(launch, "train")
    for actual, expected in zip(read_metrics(parallel), read_metrics(single), strict=True):
        for key in ("iteration", "loss", "mAP"):
            assert actual.get(key, 0) == pytest.approx(expected.get(key, 0), 1e-4)


def test_train_resumes_single_process_snapshot_on_two_ranks(launch):
    _, stdout, _ = launch.read_command_result("resumed")
    assert "warning" not in stdout
    assert_final_weights_match_single_process(launch, "resumed")


def test_train_warns_when_resumed_with_fewer_passes_per_iteration(launch, run_command):
    snapshot = launch.get_snapshot("train", 2)
    _, stdout, _ = run_command(*launch.train_argv, "--resume", snapshot, "--output", "fewer")
    assert "iter_size x ranks was 2 and is 1" in stdout
    assert "done solving" in stdout


def test_solver_on_two_ranks_matches_batch_norm_sharing_clipping_and_plateau(
    launch, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    solver = rank_jobs.create_small_solver(4, seed=5)
    solver.step(20)
    expected = rank_jobs.summarize_solver(solver)
    actual, second_rank = launch.read_results("small_net")
    assert actual == second_rank
    assert actual["hook_count"] == 1
    assert_close(actual["weights"], expected["weights"], 1e-5)
    assert actual["step_count"] == expected["step_count"] > 0
    assert actual["loss"] == pytest.approx(expected["loss"], 1e-5)


def test_solver_stops_before_update_when_one_rank_has_nan_loss(launch):
    result, _ = launch.read_results("small_net")
    expected = {"iteration": 20, "pass_index": 82, "solver_iter": 20, "weights_unchanged": True}
    assert result["stop"] == expected


def test_sharded_test_command_gives_single_process_results(launch, run_command, tmp_path):
    expected = parse_mean_ap(run_command("test", *launch.detector_argv, "--output", "single"))
    assert parse_mean_ap(launch.read_command_result("test")) == expected > 0.5
    assert_same_archive(launch.directory / "test", tmp_path / "single")


def test_sharded_rpn_generate_gives_single_process_proposals(launch, run_command, tmp_path):
    status, _, _ = launch.read_command_result("rpn-generate")
    assert status == 0
    run_command("rpn-generate", *launch.detector_argv, "--output", "single")
    assert_same_archive(launch.directory / "rpn-generate", tmp_path / "single")


def test_signal_to_one_rank_stops_all_with_snapshot(launch):
    status, stdout, _ = launch.read_command_result("terminated")
    assert status == 128 + signal.SIGTERM
    assert "Stopped at iteration 1" in stdout
    assert launch.get_snapshot("terminated", 1).with_suffix(".solverstate").exists()


def test_unreadable_image_on_one_rank_is_reported_once_after_snapshot(launch):
    status, stdout, stderr = launch.read_command_result("corrupted")
    assert status == 1
    assert re.fullmatch(rf"error: rank 1 on \S+: {launch.corrupted_image}: .*\n", stderr)
    snapshot = launch.get_snapshot("corrupted", 1).relative_to(launch.directory)
    assert f"Wrote snapshot to: {snapshot}" in stdout


def test_error_of_all_ranks_is_reported_once_without_rank(launch):
    status, _, stderr = launch.read_command_result("unknown_key")
    assert status == 1
    assert "NO_SUCH" in stderr
    assert "rank" not in stderr
    assert stderr.count("error") == 1


def test_ranks_exit_together_when_one_fails_between_steps(launch):
    first_message, second_message = launch.read_results("failure_between_steps")
    assert first_message == second_message
    assert re.fullmatch(r"rank 1 on \S+: no more data", first_message)


def test_failed_update_on_one_rank_writes_no_snapshot(launch):
    status, stdout, stderr = launch.read_command_result("out_of_memory")
    assert status == 1
    assert re.match(r"error: rank 1 on .* out of memory", stderr)
    assert "Wrote snapshot" not in stdout


def test_map_sharded_rejects_ranks_with_different_images(launch):
    for message in launch.read_results("different_images"):
        assert "ranks 0 and 1 do not see the same" in message


def test_killed_rank_ends_job_which_then_resumes(launch, run_command):
    launch.read_results("finetune")  # The launch must have survived until the last job.
    assert launch.process.returncode != 0
    assert re.search("signal 9|Killed", launch.process.stdout + launch.process.stderr)
    output = launch.directory / "killed"
    status, stdout, _ = run_command(*launch.doubled_train_argv, "--resume", "--output", output)
    assert status == 0
    assert "at iteration 2" in stdout
    assert "warning" not in stdout
    assert_final_weights_match_single_process(launch, "killed")


@pytest.mark.parametrize(
    ("command", "final_message"), [("alt-opt", "Final model"), ("finetune", "Mean AP")]
)
def test_multi_stage_command_uses_both_ranks_and_writes_files_once(launch, command, final_message):
    status, stdout, stderr = launch.read_command_result(command)
    assert (status, stderr) == (0, "")
    assert final_message in stdout
    assert "x 2 ranks" in stdout
    assert not list((launch.directory / command).glob("*.1"))  # A rewrite would leave a backup.


def test_data_loader_uses_one_scale_for_all_passes_of_iteration(shapes_directory, tmp_path):
    model = copy_tiny_model(tmp_path, solver=[("iter_size: 1", "iter_size: 3")])
    trainer = create_tiny_trainer(
        shapes_directory, tmp_path, "TRAIN.SCALES", "[80, 96]", solver=model / "solver.prototxt"
    )
    scales = [trainer.data_loader.get_sample(index).short_side for index in range(60)]
    scales_by_iteration = np.reshape(scales, (20, 3))
    assert (scales_by_iteration == scales_by_iteration[:, :1]).all()
    assert set(scales) == {80, 96}
