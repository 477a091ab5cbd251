"""Weights that are carried to other spaces compute what they did. None of this starts Ray."""

import numpy as np
import pytest
import torch
from gymnasium.spaces import (
    Box,
    Dict,
    Discrete,
    Graph,
    MultiBinary,
    MultiDiscrete,
    Sequence,
    Text,
    Tuple,
)

from rllib_ext import Chain, ForEach, Select
from rllib_ext.errors import SettingError
from rllib_ext.models.encoder.statistics import Row
from rllib_ext.models.rl_module import EntityRLModule
from rllib_ext.rllib.warm_start.carrying import MARGIN
from rllib_ext.rllib.warm_start.contents import Contents
from rllib_ext.rllib.warm_start.settings import options_of
from rllib_ext.rllib.warm_start.transfer import transfer
from tests.models import own
from tests.spaces import member

POINT = Box(-1, 1, (2,))
THINGS = Sequence(Dict(place=POINT, kind=Discrete(3)))


def module(space, actions=None, model=None, shaken=True, kind=EntityRLModule, **options):
    """`shaken` moves the weights that start at zero, so that they count."""
    config = {"fcnet_hiddens": [16], "vf_share_layers": False, **(model or {})}
    config |= {"entity" if kind is EntityRLModule else "options": {"width": 8, **options}}
    made = kind(observation_space=space, action_space=actions or Discrete(3), model_config=config)
    for weight in made.parameters() if shaken else ():
        weight.data += 0.3 * torch.randn_like(weight)
    return made


def carried(old, space, actions=None, model=None, **options):
    """A module for other spaces with the weights of `old`, and what it says of them."""
    if type(old) is EntityRLModule:
        inherited = options_of(Contents(old, True)).items()
        options = {name.removeprefix("options."): value for name, value in inherited} | options
    new = module(space, actions or old.action_space, model, False, type(old), **options)
    return new, " ".join(" ".join(transfer(Contents(old, True), Contents(new, True))).split())


@torch.no_grad()
def outputs(model, observations):
    """The logits, and then the value."""
    batch = {
        "obs": model.network.layout.pack(observations)
        if hasattr(model, "network")
        else observations
    }
    logits = model._forward(batch)["action_dist_inputs"]
    return torch.cat([logits, model.compute_values(batch)[:, None]], 1).numpy()


def samples(space, count=12):
    rng = np.random.default_rng(0)
    return [member(space, rng) for _ in range(count)]


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-3)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def any_space(rng, depth):
    size = int(rng.integers(1, 4))
    counts = rng.choice([2, 5, 15, 40, 70], size)
    leaves = [
        lambda: Box(-2, 5, (size,)),
        lambda: Box(-np.inf, np.inf, (size, 2)),
        lambda: Discrete(counts[0], start=size - 2),
        lambda: MultiDiscrete(counts),
        lambda: MultiBinary(size),
        lambda: Text(4, charset="bdf"),
    ]
    if not depth or rng.random() < 0.25:
        return leaves[rng.integers(len(leaves))]()
    if rng.random() < 0.4:
        return Sequence(any_space(rng, depth - 1))
    return Dict({name: any_space(rng, depth - 1) for name in "bdf"[:size]})


def grown(space, rng):
    """A space with more in it, and what turns an old observation into one of it."""
    more, is_changed = int(rng.choice([1, 3, 40])), rng.random() < 0.7
    if isinstance(space, Dict):
        kept = {name: grown(field, rng) for name, field in space.items()}
        added = {
            name: any_space(rng, 1) for name in rng.choice(list("aceg"), 2 * is_changed).tolist()
        }
        fields = [*added.items(), *((name, field) for name, (field, _) in kept.items())]
        return (
            Dict([fields[index] for index in rng.permutation(len(fields))]),
            lambda seen: (
                {name: lift(seen[name]) for name, (_, lift) in kept.items()}
                | {name: member(field, rng) for name, field in added.items()}
            ),
        )
    if isinstance(space, Sequence):
        row, lift = grown(space.feature_space, rng)
        return Sequence(row), lambda rows: tuple(map(lift, rows))
    if not is_changed:
        return space, lambda seen: seen
    if isinstance(space, Discrete):
        return Discrete(space.n + more + 1, start=space.start - 1), lambda seen: seen
    if isinstance(space, Text):
        return Text(6, charset="abcdef"), lambda seen: seen
    if isinstance(space, MultiDiscrete):
        return MultiDiscrete([*space.nvec + more, 3]), lambda seen: np.append(seen, 2)
    shape = tuple(size + 1 for size in space.shape)
    larger = MultiBinary(shape[0]) if isinstance(space, MultiBinary) else Box(-9, 9, shape)
    return larger, lambda seen: np.pad(seen, (0, 1), constant_values=1)


