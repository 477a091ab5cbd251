"""Models as users write them."""

import numpy as np
import torch
from gymnasium.spaces import Box
from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import ValueFunctionAPI
from ray.rllib.core.rl_module.torch import TorchRLModule
from ray.rllib.models.tf.fcnet import FullyConnectedNetwork as TFNetwork
from ray.rllib.models.tf.tf_modelv2 import TFModelV2
from ray.rllib.models.torch.fcnet import FullyConnectedNetwork
from ray.rllib.models.torch.torch_modelv2 import TorchModelV2
from torch import nn

from rllib_ext import models


class Flat(TorchModelV2, nn.Module):
    """Written for stock RLlib."""

    def __init__(self, obs_space, action_space, num_outputs, model_config, name):
        nn.Module.__init__(self)
        TorchModelV2.__init__(self, obs_space, action_space, num_outputs, model_config, name)
        self.network = FullyConnectedNetwork(
            obs_space, action_space, num_outputs, model_config, name
        )
        self.num_outputs = self.network.num_outputs

    def forward(self, input_dict, state, seq_lens):
        return self.network.forward(input_dict, state, seq_lens)

    def value_function(self):
        return self.network.value_function()


class TFFlat(TFModelV2):
    def __init__(self, obs_space, action_space, num_outputs, model_config, name):
        super().__init__(obs_space, action_space, num_outputs, model_config, name)
        self.network = TFNetwork(obs_space, action_space, num_outputs, model_config, name)

    def forward(self, input_dict, state, seq_lens):
        return self.network.forward(input_dict, state, seq_lens)

    def value_function(self):
        return self.network.value_function()


class Encoding(TorchModelV2, nn.Module):
    def __init__(self, obs_space, action_space, num_outputs, model_config, name, **options):
        nn.Module.__init__(self)
        TorchModelV2.__init__(self, obs_space, action_space, num_outputs, model_config, name)
        self.encoder = models.EntityEncoder(obs_space, **options)
        self.head = models.ActionHead(self.encoder, action_space)
        features = Box(-np.inf, np.inf, (self.encoder.width,))
        self.backbone = FullyConnectedNetwork(
            features, action_space, self.head.inputs, model_config, name
        )

    def forward(self, input_dict, state, seq_lens):
        encoded = self.encoder(input_dict)
        outputs, state = self.backbone({"obs": encoded.features}, state, seq_lens)
        return self.head(outputs, encoded), state

    def value_function(self):
        return self.backbone.value_function()


class TFEncoding(TFModelV2):
    def __init__(self, obs_space, action_space, num_outputs, model_config, name, **options):
        super().__init__(obs_space, action_space, num_outputs, model_config, name)
        self.encoder = models.TFEntityEncoder(obs_space, **options)
        self.head = models.TFActionHead(self.encoder, action_space)
        features = Box(-np.inf, np.inf, (self.encoder.width,))
        self.backbone = TFNetwork(features, action_space, self.head.inputs, model_config, name)

    def forward(self, input_dict, state, seq_lens):
        encoded = self.encoder(input_dict)
        outputs, state = self.backbone({"obs": encoded.features}, state, seq_lens)
        return self.head(outputs, encoded), state

    def value_function(self):
        return self.backbone.value_function()


class Module(TorchRLModule, ValueFunctionAPI):
    """`model_config` may hold the encoder's `options`, and a last `layer`."""

    def setup(self):
        self.encoder = models.EntityEncoder(
            self.observation_space, **self.model_config.get("options", {})
        )
        self.head = models.ActionHead(self.encoder, self.action_space)
        self.trunk = nn.Sequential(nn.Linear(self.encoder.width, 32), nn.Tanh())
        self.last = self.model_config.get("layer", nn.Identity)()
        self.pi, self.vf = nn.Linear(32, self.head.inputs), nn.Linear(32, 1)

    def _forward(self, batch, **kwargs):
        encoded = self.encoder(batch)
        outputs = self.pi(self.last(self.trunk(encoded.features)))
        return {Columns.ACTION_DIST_INPUTS: self.head(outputs, encoded)}

    def compute_values(self, batch, embeddings=None):
        return self.vf(self.trunk(self.encoder(batch).features))[..., 0]


class Recurrent(Module):
    """Its memory does not start from zeros."""

    def setup(self):
        super().setup()
        self.memory = nn.GRU(32, 32, batch_first=True)

    def get_initial_state(self):
        return {"h": np.full(32, 0.5, np.float32)}

    def _remember(self, batch):
        encoded = self.encoder(batch)
        hidden, state = self.memory(
            self.trunk(encoded.features), batch[Columns.STATE_IN]["h"][None]
        )
        return encoded, hidden, {"h": state[0]}

    def _forward(self, batch, **kwargs):
        encoded, hidden, state = self._remember(batch)
        return {
            Columns.ACTION_DIST_INPUTS: self.head(self.pi(hidden), encoded),
            Columns.STATE_OUT: state,
        }

    def compute_values(self, batch, embeddings=None):
        return self.vf(self._remember(batch)[1])[..., 0]


class PaddedModule(TorchRLModule, ValueFunctionAPI):
    """Reads the padded lists of `KeyHolder` by hand."""

    def setup(self):
        self.pi, self.vf = nn.Linear(3, 3), nn.Linear(3, 1)

    def _colours_of_holders(self, batch):
        players = batch[Columns.OBS]
        holds = (players.values["items"].values == 3).any(-1, keepdim=True)
        return (nn.functional.one_hot(players.values["colour"], 3) * holds).sum(1).float() * 10

    def _forward(self, batch, **kwargs):
        return {Columns.ACTION_DIST_INPUTS: self.pi(self._colours_of_holders(batch))}

    def compute_values(self, batch, embeddings=None):
        return self.vf(self._colours_of_holders(batch))[..., 0]


class Branching(nn.Module):
    def forward(self, x):
        return x * 2 if x.max() > 100 else x


class Spectrum(nn.Module):
    def forward(self, x):
        return torch.fft.fft(x).real
