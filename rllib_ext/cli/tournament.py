"""`rllib-ext tournament`"""

import argparse
import contextlib
import json
import sys
from pathlib import Path

from rllib_ext.console import aligned
from rllib_ext.experiments.run_folder import write_whole
from rllib_ext.experiments.tournament import as_page, cross_table, tournament

from .evaluate import rules


def run(arguments: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr):  # An environment's prints must not spoil the JSON.
        figures = tournament(
            arguments.players, arguments.env, episodes=arguments.episodes, **rules(arguments)
        )
    caption, rows = cross_table(figures)
    print(json.dumps(figures) if arguments.json else "\n".join([*aligned(rows), caption]))
    if arguments.page:
        write_whole(Path(arguments.page), as_page(figures))
    return 0
