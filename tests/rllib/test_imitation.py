"""`imitate` through real RLlib."""

import numpy as np
import pytest
from gymnasium.spaces import Box
from gymnasium.vector import SyncVectorEnv
from ray.rllib.core.rl_module.rl_module import RLModuleSpec
from ray.rllib.env.multi_agent_env import make_multi_agent

from rllib_ext import Recorder, compute_actions, configure, evaluate, export
from rllib_ext.envs.tasks import ROUNDS, Homing, KeyHolder, Recall, Sorting
from rllib_ext.errors import InputError
from rllib_ext.rllib.checkpoints import STATE_KEY
from rllib_ext.rllib.imitation.fading import Fade
from tests.models import own
from tests.rllib.test_training import LSTM
from tests.structured import Army, Legacy
from tests.support import STACKS, config_for, mean_return, slow


def holder(players):
    return next(player["colour"] for player in players if 3 in player["items"])


def wrong(players):
    return (holder(players) + 1) % 3


class Remembering:
    def __call__(self, shown):
        self.colour = shown[0] if len(shown) else self.colour
        return self.colour


def sorter(seen):
    return (seen["parcels"] > seen["limit"]).astype(int).tolist()


class FarHoming(Homing):
    action_space = Box(100, 300, (2,))

    def score(self, action):
        return super().score(action / 100 - 2)


def far_homer(seen):
    return 200 + 100 * seen["location"][seen["marked"][:, 0]][0]


def taught(stack, env, imitate, algorithm="PPO", model=None, options=None, **settings):
    sizes = {"train_batch_size": 256, "num_envs_per_env_runner": 8, "gamma": 0.0}
    config = config_for(stack, env, algorithm, model=model, **sizes | settings)
    if algorithm == "PPO":
        config.minibatch_size = 128
    return configure(config, imitate={"lr": 1e-2, **imitate}, **options or {})


def until(algo, phase):
    results = [algo.train()]
    while results[-1]["imitation"]["phase"] != phase:
        results.append(algo.train())
        assert len(results) < 2000
    return results


def greedy(algo, **more):
    return evaluate(algo, episodes=32, deterministic=True, **more)["episode_return_mean"]


@pytest.mark.parametrize(
    ("stack", "algorithm", "env", "teacher", "model"),
    [
        ("rlmodule", "PPO", FarHoming, far_homer, {}),
        ("rlmodule", "APPO", Sorting, sorter, {}),
        ("rlmodule", "IMPALA", Recall, Remembering, LSTM | {"max_seq_len": 8}),
        ("modelv2", "PPO", Recall, Remembering, LSTM | {"lstm_use_prev_action": True}),
        ("modelv2", "APPO", KeyHolder, holder, {}),
        ("modelv2", "IMPALA", FarHoming, far_homer, {}),
        ("tf2", "PPO", Recall, Remembering, LSTM),
        ("tf2", "APPO", KeyHolder, holder, {}),
    ],
)
def test_a_student_reaches_its_teacher_and_stays_there(
    build, stack, algorithm, env, teacher, model
):
    imitate = {"teacher": teacher, "steps": 2048, "fade": 512}
    algo = build(taught(stack, env, imitate, algorithm, model))
    figures = [result["imitation"] for result in until(algo, "fading")]
    assert figures[0]["teacher_share"] == 1 and figures[-1]["teacher_share"] == 0
    assert figures[-1]["agreement"] > 0.7 and greedy(algo) > 0.9 * ROUNDS
    assert until(algo, "done")[-1]["imitation"]["penalty"] == 0 and greedy(algo) > 0.9 * ROUNDS


@pytest.mark.parametrize("stack", [*STACKS, "tf2"])
def test_rewards_move_only_the_critic_until_the_hand_over_and_then_win(build, stack):
    imitate = {"teacher": wrong, "steps": 1536, "fade": 1024, "lr": 3e-3}
    algo = build(taught(stack, KeyHolder, imitate, lr=3e-3, entropy_coeff=0.05))
    first, *_, last = until(algo, "fading")
    assert mean_return(first) == 0 and first["is_assisted"] and not last["is_assisted"]
    assert greedy(algo) < 0.1 * ROUNDS
    assert any(mean_return(algo.train()) > 0.55 * ROUNDS for _ in range(60))  # Chance is a third.


