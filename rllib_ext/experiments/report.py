"""A run's `report.html`."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from html import escape
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import yaml
from ray.rllib.core import DEFAULT_MODULE_ID

from rllib_ext.console import say
from rllib_ext.rllib.defaults import shown
from rllib_ext.rllib.heuristics import RANDOM, as_script
from rllib_ext.rllib.imitation.phases import IMITATING
from rllib_ext.rllib.playing import Lineup
from rllib_ext.rllib.trained import Trained

from .building import script
from .charts import line_chart
from .history import phase_of
from .pages import page, table
from .run_folder import write_whole
from .search import as_shown

Trials = Mapping[int, tuple[Path, dict[str, Any]]]

#: A baseline makes do with the episodes that end within these seconds.
_BASELINE_EPISODES, _BASELINE_SECONDS = 300, 3
#: With as many episodes as a point of the curve has, it takes only this share of the run's time.
_LEAST_EPISODES, _BASELINE_SHARE = 32, 0.05
_LEARNING = {
    "entropy": "Entropy",
    "explained_variance": "Explained variance",
    "kl": "KL divergence of an update",
}
_IMITATION = {
    "agreement": "Agreement with the teacher",
    "held_out_loss": "Loss on held-out episodes",
}
_INFO = {"mean": "over all steps", "final_mean": "at the end of an episode"}


def write(run: Path, trials: Trials, with_baselines: bool) -> None:
    best, manifest = max(trials.values(), key=lambda pair: pair[1]["score"])
    experiment = manifest["experiment"]
    with_baselines &= "env" not in manifest["values"]  # Each environment would need its own.
    try:
        baselines = _baselines(best, manifest) if with_baselines else {}
    except Exception as error:  # The environment may run only on the cluster's nodes.
        say(f"The report has no baselines, since playing them here raised {error!r}")
        baselines = {}
    title = f"{experiment['run']} on {experiment['env']}"
    parts = [f"<p>{escape(run.name)}</p>", _trial_table(trials)]
    parts += _advice(trials)
    phases = _phases(manifest["history"])
    marks = [own[0]["steps"] for own in phases.values()][1:]
    if phases:
        parts += ["<h2>The best trial's phases</h2>", _phase_table(phases)]
    curves = _curves(trials, lambda record: record["returns"])
    for policy, lines in sorted(curves.items()):
        heading = (
            f"Return of {policy}"
            if policy
            else "Return of the trained policies"
            if len(curves) > 1
            else "Episode return"
        )
        levels = {name: returns[policy] for name, returns in baselines.items() if policy in returns}
        parts += [f"<h2>{escape(heading)}</h2>", line_chart(lines, levels, marks)]
    if not curves:
        parts.append("<p>No episode has ended.</p>")
    for figures in (_imitation_figures, _learning_figures, _info_figures):
        for heading, lines in sorted(_curves(trials, figures).items()):
            parts += [f"<h2>{escape(heading)}</h2>", line_chart(lines, {}, marks)]
    parts += _failures(trials)
    if manifest["league"]:
        parts += ["<h2>Self-play</h2>", _league_table(manifest["league"])]
    parts += ["<h2>Where the time went</h2>", _time_table(manifest["history"])]
    settings = yaml.safe_dump(
        {key: value for key, value in experiment.items() if value},
        sort_keys=False,
        allow_unicode=True,
    )
    parts += ["<h2>The best trial's experiment</h2>", f"<pre>{escape(settings)}</pre>"]
    if defaults := manifest.get("defaults"):
        text = yaml.safe_dump(shown(defaults), sort_keys=False, default_flow_style=None)
        parts += ["<h2>The settings that were chosen for it</h2>", f"<pre>{escape(text)}</pre>"]
    write_whole(run / "report.html", page(title, parts))


def _curves(
    trials: Trials, figures: Callable[[Any], Mapping[str, float]]
) -> dict[str, dict[str, list[tuple[float, float]]]]:
    """By the names that `figures` gives for a record, each trial's line."""
    curves: dict[str, dict[str, list[tuple[float, float]]]] = defaultdict(lambda: defaultdict(list))
    for number, (_, own) in trials.items():
        for record in own["history"]:
            for name, value in figures(record).items():
                curves[name][f"trial {number}"].append((record["steps"], value))
    return curves


def _phases(history: Sequence[Mapping[str, Any]]) -> dict[str, list[Mapping[str, Any]]]:
    return {name: list(own) for name, own in groupby(history, phase_of) if name}


def _phase_table(phases: Mapping[str, Sequence[Mapping[str, Any]]]) -> str:
    rows = [
        [
            name,
            f"{own[-1]['steps']:,}",
            f"{own[-1]['seconds']:.0f}",
            f"{own[-1]['returns']['']:.2f}" if "" in own[-1]["returns"] else "",
        ]
        for name, own in phases.items()
    ]
    legend = "<p>In the charts, an upright line marks the start of each.</p>"
    return table(["Phase", "Until step", "Until second", "Last return"], rows) + legend


