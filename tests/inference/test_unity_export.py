"""Files for Unity ML-Agents: the rules of its loader, and acting as the live policy does."""

import json
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import tree
from gymnasium.spaces import Box, Sequence

from rllib_ext import ModelRunner, compute_actions, configure, evaluate, export
from rllib_ext.cli.main import main
from rllib_ext.errors import FormatError, SettingError
from rllib_ext.models import EntityRLModule
from tests.inference.shipped import algorithm, environment, episode
from tests.inference.test_unity import MODELS, needs_models
from tests.models import own as users
from tests.support import Scripted, config_for

pytestmark = [pytest.mark.xdist_group("shipped"), pytest.mark.usefixtures("local_ray")]

OURS = ["fields", "recall", "pointing", "sac", "dqn"]
USERS = ["own", "own_pointing", "flat"]
THEIRS = [
    "deterContinuous2vis8vec2action",
    "deterDiscrete1obs3action",
    "discrete_rank2_vector",
    "hybrid0vis8vec_2c_2_3d",
]
#: The manual of Unity's inference engine lists each of these for its CPU and its GPU.
OPERATORS = """
Abs Add And ArgMax Cast Concat ConstantOfShape Conv Div Elu Equal Erf Exp Gather Greater Identity
LeakyRelu Less Log MatMul Max Min Mul Neg RandomNormalLike RandomUniformLike Range ReduceMax
ReduceMean ReduceSum Relu Reshape Selu Shape Sigmoid Sign Slice Softmax Softplus Sqrt Sub Tanh
Transpose Where
"""
OF_TORCH = "Clip Constant Expand Gemm LSTM ScatterElements Squeeze Unsqueeze"
MOST = 6


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unity")

    def file(name):
        path, most = folder / f"{name}.onnx", 20 if name in ("sac", "dqn") else MOST
        if name in THEIRS:
            return MODELS / f"{name}_v2_0.onnx"
        return (
            path
            if path.exists()
            else export(algorithm(name), path, format="unity", max_lengths=most)
        )

    return file


def setup_of(path):
    return json.loads(Path(f"{path}.json").read_text())


def run(session, feeds):
    names = [own.name for own in session.get_outputs()]
    return dict(zip(names, session.run(None, feeds), strict=True))


def zeros(session, count):
    return {own.name: np.zeros((count, *own.shape[1:]), "f") for own in session.get_inputs()}


@pytest.mark.parametrize(
    "name", OURS + USERS + [pytest.param(own, marks=needs_models) for own in THEIRS]
)
def test_a_file_keeps_the_rules_of_unitys_loader(files, name):
    """Unity's own files show that the rules are stated rightly."""
    session = onnxruntime.InferenceSession(files(name))
    inputs = {own.name: own for own in session.get_inputs()}
    assert 7 <= onnx.load(files(name)).opset_import[0].version <= 15
    for own in inputs.values():
        assert own.type == "tensor(float)"
        assert [isinstance(size, int) for size in own.shape] == [False] + [True] * len(
            own.shape[1:]
        )
    sensors = inputs.keys() - {"action_masks", "recurrent_in"}
    assert sensors == {f"obs_{index}" for index in range(len(sensors))}
    assert all(len(inputs[own].shape) in (2, 3, 4) for own in sensors)

    for count in (1, 3):  # It is run on zeros at load, masks included.
        outputs = run(session, zeros(session, count))
        constants = {k: v for k, v in outputs.items() if k.endswith(("_shape", "_size", "_number"))}
        assert all(own.dtype == np.float32 for own in constants.values())
        assert constants["version_number"].tolist() == [3]
        memory = int(constants["memory_size"].item())
        assert ("recurrent_in" in inputs) == ("recurrent_out" in outputs) == (memory > 0)
        if memory:
            assert inputs["recurrent_in"].shape[1:] == [1, memory]
            assert outputs["recurrent_out"].shape == (count, 1, memory)
        assert {"continuous_actions", "discrete_actions"} & outputs.keys()
        if "continuous_actions" in outputs:
            size = constants["continuous_action_output_shape"].item()
            assert outputs["continuous_actions"].shape == (count, size)
            assert outputs["continuous_actions"].dtype == np.float32
            assert np.isfinite(outputs["continuous_actions"]).all()
        if "discrete_actions" in outputs:
            (branches,) = constants["discrete_action_output_shape"]
            assert inputs["action_masks"].shape[1] == branches.sum()
            assert outputs["discrete_actions"].shape == (count, len(branches))
            assert outputs["discrete_actions"].dtype.kind == "i"
            assert (outputs["discrete_actions"] < branches).all()


@pytest.mark.parametrize("name", OURS + USERS)
def test_a_file_needs_nothing_that_older_engines_lack(files, name):
    model = onnx.load(files(name))
    onnx.checker.check_model(model, full_check=True)
    known = OPERATORS + OF_TORCH * (name in USERS)
    assert {node.op_type for node in model.graph.node} <= set(known.split())
    graph = onnx.shape_inference.infer_shapes(model).graph
    types = {own.type.tensor_type.elem_type for own in graph.value_info}
    types |= {own.data_type for own in graph.initializer}
    assert types <= {onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.BOOL}
    sensors = setup_of(files(name))["sensors"]
    names = [own["name"] for own in sensors]
    assert names == sorted(names, key=lambda name: re.sub("_", "", name).lower())
    shapes = {
        own.name: own.shape[1:] for own in onnxruntime.InferenceSession(files(name)).get_inputs()
    }
    assert all(shapes[own["input"]] == own["shape"] for own in sensors)


