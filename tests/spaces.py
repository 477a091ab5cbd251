"""Random spaces and members of them, for seeded property tests."""

import numpy as np
from gymnasium import spaces
from ray.rllib.utils.spaces.repeated import Repeated

DTYPES = [np.float32, np.float64, np.float16, np.int64, np.int16, np.uint8, np.uint32]


def random_leaf(rng):
    shape = tuple(rng.integers(1, 4, rng.integers(0, 3)).tolist())
    kind = rng.integers(5)
    if kind == 0:
        return spaces.Discrete(rng.choice([1, 5, 300]), start=rng.choice([0, 0, -2, 3]))
    if kind == 1:
        counts = rng.integers(1, 5, shape or (2,))
        return spaces.MultiDiscrete(counts, start=rng.integers(-1, 2, counts.shape))
    if kind == 2:
        return spaces.MultiBinary(list(shape or (3,)))
    if kind == 3:
        return spaces.Box(-np.inf, np.inf, shape)
    return spaces.Box(2, 9, shape, DTYPES[rng.integers(len(DTYPES))])


def random_space(rng, depth=3, paddable=False):
    """`paddable` keeps to what RLlib's own sampler can hold."""
    kind = rng.integers(4 if paddable else 9) if depth else 0

    def child():
        return random_space(rng, depth - 1, paddable)

    if kind == 1:
        return spaces.Dict(
            [(str(key), child()) for key in rng.permutation(list("abc"))[: rng.integers(1, 4)]]
        )
    if kind == 2:
        return spaces.Tuple([child() for _ in range(rng.integers(1, 3))])
    if kind == 3:
        return Repeated(child(), int(rng.integers(1, 5)))
    if kind == 4:
        return spaces.Sequence(child())
    if kind == 5:
        row = spaces.Dict(b=random_leaf(rng), a=spaces.Tuple([random_leaf(rng)]))
        return spaces.Sequence(row if rng.random() < 0.5 else random_leaf(rng), stack=True)
    if kind == 6:
        return spaces.OneOf([child(), child()])
    if kind == 7:
        return spaces.Text(6, min_length=0, charset="abé ")
    if kind == 8:
        return spaces.Graph(
            spaces.Box(-1, 1, (2,)), spaces.Discrete(3) if rng.random() < 0.5 else None
        )
    return random_leaf(rng)


def member(space, rng, empty=0.25):
    """Unlike `space.sample()`, this is seeded throughout and often makes empty lists."""

    def length(most):
        return 0 if rng.random() < empty else int(rng.integers(1, most + 1))

    if isinstance(space, Repeated):
        return [member(space.child_space, rng, empty) for _ in range(length(space.max_len))]
    if isinstance(space, spaces.Dict):
        return {key: member(child, rng, empty) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(member(child, rng, empty) for child in space)
    if isinstance(space, spaces.OneOf):
        option = int(rng.integers(len(space.spaces)))
        return option, member(space.spaces[option], rng, empty)
    if isinstance(space, spaces.Sequence) and not space.stack:
        return tuple(member(space.feature_space, rng, empty) for _ in range(length(4)))
    if isinstance(space, spaces.Sequence):
        return stack(space.feature_space, length(4), rng)
    if isinstance(space, spaces.Graph):
        nodes = stack(space.node_space, length(4), rng)
        edges = length(5) if len(nodes) else 0
        if not edges:
            return spaces.GraphInstance(nodes, None, None)
        features = space.edge_space and stack(space.edge_space, edges, rng)
        return spaces.GraphInstance(nodes, features, rng.integers(len(nodes), size=(edges, 2)))
    space.seed(int(rng.integers(2**31)))
    return space.sample()


def stack(space, count, rng):
    if isinstance(space, spaces.Dict):
        return {key: stack(child, count, rng) for key, child in space.items()}
    if isinstance(space, spaces.Tuple):
        return tuple(stack(child, count, rng) for child in space)
    return np.array([member(space, rng) for _ in range(count)], space.dtype).reshape(
        count, *space.shape
    )


def assert_same(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key in expected:
            assert_same(actual[key], expected[key])
    elif isinstance(expected, list | tuple):
        assert type(actual) is type(expected)
        for mine, theirs in zip(actual, expected, strict=True):
            assert_same(mine, theirs)
    else:
        assert np.shape(actual) == np.shape(expected)
        np.testing.assert_array_equal(actual, expected)


def players_space(most=4):
    player = spaces.Dict(
        status=spaces.Box(-1, 1, (2,)),
        location=spaces.Box(-100, 100, (2,)),
        items=Repeated(spaces.Discrete(5), 3),
    )
    return Repeated(player, most)