@pytest.mark.parametrize("seed", range(24))
def test_any_growth_of_a_space_and_the_way_back_change_no_output(seed):
    rng = np.random.default_rng(seed)
    space = Dict(d=any_space(rng, 3), f=Sequence(any_space(rng, 2)))
    larger, lift = grown(space, rng)
    actions = Dict(move=Discrete(3), pick=Select("f", 6))
    old = module(space, actions, attention_layers=seed % 2, position=seed % 3 > 0)
    seen = samples(space)
    new, _ = carried(old, larger, position=True, attention_layers=seed % 2 * 2)
    assert_close(outputs(new, list(map(lift, seen))), outputs(old, seen))
    assert_close(outputs(carried(new, space)[0], seen), outputs(old, seen))


def test_it_says_what_was_kept_added_and_dropped():
    old = module(Dict(things=THINGS, me=POINT, fuel=Discrete(4), old=Sequence(POINT)))
    things = Sequence(Dict(place=Box(-1, 1, (3,)), kind=Discrete(5), hp=POINT))
    space = Dict(things=things, me=POINT, fuel=Discrete(3), foes=THINGS)
    assert carried(old, space, Discrete(4))[1].startswith(
        "Kept: obs.fuel; obs.me; obs.things; action; obs.things[].kind; obs.things[].place "
        "Added: obs.foes; obs.things[].hp; action = 3; obs.things[].kind = 3, 4; "
        "obs.things[].place at [2] Dropped: obs.old; obs.fuel = 3"
    )


def test_a_dropped_field_has_its_usual_value():
    space = Dict(me=POINT, heat=Box(0, 100, (1,)), coin=Discrete(2), things=THINGS)
    old = module(space, model=(linear := {"fcnet_activation": "linear"}))
    old.entities.weight("obs_heat/running_statistics")[Row.CENTRE] = 80
    new, _ = carried(old, Dict(me=POINT), model=linear)
    usual = [{"me": [0.3, -1], "heat": [80], "coin": side, "things": ()} for side in (0, 1)]
    assert_close(outputs(new, [{"me": [0.3, -1]}])[0], outputs(old, usual).mean(axis=0))


def test_all_that_is_new_can_be_learned():
    old = module(Dict(things=THINGS, card=Discrete(6), hand=MultiDiscrete([70])))
    row = Dict(place=POINT, kind=Discrete(3), items=Sequence(Discrete(3)))
    space = Dict(things=Sequence(row), card=Discrete(80), hand=MultiDiscrete([70, 2]), foes=THINGS)
    new, _ = carried(old, space, Discrete(4), attention_layers=1)
    batch = {"obs": new.network.layout.pack(samples(space))}
    optimizer = torch.optim.SGD(new.parameters(), 0.01)
    for _ in range(3):
        optimizer.zero_grad()
        logits = new._forward(batch)["action_dist_inputs"]
        (new.compute_values(batch).mean() - logits.log_softmax(1)[:, 3].mean()).backward()
        optimizer.step()
    assert [name for name, weight in new.named_parameters() if not weight.grad.any()] == []


def test_old_statistics_hold_still_and_those_of_a_new_number_settle_at_once():
    old, rng = module(Box(-np.inf, np.inf, (1,))), np.random.default_rng(0)
    name = "obs/running_statistics"
    table = old.entities.read_statistics(name)
    table = old.network.weights.statistics[name].updated(table, rng.normal(5, 2, (500, 1)), 1e5)
    old.entities.write_statistics(name, table)
    new, _ = carried(old, Box(-np.inf, np.inf, (2,)))
    rows = rng.normal([6, 100], [2, 30], (500, 2))
    table = new.network.weights.statistics[name].updated(
        new.entities.read_statistics(name), rows, 500
    )
    np.testing.assert_allclose(table[[Row.CENTRE, Row.SPREAD]], [[5, 100], [2, 30]], rtol=0.1)


