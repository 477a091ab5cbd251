"""Models of the user's own on `large`: one written for stock RLlib, and three on the encoder."""

import pickle
from functools import partial
from typing import Any

import numpy as np
from gymnasium.spaces import Box
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.models import MODEL_DEFAULTS
from ray.rllib.models.tf.fcnet import FullyConnectedNetwork as TFNetwork
from ray.rllib.models.tf.tf_modelv2 import TFModelV2
from ray.rllib.models.torch.fcnet import FullyConnectedNetwork
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
from torch import nn

from rllib_ext import configure, models

from .timing import rates, show
from .training import Case, sampled, training


def _features(encoder: Any) -> Box:
    return Box(-np.inf, np.inf, (encoder.width,))


class Unchanged(TorchModelV2, nn.Module):
    def __init__(self, *arguments):
        nn.Module.__init__(self)
        TorchModelV2.__init__(self, *arguments)
        self.backbone = FullyConnectedNetwork(*arguments)

    def forward(self, input_dict, state, seq_lens):
        return self.backbone.forward(input_dict, state, seq_lens)

    def value_function(self):
        return self.backbone.value_function()


class OnEncoder:
    def forward(self, input_dict, state, seq_lens):
        return self.backbone({"obs": self.encoder(input_dict).features}, state, seq_lens)

    def value_function(self):
        return self.backbone.value_function()


class TorchModel(OnEncoder, TorchModelV2, nn.Module):
    def __init__(self, space, *rest):
        nn.Module.__init__(self)
        TorchModelV2.__init__(self, space, *rest)
        self.encoder = models.EntityEncoder(space)
        self.backbone = FullyConnectedNetwork(_features(self.encoder), *rest)


class TFModel(OnEncoder, TFModelV2):
    def __init__(self, space, *rest):
        TFModelV2.__init__(self, space, *rest)
        self.encoder = models.TFEntityEncoder(space)
        self.backbone = TFNetwork(_features(self.encoder), *rest)


class Module(TorchRLModule, ValueFunctionAPI):
    def setup(self):
        self.encoder, actions = models.EntityEncoder(self.observation_space), self.action_space
        config = MODEL_DEFAULTS | {"vf_share_layers": False}  # As the built-in one has it.
        self.backbone = FullyConnectedNetwork(
            _features(self.encoder), actions, int(actions.n), config, "own"
        )

    def _forward(self, batch, **kwargs):
        return {Columns.ACTION_DIST_INPUTS: self.backbone({"obs": self.encoder(batch).features})[0]}

    def _forward_train(self, batch, **kwargs):
        return self._forward(batch) | {Columns.EMBEDDINGS: self.backbone.value_function()}

    def compute_values(self, batch, embeddings=None):
        return self._forward_train(batch)[Columns.EMBEDDINGS] if embeddings is None else embeddings


def _compare(name: str, ours: dict[str, Any], others: dict[str, Any]) -> None:
    algos = {key: config.build_algo() for key, config in (others | ours).items()}
    for phase, work in (
        ("sampling", lambda algo: partial(sampled, algo)),
        ("end to end", training),
    ):
        found = rates({key: work(algo) for key, algo in algos.items()})
        show(f"{name}, {phase}, steps/s", {key: found.pop(key) for key in ours}, found)
    sizes = {
        key: len(pickle.dumps(algo.env_runner.sample())) // 4096 for key, algo in algos.items()
    }
    print(f"{name}, bytes sent for a step: {sizes}")
    for algo in algos.values():
        algo.stop()


def unchanged(name: str) -> None:
    stock = Case(model={"custom_model": Unchanged}).config("flat")
    _compare(name, {"configured": configure(stock)}, {"stock": stock})


def on_encoder(contender: str, model: type, name: str) -> None:
    own = Case().stock_config(contender)
    if contender == "rlmodule":
        own.rl_module(rl_module_spec=RLModuleSpec(model))
    else:
        own.training(model={"custom_model": model})
    _compare(name, {"own": configure(own)}, {"built-in": Case().config(contender)})


CASES = {
    "own-unchanged": unchanged,
    "own-modelv2": partial(on_encoder, "modelv2", TorchModel),
    "own-rlmodule": partial(on_encoder, "rlmodule", Module),
    "own-tf2": partial(on_encoder, "tf2", TFModel),
}
