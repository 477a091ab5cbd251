"""Rewrites the files of `docs/` that are made from the code: `python docs/tools/generate.py`."""

import json
from pathlib import Path

from rllib_ext.experiments.schema import experiment_schema, schema_text

DOCS = Path(__file__).resolve().parents[1]
INTRODUCTION = """\
<!-- docs/tools/generate.py writes this page from docstrings. Edit those, and run it. -->

# Options and keys

This page lists every key of an [experiment file](experiments.md). In Python, the options are
keywords of `default_config` and `configure`, and so are `imitate`, `init_from` and `curriculum`.
`configure` also takes `heuristics`. A field of the observation is named by its keys joined with
dots, such as `players.location`, and `""` is the whole observation.
"""
#: By section, the pages that show its use.
GUIDES = {
    "options": "[Spaces](spaces.md), [actions](actions.md), [models](models.md) and "
    "[teams](teams.md) show these in use.",
    "self_play": "[Self-play](agents.md#self-play) shows these in use.",
    "imitate": "[Imitation](imitation.md) shows these in use.",
    "curriculum": "These are the keys of each stage. [Curricula](curriculum.md) shows them in use.",
    "tune": "[Searches](experiments.md#searches) shows these in use.",
    "checkpoints": "[The run's folder](experiments.md#the-runs-folder) says what is saved.",
}


def table(properties: dict) -> str:
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    for name, own in properties.items():
        default = "`{}`".format(json.dumps(own["default"]).strip('"')) if "default" in own else ""
        rows.append(f"| `{name}` | {default} | {own['description']} |")
    return "\n".join(rows) + "\n"


def keys_page() -> str:
    top = experiment_schema()["properties"]
    parts = [INTRODUCTION, "## Top-level keys\n", table(top)]
    for name, guide in GUIDES.items():
        section = top[name].get("items", top[name])
        parts += [f"## `{name}`\n", f"{guide}\n", table(section["properties"])]
    return "\n".join(parts)


def generated() -> dict[Path, str]:
    return {DOCS / "experiment.schema.json": schema_text(), DOCS / "keys.md": keys_page()}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
