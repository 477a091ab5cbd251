"""The import rules of `docs/architecture.md`."""

import ast
import subprocess
import sys
from importlib.util import resolve_name

import pytest

from tests.conftest import ROOT

HEAVY = {"ray", "torch", "tensorflow", "jax"}
LAYERS = {"ragged", "rollout", "inference", "models", "envs", "rllib", "cli"}
#: By folder, the layers and heavy libraries that it may import.
ALLOWED = {
    "rllib_ext/ragged": set(),
    "rllib_ext/rollout": {"ragged"},
    "rllib_ext/inference": {"ragged"},
    "models": {"ragged", "ray", "torch", "tensorflow"},
    "models/encoder": {"ragged"},
    "models/graph": {"ragged", "torch"},
    "envs": {"ragged", "ray", "jax", "torch"},
    "rllib_ext/rllib": LAYERS - {"cli"} | HEAVY,
}


def imported_by(path):
    package = ".".join(["rllib_ext", *path.relative_to(ROOT).parts[:-1]])
    package = package.replace("rllib_ext.rllib_ext", "rllib_ext")
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = ""
            if isinstance(node, ast.ImportFrom):
                module = resolve_name("." * node.level + (node.module or ""), package) + "."
            for alias in node.names:
                yield (module + alias.name).removeprefix("rllib_ext.").partition(".")[0]


@pytest.mark.parametrize("folder", ALLOWED)
def test_each_layer_imports_only_those_below(folder):
    forbidden = (LAYERS | HEAVY) - ALLOWED[folder] - set(folder.split("/"))
    paths = list((ROOT / folder).rglob("*.py"))
    assert paths
    assert not [(p.name, name) for p in paths for name in imported_by(p) if name in forbidden]


def test_the_package_and_its_help_load_nothing_heavy():
    code = "import sys; from rllib_ext.cli.main import parser; parser(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not (HEAVY | {"numpy"}) & set(loaded)
