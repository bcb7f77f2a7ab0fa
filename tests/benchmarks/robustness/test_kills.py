"""Training that is killed at random times."""


def test_killed_run_resumes_to_weights_of_uninterrupted_run(run_benchmark):
    result = run_benchmark("robustness", "kills", "--kills", 4)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "The weights are identical" in result.stdout
