"""An RLModule of your own, with an action head and an auxiliary loss."""

from ray.rllib.core.columns import Columns
from ray.rllib.core.rl_module.apis import SelfSupervisedLossAPI, ValueFunctionAPI
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.core.rl_module.torch import TorchRLModule
from torch import nn

import rllib_ext
from rllib_ext.envs.tasks import Cheapest
from rllib_ext.models import ActionHead, EntityEncoder


class RewardPredictor(TorchRLModule, ValueFunctionAPI, SelfSupervisedLossAPI):
    """Beside its policy and its value, it learns to predict each step's reward."""

    def setup(self):
        self.encoder = EntityEncoder(self.observation_space)
        self.head = ActionHead(self.encoder, self.action_space)  # For masks and Select.
        self.trunk = nn.Sequential(nn.Linear(self.encoder.width, 128), nn.Tanh())
        self.policy = nn.Linear(128, self.head.inputs)
        self.value, self.reward = nn.Linear(128, 1), nn.Linear(128, 1)

    def _forward(self, batch, **kwargs):
        encoded = self.encoder(batch)
        logits = self.head(self.policy(self.trunk(encoded.features)), encoded)
        return {Columns.ACTION_DIST_INPUTS: logits}

    def _forward_train(self, batch, **kwargs):
        encoded = self.encoder(batch)
        hidden = self.trunk(encoded.features)
        logits = self.head(self.policy(hidden), encoded)
        return {Columns.ACTION_DIST_INPUTS: logits, Columns.EMBEDDINGS: hidden}

    def compute_values(self, batch, embeddings=None):
        if embeddings is None:
            embeddings = self.trunk(self.encoder(batch).features)
        return self.value(embeddings).squeeze(-1)

    def compute_self_supervised_loss(self, *, learner, **given):
        predicted = self.reward(given["fwd_out"][Columns.EMBEDDINGS]).squeeze(-1)
        loss = nn.functional.mse_loss(predicted, given["batch"][Columns.REWARDS])
        learner.metrics.log_value((given["module_id"], "reward_loss"), loss, window=1)
        # RLlib calls this in place of the algorithm's loss.
        return learner.compute_loss_for_module(**given) + 0.1 * loss


if __name__ == "__main__":
    # Cheapest asks eight times for the lowest price in a list that its mask allows.
    config = rllib_ext.default_config(Cheapest).debugging(seed=0).training(gamma=0)
    config.rl_module(rl_module_spec=RLModuleSpec(RewardPredictor))
    algo = config.build_algo()
    for _ in range(6):
        learned = algo.train()["learners"]["default_policy"]
        print(f"Loss of the predicted rewards: {learned['reward_loss']:.3f}")

    score = rllib_ext.evaluate(algo, deterministic=True)["episode_return_mean"]
    print(f"It answers {score:.2f} of 8 questions.")
    algo.stop()
