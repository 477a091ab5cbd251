"""What all benchmarks share."""

import argparse
import logging
import os
import queue
import statistics
import threading
import time
import warnings
from collections.abc import Callable, Mapping
from fnmatch import fnmatch
from pathlib import Path


def rates(works: Mapping[str, Callable[[], float]], seconds: float = 2.0) -> dict[str, float]:
    """Units a second, where each work returns how many it did: the median of five, if time allows.

    They take turns, so that a machine whose speed drifts slows them alike.
    """
    found: dict[str, list[float]] = {key: [] for key in works}
    spent = dict.fromkeys(works, 0.0)
    for work in works.values():
        work()
    for key, work in 5 * list(works.items()):
        if spent[key] < 3 * seconds:
            started, units = time.perf_counter(), 0.0
            while not units or time.perf_counter() - started < seconds / 3:
                units += work()
            spent[key] += (elapsed := time.perf_counter() - started)
            found[key].append(units / elapsed)
    return {key: statistics.median(values) for key, values in found.items()}


def rate(work: Callable[[], float], seconds: float = 2.0) -> float:
    return rates({"": work}, seconds)[""]


def show(name: str, ours: Mapping[str, float], stock: Mapping[str, float]) -> None:
    """Rates, with the ratio of each of ours to each of stock's."""
    print(
        f"{name}: "
        + ", ".join(
            f"{key} {value:,.4g}" if value < 100 else f"{key} {value:,.0f}"
            for key, value in stock.items()
        )
    )
    for key, value in ours.items():
        ratios = "".join(f", {value / of:.2f}x {other}" for other, of in stock.items())
        print(f"    {key} {value:,.{0 if value >= 100 else 3}f}{ratios}", flush=True)


def run(cases: Mapping[str, Callable[[str], None]], description: str | None) -> None:
    """Run the cases that the command line names, on one thread and a Ray of this machine's own."""
    parser = argparse.ArgumentParser(description=description, epilog="Cases: " + " ".join(cases))
    parser.add_argument("patterns", nargs="*", default=["*"], metavar="CASE", help="such as 'ppo*'")
    patterns = parser.parse_args().patterns
    chosen = [name for name in cases if any(fnmatch(name, pattern) for pattern in patterns)]
    if not chosen:
        parser.error(f"no case matches {patterns}")
    root = str(Path(__file__).resolve().parent.parent)
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [root, os.environ.get("PYTHONPATH")]))
    # RLlib's learner threads outlive their algorithm, and end by timing out.
    report = threading.excepthook
    threading.excepthook = lambda fault: None if fault.exc_type is queue.Empty else report(fault)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)

    import torch

    from rllib_ext import start_local_ray

    torch.set_num_threads(1)
    start_local_ray(logging_level="ERROR", log_to_driver=False)
    for name in chosen:
        cases[name](name)
