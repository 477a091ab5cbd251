"""Starts a Ray that stays on this machine."""

import os
from typing import Any
from unittest.mock import patch


def start_local_ray(**options: Any) -> None:
    """`ray.init(**options)`, but listening on loopback only, and contacting nothing outside.

    A plain `ray.init()`, which building an Algorithm calls unasked, does neither.
    """
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    import ray
    from ray._private import node, ray_constants

    ray_constants.ENABLE_RAY_CLUSTER = False  # It is read at import, which may be past.

    def skip(self: Any, **_: Any) -> None:
        self._webui_url = ""

    # With the dashboard off, its process runs only to ask cloud metadata addresses for statistics.
    with patch.object(node.Node, "start_api_server", skip):
        ray.init(address="local", include_dashboard=False, **options)