@pytest.mark.parametrize("stack", [*STACKS, "tf2"])
def test_the_penalty_alone_pulls_towards_the_teacher(build, stack):
    imitate = {"teacher": wrong, "steps": 1, "lr": 1e-9, "penalty": 20, "fade": 10**6}
    algo = build(taught(stack, KeyHolder, imitate, lr=1e-2, num_epochs=4))
    assert any(algo.train()["imitation"]["agreement"] > 0.9 for _ in range(15))


@pytest.mark.parametrize("algorithm", ["PPO", slow("APPO")])
def test_two_learners_reach_their_teacher_with_the_same_weights(build, algorithm):
    imitate = {"teacher": holder, "steps": 2048, "fade": 1024}
    algo = build(taught("rlmodule", KeyHolder, imitate, algorithm, num_learners=2))
    assert until(algo, "fading")[-1]["imitation"]["agreement"] > 0.7
    until(algo, "done")
    assert greedy(algo) > 0.9 * ROUNDS
    if algorithm == "PPO":  # APPO's learners are never at rest.
        states = algo.learner_group.foreach_learner(lambda own: own.module.get_state())
        np.testing.assert_equal(*(state.get() for state in states))


@pytest.mark.parametrize(("stack", "env"), [("rlmodule", Army), ("modelv2", Legacy)])
def test_a_teacher_and_a_student_share_every_kind_of_action(build, stack, env):
    """The environments refuse whatever is not allowed."""
    imitate = {"teacher": "random", "steps": 512, "fade": 64}
    config = taught(stack, env, imitate, model=LSTM, options=env.options, train_batch_size=128)
    figures = [result["imitation"] for result in until(build(config), "done")]
    assert np.isfinite([own["loss"] for own in figures[:-1]]).all()


def test_an_export_teaches_a_model_of_the_users_own_in_a_vector_environment(build, tmp_path):
    first = build(taught("modelv2", KeyHolder, {"teacher": holder, "steps": 1536}))
    until(first, "fading")
    imitate = {"teacher": export(first, tmp_path / "teacher.onnx"), "steps": 1536, "lr": 1e-2}
    config = config_for("rlmodule", lambda: SyncVectorEnv([KeyHolder] * 8), train_batch_size=256)
    config.rl_module(rl_module_spec=RLModuleSpec(own.Module)).num_envs_per_env_runner = 8
    algo = build(configure(config, imitate=imitate))
    until(algo, "fading")
    assert greedy(algo, env=KeyHolder) > 0.9 * ROUNDS


@pytest.mark.parametrize(
    ("stack", "workers"),
    [("rlmodule", 0), ("modelv2", 0), pytest.param("rlmodule", 1, marks=pytest.mark.slow)],
)
def test_each_policy_has_its_teacher_and_resumes_in_its_phase(build, tmp_path, stack, workers):
    config = config_for(
        stack, make_multi_agent(lambda _: KeyHolder()), env_config={"num_agents": 2}
    )
    config.multi_agent(policies={"a", "b"}, policy_mapping_fn=lambda agent, *_, **__: "ab"[agent])
    config.num_env_runners, config.train_batch_size = workers, 256
    imitate = {"teacher": {"a": holder, "b": wrong}, "steps": 1536, "lr": 1e-2, "fade": 1024}
    algo = build(configure(config, imitate=imitate))
    until(algo, "fading")
    players = [{"colour": 1, "items": [3]}, {"colour": 0, "items": []}]
    assert [compute_actions(algo, [players], policy_id=key)[0] for key in "ab"] == [1, 2]
    before = algo.train()["imitation"]
    algo.save_checkpoint(str(tmp_path))
    after = (algo if workers else build(tmp_path)).train()["imitation"]
    assert after["phase"] == "fading" and 0 < after["penalty"] < before["penalty"]
    assert min(own["agreement"] for own in after["policies"].values()) > 0.8