def test_actions_gain_parts_choices_and_other_bounds():
    old = module(POINT, Dict(go=Discrete(3), aim=Box(-1, 1, (1,)), pay=MultiDiscrete([2, 3])))
    actions = Dict(aim=Box(0, 4, (2,)), go=Discrete(5, start=-1), new=Discrete(2))
    seen = samples(POINT)
    before, after = outputs(old, seen), outputs(carried(old, POINT, actions)[0], seen)
    assert_close(2 + 2 * after[:, 0], before[:, 0])
    assert_close(2 * np.exp(after[:, 2]), np.exp(before[:, 1]))
    assert_close(after[:, 5:8], before[:, 2:5])
    assert_close(after[:, 4], before[:, 2:5].mean(axis=1) - MARGIN - np.log(2))
    assert not after[:, [1, 3, 9, 10]].any()


def test_a_whole_space_is_followed_into_a_dict_and_out_again():
    old, seen = module(THINGS), samples(THINGS)
    space, actions = Dict(a=POINT, all=THINGS), Tuple([Discrete(3), Discrete(2)])
    new, said = carried(old, space, actions)
    assert said.startswith("obs is now obs.all. action is now action[0].")
    after = outputs(new, [{"a": [1, 1], "all": own} for own in seen])
    assert_close(after[:, [0, 1, 2, -1]], outputs(old, seen))
    assert_close(outputs(carried(new, THINGS, Discrete(3))[0], seen), outputs(old, seen))


def test_images_graphs_and_relative_fields_stay_beside_new_ones():
    space = Dict(map=Box(0, 255, (6, 6, 3), np.uint8), net=Graph(POINT, None), things=THINGS)
    old, seen = module(space, relative={"things.place": 0}), samples(space)
    larger = Dict(dict(space) | {"a": POINT, "net": Graph(POINT, Discrete(2))})
    new, _ = carried(old, larger, relative={"things.place": 0})

    def lifted(own):
        links = own["net"].edge_links
        edges = None if links is None else np.ones(len(links), int)
        return own | {"a": [1, 0], "net": own["net"]._replace(edges=edges)}

    assert_close(outputs(new, list(map(lifted, seen))), outputs(old, seen))


@torch.no_grad()
def likeliest(model, observations):
    choices = model.network.choices
    batch = choices.with_noise(model.network.layout.pack(observations), None)
    _, *columns = model._forward({"obs": batch})["action_dist_inputs"]
    return {own.part.name: columns[own.number].numpy() for own in choices.tree.singles}


def test_a_structured_action_gains_parts_and_choices():
    def actions(moves, first, last):
        order = Chain(
            **first, move=Discrete(moves), foe=Select(["foes", "units"]), force=POINT, **last
        )
        return Dict(
            orders=ForEach("units", order), **{name: ForEach("foes", POINT) for name in last}
        )

    space = Dict(units=THINGS, foes=THINGS)
    old, seen = module(space, actions(3, {}, {})), samples(space)
    row = Dict(hp=POINT, place=POINT, kind=Discrete(4))
    larger = Dict(units=Sequence(row), foes=THINGS, clock=POINT)
    new, _ = carried(old, larger, actions(4, {"shout": Discrete(2)}, {"aims": Discrete(2)}))
    lifted = [
        own | {"clock": [1, 1], "units": [unit | {"hp": [1, 0]} for unit in own["units"]]}
        for own in seen
    ]
    after, back = likeliest(new, lifted), likeliest(carried(new, space, old.action_space)[0], seen)
    for name, expected in likeliest(old, seen).items():
        assert_close(after[name], expected)
        assert_close(back[name], expected)