def room(rows, most, size):
    return [len(rows), *np.ravel(rows), *[0] * (most - len(rows)) * size]


def agent_of_fields(seen, *_):
    """As a game's code would fill the sensors, by the page beside the file."""
    option, order = seen["order"]
    nodes, edges, links = seen["roads"]
    letters = sorted(environment("fields").observation_space["order"][1].character_set)
    text = room([letters.index(own) for own in order], 4, 1) if option else [0] * 5
    squad, players = seen["squad"], seen["players"]
    return [
        [[1, number, *row] for number, row in enumerate(seen["cars"]) if row[0]],
        [[1, *row] for row in seen["path"]],
        [[1, *room(own["items"], 3, 1), *own["location"], *own["status"]] for own in players],
        [[1, *row] for row in nodes],
        [] if links is None else [[1, *link, edges[at]] for at, link in enumerate(links)],
        [[1, hp, *on] for hp, on in zip(squad["hp"], squad["on"][0], strict=True)],
        seen["view"].transpose(2, 0, 1) / 255,
        [
            *seen["grid"].ravel(), *seen["home"], seen["level"],
            1 - option, 0 if option else order, option, *text, *seen["table"].ravel(),
        ],
    ], None  # fmt: skip


def agent_of_recall(seen, last, reward):
    mask = np.concatenate([seen["action_mask"]["aim"], seen["action_mask"]["move"]])
    return [[[1, *row] for row in seen["foes"]], [*last, reward]], mask


def agent_of_own(seen, _, reward):
    return agent_of_recall(seen, [], reward)


def agent_of_pointing(seen, *_):
    towers = [[1, number, seen["hp"][number]] for number in np.flatnonzero(seen["alive"])]
    mask = [*seen["action_mask"]["stance"], *[1] * (MOST + 3)]
    return [[[1, foe] for foe in seen["foes"]], towers], mask


def as_unity_gives(action, setup):
    """The continuous and the discrete actions, from one as the environment takes it."""
    leaves = [np.ravel(leaf) for leaf in tree.flatten(action)]
    floats, choices = (
        [number for leaf in leaves if (leaf.dtype.kind == "f") == kind for number in leaf]
        for kind in (True, False)
    )
    return [*floats, *np.subtract(choices, [own["start"] for own in setup["discrete_branches"]])]


@pytest.mark.parametrize(
    ("name", "agent"),
    [
        ("fields", agent_of_fields),
        ("recall", agent_of_recall),
        ("own", agent_of_own),
        ("pointing", agent_of_pointing),
        ("own_pointing", agent_of_pointing),
    ],
)
def test_the_reader_of_unity_models_acts_as_the_policy(files, tmp_path, name, agent):
    reward, last, sees_reward = 0.0, {}, name in ("recall", "own")
    generators = {"prev_reward": lambda own: np.full(own.size, reward)} if sees_reward else {}
    plain = export(algorithm(name), tmp_path / "plain.onnx")
    policy = ModelRunner(plain, deterministic=True, generators=generators)
    reader, setup = ModelRunner(files(name), deterministic=True), setup_of(files(name))
    for seen in episode(name, agents=12, steps=5):
        expected = policy.act(seen)
        if agent is agent_of_pointing:  # It has no memory, so the live model can be asked as well.
            live = compute_actions(algorithm(name), list(seen.values()))
            expected = dict(zip(seen, live, strict=True))
        given = {key: agent(own, last.get(key, [0, 0]), reward) for key, own in seen.items()}
        sensors, masks = ({key: own[index] for key, own in given.items()} for index in (0, 1))
        last = reader.act(sensors, action_masks=masks)
        for key, action in last.items():
            wanted = as_unity_gives(expected[key], setup)
            np.testing.assert_allclose(np.hstack(action), wanted, atol=1e-4)
        reward += 0.5


@pytest.mark.parametrize("name", OURS)
def test_the_sample_cases_hold(files, name):
    session = onnxruntime.InferenceSession(files(name))
    feeds = zeros(session, 1)
    for case in setup_of(files(name))["cases"]:
        feeds |= {key: np.float32([case[key]]) for key in feeds if key != "recurrent_in"}
        outputs = run(session, feeds)
        (*kinds,) = case.keys() - feeds.keys()
        assert kinds
        for kind in kinds:
            np.testing.assert_allclose(outputs[f"deterministic_{kind}"][0], case[kind], atol=1e-4)
        feeds |= {"recurrent_in": outputs["recurrent_out"]} if "recurrent_in" in feeds else {}


