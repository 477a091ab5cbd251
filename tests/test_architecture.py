"""The import rules of `docs/architecture.md`."""

import ast
import re
import subprocess
import sys
from graphlib import TopologicalSorter
from importlib.util import find_spec, resolve_name

import pytest

from tests.conftest import ROOT

HEAVY = {"ray", "torch", "tensorflow", "tf_keras", "jax"}
LAYERS = {
    "ragged",
    "actions",
    "rollout",
    "recording",
    "inference",
    "models",
    "envs",
    "rllib",
    "experiments",
    "cli",
}
BASE = {"ragged", "actions"}
#: By folder, the layers and heavy libraries that it may import.
ALLOWED = {
    "rllib_ext/ragged": set(),
    "rllib_ext/actions": {"ragged"},
    "rllib_ext/rollout": BASE,
    "rllib_ext/recording": BASE | {"rollout"},
    "rllib_ext/inference": BASE,
    "models": BASE | HEAVY - {"jax"},
    "models/encoder": BASE,
    "models/backends": BASE | {"torch", "tensorflow"},
    "envs": BASE | {"ray", "jax", "torch"},
    "rllib_ext/rllib": LAYERS - {"experiments", "cli"} | HEAVY,
    "rllib_ext/experiments": LAYERS - {"cli"} | HEAVY,
}
#: Without `configure`, a worker learns of rllib_ext only by making such a model.
EXCEPTION = ("rllib_ext.models.stock_sampler", "rllib_ext.rllib.old_stack.stock_sampler")


def name_of(path):
    parts = path.relative_to(ROOT).with_suffix("").parts
    return ".".join(parts if parts[0] == "rllib_ext" else ("rllib_ext", *parts))


def imported_by(path):
    """In statements, also within functions, and by a string given to `import_module`."""
    package, pending = name_of(path).rpartition(".")[0], [ast.parse(path.read_text())]
    for node in pending:
        if not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
            pending += ast.iter_child_nodes(node)
        names = []
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names = [resolve_name("." * node.level + (node.module or ""), package)]
            names += [f"{names[0]}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            names = re.findall(r"^f?'([\w.]+)", ast.unparse(node.args[0]))
        if (name_of(path), *names[:1]) != EXCEPTION:
            yield from names


@pytest.mark.parametrize("folder", ALLOWED)
def test_each_layer_imports_only_those_below(folder):
    forbidden = (LAYERS | HEAVY) - ALLOWED[folder] - set(folder.split("/"))
    imports = [(p.name, name) for p in (ROOT / folder).rglob("*.py") for name in imported_by(p)]
    assert imports
    layer = re.compile(r"(?:rllib_ext\.)?(\w+)")
    assert not [pair for pair in imports if layer.match(pair[1])[1] in forbidden]


def test_no_modules_import_each_other_in_a_circle():
    paths = [p for top in ("rllib_ext", "models", "envs") for p in (ROOT / top).rglob("*.py")]
    graph = {name_of(path).removesuffix(".__init__"): set(imported_by(path)) for path in paths}
    # A package is always begun before its modules.
    graph = {key: {n for n in names if not key.startswith(f"{n}.")} for key, names in graph.items()}
    assert len(list(TopologicalSorter(graph).static_order())) > len(paths)


def test_importing_patches_nothing():
    code = """if True:
        import pkgutil, rllib_ext.models, rllib_ext.rllib
        from ray.rllib.algorithms.algorithm import Algorithm
        from ray.rllib.evaluation import rollout_worker
        from ray.tune import tune
        before = [dict(vars(owner)) for owner in (Algorithm, rollout_worker, tune)]
        for package in (rllib_ext.models, rllib_ext.rllib):
            for module in pkgutil.walk_packages(package.__path__, package.__name__ + "."):
                __import__(module.name)
        assert before == [dict(vars(owner)) for owner in (Algorithm, rollout_worker, tune)]
    """
    subprocess.run([sys.executable, "-c", code], check=True)


def test_only_the_packages_folders_are_in_it():
    assert find_spec("rllib_ext.models")
    assert not any(find_spec(f"rllib_ext.{name}") for name in ("tests", "benchmarks", "examples"))


def test_the_package_and_its_help_load_nothing_heavy():
    code = "import sys; from rllib_ext.cli.main import parser; parser(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not (HEAVY | {"numpy"}) & set(loaded)
