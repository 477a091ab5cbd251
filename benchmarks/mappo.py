"""TorchRL's MAPPO on VMAS and MPE2, with the settings of its tutorial on multi-agent PPO."""

import time

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import PettingZooWrapper, RewardSum, TransformedEnv, VmasEnv
from torchrl.modules import MultiAgentMLP, ProbabilisticActor, TanhNormal
from torchrl.objectives import ClipPPOLoss, ValueEstimators

_FRAMES, _BATCHES, _EPOCHS, _MINIBATCH, _MAX_STEPS = 6000, 10, 30, 400, 100
#: After the tutorial's ten batches, it still plays simple_spread as well as chance does.
_SPREAD_BATCHES = 25


def _key(name):
    return "agents", name


def _network(env, outputs, is_central):
    agents, inputs = env.observation_spec[_key("observation")].shape[-2:]
    layers = {"depth": 2, "num_cells": 256, "activation_class": torch.nn.Tanh}
    return MultiAgentMLP(
        inputs, outputs, agents, centralized=is_central, share_params=True, **layers
    )


def _environment(scenario, agents, seed):
    if scenario != "simple_spread":
        copies = _FRAMES // _MAX_STEPS
        return VmasEnv(scenario, num_envs=copies, max_steps=_MAX_STEPS, n_agents=agents, seed=seed)
    from mpe2 import simple_spread_v4

    env = simple_spread_v4.parallel_env(N=agents)
    groups = {"agents": env.possible_agents}
    return PettingZooWrapper(env, group_map=groups, categorical_actions=True, seed=seed)


def _policy(env):
    spec, seen = env.full_action_spec_unbatched[env.action_key], [_key("observation")]
    if hasattr(spec.space, "n"):
        keys, layers = [_key("logits")], _network(env, spec.space.n, False)
        kind = {"distribution_class": torch.distributions.Categorical}
    else:
        keys = [_key("loc"), _key("scale")]
        layers = _network(env, 2 * spec.shape[-1], False), NormalParamExtractor()
        layers, bounds = (
            torch.nn.Sequential(*layers),
            {"low": spec.space.low, "high": spec.space.high},
        )
        kind = {"distribution_class": TanhNormal, "distribution_kwargs": bounds}
    module = TensorDictModule(layers, seen, keys)
    return ProbabilisticActor(module, keys, [env.action_key], return_log_prob=True, **kind)


def mappo(scenario, agents, seed):
    """The seconds until its last batch was sampled, and the mean return of an agent in that one."""
    torch.manual_seed(seed)
    plain = _environment(scenario, agents, seed)
    env = TransformedEnv(plain, RewardSum([plain.reward_key], [_key("episode_reward")]))
    policy, seen = _policy(env), [_key("observation")]
    critic = TensorDictModule(_network(env, 1, True), seen, [_key("state_value")])
    loss = ClipPPOLoss(
        policy, critic, clip_epsilon=0.2, entropy_coeff=1e-4, normalize_advantage=False
    )
    flags = {name: _key(name) for name in ("done", "terminated")}
    loss.set_keys(reward=env.reward_key, action=env.action_key, value=_key("state_value"), **flags)
    loss.make_value_estimator(ValueEstimators.GAE, gamma=0.99, lmbda=0.9)
    optimizer, started = torch.optim.Adam(loss.parameters(), 3e-4), time.perf_counter()
    for number, batch in enumerate(Collector(env, policy, frames_per_batch=_FRAMES), 1):
        for name, key in flags.items():
            batch["next", key] = (
                batch["next", name].unsqueeze(-1).expand_as(batch["next", env.reward_key])
            )
        if number == (_SPREAD_BATCHES if scenario == "simple_spread" else _BATCHES):
            returns = batch["next", _key("episode_reward")][batch["next", flags["done"]]]
            return time.perf_counter() - started, returns.mean().item()
        with torch.no_grad():
            loss.value_estimator(
                batch,
                params=loss.critic_network_params,
                target_params=loss.target_critic_network_params,
            )
        rows = batch.reshape(-1)
        for _ in range(_EPOCHS):
            for chosen in torch.randperm(_FRAMES).split(_MINIBATCH):
                parts = loss(rows[chosen])
                (parts["loss_objective"] + parts["loss_critic"] + parts["loss_entropy"]).backward()
                torch.nn.utils.clip_grad_norm_(loss.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
