"""Picks a config's API stack."""

from typing import Any

from .api_stack import ApiStack
from .new_stack.stack import RLModuleStack
from .old_stack.stack import ModelV2Stack


def stack_of(config: Any) -> ApiStack:
    return RLModuleStack() if config.enable_rl_module_and_learner else ModelV2Stack()
