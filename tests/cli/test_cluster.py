"""A real cluster of several nodes, all on loopback."""

import json
import socket
import sys
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from rllib_ext.rllib.checkpoints import newest_by_trial
from tests.cli.commands import COMMAND, iterations, kill, run, started, write_files

RAY = [str(Path(sys.executable).with_name("ray"))]
NODE = [sys.executable, str(Path(__file__).with_name("node.py"))]
TRAIN = ["train", "mine.yaml", "--set", "env_config.shipped=true"]
pytestmark = pytest.mark.xdist_group("cluster")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class Cluster(ExitStack):
    def __init__(self, home):
        super().__init__()
        # With this file in its home, Ray's dashboard asks no metadata address where it runs.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        self.home, self.port, self.dashboard = home, free_port(), free_port()
        self.address = f"127.0.0.1:{self.port}"
        self.variables = {
            "HOME": str(home),
            # Or Ray would leave this cluster's address where every later `ray.init()` looks.
            "RAY_TMPDIR": self.enter_context(TemporaryDirectory(ignore_cleanup_errors=True)),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "no_proxy": "127.0.0.1",
            "PYTHONUNBUFFERED": "1",
            "RAY_health_check_period_ms": "1000",
        }

    def add_head(self):
        options = f"""start --head --block --num-cpus=2 --node-ip-address=127.0.0.1
            --port={self.port} --dashboard-port={self.dashboard} --object-store-memory=200000000
            --ray-client-server-port={free_port()} --dashboard-agent-listen-port=0
            --min-worker-port=0 --max-worker-port=0"""
        return self._start(RAY, *options.split())

    def add_node(self, cpus, **resources):
        return self._start(NODE, self.address, cpus, json.dumps(resources))

    def _start(self, command, *arguments):
        node = self.enter_context(started(self.home, *arguments, command=command, **self.variables))
        said = ""
        while "will now block" not in said:
            line = node.stdout.readline()
            assert line, said
            said += line
        return node

    def train(self, folder, *changes):
        arguments = [*TRAIN, *changes, "--out", "run", "--address", self.address]
        return run(folder, *arguments, **self.variables)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("home")) as cluster:
        cluster.add_head()
        cluster.add_node(2)
        yield cluster


@pytest.fixture
def folder(tmp_path):
    return write_files(tmp_path)


def test_two_learners_and_a_worker_get_the_users_files(cluster, folder):
    cluster.train(folder, "num_env_runners=1", "num_learners=2")
    assert iterations(folder / "run") == {0: [1, 2]}


@pytest.mark.slow
def test_a_job_runs_trials_under_asha(cluster, folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("storage") / "run"
    # Whichever of the first two is ahead, the third finds the good one's score at the first rung.
    search = ["lr={grid_search: [3e-3, 1e-7, 1e-8]}", "tune.max_concurrent_trials=2"]
    search += ["stop.training_iteration=40"]
    search += ["tune.scheduler={type: asha, grace_period: 15, reduction_factor: 2}"]
    job = ["job", "submit", f"--address=http://127.0.0.1:{cluster.dashboard}", "--working-dir=."]
    arguments = [*job, "--", *COMMAND, *TRAIN, *search, "--out", out]
    run(folder, *arguments, command=RAY, **cluster.variables)
    good, bad, late = (manifest for _, manifest in newest_by_trial(out).values())
    assert good["history"][-1]["iteration"] == 40 > late["history"][-1]["iteration"]
    assert good["score"] > bad["score"] + 1


@pytest.mark.slow
def test_pbt_gives_the_weak_trial_the_strong_ones_weights(cluster, folder):
    search = ["lr={grid_search: [3e-3, 1e-7]}", "stop.training_iteration=60"]
    scheduler = "{type: pbt, synch: true, perturbation_interval: 25, quantile_fraction: 0.5}"
    cluster.train(folder, *search, f"tune.scheduler={scheduler}")
    scores = [manifest["score"] for _, manifest in newest_by_trial(folder / "run").values()]
    assert len(scores) == 2
    assert min(scores) > 4


@pytest.mark.slow
def test_training_goes_on_when_a_node_is_removed(cluster, folder):
    node = cluster.add_node(0, far=1)
    far = ["num_env_runners=1", "num_cpus_per_env_runner=0", "checkpoints.every_s=0"]
    far += ["custom_resources_per_env_runner={far: 1}", "stop.training_iteration=60"]
    arguments = [*TRAIN, *far, "--out", "run", "--address", cluster.address]
    with started(folder, *arguments, **cluster.variables) as process:
        assert any(line.startswith("iteration") for line in process.stdout)
        kill(node)
        cluster.add_node(0, far=1)
        output = process.stdout.read()
        assert process.wait() == 0, output
    assert iterations(folder / "run")[0][-1] == 60
