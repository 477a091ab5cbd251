"""Runs `rllib-ext` as a user does: as its own process, in a folder with the user's files."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import psutil

from rllib_ext.rllib.checkpoints import newest_by_trial

COMMAND = [sys.executable, "-m", "rllib_ext"]
IN_TURN = """
import sys
from rllib_ext.cli.main import main

for command in sys.argv[1:]:
    assert main(command.split()) == 0, command
    assert not {"tensorflow", "jax"} & set(sys.modules), command
"""
GAME = """
import os
from rllib_ext.envs.tasks import KeyHolder

class Game(KeyHolder):
    def __init__(self, config=None):
        self.config, self.steps = config or {}, 0

    def step(self, action):
        self.steps += 1
        if self.config.get("shipped"):
            assert "runtime_resources" in __file__, __file__
        observation, *rest = super().step(action)
        if self.steps == self.config.get("breaks_at"):
            observation[0]["colour"] = 7
        return observation, *rest

def perfect(players):
    return next(player["colour"] for player in players if 3 in player["items"])
"""
EXPERIMENT = """
env: game:Game
baseline: game:perfect
stop: {training_iteration: 2}
config:
  num_env_runners: 0
  num_envs_per_env_runner: 8
  train_batch_size: 256
  minibatch_size: 128
  num_epochs: 2
  lr: 3e-3
  gamma: 0
  seed: 0
  model_config: {fcnet_hiddens: [16]}
"""


def write_files(folder):
    (folder / "game.py").write_text(GAME)
    (folder / "mine.yaml").write_text(EXPERIMENT)
    return folder


@contextmanager
def started(folder, *arguments, command=COMMAND, **variables):
    """The process, which ends with all its descendants when the block does."""
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("RAY_ADD", "RLLIB_"))}
    process = psutil.Popen(
        [*command, *map(str, arguments)],
        cwd=folder,
        env=environment | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        kill(process)
        process.stdout.close()


def kill(process):
    with suppress(psutil.NoSuchProcess):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                member.kill()


def run(folder, *arguments, status=0, **more):
    with started(folder, *arguments, **more) as process:
        output = process.communicate(timeout=280)[0]
    assert process.returncode == status, output
    assert "Traceback" not in output, output
    return output


def run_in_turn(folder, *commands, **more):
    """In one process, which imports the libraries once. None may load TensorFlow or JAX."""
    return run(folder, *commands, command=[sys.executable, "-c", IN_TURN], **more)


def figures(folder, *arguments):
    return json.loads(run(folder, "evaluate", *arguments, "--json").splitlines()[-1])


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.1)
    return found


def iterations(out):
    """By trial, those that its newest checkpoint has behind it."""
    return {
        trial: [record["iteration"] for record in manifest["history"]]
        for trial, (_, manifest) in newest_by_trial(out).items()
    }
