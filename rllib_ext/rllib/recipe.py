"""The default settings of each algorithm. They follow from a `Probe`, never from a name."""

from collections.abc import Collection
from typing import Any

from .configure import own_models_in
from .imitation.settings import IMITATE
from .probing import Probe
from .refusals import algorithm_name
from .self_play import Matchmaker

Settings = dict[str, Any]

#: By the environment's pace: its copies, the rows of a minibatch, the epochs and the learning rate.
#: The slower it is, the more updates each step is worth.
_EFFORT = {"quick": (32, 256, 3, 3e-3), "moderate": (16, 128, 5, 2e-3), "slow": (8, 64, 5, 1.5e-3)}
_EFFORT["brisk"] = _EFFORT["quick"]
#: These update after fewer steps, and so have fewer copies.
_FEWER_COPIES = {"APPO": 2, "IMPALA": 2, "SAC": 4}
#: The steps of one copy in a batch, and the minibatches in one.
_FRAGMENT, _MINIBATCHES = 32, 4
#: The learning rate falls to these shares, after so many batches.
_DECAY = ((0, 1), (15, 1), (60, 0.4), (400, 0.2), (4000, 0.07))
#: The most of it for a policy that starts from a teacher, which larger steps would undo.
_AFTER_TEACHER = 0.25
#: The entropy bonus of self-play, after so many batches.
_SELF_PLAY_ENTROPY = ((0, 0.25), (500, 0.04), (2000, 0.02))
#: A processor takes twice as long for each entity of a minibatch that has far more than this.
_MOST_ENTITIES, _LEAST_MINIBATCH = 32_768, 32
#: At most so many workers, and so many for a core where they mostly wait.
_MOST_WORKERS, _WAITING_PER_CORE = 32, 4
#: With more, each would have too few copies, or the batch would grow.
_MOST_BRISK_WORKERS = 8


