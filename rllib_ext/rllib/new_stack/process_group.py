"""Keeps remote learners' sockets on loopback, where Ray's are.

torch's own rendezvous listens on every interface, so they meet through a file instead.
"""

import os
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import ray
from ray.rllib.core.learner import learner_group

from rllib_ext.local_ray import is_on_loopback


@contextmanager
def process_group_on_loopback() -> Iterator[None]:
    """For the learner groups that are built within."""
    plain = learner_group._get_backend_config

    def backend_config(learner_class: Any) -> Any:
        config = plain(learner_class)
        if not is_on_loopback():
            return config
        backend = type("LoopbackBackend", (config.backend_cls,), {"on_start": _start})
        return type("LoopbackConfig", (type(config),), {"backend_cls": backend})()

    with patch.object(learner_group, "_get_backend_config", backend_config):
        yield


def _start(self: Any, workers: Any, config: Any) -> None:
    session = ray._private.worker._global_node.get_session_dir_path()
    url = Path(session, f"process_group_{uuid.uuid4().hex}").as_uri()
    backend = "nccl" if workers.get_resources_per_worker().get("GPU") else "gloo"
    count = len(workers)
    ray.get(
        [
            workers.execute_single_async(rank, _join, backend, rank, count, url, config.timeout_s)
            for rank in range(count)
        ]
    )


def _join(*arguments: Any) -> None:
    from ray.train.torch.config import _setup_torch_process_group

    name = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    os.environ.update(GLOO_SOCKET_IFNAME=name, NCCL_SOCKET_IFNAME=name)
    _setup_torch_process_group(*arguments)
