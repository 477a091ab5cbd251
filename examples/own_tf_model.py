"""A TFModelV2 of your own, with the entity encoder as a Keras layer. It needs the `tf` extra."""

import numpy as np
from gymnasium.spaces import Box
from ray.rllib.models.tf.fcnet import FullyConnectedNetwork
from ray.rllib.models.tf.tf_modelv2 import TFModelV2

import rllib_ext
from rllib_ext.envs.tasks import KeyHolder
from rllib_ext.models import TFEntityEncoder


class Mine(TFModelV2):
    def __init__(self, obs_space, action_space, num_outputs, model_config, name):
        super().__init__(obs_space, action_space, num_outputs, model_config, name)
        self.encoder = TFEntityEncoder(obs_space, width=32)
        features = Box(-np.inf, np.inf, (self.encoder.width,))
        self.backbone = FullyConnectedNetwork(
            features, action_space, num_outputs, model_config, name
        )

    def forward(self, input_dict, state, seq_lens):
        return self.backbone({"obs": self.encoder(input_dict).features}, state, seq_lens)

    def value_function(self):
        return self.backbone.value_function()


# KeyHolder asks eight times which player holds the key. Each answer is paid at once, so gamma is 0.
config = rllib_ext.default_config(KeyHolder).debugging(seed=0)
config.api_stack(enable_rl_module_and_learner=False, enable_env_runner_and_connector_v2=False)
config.framework("tf2").training(gamma=0, model={"custom_model": Mine})
algo = config.build_algo()
for _ in range(10):
    print(f"Return in training: {algo.train()['env_runners']['episode_return_mean']:.2f}")

score = rllib_ext.evaluate(algo, deterministic=True)["episode_return_mean"]
print(f"It answers {score:.2f} of 8 questions.")
algo.stop()
