"""torch's threads beside other programs."""

import os
import subprocess
import sys

import pytest

from rllib_ext.local_ray import usable_cores

#: Prints the processor's seconds that go to spinning after one operation, and then the threads.
SPINNING = """
import time, torch
from rllib_ext.rllib.torch_threads import share_cores

def spun():
    torch.ones(1 << 20).add_(1)
    before = time.process_time()
    time.sleep(0.02)
    return time.process_time() - before

torch.set_num_threads(2)
plain = sorted(spun() for _ in range(9))[4]
share_cores()
print(plain, sorted(spun() for _ in range(9))[4], torch.get_num_threads())
"""


@pytest.mark.skipif(sys.platform != "linux" or usable_cores() < 2, reason="for GNU OpenMP's teams")
def test_they_stop_spinning_and_keep_their_number():
    variables = {key: own for key, own in os.environ.items() if "OMP_" not in key}
    output = subprocess.check_output([sys.executable, "-c", SPINNING], env=variables, timeout=120)
    plain, guarded, threads = map(float, output.split())
    assert guarded < plain / 2 and threads == 2
