import numpy as np
import pytest
from gymnasium.spaces import (
    Box,
    Dict,
    Discrete,
    Graph,
    MultiBinary,
    MultiDiscrete,
    OneOf,
    Sequence,
    Text,
    Tuple,
)
from ray.rllib.policy.policy import Policy

from rllib_ext import ObservationError, Select, configure
from rllib_ext.envs import tasks
from rllib_ext.errors import FormatError
from tests.spaces import member, players_space
from tests.support import (
    STACKS,
    Counting,
    Scripted,
    config_for,
    mean_return,
    slow,
    train_until_changed,
    weights_of,
)

EVERYTHING = {
    "observations": Dict(
        players=players_space(),
        path=Sequence(Box(-np.inf, np.inf, (2,)), stack=True),
        roads=Graph(Box(0, 1, (2,)), Discrete(2)),
        order=OneOf([Discrete(2, start=4), Text(4)]),
        table=Box(0, 1, (2, 3)),
        view=Box(0, 255, (6, 6, 3), np.uint8),
    ),
    "actions": Dict(
        target=Select("players", 4),
        turn=Discrete(3, start=-1),
        rest=Tuple([MultiDiscrete([2, 3], start=[1, -1]), MultiBinary(2), Box(0, 3, (2, 1))]),
    ),
}
LSTM = {"use_lstm": True, "max_seq_len": 4, "lstm_cell_size": 16}
ON_POLICY = [(stack, name) for stack in (*STACKS, "tf2") for name in ("PPO", "APPO", "IMPALA")]


@pytest.mark.parametrize("model", [{}, LSTM], ids=["plain", "lstm"])
@pytest.mark.parametrize(("stack", "algorithm"), [*ON_POLICY, ("rlmodule", "DQN")])
def test_every_pairing_trains_with_masks_and_select(build, stack, algorithm, model):
    config = config_for(stack, tasks.Cheapest, algorithm, model=model, num_envs_per_env_runner=2)
    if algorithm == "DQN" and model:
        config.training(replay_buffer_config={"type": "EpisodeReplayBuffer"})
    assert train_until_changed(build(configure(config)))["training_iteration"] >= 1


@pytest.mark.parametrize(
    ("algorithm", "env", "settings"),
    [
        ("SAC", tasks.Homing, {}),
        ("SAC", tasks.Cheapest, {"twin_q": False}),
        ("DQN", tasks.Cheapest, {"dueling": False, "double_q": False, "n_step": 3}),
        ("DQN", tasks.KeyHolder, {"num_atoms": 5}),
    ],
)
def test_off_policy_variants_train(build, algorithm, env, settings):
    algo = build(configure(config_for("rlmodule", env, algorithm, **settings)))
    train_until_changed(algo)
    assert len(algo.local_replay_buffer.rings["default_policy"]) >= 8


@pytest.mark.parametrize("algorithm", ["APPO", "IMPALA"])
def test_integer_rewards_train_on_tensorflow(build, algorithm):
    config = config_for("tf2", Counting, algorithm, eager_tracing=False)
    assert mean_return(train_until_changed(build(configure(config)))) == 4


@pytest.mark.parametrize("stack", [*STACKS, "tf2"])
def test_every_space_trains_and_restores(build, stack, tmp_path):
    config = configure(config_for(stack, Scripted, env_config=EVERYTHING), attention_layers=1)
    algo = build(config)
    train_until_changed(algo)
    algo.save(str(tmp_path / "saved"))
    restored = build(tmp_path / "saved")
    np.testing.assert_array_equal(weights_of(restored), weights_of(algo))
    assert train_until_changed(restored)["training_iteration"] == 2


@pytest.mark.parametrize("stack", STACKS)
def test_remote_workers_and_evaluation(build, stack):
    config = config_for(
        stack, Scripted, env_config=EVERYTHING, num_env_runners=1, num_envs_per_env_runner=2
    )
    result = train_until_changed(
        build(configure(config.evaluation(evaluation_interval=1, evaluation_duration=2)))
    )
    assert result["num_env_steps_sampled_lifetime"] == 64
    assert np.isfinite(mean_return(result["evaluation"]))


@pytest.mark.parametrize(("stack", "workers"), [(stack, n) for stack in STACKS for n in (0, 1)])
def test_a_late_bad_observation_stops_training_with_its_path(build, stack, workers):
    config = config_for(
        stack, Counting, env_config={"at": 30, "fault": "observation"}, num_env_runners=workers
    )
    with pytest.raises(ObservationError, match=r"obs\[0\]: nan is not in Box.*environment 0"):
        build(configure(config)).train()


