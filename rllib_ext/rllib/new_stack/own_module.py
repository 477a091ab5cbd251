"""Lets an RLModule of the user's own read packed rows as it would RLlib's tensors."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import TARGET_NETWORK_ACTION_DIST_INPUTS
from ray.rllib.core.rl_module.rl_module import RLModule

from rllib_ext.actions.layout import refuse_with_structured
from rllib_ext.models.encoder.inputs import LazyInputs, deferred_in
from rllib_ext.models.options import read_options
from rllib_ext.models.rl_module import EntityModuleBase
from rllib_ext.ragged import RaggedBatch

from ..heuristics import ScriptedModule
from ..own_models import Feeder, feeder_of, lazy_inputs, network_in, own_options
from ..refusals import algorithm_name
from ..speedups import use_quick_kernels
from ..structured import prepare_structured_module

_FORWARDS = ("forward_inference", "forward_exploration", "forward_train")
#: The other methods through which RLlib gives a module observations.
_READERS = (
    "compute_values",
    "forward_target",
    "compute_q_values",
    "compute_advantage_distribution",
)


def prepare_module(module: Any, config: Any, learned_as: str | None = None) -> None:
    """Its class stays as it is, so its checkpoints are those that stock RLlib would write."""
    use_quick_kernels(module)
    if not (isinstance(module, EntityModuleBase | ScriptedModule) or feeder_of(module)):
        _add_feeder(module, config)
    if (network := network_in(module)) and network.actions.is_structured:
        prepare_structured_module(module, config, learned_as)


def _add_feeder(module: Any, config: Any) -> None:
    options = read_options(own_options(config))
    layout = options.layout(module.observation_space)
    actions = options.actions(module.action_space, layout)
    if actions.is_structured and algorithm_name(config) in ("DQN", "SAC"):
        refuse_with_structured(str(algorithm_name(config)))
    Feeder(layout, actions, options).attach(module, takes_masks=True)
    names = [
        name if getattr(type(module), name) is not getattr(RLModule, name) else f"_{name}"
        for name in _FORWARDS
    ]
    for name in [*names, *(name for name in _READERS if hasattr(module, name))]:
        vars(module)[name] = partial(_fed, module, getattr(module, name))


def _fed(module: Any, method: Callable[..., Any], batch: Any, *args: Any, **kwargs: Any) -> Any:
    lazy = lazy_batch(module, batch)
    feeder, observations = feeder_of(module), deferred_in(lazy)
    outputs = method(lazy, *args, **kwargs)
    if lazy is not batch:  # The caller may count on what the module has put in the batch.
        batch.update({key: value for key, value in dict.items(lazy) if not deferred_in(lazy, key)})
    if feeder and observations and isinstance(outputs, dict):
        for key in outputs.keys() & {Columns.ACTION_DIST_INPUTS, TARGET_NETWORK_ACTION_DIST_INPUTS}:
            outputs[key] = feeder.masked(observations, outputs[key])
    return outputs


def lazy_batch(module: Any, batch: Any) -> Any:
    """`batch`, with its packed observations turning into tensors where they are read."""
    feeder, deferred = feeder_of(module), {}
    if feeder is None or isinstance(batch, LazyInputs) or not isinstance(batch, dict):
        return batch
    for key in batch.keys() & {Columns.OBS, Columns.NEXT_OBS}:
        given = dict.__getitem__(batch, key)
        leading: tuple[int, ...]
        if isinstance(given, RaggedBatch):
            leading = (-1, 1) if Columns.STATE_IN in batch else (-1,)
        elif feeder.ops.are_rows(given):
            leading = (-1, *given.shape[1:-1])
        else:
            continue
        deferred[key] = feeder.nested(feeder.columns(given), leading, one_hot=False)
    return lazy_inputs(batch, deferred) if deferred else batch


def prepare_learner(learner: Any) -> None:
    """For a learner of any class. Its losses see the same observations as its modules."""
    for module_id, module in learner.module.items():
        prepare_module(module.unwrapped(), learner.config, module_id)
    has_own = any(feeder_of(module.unwrapped()) for module in learner.module.values())
    if has_own and "_update" not in vars(learner):
        learner._update = partial(_update, learner, learner._update)


def _update(learner: Any, own: Callable[[Any], Any], batch: dict[str, Any]) -> Any:
    return own({key: lazy_batch(learner.module[key].unwrapped(), batch[key]) for key in batch})
