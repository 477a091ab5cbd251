"""Runs each page's examples, in order."""

import re

import pytest

from rllib_ext.experiments.building import first_config
from rllib_ext.experiments.experiment import from_data
from rllib_ext.experiments.yaml_files import parse
from tests.conftest import ROOT

PAGES = {path.name: path for path in sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])}


@pytest.mark.parametrize("name", PAGES)
def test_examples_run_and_links_lead_somewhere(name, build, tmp_path, monkeypatch):
    monkeypatch.setattr("rllib_ext.start_local_ray", lambda: None)  # `build` has started it.
    monkeypatch.chdir(tmp_path)
    text, names = PAGES[name].read_text(), {"__name__": "example"}
    for language, code in re.findall(r"```(\w*)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(code, names)
        elif language == "yaml" and "env" in (data := parse(code, name)):
            assert first_config(from_data(data)).env == data["env"]
    if "algo" in names:
        names["algo"].stop()
    for target in re.findall(r"\]\(([\w./-]+)[#)]", text):
        assert (PAGES[name].parent / target).exists(), target