def test_a_plain_action_becomes_part_of_a_structured_one():
    space, free = Dict(units=THINGS, me=POINT), {"free_log_std": True}
    old, seen = module(space, POINT, free), samples(space)
    new, _ = carried(old, space, Chain(go=Discrete(3), aim=POINT, all=ForEach("units", POINT)))
    assert_close(likeliest(new, seen)['action["aim"]'], outputs(old, seen)[:, :2])
    assert_close(new.entities.weight("head/action__aim__/log_deviations").data, old.pi.log_std.data)
    old = module(space, Dict(a=Discrete(2), b=Discrete(3)), width=12)
    new, _ = carried(old, space, Chain(b=Discrete(4), a=Discrete(2)))
    after, before = likeliest(new, seen), outputs(old, seen)
    assert_close(after['action["a"]'][:, 0], before[:, :2].argmax(axis=1))
    assert_close(after['action["b"]'][:, 0], before[:, 2:5].argmax(axis=1))


def test_a_model_of_your_own_follows_by_its_encoder_and_head():
    space = Dict(me=POINT, things=THINGS)
    old, seen = module(space, kind=own.Module), samples(space)
    new, _ = carried(old, Dict(a=Discrete(2), me=POINT, things=THINGS), Discrete(4))
    after = outputs(new, [own | {"a": 1} for own in seen])
    assert_close(after[:, [0, 1, 2, 4]], outputs(old, seen))
    with pytest.raises(SettingError, match="do not tell which reads the features of 'encoder'"):
        wide = Box(-1, 1, (30,))
        carried(module(Dict(a=POINT, b=wide), kind=own.Module), Dict(b=wide, c=POINT))
    with pytest.raises(SettingError, match=r"'last\.weight' is new"):
        carried(old, space, model={"layer": torch.nn.PReLU})


BASE = {"things": THINGS, "card": Discrete(20), "bags": Sequence(Sequence(Discrete(3)))}
AB, BA = Chain(a=Discrete(2), b=Discrete(2)), Chain(b=Discrete(2), a=Discrete(2))


@pytest.mark.parametrize(
    ("before", "after", "words"),
    [
        ({}, {"width": 16}, "option 'width'"),
        ({}, {"model": {"fcnet_hiddens": [8]}}, r"Set 'fcnet_hiddens' to \[16\]"),
        ({}, {"model": {"fcnet_activation": "relu"}}, "Set 'fcnet_activation' to 'tanh'"),
        ({}, {"model": {"use_lstm": True}}, "Set 'use_lstm' to False"),
        ({"actions": POINT}, {"model": {"free_log_std": True}}, "'free_log_std' to false"),
        ({"history": 2}, {"history": 1}, "'history' was 2, and is 1"),
        ({}, {"position": False}, "'position' was True"),
        ({"attention_layers": 1}, {"attention_layers": 0}, "'attention_layers' was 1"),
        ({"attention_layers": 1}, {"attention_heads": 4}, "'attention_heads' was 2"),
        ({"attention_layers": 1}, {"fields": {"foes": THINGS}, "forms": {}}, "'attending'"),
        ({}, {"fields": {"card": Discrete(99)}, "forms": {}}, "forms to {'obs.card': 20}"),
        ({}, {"fields": {"bags": Sequence(Sequence(Discrete(17)))}, "forms": {}}, "'counted'"),
        ({}, {"fields": {"card": POINT}}, "obs.card was categories, and is numbers"),
        ({}, {"relative": {"things.place": 0}}, "option 'relative' is row 0"),
        ({}, {"actions": Dict(a=Discrete(3), b=Discrete(3))}, "No part of the action has its old"),
        ({"actions": AB}, {"actions": Dict(AB.spaces)}, "Other layers choose such actions"),
        ({"actions": Discrete(9)}, {"actions": Chain(a=Discrete(9), b=POINT)}, "room for 4"),
        ({"actions": AB}, {"actions": BA}, "Keep the order of the Chain"),
        (
            {"actions": Select("things")},
            {"actions": Select(["things", "bags"])},
            "Select of its own",
        ),
    ],
)
def test_what_cannot_be_exact_is_refused_by_name(before, after, words):
    old, after = module(Dict(BASE), **before), dict(after)
    with pytest.raises(SettingError, match=words):
        carried(old, Dict(BASE | after.pop("fields", {})), **after)
