"""Conversions and the check in a JAX run of several processes."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_arrays_that_span_two_processes(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"
    logs = [tmp_path / f"{index}.log" for index in range(2)]
    workers = []
    for index, log in enumerate(logs):
        with log.open("w") as file:
            workers.append(
                subprocess.Popen(
                    [
                        sys.executable,
                        "-m",
                        "parity_tests.support.hosts_worker",
                        address,
                        str(index),
                    ],
                    cwd=Path(__file__).parents[3],
                    env=os.environ | {"JAX_PLATFORMS": "cpu"},
                    stdout=file,
                    stderr=subprocess.STDOUT,
                )
            )
    try:
        statuses = [worker.wait(300) for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert statuses == [0, 0], "\n".join(log.read_text()[-3000:] for log in logs)
