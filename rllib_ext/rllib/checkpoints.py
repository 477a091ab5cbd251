"""Whether a checkpoint is whole, and where a run's newest is."""

import hashlib
import json
import os
import warnings
from pathlib import Path
from typing import Any

from rllib_ext.errors import CheckpointWarning, DamagedError, FormatError
from rllib_ext.models.options import FORMAT_VERSION, require_format_version

#: Written last into each checkpoint of `rllib-ext train`, with a checksum of every other file.
MANIFEST = "rllib_ext.json"
RLLIB_MARK = "rllib_checkpoint.json"
#: The key of what is added to an algorithm's state.
STATE_KEY = "rllib_ext"


def write_manifest(folder: Path, facts: dict[str, Any]) -> None:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    sums = {path.relative_to(folder).as_posix(): _checksum(path) for path in files}
    (folder / MANIFEST).write_text(
        json.dumps({"format_version": FORMAT_VERSION, **facts, "files": sums})
    )


def read_manifest(folder: Path) -> dict[str, Any]:
    """After checking every file against it."""
    try:
        manifest = dict(json.loads((folder / MANIFEST).read_bytes()))
        version, sums = manifest["format_version"], manifest["files"]
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise DamagedError(
            f"The checkpoint {folder} is damaged: {MANIFEST} is unreadable ({error})."
        ) from None
    require_format_version(version)
    for name, checksum in sums.items():
        if not (folder / name).is_file() or _checksum(folder / name) != checksum:
            raise DamagedError(
                f"The checkpoint {folder} is damaged: {name} is missing or has changed."
            )
    return manifest


def _checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def checkpoints_by_trial(run: Path) -> dict[int, list[Path]]:
    """Each trial's folders, whole or not, with the newest first."""
    found: dict[int, list[Path]] = {}
    # Folders are named trial_N, then trial_N_resumed_K, and sort in the order they were written.
    for folder in sorted(
        [*run.glob("trial_*/checkpoint_*"), *run.glob("checkpoint_*")], reverse=True
    ):
        number = folder.parent.name.removeprefix("trial_").partition("_")[0]
        found.setdefault(int(number) if number.isdigit() else 0, []).append(folder)
    return dict(sorted(found.items()))


def newest_by_trial(run: Path) -> dict[int, tuple[Path, dict[str, Any]]]:
    """Each trial's last whole checkpoint, with its manifest. It warns of those that it skips."""
    found = {}
    for trial, folders in checkpoints_by_trial(run).items():
        for folder in folders:
            try:
                found[trial] = folder, read_manifest(folder)
                break
            except DamagedError as error:
                warnings.warn(f"{error} It is skipped.", CheckpointWarning, stacklevel=1)
    return found


def path_of(source: Any) -> Path | None:
    """Of a path, a Tune `Checkpoint`, or what holds one, such as the result of `algo.save()`."""
    checkpoint = getattr(source, "checkpoint", source)
    if hasattr(checkpoint, "filesystem"):
        if checkpoint.filesystem.type_name != "local":
            raise FormatError(
                f"{checkpoint.path} is not on this machine. Fetch it with to_directory()."
            )
        return Path(checkpoint.path)
    return Path(source) if isinstance(source, str | os.PathLike) else None


def find_checkpoint(source: str | os.PathLike[str]) -> tuple[Path, dict[str, Any]]:
    """`source` itself, or its best trial's newest whole checkpoint; and its manifest, if any."""
    path = Path(source).expanduser().resolve()
    if (path / MANIFEST).exists():
        return path, read_manifest(path)
    if (path / RLLIB_MARK).exists():
        return path, {}
    if found := newest_by_trial(path):
        return max(found.values(), key=lambda pair: pair[1]["score"])
    if checkpoints_by_trial(path):
        raise DamagedError(f"Every checkpoint in {source} is damaged.")
    raise FormatError(f"{source} is no checkpoint, and holds none.")
