"""Each of RLlib's connectors reads the source of the whole call stack, to find its caller's frame.

With thousands of modules loaded, that is most of the time of building an RLModule algorithm.
"""

import inspect
import sys
from types import SimpleNamespace

from ray.rllib.connectors import connector_v2


def read_frames_without_source() -> None:
    """For the rest of this process."""
    connector_v2.inspect = SimpleNamespace(stack=_two_frames, getargvalues=inspect.getargvalues)


def _two_frames() -> list[SimpleNamespace]:
    return [SimpleNamespace(frame=sys._getframe(1)), SimpleNamespace(frame=sys._getframe(2))]
