"""Rank detection and error reports. integration/test_parallel_runs.py uses real MPI processes."""

import sys

import pytest

from caffe_lite import ranks
from caffe_lite.errors import CaffeError


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, 1),
        ({"PMI_SIZE": "3"}, 3),
        ({"OMPI_COMM_WORLD_SIZE": "4"}, 4),
        ({"SLURM_STEP_NUM_TASKS": "8"}, 1),
        ({"SLURM_STEP_NUM_TASKS": "8", "PMIX_RANK": "0"}, 8),
    ],
)
def test_get_launched_rank_count_reads_launcher_variables(monkeypatch, environment, expected):
    monkeypatch.setattr(ranks.os, "environ", environment)
    assert ranks.get_launched_rank_count() == expected


def test_joined_rejects_several_ranks_without_mpi4py(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    with pytest.raises(CaffeError, match=r"4 ranks need MPI .* mpi extra"), ranks.joined():
        pytest.fail("the block must not run")


def test_combine_failures_names_lowest_rank_of_each_message():
    values = [None, *(ranks._Failure(message, "host") for message in ("full", "full", "bad"))]
    assert str(ranks._combine_failures(values)) == "rank 1 on host: full\nrank 3 on host: bad"


def test_combine_failures_names_no_rank_when_all_fail_identically():
    assert str(ranks._combine_failures([ranks._Failure("bad", "host")] * 2)) == "bad"
