import pandas as pd
import pytest

from rllib_ext.cli.main import main
from rllib_ext.errors import InputError, SettingError
from rllib_ext.experiments.building import first_config
from rllib_ext.experiments.experiment import load
from rllib_ext.experiments.preflight import build_models
from rllib_ext.rllib.imitation.settings import settings_of

CLEAN = "env: CartPole-v1\nconfig:\n  lr: 0.0003\n  gamma: 0.9\n  lambda: 0.9\n"
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(28))


@pytest.fixture
def read(tmp_path):
    def read(content, *changes):
        path = tmp_path / "mine.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load(str(path), changes)[0]

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("0.0003", "3e-4"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("gamma: 0.9", "gamma: &g 0.9").replace("lambda: 0.9", "lambda: *g"),
        "x-base: &b {gamma: 0.9, lr: 1}\nenv: CartPole-v1\nconfig: {<<: *b, lr: 3E-4, lambda: .9}",
        "cartpole:\n" + "".join(f"  {line}\n" for line in CLEAN.splitlines()),
    ],
)
def test_a_file_as_people_save_it_reads_as_the_clean_one(read, content):
    assert read(content) == read(CLEAN)


def test_counts_may_have_an_exponent(read):
    content = CLEAN + "imitate: {teacher: random,steps: 4e4,lr: 1e-3}"
    settings = settings_of(first_config(read(content, "imitate.fade=2e5")))
    assert (settings.steps, settings.fade, settings.lr) == (40_000, 200_000, 0.001)


@pytest.mark.parametrize("is_module", ["true", "false"])
def test_check_tries_the_recording_and_every_stage(read, is_module, tmp_path):
    def check(action, map_name):
        pd.DataFrame([{"obs": 15, "action": action}]).to_parquet(tmp_path / "play.parquet")
        content = f"""
            env: FrozenLake-v1
            config: {{enable_rl_module_and_learner: {is_module}}}
            imitate: {{data: {tmp_path}}}
            curriculum:
              - {{env_config: {{map_name: {map_name}}}, until: {{training_iteration: 1}}}}
              - {{}}
        """
        build_models(first_config(read(content)))

    check(3, "4x4")
    with pytest.raises(InputError, match=r"action: .*play.parquet, row 0"):
        check(4, "4x4")
    with pytest.raises(InputError, match="spaces"):
        check(3, "8x8")


def test_a_missing_tensorflow_is_named(read, monkeypatch):
    monkeypatch.setattr("rllib_ext.experiments.settings.find_spec", lambda name: None)
    with pytest.raises(SettingError, match="'tf' extra"):
        first_config(read(CLEAN + "  framework: tf2"))


def test_a_former_tuned_example_runs_under_todays_names(read):
    config = first_config(
        read("""
cartpole-ppo:
    env: CartPole-v1
    run: PPO
    stop: {sampler_results/episode_reward_mean: 150, timesteps_total: 100000}
    config:
        framework: torch
        num_workers: 1
        num_sgd_iter: 6
        sgd_minibatch_size: 64
        train_batch_size: 1e3
        model: {fcnet_hiddens: [32], vf_share_layers: true}
""")
    )
    assert (config.num_env_runners, config.num_epochs, config.minibatch_size) == (1, 6, 64)
    assert config.train_batch_size == 1000
    assert config.model_config["fcnet_hiddens"] == [32]


def test_set_reaches_every_part(read):
    changes = "lr=1e-2", "options.width=8", "stop.time_total_s=5", "env_config.name=a=b"
    experiment = read(CLEAN, *changes)
    assert (experiment.config["lr"], experiment.config["env_config"]) == (0.01, {"name": "a=b"})
    assert (experiment.options, experiment.stop) == ({"width": 8}, {"time_total_s": 5})


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN + "  lr: 1\n", "'lr' is there twice, again on line 6"),
        ("env: !!python/object/apply:os.getcwd []", "python/object"),
        (BOMB, "aliases expand"),
        ("env: " + "[" * 5000, "nested"),
        ("#" * 2_000_000, "larger"),
        ("env: caf\xe9".encode("latin-1"), "not UTF-8"),
        ("env: a\n\tconfig: {}", "line 2"),
        (CLEAN.replace(": ", ":\xa0"), "no-break spaces"),
        ("", "must hold keys"),
        (CLEAN + "stopp: {}", "'stop'"),
        (CLEAN + "  gama: 1\n  num_epoch: 2", "(?s)'gamma'.*'num_epochs'"),
        (CLEAN + "  num_epochs: many", "num_epochs cannot be 'many'"),
        (CLEAN + "  num_gpus: 1", "num_gpus_per_learner"),
        (CLEAN + "  observation_filter: Other", "observation_filter"),
        (CLEAN + "  model_config: {fcnet_hidden: [8]}", "'fcnet_hiddens'"),
        (CLEAN + "  clip_param: {uniform: 3}", "uniform cannot search"),
        (CLEAN + "options: {widht: 8}", "'width'"),
        (CLEAN + "run: A3C", "run cannot be 'A3C'"),
        (CLEAN + "stop: {timesteps_total: 50,000}", "50,000 on line 6 has a comma"),
        (CLEAN + "curriculum: [{until: {episode_return_mean: 0,9}}, {}]", "0,9 on line 6"),
        (CLEAN + "imitate: {teacher: random, steps: 1.5}", "steps must be a positive integer"),
        (CLEAN + "imitate: {teacher: runs/old}", "export it first"),
        (CLEAN + "  imitate: {teacher: random}", "'imitate' belongs at the top"),
        (CLEAN + "options: {init_from: runs/old}", "'init_from' belongs at the top"),
        ("env: nowhere:Game", "nowhere"),
        ("env: CartPol-v1", "CartPole"),
    ],
    ids=lambda value: repr(value[-25:]),
)
def test_mistakes_are_named(read, content, message):
    with pytest.raises(SettingError, match=message):
        first_config(read(content))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "rpg_pop"], "rpg_ppo"),
        (["train", "rpg_ppo", "--resume"], "needs --out"),
        (["train", "rpg_ppo", "--set", "stop.episode_retrun_mean=1"], "episode_return_mean"),
        (["train", "rpg_ppo", "--out", "."], "not empty"),
        (["evaluate", "."], "no checkpoint"),
        (["evaluate", "rpg_ppo"], "--random"),
        (["export", "nothing"], "no checkpoint"),
    ],
)
def test_a_mistake_is_one_message_and_a_failing_status(
    arguments, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr("rllib_ext.cli.main.silence_libraries", lambda: None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("mine")
    assert main(arguments) == 1
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
