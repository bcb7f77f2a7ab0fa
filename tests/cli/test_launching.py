"""Starting ranks for several GPUs, and assigning a GPU to each rank."""

import importlib.util
import os
import sys
from types import SimpleNamespace

import pytest

from caffe_lite.cli import devices, launching
from caffe_lite.cli.main import main
from caffe_lite.errors import CaffeError

from support.detectors import get_train_arguments


@pytest.fixture
def without_mpi(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)


@pytest.fixture
def second_rank_of_three(monkeypatch):
    world = SimpleNamespace(rank=4, find_local_ranks=lambda resource: [3, 4, 5])
    monkeypatch.setattr(devices, "world", world)


def test_single_process_trains_without_mpi(run_command, shapes_directory, without_mpi):
    arguments = (*get_train_arguments(shapes_directory), "--iters", 0, "--output", "run")
    status, _, _ = run_command("train", *arguments)
    assert status == 0


def test_several_gpus_need_mpi(run_command, without_mpi):
    _, _, stderr = run_command("train", "--solver", "solver.prototxt", "--gpu", "0,1")
    assert "with its mpi extra" in stderr


def test_launched_ranks_write_nothing_without_mpi(
    run_command, shapes_directory, without_mpi, monkeypatch, tmp_path
):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    _, _, stderr = run_command("train", *get_train_arguments(shapes_directory), "--iters", 0)
    assert "4 ranks need MPI" in stderr
    assert not os.listdir(tmp_path)


def test_serial_command_rejects_several_ranks(run_command, monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    _, _, stderr = run_command("demo")
    assert "`demo` takes one process" in stderr


def test_serial_command_rejects_several_gpus(run_command):
    _, _, stderr = run_command("doctor", "--gpu", "0,1")
    assert "`doctor` takes one process and one GPU" in stderr


def test_several_gpus_replace_process_with_mpiexec(monkeypatch):
    monkeypatch.setattr(launching, "find_mpiexec", lambda: "mpiexec")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: True)
    monkeypatch.setattr(os, "execv", lambda path, argv: sys.exit(argv))
    arguments = ["--solver", "solver.prototxt", "--gpu", "2,0,3"]
    with pytest.raises(SystemExit) as exit_info:
        main(arguments, "train")
    expected = ["mpiexec", "-n", "3", sys.executable, "-m", "caffe_lite", "train", *arguments]
    assert exit_info.value.code == expected


@pytest.mark.parametrize(("gpu_ids", "expected"), [([2, 0, 3], 0), ([0], 1), ([4], 5)])
def test_rank_gpu_id_follows_position_on_host(second_rank_of_three, gpu_ids, expected):
    assert devices._get_rank_gpu_id(gpu_ids) == expected


def test_rank_gpu_id_rejects_fewer_gpus_than_local_ranks(second_rank_of_three):
    with pytest.raises(CaffeError, match="names 2 GPUs, but this host has 3 ranks"):
        devices._get_rank_gpu_id([0, 1])