@pytest.mark.parametrize(
    ("stack", "algorithm", "workers"),
    [
        ("modelv2", "PPO", 0),
        slow("rlmodule", "PPO", 2),
        *(("rlmodule", name, 0) for name in ("PPO", "DQN", "SAC")),
    ],
)
def test_the_same_seed_gives_the_same_run(build, stack, algorithm, workers):
    def run(seed):
        config = config_for(stack, tasks.KeyHolder, algorithm, seed=seed, num_envs_per_env_runner=4)
        algo = build(configure(config.env_runners(num_env_runners=workers)))
        algo.train()
        algo.train()
        return weights_of(algo)

    first = run(1)
    np.testing.assert_array_equal(first, run(1))
    assert workers or not np.array_equal(first, run(2))


@pytest.mark.parametrize("stack", STACKS)
def test_a_checkpoint_for_another_space_is_refused(build, stack, tmp_path):
    def algo_for(high):
        return build(
            configure(config_for(stack, Scripted, env_config={"observations": Box(0, high, (2,))}))
        )

    algo_for(1).save(str(tmp_path / "saved"))
    with pytest.raises(FormatError, match="another space of observations"):
        algo_for(2).restore(str(tmp_path / "saved"))


def test_a_modelv2_policy_acts_on_raw_observations_and_restores_alone(build, tmp_path):
    spaces = {"actions": Discrete(3, start=10)}
    algo = build(configure(config_for("modelv2", Scripted, env_config=spaces)))
    observation = member(players_space(), np.random.default_rng(0), empty=0)
    action = algo.compute_single_action(observation, explore=False)
    assert action in (10, 11, 12)
    with pytest.raises(ObservationError, match="packed observations"):
        algo.get_policy().compute_actions(np.zeros((1, 5), np.float32))
    algo.save(str(tmp_path))
    policy = Policy.from_checkpoint(str(tmp_path))["default_policy"]
    rows = policy.model.network.layout.pack([observation]).to_rows()
    assert policy.compute_actions(rows, explore=False)[0][0] + 10 == action


@pytest.mark.parametrize(
    ("stack", "task", "model", "options"),
    [
        ("modelv2", tasks.KeyHolder, {}, {}),
        ("rlmodule", tasks.KeyHolder, {}, {}),
        ("tf2", tasks.KeyHolder, {}, {}),
        ("rlmodule", tasks.ThirdInLine, {}, {}),
        ("modelv2", tasks.Cheapest, {}, {}),
        ("rlmodule", tasks.Homing, {}, {}),
        ("rlmodule", tasks.Neighbour, {}, {}),
        ("rlmodule", tasks.Bearing, {}, {"relative": {"others.location": "me"}}),
        ("modelv2", tasks.Recall, LSTM | {"max_seq_len": 8}, {}),
        ("rlmodule", tasks.Recall, LSTM | {"max_seq_len": 9}, {}),
    ],
)
def test_ppo_learns_nine_tenths_of_the_best_return(build, stack, task, model, options):
    settings = {
        "train_batch_size": 1024,
        "minibatch_size": 256,
        "num_epochs": 4,
        "lr": 3e-3,
        "gamma": 0.0,
    }
    config = config_for(stack, task, model=model, num_envs_per_env_runner=32, **settings)
    algo = build(configure(config, **options))
    assert any(mean_return(algo.train()) > 0.9 * tasks.ROUNDS for _ in range(60))


@pytest.mark.parametrize(
    ("stack", "algorithm"),
    [
        *(("modelv2", name) for name in ("APPO", "IMPALA")),
        # These also learn in test_defaults.py.
        *(slow("rlmodule", name) for name in ("APPO", "IMPALA", "DQN", "SAC")),
    ],
)
def test_the_other_algorithms_learn_nine_tenths_of_the_best_return(build, stack, algorithm):
    settings = {
        "DQN": {"lr": 5e-3, "epsilon": [[0, 1.0], [3000, 0.01]], "train_batch_size": 128},
        "SAC": {"actor_lr": 5e-3, "critic_lr": 5e-3, "initial_alpha": 0.05, "alpha_lr": 1e-9},
    }.get(algorithm, {"lr": 5e-3, "train_batch_size": 256})
    if algorithm == "SAC":
        settings["_train_batch_size_per_learner"] = 128
    task = tasks.Homing if algorithm == "SAC" else tasks.KeyHolder
    config = config_for(stack, task, algorithm, num_envs_per_env_runner=16, gamma=0.0, **settings)
    if algorithm in ("DQN", "SAC"):
        config.env_runners(rollout_fragment_length=1)
    algo = build(configure(config.reporting(min_sample_timesteps_per_iteration=1024)))
    assert any(mean_return(algo.train()) > 0.9 * tasks.ROUNDS for _ in range(100))
