"""The API reference, the page of keys, and the JSON Schema of experiment files."""

import doctest
import json
import re
import runpy
import subprocess
import sys

import pytest
from jsonschema import Draft7Validator

import rllib_ext
from rllib_ext import models
from rllib_ext.experiments.experiment import KEYS
from rllib_ext.experiments.yaml_files import parse
from rllib_ext.models.options import ModelOptions
from tests.conftest import ROOT

SCHEMA = json.loads((ROOT / "docs" / "experiment.schema.json").read_text())
PARTS = ["EntityEncoder", "ActionHead", "TFEntityEncoder", "TFActionHead"]
PUBLIC = dict.fromkeys(rllib_ext.__all__, rllib_ext) | dict.fromkeys(PARTS, models)


def faults(data):
    return [error.message for error in Draft7Validator(SCHEMA).iter_errors(data)]


def build_site(folder, *arguments):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", folder / "site", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_the_site_builds_with_every_link_whole(tmp_path):
    built = build_site(tmp_path)
    assert built.returncode == 0, built.stderr
    page = (tmp_path / "site" / "api.html").read_text()
    assert all(f'id="{module.__name__}.{name}"' in page for name, module in PUBLIC.items())


def test_a_broken_link_fails_the_site(tmp_path):
    links = "[a](gone.md) [b](../examples/gone.py) [c](keys.md#gone)"
    # Before the other hooks, it adds those links to one page.
    (tmp_path / "breaks.py").write_text(
        "def on_page_markdown(markdown, page, **_):\n"
        f"    return {links!r} if page.file.name == 'api' else markdown\n"
    )
    hooks = json.dumps([str(tmp_path / "breaks.py"), str(ROOT / "docs/tools/hooks.py")])
    settings = f"INHERIT: {ROOT / 'mkdocs.yml'}\ndocs_dir: {ROOT / 'docs'}\nhooks: {hooks}\n"
    (tmp_path / "mkdocs.yml").write_text(settings)
    built = build_site(tmp_path, "--config-file", tmp_path / "mkdocs.yml")
    assert built.returncode == 1
    assert all(
        re.search(f"WARNING.*{own}", built.stderr) for own in ("gone.md", "gone.py", "#gone")
    )


def test_the_published_schema_and_keys_are_current():
    for path, text in runpy.run_path(str(ROOT / "docs/tools/generate.py"))["generated"]().items():
        assert path.read_text() == text, "Run python docs/tools/generate.py."


def test_the_schema_has_every_key_and_option():
    Draft7Validator.check_schema(SCHEMA)
    assert list(SCHEMA["properties"]) == KEYS
    options = SCHEMA["properties"]["options"]["properties"]
    assert options.keys() == ModelOptions.__annotations__.keys()


def test_the_experiments_of_the_repository_fit_the_schema():
    folders = ("tune_configs", "examples", "benchmarks")
    texts = [path.read_text() for own in folders for path in (ROOT / own).glob("*.yaml")]
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        texts += re.findall(r"```yaml\n(env: .*?)```", page.read_text(), re.DOTALL)
    assert len(texts) > 25
    for text in texts:
        assert not faults(parse(text, "the experiment")), text


@pytest.mark.parametrize(
    "mistake",
    [
        "stopp: {}",
        "run: A3C",
        "stop: {time_total: 5}",
        "stop: {time_total_s: soon}",
        "config: {gama: 0.9}",
        "options: {widht: 8}",
        "options: {width: 0}",
        "options: {width: {grid: [8]}}",
        "options: {critic: all}",
        "self_play: {every: 2}",
        "imitate: {steps: 5}",
        "imitate: {teacher: a:b, data: play}",
        "curriculum: [{untill: {}}]",
        "tune: {mode: most}",
        "checkpoints: {keep: 0}",
    ],
)
def test_the_schema_finds_a_mistake(mistake):
    assert faults(parse(f"env: RPG-v0\n{mistake}", "the experiment"))


@pytest.mark.parametrize("name", PUBLIC)
def test_each_public_name_has_an_example_that_runs(name, build, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    public = getattr(PUBLIC[name], name)
    if name.startswith("TF"):  # RLlib turns eager mode off if it is the first to import TensorFlow.
        sys.modules["tensorflow"].compat.v1.enable_eager_execution()
    names = dict(vars(sys.modules[public.__module__]))
    example = doctest.DocTestParser().get_doctest(public.__doc__, names, name, None, None)
    failed, tried = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS).run(example)
    assert tried and not failed
