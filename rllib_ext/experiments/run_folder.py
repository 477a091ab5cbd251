"""The files of a run that are not Tune's."""

import json
import shutil
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from rllib_ext.errors import InputError
from rllib_ext.rllib.checkpoints import MANIFEST, checkpoints_by_trial

RUN_FILE = "run.json"
#: In a failed trial's folder. It is Tune's name.
ERROR_FILE = "error.txt"
#: Below this many free bytes, a disk counts as full.
_LEAST_FREE = 1 << 20


def trial_number(trial_id: str) -> int:
    return int(trial_id.rpartition("_")[2])


def write_whole(path: Path, text: str) -> None:
    """A failure leaves the file as it was."""
    (draft := path.with_name(f".{path.name}")).write_text(text, "utf-8")
    draft.replace(path)


def prune(run: Path, trial: int, keep: int) -> None:
    """Leave the `keep` newest checkpoints, and the one with the best score."""
    folders = checkpoints_by_trial(run).get(trial, [])
    best = best_of(folders)
    for folder in folders[keep:]:
        if folder != best:
            shutil.rmtree(folder)


def best_of(folders: Sequence[Path]) -> Path | None:
    """Of checkpoints with the newest first, by the scores in their manifests."""
    scores = {}
    for folder in folders:
        with suppress(OSError, KeyError, TypeError, ValueError):  # One that is damaged has none.
            scores[folder] = float(json.loads((folder / MANIFEST).read_bytes())["score"])
    return max(scores, key=scores.__getitem__, default=None)


def require_free_space(*folders: Path) -> None:
    """Where a write fails, Tune raises whatever the half-written file leads to."""
    for folder in filter(Path.exists, folders):
        if shutil.disk_usage(folder).free < _LEAST_FREE:
            raise InputError(
                f"No space left on the disk that holds {folder}. The earlier checkpoints are kept: "
                "make room, and add --resume."
            )
