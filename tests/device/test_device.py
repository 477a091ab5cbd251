import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_gpu_paths_on_a_simulated_device():
    """In a process of their own, since the device would change torch for every later test."""
    cases = Path(__file__).with_name("cases.py")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--show-capture=no", str(cases)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
