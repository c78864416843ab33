"""DDP, FSDP2 and DTensors, in two processes with gloo on the loopback interface."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import need


@pytest.mark.slow
def test_two_processes_agree_with_one(tmp_path):
    need("torch")
    program, logs = Path(__file__).with_name("two_torch_processes.py"), [tmp_path / name for name in "01"]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "OMP_NUM_THREADS": "1",
    }
    processes = []
    try:
        for log in logs:
            with log.open("w") as errors:
                command = [sys.executable, program, log.name, tmp_path / "store"]
                processes.append(subprocess.Popen(command, env=environment, stderr=errors))
        assert [each.wait(600) for each in processes] == [0, 0], "\n".join(log.read_text() for log in logs)
    finally:
        for each in processes:
            each.kill()
