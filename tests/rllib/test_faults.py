import os
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from rllib_ext import configure
from tests.support import STACKS, Counting, config_for, weights_of


class Fragile(Counting):
    """Fails once in the way that a file names, and removes the file."""

    def step(self, action):
        order = Path(self.config["order"])
        if self.array[0] == 2 and order.exists():
            fault = order.read_text()
            order.unlink()
            if fault == "hang":
                time.sleep(600)
            if fault == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise RuntimeError("The simulator crashed.")
        return super().step(action)


def worker_weights(worker):
    state = worker.module.get_state() if hasattr(worker, "module") else None
    return state or worker.get_policy().get_weights()


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.slow
def test_training_goes_on_with_current_weights_and_whole_steps(build, tmp_path, stack):
    order = tmp_path / "order"
    settings = {"sample_timeout_s": 3, "delay_between_env_runner_restarts_s": 0}
    config = config_for(stack, Fragile, env_config={"order": str(order)}, **settings)
    algo = build(configure(config.env_runners(num_env_runners=1)))
    algo.train()
    for fault in ("kill", "raise", "hang"):
        order.write_text(fault)
        deadline = time.monotonic() + 90
        while order.exists():
            algo.train()
        before = weights_of(algo)
        while np.array_equal(before, weights_of(algo)):
            assert time.monotonic() < deadline, fault
            result = algo.train()
        episodes = result["env_runners"]
        assert episodes["episode_return_min"] == episodes["episode_return_max"] == 4
        (remote,) = algo.env_runner_group.foreach_env_runner(worker_weights, local_env_runner=False)
        is_new = stack == "rlmodule"
        learned = algo.learner_group.get_weights() if is_new else algo.get_weights()
        for name, value in remote.items():
            np.testing.assert_array_equal(value, learned["default_policy"][name])


@pytest.mark.slow
def test_tensorflow_needs_no_step_on_a_remote_worker(build):
    algo = build(configure(config_for("tf2", Counting, num_env_runners=1, eager_tracing=True)))
    assert algo.train()["env_runners"]["episode_return_mean"] == 4