@pytest.mark.parametrize(("step", "phase"), [(None, "imitating"), (0, "fading")])
def test_a_state_with_the_step_of_the_hand_over_resumes_in_its_phase(build, step, phase):
    algo = build(taught("rlmodule", KeyHolder, {"teacher": holder}))
    state = algo.get_state()
    stored = {"taught": 5, "sampled": 0, "handed_over_at": step, "fade": {}}
    state[STATE_KEY]["guidance"]["imitation"] = stored
    algo.set_state(state)
    assert algo.train()["imitation"]["phase"] == phase


@pytest.mark.parametrize(
    ("stack", "env", "teacher", "model", "options"),
    [
        ("rlmodule", Sorting, lambda: sorter, {}, {}),
        ("rlmodule", Recall, Remembering, {}, {"history": ROUNDS}),
        ("modelv2", Recall, Remembering, LSTM | {"lstm_use_prev_action": True}, {}),
    ],
)
def test_a_student_learns_from_a_recording(build, tmp_path, stack, env, teacher, model, options):
    recorder = Recorder(env(), tmp_path / "play")
    for episode in range(150):
        (seen, _), is_over, act = recorder.reset(seed=episode), False, teacher()
        while not is_over:
            seen, _, is_over, *_ = recorder.step(act(seen))
    recorder.close()
    imitate = {"data": tmp_path / "play", "steps": 20_000, "fade": 128}
    algo = build(taught(stack, env, imitate, model=model, options=options, train_batch_size=128))
    first, *_, last = (result["imitation"] for result in until(algo, "fading"))
    assert last["held_out_loss"] < first["held_out_loss"] / 3
    until(algo, "done")
    assert greedy(algo) > 0.9 * ROUNDS


@pytest.mark.parametrize(
    ("imitate", "algorithm", "message"),
    [
        ({"steps": 5}, "PPO", "either a teacher or data"),
        ({"teacher": holder, "data": "play"}, "PPO", "not both"),
        ({"teacher": holder, "step": 5}, "PPO", "no key 'step'.*steps"),
        ({"teacher": holder, "steps": 0}, "PPO", "imitate.steps must be a positive"),
        ({"teacher": {"blue": holder}}, "PPO", "names 'blue', which is no policy"),
        ({"teacher": holder}, "DQN", "not with DQN"),
    ],
)
def test_a_mistake_is_named(imitate, algorithm, message):
    with pytest.raises(InputError, match=message):
        configure(config_for("rlmodule", KeyHolder, algorithm), imitate=imitate)


def test_a_teachers_bad_action_is_named(build):
    with pytest.raises(InputError, match="'teacher' gave a bad action for environment 0"):
        build(taught("rlmodule", KeyHolder, {"teacher": lambda _: 3})).train()


def course_of_fade(earned, iterations):
    """`earned` gives the return from the share of the fade that has passed, and the iteration."""
    fade, rng, shares = Fade(), np.random.default_rng(0), [0.0]
    while len(shares) <= iterations and shares[-1] < 1:
        fade.advance(100)
        shares.append(fade.steps / 20_000)
        fade.note(earned(shares[-1], len(shares)) + rng.normal(), 100, 20_000)
    return shares[1:]


def test_the_penalty_fades_only_as_far_as_the_return_holds_up():
    assert len(course_of_fade(lambda share, _: 5, 1000)) == 200
    assert len(course_of_fade(lambda share, _: 5 + 9 * share, 1000)) == 200
    held = course_of_fade(lambda share, _: 5 - 40 * max(share - 0.5, 0), 1000)
    assert len(held) == 1000 and min(held[200:]) > 0.45 and max(held) < 0.6


def test_the_penalty_fades_after_all_if_the_problem_has_become_harder():
    assert len(course_of_fade(lambda _, iteration: 5 if iteration < 100 else -5, 1000)) < 450
