"""The Ray that a run uses: its own on this machine, or an existing cluster."""

import math
import os
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ray

from rllib_ext.errors import SettingError
from rllib_ext.local_ray import start_lean_ray, usable_cores

Resources = Mapping[str, float]
#: Passed on to every process of the run.
_VARIABLES = (
    "RLLIB_TEST_NO_TF_IMPORT",
    "RLLIB_TEST_NO_JAX_IMPORT",
    "TF_CPP_MIN_LOG_LEVEL",
    "PYGAME_HIDE_SUPPORT_PROMPT",
)


def connect(
    address: str | None,
    needs: Sequence[Resources],
    folders: Sequence[str],
    scratch: Path,
    verbose: bool,
) -> None:
    """`needs` are one trial's bundles, and `folders` hold the user's own modules."""
    options: dict[str, Any] = {
        "log_to_driver": verbose,
        "logging_level": "INFO" if verbose else "CRITICAL",
    }
    if not address:
        os.environ["PYTHONPATH"] = os.pathsep.join(
            filter(None, [os.environ.get("PYTHONPATH"), *folders])
        )
        # Ray's CPUs are only counted. Sharing cores beats waiting for ever on a small machine.
        cpus = max(usable_cores(), math.ceil(sum(bundle.get("CPU", 0) for bundle in needs)))
        start_lean_ray(num_cpus=cpus, **options)
        return
    runtime_env: dict[str, Any] = {
        "env_vars": {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    }
    # A job has brought its files along already.
    if "RAY_JOB_CONFIG_JSON_ENV_VAR" not in os.environ and _gather_code(folders, scratch):
        runtime_env["working_dir"] = str(scratch)
    try:
        ray.init(address, runtime_env=runtime_env, **options)
    except (ConnectionError, ValueError) as error:
        raise SettingError(f"Cannot reach a Ray cluster at {address}: {error}") from error


def _gather_code(folders: Sequence[str], target: Path) -> bool:
    """Copy the folders' Python files, and the packages in them that are in use.

    Nothing else leaves.
    """
    used = {name.partition(".")[0] for name in sys.modules} - {"rllib_ext"}
    for folder in map(Path, reversed(folders)):
        for path in folder.iterdir():
            if path.suffix == ".py":
                shutil.copy(path, target)
            elif path.name in used and str(path) in getattr(
                sys.modules.get(path.name), "__path__", ()
            ):
                ignored = shutil.ignore_patterns(".*", "__pycache__")
                shutil.copytree(path, target / path.name, ignore=ignored, dirs_exist_ok=True)
    return any(target.iterdir())


def require_room(needs: Sequence[Resources]) -> None:
    """Tune would wait for ever for a trial that does not fit."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    free = [dict(node) for node in nodes]
    for bundle in sorted(
        needs, key=lambda bundle: (-len(bundle), -bundle.get("GPU", 0), -bundle.get("CPU", 0))
    ):
        fitting = [
            node
            for node in free
            if all(node.get(name, 0) >= amount - 1e-9 for name, amount in bundle.items())
        ]
        if not fitting:
            names = sorted({name for bundle in needs for name in bundle})
            wanted, there = (
                ", ".join(f"{sum(part.get(name, 0) for part in parts):g} {name}" for name in names)
                for parts in (needs, nodes)
            )
            raise SettingError(
                f"A trial needs {wanted}, but Ray has {there} on {len(nodes)} node(s), which "
                "leaves "
                f"no room for {dict(bundle)}. "
                "Lower num_env_runners, num_learners or the GPUs asked "
                "for, or pass --wait if the cluster scales up."
            )
        node = min(fitting, key=lambda node: node.get("GPU", 0))
        for name, amount in bundle.items():
            node[name] = node.get(name, 0) - amount