class Recipe:
    """For one config. Settings that its user has `given` are kept, and others fitted to them."""

    def __init__(self, config: Any, probe: Probe, given: Collection[str]) -> None:
        self.config, self.probe, self.given = config, probe, given
        self.algorithm, self.is_new = algorithm_name(config), config.enable_rl_module_and_learner
        self.has_own_model = any(own_models_in(config))
        self.copies, self.minibatch, self.epochs, self.lr = _EFFORT[probe.pace]
        self.is_self_play = isinstance(config.policy_mapping_fn, Matchmaker)
        # Self-play gains more from new games than from further epochs, where games are cheap.
        if self.is_self_play and probe.pace in ("quick", "brisk") and self.algorithm == "PPO":
            self.copies, self.epochs = 4 * self.copies, 1 if probe.is_vector else 2
        self.uses_gpu = bool(probe.gpus and probe.is_large and config.framework_str == "torch")

    def settings(self) -> Settings:
        found: Settings = self._placement() | {"metrics_num_episodes_for_smoothing": 32}
        self.in_all = found["num_envs_per_env_runner"] * max(found["num_env_runners"], 1)
        found |= {
            "PPO": self._ppo,
            "APPO": self._asynchronous,
            "IMPALA": self._asynchronous,
            "DQN": self._dqn,
            "SAC": self._sac,
        }[str(self.algorithm)]()
        for name in () if self.is_new else ("lr", "entropy_coeff"):
            if isinstance(schedule := found.get(name), list):
                found |= {name: schedule[0][1], f"{name}_schedule": schedule}
        if (
            self.is_self_play
            and self.probe.has_board
            and self.algorithm in ("PPO", "APPO", "IMPALA")
        ):
            found["options.boards"] = True
        return found | ({"options.width": 64} if self.probe.has_lists else {})

    def _given(self, name: str, otherwise: Any) -> Any:
        return getattr(self.config, name) if name in self.given else otherwise

    def _placement(self) -> Settings:
        probe = self.probe
        workers = self._given("num_env_runners", self._workers())
        in_all = self.copies // _FEWER_COPIES.get(str(self.algorithm), 1)
        # A step of many agents gives many rows.
        in_all = max(in_all // -(-probe.agents // 4), 2) * (2 if probe.is_vector else 1)
        # A worker with few quick copies would spend its time on calling the model.
        least = {"quick": in_all // 2, "brisk": 4, "moderate": 2, "slow": 1}[probe.pace]
        copies = probe.most_copies or max(in_all // max(workers, 1), least)
        found = {
            "num_env_runners": workers,
            "num_envs_per_env_runner": self._given("num_envs_per_env_runner", copies),
        }
        if workers >= probe.cores and "num_env_runners" not in self.given:
            # Tune reserves a core for the learner, which mostly waits for these.
            found["num_cpus_per_env_runner"] = (probe.cores - 1) * 100 // workers / 100
        if self.is_new:
            return found | {"num_learners": 0, "num_gpus_per_learner": self._gpus()}
        return found | {"num_gpus": self._gpus()}

    def _gpus(self) -> int:
        return int(self.uses_gpu and not self._given("num_learners", 0))

    def _workers(self) -> int:
        probe = self.probe
        # With TensorFlow, RLlib's APPO and IMPALA cannot sample in the process that learns.
        least = int(self.algorithm in ("APPO", "IMPALA") and self.config.framework_str != "torch")
        least = max(least, int(probe.needs_own_process))
        # The others sample so little between updates that calling a worker would take as long.
        is_quick = probe.pace == "quick" or (probe.pace == "brisk" and self.algorithm != "PPO")
        if probe.most_copies or (is_quick and not self.uses_gpu):
            return least
        wanted = probe.cores * (_WAITING_PER_CORE if probe.waits else 1) - self.uses_gpu
        most = _MOST_BRISK_WORKERS if probe.pace == "brisk" and not self.uses_gpu else _MOST_WORKERS
        wanted = min(wanted, probe.most_workers, most)
        return wanted if wanted > 1 else least

    def _batch(self, otherwise: int) -> int:
        """In all learners together."""
        config = self.config
        if "_train_batch_size_per_learner" in self.given:
            return int(config.total_train_batch_size)
        return int(self._given("train_batch_size", otherwise))

    def _model(self, **more: Any) -> Settings:
        width = 128 if self.probe.has_lists or self.probe.inputs > 8 else 64
        keys = {"fcnet_hiddens": [width, width], "fcnet_activation": "relu", **more}
        old = {f"model.{key}": value for key, value in keys.items() if key != "fcnet_use_layernorm"}
        return (
            {f"_model_config.{key}": value for key, value in keys.items()} if self.is_new else old
        )

    def _falling(self, lr: float, batch: int) -> list[list[float]]:
        """Deeper networks start lower, or they may settle on a poor policy."""
        lr *= 1 / 2 if self.has_own_model else 2 / 3 if self.probe.has_lists else 1
        most = _AFTER_TEACHER if "imitate" in self.given or hasattr(self.config, IMITATE) else 1
        return [[batches * batch, round(lr * min(share, most), 6)] for batches, share in _DECAY]

    def _actor_critic(self, lr: float, batch: int) -> Settings:
        is_continuous = self.probe.is_continuous
        return {
            "train_batch_size": batch,
            "lr": self._falling(lr, batch),
            "grad_clip": 0.5,
            "vf_loss_coeff": 1.0,
            "entropy_coeff": 0.0 if is_continuous else 0.01,
        } | self._model(
            fcnet_use_layernorm=True, vf_share_layers=not is_continuous, free_log_std=is_continuous
        )

    def _ppo(self) -> Settings:
        fragment = self._given("rollout_fragment_length", "auto")
        least = max(self.minibatch * _MINIBATCHES // self.probe.agents, 1)
        if fragment == "auto":
            batch = self._batch(self.in_all * max(-(-least // self.in_all), self._fragment()))
        else:
            batch = self._batch(self.in_all * fragment * -(-least // (self.in_all * fragment)))
        each = batch // max(self._given("num_learners", 0), 1)
        rows = each * (self.probe.agents if self.config.is_multi_agent else 1)
        if "minibatch_size" in self.given and (self.config.minibatch_size or 0) > rows:
            batch = self._batch(self.config.minibatch_size * _MINIBATCHES)
        minibatch = min(max(self.minibatch, rows // (4 * _MINIBATCHES)), rows)
        if not self.uses_gpu:
            minibatch = min(minibatch, max(_MOST_ENTITIES // self.probe.rows, _LEAST_MINIBATCH))
        found = self._actor_critic(self.lr, batch) | {
            "minibatch_size": minibatch,
            "num_epochs": self.epochs,
            # Entities that come and go make returns noisy, so the critic gets more say.
            "lambda_": 0.9 if self.probe.has_lists else 0.95,
            "clip_param": 0.2,
            "vf_clip_param": 1e4,
            # The divergence is reported, and clipping alone limits it.
            "kl_coeff": 0.0,
        }
        if not self.is_self_play or self.probe.is_continuous:
            return found
        # A policy that is sure of itself meets too few positions, and goes round in circles.
        entropy = [[batches * batch, own] for batches, own in _SELF_PLAY_ENTROPY]
        return (
            found | {"entropy_coeff": entropy} | ({"lambda_": 0.5} if self.probe.has_board else {})
        )

    def _fragment(self) -> int:
        """Shorter where there are very many copies, so that updates do not become rare."""
        return _FRAGMENT // 2 if self.in_all > 4 * _FRAGMENT else _FRAGMENT

    def _asynchronous(self) -> Settings:
        fragment = self._given("rollout_fragment_length", 16)
        rows = 16 if fragment == "auto" else fragment
        batch = self._batch(rows * max(self.minibatch // rows, 1))
        return self._actor_critic(2e-3, batch) | {
            "rollout_fragment_length": fragment,
            "min_time_s_per_iteration": 1,
            # Their advantages are not standardised, and so are far smaller than PPO's.
            "entropy_coeff": 0.0 if self.probe.is_continuous else 0.002,
        }

    def _replaying(self, replays: int) -> Settings:
        """Each step is learned from about `replays` times."""
        return {
            "training_intensity": replays * self.epochs // 3,
            "min_sample_timesteps_per_iteration": self.minibatch * _MINIBATCHES,
            "num_steps_sampled_before_learning_starts": self.minibatch * _MINIBATCHES,
            "min_time_s_per_iteration": 0,
            "n_step": 3,
            "replay_buffer_config.capacity": 300_000,
        }

    def _dqn(self) -> Settings:
        return (
            self._replaying(8)
            | self._model(fcnet_use_layernorm=True, head_fcnet_hiddens=[])
            | {
                "train_batch_size": self._batch(256),
                "lr": self._falling(2e-3, self.minibatch * _MINIBATCHES),
                "epsilon": [[0, 1.0], [40 * self.minibatch, 0.1], [400 * self.minibatch, 0.02]],
                "target_network_update_freq": 2 * self.minibatch,
            }
        )

    def _sac(self) -> Settings:
        return (
            self._replaying(32)
            | self._model(fusionnet_hiddens=[128], fusionnet_activation="relu")
            | {
                "actor_lr": 2e-3,
                "critic_lr": 2e-3,
                "alpha_lr": 5e-3,
                "initial_alpha": 0.01,
                "tau": 0.02,
            }
        )
