import os
import secrets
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
    import ray

    import rllib_ext

    rllib_ext.start_local_ray(num_cpus=8, logging_level="ERROR", object_store_memory=500_000_000)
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