def test_sampling_in_the_graph_has_the_policys_distribution_and_obeys_masks(files, tmp_path):
    seen = next(own for own in episode("pointing", agents=9)[0].values() if len(own["foes"]) > 1)
    seen["action_mask"]["stance"][:] = 0, 1
    sensors, mask = agent_of_pointing(seen)
    agents, setup = range(2000), setup_of(files("pointing"))
    ours = ModelRunner(files("pointing"), seed=0).act(
        dict.fromkeys(agents, sensors), action_masks=dict.fromkeys(agents, mask)
    )
    ours = np.array(list(map(np.hstack, ours.values())))
    live = compute_actions(algorithm("pointing"), [seen] * len(agents), explore=True)
    live = np.array([as_unity_gives(action, setup) for action in live])
    assert (
        set(ours[:, 1]) == {1} and len(set(ours[:, 2])) > 1 and set(ours[:, 2]) == set(live[:, 2])
    )
    for figure in (np.mean, np.std):
        np.testing.assert_allclose(figure(ours, 0), figure(live, 0), atol=0.15 * live.std(0).max())


def test_the_command_writes_the_page_for_the_agent(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)  # So that what the command adds is undone.
    algorithm("recall").save(str(tmp_path / "saved"))
    arguments = ["export", "saved", "bot.onnx", "--format", "unity", "--verbose"]
    with pytest.raises(SettingError, match="--max-length foes=20"):
        main(arguments)
    with pytest.raises(SettingError, match="one number for all lists, or LIST=N for each"):
        main([*arguments, "--max-length", "3", "--max-length", "foes=7"])
    assert main([*arguments, "--max-length", "foes=7"]) == 0
    assert "bot.onnx.md" in capsys.readouterr().out
    algorithm("fields").save(str(tmp_path / "unmasked"))
    for options, is_warned in (([], True), (["--mask-input"], False)):
        assert main(["export", "unmasked", "--verbose", *options]) == 0
        assert ("need --mask-input" in capsys.readouterr().out) == is_warned
    page = Path("bot.onnx.md").read_text()
    for words in (
        "| Vector Observation: Space Size | 3 |",
        "| Branch 0 Size | 4 |",
        "`00_foes`, the Observable Size 3 and the Max Num Observables 7",
        "| 1 to 2 | `obs.foes[]` |",
        "| `DiscreteActions[1] + 1` | `action.move` |",
        "takes the place of `obs.action_mask.aim`",
    ):
        assert words in page
    with pytest.raises(FormatError, match="in Unity's format"):
        evaluate("bot.onnx")


@pytest.mark.parametrize(
    ("name", "max_lengths", "message"),
    [
        ("army", 4, r'action\["aims"\] is a ForEach'),
        ("legacy", 4, r'action\["moves"\] is a ForEach'),
        ("fields", {"path": 3}, r"none for obs.roads.nodes, obs.roads.edges, obs.squad\."),
        ("fields", {"player": 3}, "Did you mean 'players'"),
        ("recall", 0, "whole numbers from 1"),
        ("recall", 10**6, "obs.foes cannot be flattened"),
    ],
)
def test_what_unity_cannot_express_is_refused_by_name(tmp_path, name, max_lengths, message):
    with pytest.raises(SettingError, match=message):
        export(algorithm(name), tmp_path / "policy.onnx", format="unity", max_lengths=max_lengths)
    assert not list(tmp_path.iterdir())


def test_models_that_unity_cannot_run_are_refused_by_name(build, tmp_path):
    from ray.rllib.core.rl_module.rl_module import RLModuleSpec

    class Own(EntityRLModule):
        def _forward(self, batch, **kwargs):
            return super()._forward(batch)

    def refusal(algo):
        with pytest.raises(SettingError) as caught:
            export(algo, tmp_path / "policy.onnx", format="unity")
        return str(caught.value)

    def config(stack="rlmodule", model=None, **spaces):
        return config_for(stack, Scripted, env_config=spaces, model=model)

    own = config().rl_module(rl_module_spec=RLModuleSpec(Own))
    assert refusal(build(configure(own))).startswith("Own._forward has no export for Unity")
    flat = config("modelv2", {"custom_model": users.Flat})
    assert refusal(build(configure(flat))).startswith("Flat reads obs[].items itself")
    gru = config().rl_module(rl_module_spec=RLModuleSpec(users.Recurrent))
    assert "needs the ONNX operator GRU" in refusal(build(configure(gru)))
    pair = config(actions=environment("recall").observation_space["action_mask"])
    assert refusal(build(configure(pair, chain=True))).startswith("action is a Chain")
    recalling = {"use_lstm": True, "lstm_use_prev_action": True, "lstm_cell_size": 4}
    floats = config("modelv2", recalling, actions=Box(-1, 1, (1,)))
    assert "lstm_use_prev_action with action, a Box" in refusal(build(configure(floats)))
    nested = config(observations=Sequence(Sequence(Box(0, 1, ()))))
    assert "none for obs, obs[]." in refusal(build(configure(nested)))
    clock = build(configure(config(observations=Box(1e9, 1e9 + 10, (1,), np.float64))))
    assert refusal(clock).startswith("obs lies near 1e+09")
