"""The benchmarks' child processes."""

import time


def test_wait_until_terminates_process_at_deadline(start_python):
    process = start_python("import time; time.sleep(60)")
    assert process.wait_until(time.monotonic() + 0.1).startswith("timed out")
    assert not process.is_running
