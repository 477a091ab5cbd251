"""Time the seconds that each command spends on anything but training.

`--against FOLDER` times another copy of the package too, turn by turn, and gives the ratios.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
#: It sets all that the defaults of releases differ in, so that they do the same work.
EXPERIMENT = """
env: RPG-v0
baseline: rllib_ext.envs:rpg_heuristic
stop: {time_total_s: 2}
config:
  num_env_runners: 0
  num_envs_per_env_runner: 32
  train_batch_size: 2048
  minibatch_size: 512
  num_epochs: 3
"""
#: The later ones read the run of the first.
COMMANDS = {
    "train": "train task.yaml --out run",
    "train, with a worker": "train task.yaml --out other --set num_env_runners=1",
    "check": "check RPG-v0 --steps 100",
    "evaluate": "evaluate run --episodes 4",
    "export": "export run",
}


def seconds_of_commands(package: Path, commands: dict[str, str]) -> dict[str, float]:
    """`package` is the folder that holds `rllib_ext`."""
    variables = os.environ | {"PYTHONPATH": str(package)}
    variables.pop("PYTHONDONTWRITEBYTECODE", None)  # An installed package has its bytecode.
    found = {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "task.yaml").write_text(EXPERIMENT)
        for name, command in commands.items():
            words, started = command.split(), time.perf_counter()
            subprocess.run(
                [sys.executable, "-m", "rllib_ext", *words],
                cwd=folder,
                env=variables,
                stdout=subprocess.DEVNULL,
                check=True,
            )
            found[name] = time.perf_counter() - started
            if words[0] == "train":
                found[name] -= training_seconds(Path(folder, words[words.index("--out") + 1]))
    return found


def training_seconds(run: Path) -> float:
    (results,) = run.glob("trial_*/result.json")
    return json.loads(results.read_text().splitlines()[-1])["time_total_s"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, metavar="FOLDER", help="that holds its rllib_ext")
    parser.add_argument("--repeats", type=int, default=3, help="the median counts (default: 3)")
    arguments = parser.parse_args()
    if arguments.against and not (arguments.against / "rllib_ext").is_dir():
        parser.error(f"{arguments.against} holds no rllib_ext")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    packages = [ROOT, *([arguments.against.resolve()] if arguments.against else [])]
    for package in packages:  # This leaves most of the bytecode, and fills the disk's cache.
        seconds_of_commands(package, {"train": COMMANDS["train"]})
    rounds = [
        [seconds_of_commands(package, COMMANDS) for package in packages]
        for _ in range(arguments.repeats)
    ]
    print("Seconds outside training, on one core")
    for name in COMMANDS:
        ours, *others = (
            statistics.median(own[name] for own in runs) for runs in zip(*rounds, strict=True)
        )
        ratios = "".join(f", against {other:.1f}: {ours / other:.2f} of it" for other in others)
        print(f"    {name} {ours:.1f}{ratios}")


if __name__ == "__main__":
    main()
