"""A teacher and a curriculum, through the command line."""

import pytest

from tests.cli.commands import figures, run, write_files

GUIDED = """
imitate: {teacher: game:perfect, steps: 2048, fade: 512}
curriculum:
  - {env_config: {level: 1}, until: {episode_return_mean: 7}}
  - env_config: {level: 2}
"""


@pytest.mark.slow
def test_phases_are_shown_and_resumed_and_the_teachers_returns_stop_nothing(tmp_path):
    file = write_files(tmp_path) / "mine.yaml"
    file.write_text(file.read_text() + GUIDED)
    train = ["train", file, "--out", "run", "--set", "stop.episode_return_mean=7"]
    first = run(tmp_path, *train)
    assert "imitating, stage 1 of 2  teacher plays 100%  agreement" in first
    assert "iteration 2 " in first
    second = run(tmp_path, *train, "stop.training_iteration=50", "--resume")
    assert "teacher plays 100%" not in second and "stage 2 of 2" in second
    assert "iteration 50" not in second
    report = (tmp_path / "run" / "report.html").read_text()
    assert "Agreement with the teacher" in report and "imitating, stage 1 of 2" in report
    assert figures(tmp_path, "run")["episode_return_mean"] > 6.5
