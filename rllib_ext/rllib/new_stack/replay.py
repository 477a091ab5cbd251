"""A replay buffer of packed rows, for DQN and SAC."""

from collections.abc import Callable
from typing import Any

import numpy as np
from ray.rllib.core import DEFAULT_MODULE_ID
from ray.rllib.core.columns import Columns
from ray.rllib.utils.metrics.metrics_logger import MetricsLogger
from ray.rllib.utils.replay_buffers import PrioritizedEpisodeReplayBuffer

from ..replay_settings import KINDS
from .chunks import joined
from .train_batches import chunks_by_module

_BLOCK = 128


class Transitions:
    """A ready train batch for each module.

    RLlib passes and shares it out as it would an episode.
    """

    def __init__(self, batches: dict[str, dict[str, np.ndarray]]) -> None:
        self.batches = batches

    def __len__(self) -> int:
        return len(next(iter(self.batches.values()))[Columns.REWARDS])

    def slice(self, part: Any, **_: Any) -> "Transitions":
        return Transitions(
            {m: {k: v[part] for k, v in batch.items()} for m, batch in self.batches.items()}
        )

    __getitem__ = slice


class Ring:
    """One module's latest `capacity` steps. Each knows the next step of its trajectory."""

    def __init__(self, capacity: int, alpha: float) -> None:
        self.capacity, self.alpha = capacity, alpha
        self.added = 0
        self.columns: dict[str, np.ndarray] = {}
        #: By trajectory, the running number of its newest step.
        self._open: dict[str, int] = {}
        # In blocks, so that drawing costs the square root of the capacity.
        self._priorities = np.zeros((-(-capacity // _BLOCK), _BLOCK))
        self._sums = np.zeros(len(self._priorities))
        self._least = np.full(len(self._priorities), np.inf)
        self._greatest = 1.0

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, chunks: list[Any]) -> None:
        lengths = np.array([len(chunk) for chunk in chunks])
        lasts, rows = lengths.cumsum() - 1, joined(chunks, "observations")
        numbers = self.added + np.arange(lasts[-1] + 1)
        now = np.arange(len(numbers)) + np.repeat(np.arange(len(chunks)), lengths)
        new = {
            Columns.OBS: rows[now],
            Columns.NEXT_OBS: rows[now + 1],
            Columns.ACTIONS: joined(chunks, "actions"),
            Columns.REWARDS: joined(chunks, "rewards"),
            Columns.TERMINATEDS: np.zeros(len(numbers), bool),
            "successor": (numbers + 1) % self.capacity,
        }
        new[Columns.TERMINATEDS][lasts] = [chunk.is_terminated for chunk in chunks]
        new["successor"][lasts] = -1
        links = []
        for chunk, last in zip(chunks, numbers[lasts].tolist(), strict=True):
            if (before := self._open.pop(chunk.id_, None)) is not None:
                links.append((before, last + 1 - len(chunk)))
            if not chunk.is_done:
                self._open[chunk.id_] = last
        self.added += len(numbers)
        self._store(numbers[-self.capacity :] % self.capacity, new)
        oldest = self.added - self.capacity
        before, after = (
            np.array([pair for pair in links if pair[0] >= oldest], int).reshape(-1, 2).T
            % self.capacity
        )
        self.columns["successor"][before] = after
        # So that one copy of its bytes is kept.
        self.columns[Columns.OBS][after] = self.columns[Columns.NEXT_OBS][before]
        if len(self._open) > 2 * self.capacity:  # Trajectories that were abandoned.
            self._open = {key: number for key, number in self._open.items() if number >= oldest}

    def get_state(self) -> dict[str, Any]:
        """The steps from oldest to newest, so that a ring of any capacity can take them."""
        oldest = self.added - len(self)
        places = np.arange(oldest, self.added) % self.capacity
        columns = {name: column[places] for name, column in self.columns.items()}
        successors = columns["successor"]
        columns["successor"] = np.where(successors < 0, -1, (successors - oldest) % self.capacity)
        errors = self._priorities.flat[places] ** (1 / self.alpha if self.alpha else 0)
        return {"columns": columns, "errors": errors, "greatest": self._greatest}

    def set_state(self, state: dict[str, Any]) -> None:
        """Into an empty ring. Episodes that were under way do not go on."""
        columns, self.added = dict(state["columns"]), len(state["errors"])
        columns["successor"] = np.where(
            columns["successor"] < 0, -1, columns["successor"] % self.capacity
        )
        places = np.arange(self.added)[-self.capacity :] % self.capacity
        self._store(places, columns)
        self.prioritize(places, state["errors"][-self.capacity :])
        self._greatest = state["greatest"]

    def _store(self, places: np.ndarray, new: dict[str, np.ndarray]) -> None:
        for name, values in new.items():
            column = self.columns.get(name, values[:0])
            if len(column) < len(self):
                room = min(2 * len(self), self.capacity) - len(column)
                column = np.concatenate([column, np.zeros((room, *values.shape[1:]), values.dtype)])
            column[places] = values[-len(places) :]
            self.columns[name] = column
        self.prioritize(places, np.array(self._greatest))

    def prioritize(self, places: np.ndarray, errors: np.ndarray) -> None:
        self._greatest = max(self._greatest, float(errors.max()))
        self._priorities.flat[places] = np.maximum(errors, 1e-12) ** self.alpha
        blocks = np.unique(places // _BLOCK)
        changed = self._priorities[blocks]
        self._sums[blocks] = changed.sum(axis=1)
        self._least[blocks] = np.where(changed > 0, changed, np.inf).min(axis=1)

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Places, each with a chance in proportion to its priority."""
        totals = self._sums[: -(-len(self) // _BLOCK)].cumsum()
        blocks = np.searchsorted(totals, rng.random(count) * totals[-1], side="right")
        within = self._priorities[blocks].cumsum(axis=1)
        return np.asarray(
            blocks * _BLOCK + (within <= rng.random((count, 1)) * within[:, -1:]).sum(axis=1)
        )

    def batch(
        self, places: np.ndarray, n_steps: np.ndarray, gamma: float, beta: float
    ) -> dict[str, np.ndarray]:
        """Each step with up to `n_steps` of rewards: fewer where its trajectory ends sooner."""
        columns, ends = self.columns, places
        rewards, taken = columns[Columns.REWARDS][places], np.ones(len(places), np.int64)
        for step in range(1, n_steps.max()):
            goes_on = (step < n_steps) & (columns["successor"][ends] >= 0)
            ends = np.where(goes_on, columns["successor"][ends], ends)
            rewards += goes_on * gamma**step * columns[Columns.REWARDS][ends]
            taken += goes_on
        return {
            Columns.OBS: columns[Columns.OBS][places],
            Columns.ACTIONS: columns[Columns.ACTIONS][places],
            Columns.REWARDS: rewards,
            Columns.NEXT_OBS: columns[Columns.NEXT_OBS][ends],
            Columns.TERMINATEDS: columns[Columns.TERMINATEDS][ends],
            "n_step": taken,
            "weights": (self._priorities.flat[places] / self._least.min()) ** -beta,
        }


class ColumnarReplayBuffer(PrioritizedEpisodeReplayBuffer):
    """A `Ring` for each module. Its base is only what tells RLlib to send it priorities."""

    def __init__(
        self,
        capacity: int,
        alpha: float,
        seed: int | None,
        is_trained: Callable[[str], bool] = bool,
    ) -> None:
        self.capacity, self.alpha, self.is_trained = capacity, alpha, is_trained
        self.rings: dict[str, Ring] = {}
        self.rng = np.random.default_rng(seed)
        self.metrics = MetricsLogger(root=False)
        self._drawn: dict[str, np.ndarray] = {}

    def __len__(self) -> int:
        return sum(map(len, self.rings.values()))

    def get_num_timesteps(self, module_id: str | None = None) -> int:
        return len(self) if module_id is None else len(self.rings[module_id])

    def add(self, episodes: Any, **_: Any) -> None:
        for module_id, chunks in chunks_by_module(episodes).items():
            if not self.is_trained(module_id):
                continue
            if module_id not in self.rings:
                self.rings[module_id] = Ring(self.capacity, self.alpha)
            self.rings[module_id].add(chunks)

    def sample(
        self,
        num_items: int,
        *,
        n_step: Any = 1,
        gamma: float = 0.99,
        beta: float | None = None,
        **_: Any,
    ) -> list[Transitions]:
        low, high = n_step if isinstance(n_step, tuple | list) else (n_step, n_step + 1)
        self._drawn = {key: ring.draw(num_items, self.rng) for key, ring in self.rings.items()}
        batches = {
            key: self.rings[key].batch(
                places, self.rng.integers(low, high, num_items), gamma, beta or 0.0
            )
            for key, places in self._drawn.items()
        }
        return [Transitions(batches)] if batches else []

    def update_priorities(self, priorities: np.ndarray, module_id: str | None = None) -> None:
        if self.alpha:
            module_id = module_id or DEFAULT_MODULE_ID
            self.rings[module_id].prioritize(self._drawn[module_id], np.asarray(priorities))

    def get_state(self) -> dict[str, Any]:
        rings = {module_id: ring.get_state() for module_id, ring in self.rings.items()}
        return {"rings": rings, "rng": self.rng.bit_generator.state}

    def set_state(self, state: dict[str, Any]) -> None:
        self.rings = {module_id: Ring(self.capacity, self.alpha) for module_id in state["rings"]}
        for module_id, ring in self.rings.items():
            ring.set_state(state["rings"][module_id])
        self.rng.bit_generator.state = state["rng"]

    def get_metrics(self) -> Any:
        self.metrics.log_value("num_env_steps_stored", len(self), window=1)
        return self.metrics.reduce()


def use_columnar_replay(*, algorithm: Any, **_: Any) -> None:
    """Called once `algorithm` is set up, since SAC accepts no other type of buffer in its config.

    Configs of format 1 name it as their `on_algorithm_init` callback.
    """
    config, settings = algorithm.config, algorithm.config.replay_buffer_config
    # Sequences and users' connectors need whole episodes, which RLlib's own buffers keep.
    is_recurrent = any(
        spec.model_config.get("use_lstm")
        for spec in config.get_multi_rl_module_spec(
            spaces=algorithm.spaces
        ).rl_module_specs.values()
    )
    if is_recurrent or config._learner_connector or settings["type"] not in KINDS:
        return
    if not getattr(config.learner_class, "reads_columns", False):
        return

    def is_trained(module_id: str) -> bool:
        trained = algorithm.config.policies_to_train
        return trained is None or callable(trained) or module_id in trained

    alpha = settings.get("alpha", 1.0) if "Prioritized" in settings["type"] else 0.0
    algorithm.local_replay_buffer = ColumnarReplayBuffer(
        int(settings.get("capacity", 10_000)), alpha, config.seed, is_trained
    )
