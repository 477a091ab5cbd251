"""One player against another, in each seat that they can take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ray.rllib.env.env_context import EnvContext

from rllib_ext.errors import SettingError
from rllib_ext.rollout.collector import Rollout
from rllib_ext.rollout.info_numbers import means
from rllib_ext.rollout.samplers import PolicySampler

from .environments import env_factory, possible_agents
from .figures import finished_episodes, standing, summary
from .heuristics import Script, scripted_sampler, scripts
from .mapper import Mapper
from .playing import Lineup, played
from .self_play import Matchmaker, side_of
from .trained import Trained


@dataclass
class Player:
    """A `script`, or else what is `trained`: by default its learners, or only `policy_id`."""

    name: str
    script: Script | None = None
    trained: Trained | None = None
    policy_id: str | None = None
    #: The config whose mapping says which agents it is for. Without one, it is for all.
    config: Any = None

    @classmethod
    def of_lineup(cls, lineup: Lineup) -> "Player":
        """Whoever plays in the place of its learners."""
        first, *others = lineup.learners()
        name = "learners" if others else first
        return cls(name, lineup.stand_in, lineup.trained, config=lineup.config)

    @classmethod
    def of_pool(cls, name: str, lineup: Lineup) -> "Player":
        return cls(name, scripts(lineup.config).get(name), lineup.trained, name, lineup.config)

    def policy_for(self, agent: Any, spaces: dict[Any, Any]) -> str | None:
        """None if it cannot play this agent. `spaces` are those of all agents."""
        if self.config is None:
            return self.name
        own = [self.policy_id] if self.policy_id else Lineup(self.config).learners()
        alike = [other for other in spaces if repr(spaces[other]) == repr(spaces[agent])]
        mapper, mapping = Mapper(self.config, 0), self.config.policy_mapping_fn
        for other in (agent, *alike):
            is_league = isinstance(mapping, Matchmaker)
            mapped = (
                mapping.candidates(other) if is_league else [mapper.map(other, mapper.new_view())]
            )
            if found := [name for name in own if name in mapped]:
                return found[0]
        return None

    def sampler(
        self, policy_id: str, spaces: Any, config: Any, explore: bool, seed: Any
    ) -> PolicySampler:
        if self.script is None and self.trained:
            return self.trained.sampler(self.trained.policy(policy_id, spaces), explore, seed)
        assert self.script
        return scripted_sampler(self.name, self.script, spaces, config, seed, explore)


@dataclass
class Seats:
    """An environment's agents, by side."""

    agents: dict[str, list[Any]]
    spaces: dict[Any, Any]
    of: Callable[[Any], str]

    @classmethod
    def find(cls, config: Any, sides: Sequence[str] | None = None) -> "Seats":
        """By `sides`, else by self-play's, else by the policies, else by the agents' names."""
        env = env_factory(config)(EnvContext(config.env_config, 0, num_workers=0))
        agents, core = possible_agents(env), env.unwrapped
        spaces = {a: (core.get_observation_space(a), core.get_action_space(a)) for a in agents}
        env.close()
        patterns, mapper = (
            sides or getattr(config.policy_mapping_fn, "sides", None),
            Mapper(config, 0),
        )
        view = mapper.new_view()
        ways: list[Callable[[Any], str]] = [
            lambda agent: mapper.map(agent, view),
            lambda agent: str(agent).rpartition("_")[0] or str(agent),
            str,
        ]
        for way in [lambda agent: _named(patterns[side_of(agent, patterns)])] if patterns else ways:
            if len(names := dict.fromkeys(map(way, agents))) > 1:
                return cls(
                    {name: [a for a in agents if way(a) == name] for name in names}, spaces, way
                )
        raise SettingError("An opponent needs an environment whose possible_agents have two sides.")


def _named(pattern: str) -> str:
    return pattern.removesuffix("_*")


@dataclass
class _Seating:
    """`first` takes the `seat`, and `second` all others."""

    seats: Seats
    seat: str
    first: Player
    second: Player

    def __post_init__(self) -> None:
        #: By agent, its player and that one's policy.
        self.chosen, self._keys = {}, dict[Any, str]()
        for agent in self.seats.spaces:
            player = self.first if self.seats.of(agent) == self.seat else self.second
            self.chosen[agent] = player, player.policy_for(agent, self.seats.spaces)

    @property
    def is_possible(self) -> bool:
        return all(policy_id is not None for _, policy_id in self.chosen.values())

    def player_of(self, agent: Any) -> str:
        return (self.first if self.seats.of(agent) == self.seat else self.second).name

    def __call__(self, agent: Any, *args: Any, **kwargs: Any) -> str:
        """The `policy_mapping_fn`. Agents of one side, policy and spaces share a sampler."""
        return self._keys[
            agent if agent in self._keys else self.seats.agents[self.seats.of(agent)][0]
        ]

    def samplers(self, config: Any, explore: bool, seed: int) -> dict[str, PolicySampler]:
        found, kinds = dict[str, PolicySampler](), dict[Any, str]()
        for agent, (player, policy_id) in self.chosen.items():
            spaces = self.seats.spaces[agent]
            kind = (self.seats.of(agent), policy_id, repr(spaces))
            key = self._keys[agent] = kinds.setdefault(kind, f"{player.name} as {agent}")
            if key not in found:
                found[key] = player.sampler(
                    str(policy_id), spaces, config, explore, [seed, len(found)]
                )
        return found


def seatings(seats: Seats, first: Player, second: Player) -> list[Any]:
    found = (_Seating(seats, seat, first, second) for seat in seats.agents)
    return [own for own in found if own.is_possible]


def match(
    lineup: Lineup,
    first: Player,
    second: Player,
    episodes: int,
    seed: int,
    seats: Seats | None = None,
    play: Callable[[Lineup, int, int], tuple[Rollout, dict[str, Any]]] = played,
) -> dict[str, Any]:
    """The `episodes` are shared out among the seats, each of which meets the same seeds."""
    second = replace(second, name="opponent") if second.name == first.name else second
    if not (possible := seatings(seats or Seats.find(lineup.config), first, second)):
        raise SettingError(f"{first.name} and {second.name} were trained for the same side.")
    rollouts, by_seat, infos = [], {}, {}
    for number, seating in enumerate(possible[:episodes]):
        count = len(range(number, episodes, len(possible)))
        rollout, more = play(replace(lineup, seating=seating), count, seed)
        rollouts.append(rollout)
        infos[seating.seat] = more.get("info")
        by_seat[seating.seat] = [
            own.scores(seating.player_of) for own in finished_episodes(rollout)
        ]
    games, policies = [game for own in by_seat.values() for game in own], dict[str, Any]()
    names = list(possible[0].seats.agents)
    for player in (first, second):
        policies[player.name] = standing(player.name, games) | {"seats": {}}
        for seat, own in by_seat.items():
            taken = (
                seat if player is first else " and ".join(name for name in names if name != seat)
            )
            policies[player.name]["seats"][taken] = standing(player.name, own, among=games)
    return (
        summary(*rollouts)
        | {"policies": policies}
        | _mean_infos(list(filter(None, infos.values())))
    )


def _mean_infos(by_seat: list[dict[str, Any]]) -> dict[str, Any]:
    sums = [
        {(name, kind): [value, 1.0] for name, own in infos.items() for kind, value in own.items()}
        for infos in by_seat
    ]
    return {"info": means(sums)} if sums else {}
