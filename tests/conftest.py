import gc
import os
import secrets
import sys
from pathlib import Path

import pytest

os.environ["OMP_NUM_THREADS"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["RLLIB_TEST_NO_JAX_IMPORT"] = "1"  # It would cost each worker seconds.
os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
# Or parallel test processes would race to write one into the home folder.
os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
ROOT = Path(__file__).resolve().parent.parent
# For Ray's workers, which unpickle the tests' environments by name.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
NO_TF = "RLLIB_TEST_NO_TF_IMPORT"


def pytest_collection(session):
    gc.disable()  # Importing the libraries makes a million objects, and no garbage.


def pytest_collection_finish(session):
    gc.freeze()  # Or each full collection would walk them.
    gc.enable()


@pytest.fixture(scope="session", autouse=True)
def no_stock_ray():
    """Stock Ray contacts metadata addresses, so no test may start it by accident."""
    from ray._private import node

    def refuse(*args, **kwargs):
        raise AssertionError("Start Ray through the `local_ray` fixture.")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(node.Node, "start_api_server", refuse)
        yield


@pytest.fixture(scope="session", autouse=True)
def no_cache_at_home(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def local_ray(no_stock_ray):
    """Only the workers of a TensorFlow algorithm load TensorFlow, which takes seconds."""
    import ray
    from ray.rllib.env.env_runner_group import EnvRunnerGroup

    from rllib_ext.local_ray import start_lean_ray
    from rllib_ext.rllib.connector_frames import read_frames_without_source

    read_frames_without_source()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(NO_TF, "1")
        start_lean_ray(
            num_cpus=8, log_to_driver=True, logging_level="ERROR", object_store_memory=500_000_000
        )
    plain = EnvRunnerGroup._make_worker

    def make_worker(group, **arguments):
        if group._remote_config.framework_str != "torch":
            python = f"env -u {NO_TF} {sys.executable}"
            group._remote_args["runtime_env"] = {"py_executable": python}
        return plain(group, **arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(EnvRunnerGroup, "_make_worker", make_worker)
        yield
    ray.shutdown()


@pytest.fixture
def build(local_ray, tmp_path, monkeypatch):
    """Builds algorithms from configs or checkpoints, and stops them after the test."""
    from ray.rllib.algorithms.algorithm import Algorithm

    monkeypatch.setattr("ray.tune.trainable.trainable.DEFAULT_STORAGE_PATH", str(tmp_path / "ray"))
    built = []

    def build(source):
        is_path = isinstance(source, str | Path)
        built.append(Algorithm.from_checkpoint(str(source)) if is_path else source.build_algo())
        return built[-1]

    yield build
    for algo in built:
        algo.stop()
