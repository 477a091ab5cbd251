"""The config and the policies of a checkpoint. Reading them starts no Ray."""

import pickle
import sys
from pathlib import Path
from typing import Any

from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.utils.framework import try_import_tf

from rllib_ext.errors import DivergenceError, FormatError, InputError, SettingError, suggestion
from rllib_ext.rollout.return_scale import ReturnScale

from .api_stack import unpickled
from .checkpoints import STATE_KEY, find_checkpoint
from .divergence import are_finite
from .foreign_bytecode import guard_unpickling
from .registry import register
from .stacks import stack_of
from .trainees import learned_ids, trained_ids


class Saved:
    """Of a checkpoint or a run. A policy is a ModelV2 `Policy` or an `RLModule`."""

    def __init__(self, path: Path) -> None:
        self.folder, self.manifest = find_checkpoint(path)
        sys.path += [own for own in self.manifest.get("source_folders", ()) if own not in sys.path]
        register()
        guard_unpickling()
        self.config = self._read(self._stored_config)
        self.stack = stack_of(self.config)

    def _read(self, read: Any) -> Any:
        try:
            return read()
        except InputError:
            raise
        except ImportError as error:
            raise FormatError(
                f"The checkpoint {self.folder} needs code that is not here: {error}"
            ) from error
        except (OSError, EOFError, KeyError, ValueError, pickle.UnpicklingError) as error:
            raise FormatError(f"The checkpoint {self.folder} is damaged: {error!r}") from error

    def _stored_config(self) -> Any:
        if (arguments := self.folder / "class_and_ctor_args.pkl").exists():
            stored = unpickled(arguments)["ctor_args_and_kwargs"][0][0]
        else:
            stored = unpickled(self.folder / "algorithm_state.pkl")["config"]
        return (AlgorithmConfig.from_state(stored) if isinstance(stored, dict) else stored).copy(
            copy_frozen=False
        )

    def policy_id(self, wanted: str | None) -> str:
        """`wanted`, or else the one policy that is trained."""
        learned, candidates = learned_ids(self.config), trained_ids(self.config)
        if wanted in learned or (wanted is None and len(candidates) == 1):
            return str(wanted or candidates[0])
        raise SettingError(f"Name a learned policy, not {wanted!r}. {suggestion(wanted, learned)}")

    def policy(self, policy_id: str, spaces: tuple[Any, Any] | None = None) -> Any:
        """A checkpoint's weights may be put to work on other `spaces`, such as longer lists."""
        policy = self._policy(policy_id, spaces)
        if not are_finite(self.stack.weights_of(policy)):
            raise DivergenceError(
                f"The weights of {policy_id} are not finite: its training has diverged."
            )
        return policy

    def _policy(self, policy_id: str, spaces: tuple[Any, Any] | None) -> Any:
        if self.config.framework_str == "tf2":
            # Unpickling its variables would begin a graph, after which this is refused.
            self._read(lambda: try_import_tf(error=True)[0].enable_eager_execution())
        return self._read(lambda: self.stack.stored_policy(self.folder, policy_id, spaces))

    def return_scale(self, policy_id: str) -> ReturnScale:
        """The units of a checkpoint's values. Where it has none, they are the environment's."""
        state = self._read(lambda: unpickled(self.folder / "algorithm_state.pkl"))
        stored = state.get(STATE_KEY, {}).get("return_scales", {})
        return ReturnScale(**stored.get(policy_id, {"adapts": False}))