def _imitation_figures(record: Mapping[str, Any]) -> dict[str, float]:
    whole = record.get("imitation", {})
    return {
        heading + f" ({policy})" * bool(policy): own[name]
        for policy, own in whole.get("policies", {"": whole}).items()
        for name, heading in _IMITATION.items()
        if name in own and (name == "agreement" or whole["phase"] == IMITATING)
    }


def _learning_figures(record: Mapping[str, Any]) -> dict[str, float]:
    return {
        heading + f" of {policy}" * (policy != DEFAULT_MODULE_ID): own[name]
        for policy, own in record.get("learning", {}).items()
        for name, heading in _LEARNING.items()
        if name in own
    }


def _info_figures(record: Mapping[str, Any]) -> dict[str, float]:
    return {
        f"{name} in info, {_INFO[kind]}": value
        for name, own in record.get("info", {}).items()
        for kind, value in own.items()
    }


def _advice(trials: Trials) -> list[str]:
    items = [
        f"<li>{f'Trial {number}: ' * (len(trials) > 1)}{escape(text)}</li>"
        for number, (_, own) in trials.items()
        for text in own.get("advice", {}).values()
    ]
    return ["<h2>What may hold learning back</h2>", "<ul>", *items, "</ul>"] if items else []


def _failures(trials: Trials) -> list[str]:
    parts = []
    for number, (_, own) in trials.items():
        errors, restarts = (own["history"][-1].get(key, 0) for key in ("errors", "restarts"))
        trace = own.get("first_traceback")
        if errors or restarts or trace:
            parts.append(
                f"<p>In trial {number}, environments failed {errors:,} times, and workers were "
                f"restarted {restarts:,} times. The episodes under way were dropped.</p>"
            )
            parts += [f"<pre>{escape(trace)}</pre>"] if trace else []
    return ["<h2>Failures</h2>", *parts] if parts else []


def _baselines(checkpoint: Path, manifest: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    """By stand-in for the learners, the return of all learners, under "", and of each."""
    trained, heuristic = Trained(checkpoint), manifest["experiment"]["baseline"]
    share = _BASELINE_SHARE * manifest["history"][-1]["seconds"]

    def is_enough(episodes: int, seconds: float) -> bool:
        wanted = _LEAST_EPISODES if seconds >= share else _BASELINE_EPISODES
        return episodes >= wanted or seconds >= _BASELINE_SECONDS

    stand_ins = {"random play": RANDOM} | (
        {"heuristic": as_script(script(heuristic, "baseline"))} if heuristic else {}
    )
    found = {}
    for name, stand_in in stand_ins.items():
        lineup = Lineup(trained.config, trained, stand_in)
        if figures := lineup.play_briefly(is_enough):
            policies = figures.get("policies", {})
            own = {
                key: policies[key]["return_mean"] for key in lineup.learners() if key in policies
            }
            found[name] = {"": sum(own.values()) if own else figures["episode_return_mean"]} | own
    return found


def _trial_table(trials: Trials) -> str:
    searched = list(next(iter(trials.values()))[1]["values"])
    rows = []
    for number, (_, own) in trials.items():
        last = own["history"][-1]
        values = [as_shown(key, own["values"].get(key))[1] for key in searched]
        known = [record["returns"][""] for record in own["history"] if "" in record["returns"]]
        mean_return = f"{known[-1]:.2f}" if known else ""
        rows.append(
            [
                number,
                *values,
                mean_return,
                f"{last['steps']:,}",
                f"{last['seconds']:.0f}",
                f"{last['steps'] / last['seconds']:,.0f}",
            ]
        )
    return table(
        [
            "Trial",
            *(as_shown(key)[0] for key in searched),
            "Return",
            "Steps",
            "Seconds",
            "Steps a second",
        ],
        rows,
    )


def _league_table(standings: Mapping[str, Mapping[str, float]]) -> str:
    forms = {"elo": ".0f", "games": ",", "main_win_rate": ".0%", "main_loss_rate": ".0%"}
    rows = [
        [name, *(format(own[key], form) if key in own else "" for key, form in forms.items())]
        for name, own in sorted(standings.items(), key=lambda item: -item[1].get("elo", 0))
    ]
    return table(["Policy", "Elo", "Games against a learner", "It lost", "It won"], rows)


def _time_table(history: Sequence[Mapping[str, Any]]) -> str:
    stages = {
        stage: np.median([record["stages"].get(stage, 0) for record in history])
        for stage in history[-1]["stages"]
    }
    total = sum(stages.values()) or 1
    rows = (
        f"<tr><td>{stage}</td><td>{seconds * 1000:,.1f} ms</td><td>{seconds / total:.0%}</td>"
        '<td style="width:45%"><div class="bar" '
        f'style="width:{seconds / total:.1%}"></div></td></tr>'
        for stage, seconds in stages.items()
    )
    return f"<p>In the best trial's median training step.</p><table>{''.join(rows)}</table>"
