"""Opens checkpoints that another version of Python wrote.

RLlib pickles some functions as bytecode, and running another version's would crash the interpreter.
"""

import dis
from collections import defaultdict
from collections.abc import Callable
from functools import cache, wraps
from types import CodeType
from typing import Any

from ray.cloudpickle import cloudpickle
from ray.rllib.connectors.agent.state_buffer import StateBufferConnector

#: All that may stand before the RESUME with which every function begins.
_PROLOGUE = ("COPY_FREE_VARS", "MAKE_CELL", "RETURN_GENERATOR", "POP_TOP", "EXTENDED_ARG", "NOP")
#: Places among the arguments of `CodeType`.
_BYTECODE, _QUALNAME, _FREE_VARIABLES = 6, 12, 16


@cache
def guard_unpickling() -> None:
    """Such a function then loads, and raises an error that names it if it is ever called.

    The guard stays for the whole process: `Algorithm.from_checkpoint` first runs code of this
    package in the middle of its own unpickling, whose end cannot be seen from there.
    """
    plain_type, plain_buffer = cloudpickle._builtin_type, StateBufferConnector.from_state

    @wraps(plain_type)
    def builtin_type(name: str) -> Callable[..., Any]:
        found: Callable[..., Any] = _code if name == "CodeType" else plain_type(name)
        return found

    @wraps(plain_buffer)
    def restored_buffer(ctx: Any, params: Any) -> Any:
        """Every ModelV2 checkpoint has one in the defaults of this buffer, which are made anew."""
        connector = plain_buffer(ctx, params)
        stored = connector._states
        connector._states = defaultdict(lambda: defaultdict(lambda: (None, None, None)))
        for env_id, agents in stored.items():
            connector._states[env_id].update(agents)
        return connector

    cloudpickle._builtin_type = builtin_type
    StateBufferConnector.from_state = staticmethod(restored_buffer)


def _code(*arguments: Any) -> CodeType:
    names = (dis.opname[number] for number in arguments[_BYTECODE][::2])
    if next((name for name in names if name not in _PROLOGUE), None) == "RESUME":
        return CodeType(*arguments)
    message = (
        f"The checkpoint holds {arguments[_QUALNAME]} as bytecode of another version of Python, "
        "which cannot run here. Build your config anew, and give it the checkpoint as `init_from`."
    )
    scope: dict[str, Any] = {}
    exec(f"def stand_in(*args, **kwargs): raise RuntimeError({message!r})", scope)
    code: CodeType = scope["stand_in"].__code__
    return code.replace(co_freevars=arguments[_FREE_VARIABLES])
