"""A short soak. It has a process of its own, since it counts that process's memory and threads."""

import subprocess
import sys
from pathlib import Path

SOAK = Path(__file__).parents[1] / "soak" / "soak.py"


def test_a_pipeline_survives_faults_with_flat_memory():
    command = [sys.executable, SOAK, "--steps", "700"]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "Survived 700 steps" in finished.stdout
