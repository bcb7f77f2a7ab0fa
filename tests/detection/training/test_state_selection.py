"""The selection of the solver state that `--resume` reads from a directory."""

import json
import os

import pytest

from caffe_lite.detection.training.state_selection import has_later_state, select_state
from caffe_lite.errors import CaffeError
from caffe_lite.evaluation.metrics_log import format_metrics
from caffe_lite.proto.solver_states import SolverState, write_solver_state


def make_rows(iterations, loss=1.0):
    return [{"iteration": iteration, "loss": loss} for iteration in iterations]


def write_metrics(directory, rows):
    (directory / "metrics.jsonl").write_text(format_metrics(rows))


def write_run(directory, rows, name="net", infix="", first_index=0):
    """Write a state at each row from `first_index` on. Later states get older mtimes."""
    for index, row in list(enumerate(rows))[first_index:]:
        state = SolverState(row["iteration"], "", [], 0, 0)
        settings = {"TRAIN.SNAPSHOT_INFIX": infix} if infix else {}
        state.run = json.dumps({"metrics": rows[: index + 1], "settings": settings})
        path = directory / f"{name}_iter_{state.iter}.solverstate"
        write_solver_state(path, state)
        os.utime(path, (1000 - state.iter, 1000 - state.iter))
    write_metrics(directory, rows)


def select_stem(directory, prefix="", infix=""):
    return select_state(directory, prefix, infix)[0].stem


@pytest.mark.parametrize("row_count", [None, 0, 1, 3, 4])
def test_select_state_takes_highest_iteration_of_one_run(tmp_path, row_count):
    write_run(tmp_path, make_rows([4, 8, 12]))
    if row_count is None:
        (tmp_path / "metrics.jsonl").unlink()
    else:
        write_metrics(tmp_path, make_rows([4, 8, 12, 16])[:row_count])
    assert select_state(tmp_path, "", "") == (tmp_path / "net_iter_12.solverstate", [])


def test_select_state_takes_second_run_although_it_is_shorter(tmp_path):
    write_run(tmp_path, make_rows([4, 8, 12]))
    write_run(tmp_path, make_rows([4, 6], loss=2))
    expected = tmp_path / "net_iter_6.solverstate", [tmp_path / "net_iter_12.solverstate"]
    assert select_state(tmp_path, "", "") == expected


def test_select_state_follows_run_that_was_resumed_from_earlier_state(tmp_path):
    write_run(tmp_path, make_rows([4, 8, 12]))
    write_run(tmp_path, make_rows([4, 6]), first_index=1)
    assert select_stem(tmp_path) == "net_iter_6"
    assert has_later_state(tmp_path / "net_iter_4.solverstate")
    assert not has_later_state(tmp_path / "net_iter_6.solverstate")


def test_select_state_lists_runs_if_metrics_identify_none(tmp_path):
    write_run(tmp_path, make_rows([4, 8, 12]))
    write_run(tmp_path, make_rows([6], loss=2))
    write_metrics(tmp_path, [])
    with pytest.raises(CaffeError, match=r"several runs.*\n.*iter_12\S+\n.*iter_6\S+$"):
        select_stem(tmp_path)


def test_select_state_takes_run_with_requested_prefix_and_infix(tmp_path):
    write_run(tmp_path, make_rows([4, 8]), "zf")
    write_run(tmp_path, make_rows([5], loss=2), "vgg_a", infix="a")
    write_run(tmp_path, make_rows([9], loss=3), "vgg_b", infix="b")
    assert select_stem(tmp_path, "zf") == "zf_iter_8"
    assert select_stem(tmp_path, "vgg", "a") == "vgg_a_iter_5"
    with pytest.raises(CaffeError, match=r"several runs.*\n.*vgg_b_iter_9\S+\n.*vgg_a_iter_5\S+$"):
        select_stem(tmp_path, "vgg")


@pytest.mark.parametrize("content", [b"", b"\xff\xff", b"\x08\x01"])
def test_select_state_rejects_damaged_state_only_if_it_is_later(tmp_path, content):
    write_run(tmp_path, make_rows([4, 8]))
    (tmp_path / "net_iter_4.solverstate").write_bytes(content)
    (tmp_path / "._net_iter_99.solverstate").write_bytes(content)
    assert select_stem(tmp_path) == "net_iter_8"
    (tmp_path / "net_iter_12.solverstate").write_bytes(content)
    with pytest.raises(CaffeError, match=r"iter_12.solverstate has a higher .*--resume .*iter_8"):
        select_stem(tmp_path)
