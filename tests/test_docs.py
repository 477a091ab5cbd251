"""Runs each page's examples, in order. `mkdocs build` checks the links."""

import re

import pytest

from rllib_ext.experiments.building import first_config
from rllib_ext.experiments.experiment import from_data
from rllib_ext.experiments.yaml_files import parse
from tests.conftest import ROOT

EXAMPLE = re.compile(r"```(python\n|yaml\n(?=env: ))(.*?)```", re.DOTALL)
PAGES = {
    path.name: EXAMPLE.findall(path.read_text())
    for path in sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])
    if path.name != "tutorial.md"  # It has a test of its own.
}


@pytest.mark.parametrize("name", filter(PAGES.get, PAGES))
def test_examples_run(name, build, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "example"}
    for language, code in PAGES[name]:
        if language == "python\n":
            exec(code, names)
        else:
            data = parse(code, name)
            data.pop("init_from", None)  # It names the reader's own run.
            assert first_config(from_data(data)).env == data["env"]
    if "algo" in names:
        names["algo"].stop()
