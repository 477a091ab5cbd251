import numpy as np
import pytest
from ray.rllib.algorithms.marwil import MARWILConfig
from ray.rllib.callbacks.callbacks import RLlibCallback
from ray.rllib.connectors.connector_v2 import ConnectorV2
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.utils.filter import NoFilter

from rllib_ext import configure
from rllib_ext.envs import tasks
from rllib_ext.errors import InputError, SettingError, SpaceError
from rllib_ext.models import EntityRLModule
from tests.support import STACKS, Counting, Scripted, config_for, train_until_changed


@pytest.mark.parametrize(
    ("stack", "algorithm", "settings", "message"),
    [
        ("modelv2", "PPO", {"observation_filter": NoFilter}, "'observation_filter'"),
        ("modelv2", "PPO", {"output": "logdir"}, "'output'"),
        ("modelv2", "PPO", {"remote_worker_envs": True}, "'remote_worker_envs'"),
        ("modelv2", "PPO", {"callbacks_on_episode_end": print}, "'callbacks_on_episode_end'"),
        ("modelv2", "PPO", {"model": {"use_attention": True}}, "'use_attention'"),
        ("rlmodule", "PPO", {"_env_to_module_connector": print}, "'env_to_module_connector'"),
        ("rlmodule", "PPO", {"gym_env_vectorize_mode": "async"}, "gym_env_vectorize_mode"),
        ("rlmodule", "PPO", {"framework_str": "tf2"}, "only on the old API stack"),
        ("modelv2", "DQN", {}, "only on the new API stack"),
        ("tf2", "SAC", {}, "only on the new API stack"),
    ],
)
def test_configure_refuses_by_name(stack, algorithm, settings, message):
    with pytest.raises(SettingError, match=message):
        configure(config_for(stack, Counting, algorithm, **settings))


def test_other_mistakes_are_refused(build):
    with pytest.raises(SettingError, match="runs PPO, APPO"):
        configure(MARWILConfig())
    with pytest.raises(SettingError, match="Put it in 'model_config'"):
        configure(config_for("rlmodule", Counting).training(model={"fcnet_hiddens": [8]}))
    with pytest.raises(SettingError, match="Did you mean 'fcnet_hiddens'"):
        build(configure(config_for("rlmodule", Counting, model={"fcnet_hidden": [8]})))
    with pytest.raises(SettingError, match="'observation_filter'"):
        build(configure(config_for("modelv2", Counting)).env_runners(observation_filter=NoFilter))
    with pytest.raises(SpaceError, match="DQN takes one Discrete"):
        build(configure(config_for("rlmodule", tasks.Homing, "DQN")))
    with pytest.raises(InputError, match="reward must be a finite number, not nan"):
        build(
            configure(config_for("rlmodule", Counting, env_config={"at": 3, "fault": "reward"}))
        ).train()


@pytest.mark.parametrize("stack", STACKS)
@pytest.mark.slow
def test_a_mistake_found_on_a_remote_worker_reaches_the_driver(build, stack):
    with pytest.raises(SpaceError, match="names 'nothing'"):
        build(configure(config_for(stack, Scripted, num_env_runners=1), ignore=["nothing"]))


@pytest.mark.parametrize("stack", STACKS)
def test_configure_copies_and_can_be_repeated(build, stack):
    config = config_for(stack, Scripted, model={"fcnet_hiddens": [7, 5]})
    algo = build(configure(configure(config, width=6), position=False))
    assert config.env_runner_cls is None
    model = algo.get_module() if stack == "rlmodule" else algo.get_policy().model
    shapes = [tuple(weight.shape) for weight in model.parameters()]
    assert (7, 13) in shapes and (5, 7) in shapes
    assert not model.network.options.position


def test_each_step_keeps_its_own_value_and_info(build):
    algo = build(configure(config_for("modelv2", Counting, train_batch_size=8, minibatch_size=8)))
    batch = algo.env_runner.sample()["default_policy"]
    layout = algo.get_policy().model.network.layout
    assert layout.from_rows(batch["obs"])["obs"].ravel().tolist() == [0, 1, 2, 3] * 2
    assert [info["time"] for info in batch["infos"]] == [0, 1, 2, 3] * 2
    episode = build(configure(config_for("rlmodule", Counting))).env_runner.sample(num_episodes=1)[
        0
    ]
    assert layout.from_rows(episode.get_observations())["obs"].ravel().tolist() == [0, 1, 2, 3, 4]


