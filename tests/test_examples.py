"""Runs each file of `examples/` as it is, and checks that it learns."""

import json
import re
import runpy
import shlex

import pytest

from tests.cli.commands import run
from tests.conftest import ROOT

EXAMPLES = ROOT / "examples"
#: By script, the `score` that it must beat.
SCORES = {
    "action_for_each_unit.py": 0.8,
    "curriculum.py": 0.8,
    "deployment.py": 7,
    "imitation.py": 300,
    "own_module.py": 7,
    "own_tf_model.py": 7,
    "own_torch_model.py": 7,
    "scripted_opponent.py": 0.7,
    "team_critic.py": 0.85,
    "tune_search.py": 7,
}


def test_every_example_is_tested_and_listed_in_the_manual():
    names = {path.name for path in EXAMPLES.glob("*.*")}
    assert names == {*SCORES, "nim.py", "self_play.yaml"}
    page = (ROOT / "docs" / "examples.md").read_text()
    assert all(f"(../examples/{name})" in page for name in names)


@pytest.mark.parametrize("name", SCORES)
def test_each_script_learns(name, build, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(EXAMPLES)
    assert runpy.run_path(str(EXAMPLES / name), run_name="__main__")["score"] > SCORES[name]


def test_self_play_beats_the_script_that_it_never_met(tmp_path):
    (tmp_path / "examples").symlink_to(EXAMPLES)
    commands = re.findall(r"#   rllib-ext (.*)", (EXAMPLES / "self_play.yaml").read_text())
    train, tournament = map(shlex.split, commands)
    run(tmp_path, *train)
    figures = json.loads(run(tmp_path, *tournament, "--json").splitlines()[-1])
    assert figures["players"][0] == "runs/nim"
