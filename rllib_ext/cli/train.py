"""`rllib-ext train`"""

import argparse
import dataclasses
import json
import os
import secrets
import shlex
import signal
import tempfile
import time
from pathlib import Path
from typing import Any

from rllib_ext.console import say
from rllib_ext.errors import InputError, SettingError
from rllib_ext.experiments.experiment import Experiment, as_json, load
from rllib_ext.experiments.run_folder import RUN_FILE
from rllib_ext.models.options import FORMAT_VERSION, require_format_version

from .loading import load_libraries


def run(arguments: argparse.Namespace) -> int:
    experiment, folders = load(arguments.experiment, arguments.set)
    if arguments.resume and not arguments.out:
        raise SettingError("--resume needs --out, the folder of the run.")
    if "://" in (arguments.out or ""):
        raise SettingError("--out must be a folder, which on a cluster every node mounts.")
    default = f"runs/{Path(arguments.experiment).stem}-{time.strftime('%Y%m%d-%H%M%S')}"
    out = Path(arguments.out or default).expanduser().resolve()
    facts = _facts_of_run(out, experiment, arguments.resume)

    load_libraries()
    from rllib_ext.experiments.session import Session

    session = Session(experiment, folders, out, facts)
    with tempfile.TemporaryDirectory() as scratch:
        address = arguments.address or os.environ.get("RAY_ADDRESS")
        stopped = session.run(address, Path(scratch), arguments.wait, arguments.verbose)
    if (out / "report.html").exists():
        say(f"Report: {out / 'report.html'}")
    if stopped:
        say(f"Stopped. Add --out {shlex.quote(str(out))} --resume to continue.")
        return 128 + signal.SIGINT
    say(f"Next: rllib-ext evaluate {shlex.quote(str(arguments.out or default))}")
    return 0


def _facts_of_run(out: Path, experiment: Experiment, resume: bool) -> dict[str, Any]:
    """What `run.json` is to hold."""
    described = json.loads(json.dumps(as_json(dataclasses.asdict(experiment))))
    if not (out / RUN_FILE).exists():
        if out.exists() and any(out.iterdir()):
            raise SettingError(f"{out} is not empty, and holds no run. Choose another --out.")
        seed = experiment.config.get("seed")
        return {
            "format_version": FORMAT_VERSION,
            "experiment": described,
            "search_seed": seed if isinstance(seed, int) else secrets.randbits(31),
            "resumes": 0,
        }
    if not resume:
        raise SettingError(
            f"{out} already holds a run. Add --resume to continue it, or choose another --out."
        )
    try:
        facts: dict[str, Any] = {"format_version": 1, **json.loads((out / RUN_FILE).read_bytes())}
        stored = dataclasses.asdict(Experiment(**facts["experiment"]))
        changed = [key for key, value in described.items() if value != stored[key]]
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(f"{out / RUN_FILE} is damaged: {error!r}") from None
    require_format_version(facts["format_version"])
    if changed := [key for key in changed if key not in ("stop", "checkpoints")]:
        raise SettingError(
            f"The run in {out} was started with another {' and '.join(changed)}. "
            "Only stop and checkpoints may change."
        )
    return facts | {"experiment": described, "resumes": facts["resumes"] + 1}