class Recorder(RLlibCallback):
    calls = None

    def note(self, name, episode):
        length = episode.length if hasattr(episode, "length") else episode.t
        self.calls.append((name, length))

    def on_episode_start(self, *, episode, **kwargs):
        self.note("start", episode)

    def on_episode_step(self, *, episode, **kwargs):
        self.note("step", episode)

    def on_episode_end(
        self, *, episode, metrics_logger=None, env=None, base_env=None, env_index, **kwargs
    ):
        self.note("end", episode)
        if metrics_logger:
            seen = episode.get_observations(-1)[0] + env.envs[env_index].unwrapped.array[0]
            metrics_logger.log_value("seen", seen + episode.get_infos(-1)["time"], window=9)
        else:
            seen = 2 * base_env.get_sub_environments()[env_index].array[0]
            episode.custom_metrics["seen"] = seen + episode.last_info_for()["time"]

    def on_postprocess_trajectory(self, *, postprocessed_batch, **kwargs):
        postprocessed_batch["marked"] = np.ones(len(postprocessed_batch))

    def on_sample_end(self, *, samples, **kwargs):
        self.calls.append(
            (
                "sample",
                0 if isinstance(samples, list) else samples["default_policy"]["marked"].sum() - 64,
            )
        )


@pytest.mark.parametrize("stack", STACKS)
def test_callbacks_see_every_step(build, stack, monkeypatch):
    monkeypatch.setattr(Recorder, "calls", [])
    result = build(configure(config_for(stack, Counting).callbacks(Recorder))).train()[
        "env_runners"
    ]
    episode = [("start", 0), *(("step", time) for time in (1, 2, 3, 4)), ("end", 4)]
    assert Recorder.calls == [*episode * 16, ("start", 0), ("sample", 0)]
    assert (result["seen"] if stack == "rlmodule" else result["custom_metrics"]["seen_mean"]) == 12


def test_postprocessing_one_by_one_gives_the_same_advantages(build):
    class Looks(RLlibCallback):
        def on_postprocess_trajectory(self, *, postprocessed_batch, **kwargs):
            assert postprocessed_batch.is_single_trajectory()

    config = config_for("modelv2", Scripted, explore=False, num_envs_per_env_runner=2)
    quick, slow = (
        build(configure(c)).env_runner.sample()["default_policy"]
        for c in (config, config.copy().callbacks(Looks))
    )
    np.testing.assert_allclose(quick["advantages"], slow["advantages"], atol=1e-4)


@pytest.mark.parametrize("stack", STACKS)
def test_a_failed_environment_is_raised_or_replaced(build, stack):
    config = config_for(
        stack, Counting, env_config={"at": 11, "fault": "raise"}, num_envs_per_env_runner=2
    )
    with pytest.raises(RuntimeError, match="simulator crashed"):
        build(configure(config)).train()
    algo = build(configure(config.fault_tolerance(restart_failed_sub_environments=True)))
    result = train_until_changed(algo)["env_runners"]
    assert result["episode_return_min"] == result["episode_return_max"] == 4


def test_compression_is_honoured(build):
    algo = build(configure(config_for("modelv2", Scripted, compress_observations=True)))
    assert isinstance(algo.env_runner.sample()["default_policy"]["obs"][0], str)
    train_until_changed(algo)


def test_random_actions_respect_masks_and_episodes_are_not_biased(build):
    runner = build(
        configure(config_for("rlmodule", tasks.Cheapest, num_envs_per_env_runner=8))
    ).env_runner
    assert sum(map(len, runner.sample(num_timesteps=800, random_actions=True))) == 800

    class Uneven(Counting):
        def step(self, action):
            observation, *_ = super().step(action)
            return observation, 1, observation[0] >= (9, 1)[self.config.vector_index], False, {}

    runner = build(configure(config_for("rlmodule", Uneven, num_envs_per_env_runner=2))).env_runner
    assert list(map(len, runner.sample(num_episodes=2))) == [9, 1]


def test_a_learner_connector_and_a_subclassed_module_are_honoured(build):
    class NoRewards(ConnectorV2):
        def __call__(self, *, batch, episodes, **kwargs):
            for episode in episodes:
                episode.set_rewards(new_data=np.zeros(len(episode)), at_indices=slice(None))
            return batch

    class AlwaysOne(EntityRLModule):
        def _forward(self, batch, **kwargs):
            outputs = super()._forward(batch)
            outputs["action_dist_inputs"][:, 1] += 50
            return outputs

    config = config_for("rlmodule", Scripted).training(
        learner_connector=lambda *spaces: NoRewards()
    )
    algo = build(configure(config.rl_module(rl_module_spec=RLModuleSpec(AlwaysOne))))
    # The values start near 0, which is right only if the rewards are gone.
    assert algo.train()["learners"]["default_policy"]["vf_loss_unclipped"] < 0.5
    assert set(algo.env_runner.env.envs[0].taken) == {1}
