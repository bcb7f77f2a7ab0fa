"""The GPU benchmark's handling of failed workers."""

from benchmarks.results import FAILED, Row, read_results


def test_benchmark_reports_failed_worker_as_row(run_benchmark, tmp_path):
    result = run_benchmark("gpu", "--dry-run", "--nets", "absent", "--output", "logs")
    assert result.returncode == 1
    assert read_results(tmp_path / "logs") == [
        Row("absent weights", FAILED, note="exit status 1; see prepare-absent.log")
    ]
