"""Follows `docs/tutorial.md` in an empty folder, as a reader does."""

import re
import shlex
import sys

from tests.cli.commands import COMMAND, run
from tests.conftest import ROOT

TEXT = (ROOT / "docs" / "tutorial.md").read_text()
PROGRAMS = {"rllib-ext": COMMAND, "python": [sys.executable]}


def follow(folder):
    """Saves each file and runs each command, in order. Gives what each command printed."""
    printed = {}
    blocks = re.findall(r"(?:Save\sthis\sas\s`(\S+)`:\n\n)?```(\w+)\n(.*?)```", TEXT, re.DOTALL)
    for name, language, code in blocks:
        if language == "sh":
            for line in code.splitlines():
                program, *arguments = shlex.split(line)
                printed[line] = run(folder, *arguments, command=PROGRAMS[program])
        elif language != "text":
            (folder / name).write_text(code)
    return printed


def test_it_runs_as_written_and_what_it_says_comes_true(tmp_path):
    printed = follow(tmp_path)

    checked = printed["rllib-ext check courier.yaml"]
    assert "every observation fit its space" in checked
    fields = re.compile(r"^ *obs\S*", re.MULTILINE)
    assert fields.findall(checked) == fields.findall(TEXT.partition("```text")[2].split("```")[0])

    first, rule, taught = (
        float(re.search(r"episode_return_mean (\S+)", printed[f"rllib-ext evaluate {source}"])[1])
        for source in ("runs/first", "taught.yaml --heuristic", "runs/taught")
    )
    assert min(first, taught) > rule

    report = (tmp_path / "runs" / "first" / "report.html").read_text()
    assert all(words in report for words in ("random play", "Entropy", "on_time"))
    assert "heuristic" in (tmp_path / "runs" / "taught" / "report.html").read_text()
    assert float(re.search(r"earned (\d+) euros", printed["python play.py"])[1]) > 0.7 * rule
