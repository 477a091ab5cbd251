"""Graphs built here, and Unity's own test models where they lie beside the checkout."""

import numpy as np
import onnx
import onnxruntime
import pytest

from rllib_ext import ModelRunner, ObservationError
from rllib_ext.errors import FormatError, SettingError
from tests.conftest import ROOT

MODELS = ROOT.parent / "shared" / "ml-agents" / "models"
needs_models = pytest.mark.skipif(not MODELS.is_dir(), reason="Unity's test models are not here.")


def write(tmp_path, inputs, outputs, body, **constants):
    declared = "".join(f", float[1] {name}" for name in constants)
    values = "".join(
        f"{name} = Constant<value = float[1] {{{value}}}>()\n" for name, value in constants.items()
    )
    text = (
        f'<ir_version: 8, opset_import: ["" : 13]> g ({inputs}) => ({outputs}{declared}) '
        f"{{{values}{body}}}"
    )
    onnx.save(onnx.parser.parse_model(text), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_older_inputs_are_generated(tmp_path):
    path = write(
        tmp_path,
        "float[B,2] vector_observation, float[B,2] epsilon, float[1] batch_size, float[1] "
        "sequence_length",
        "float[B,2] action",
        "action = Sum(vector_observation, epsilon, batch_size, sequence_length)",
        version_number=2, memory_size=0, is_continuous_control=1, action_output_shape=2,
    )  # fmt: skip
    requests = {agent: [[10.0], [20.0]] for agent in range(500)}
    assert ModelRunner(path, deterministic=True).act(requests)[0].tolist() == [511, 521]
    noisy, again = (np.array(list(ModelRunner(path, seed=3).act(requests).values())) for _ in "12")
    assert np.array_equal(noisy, again)
    assert (noisy - [511, 521]).std() == pytest.approx(1, abs=0.1)


def test_version_2_branches_and_the_previous_action(tmp_path):
    path = write(
        tmp_path,
        "float[B,4] vector_observation, float[B,2] prev_action",
        "float[B,4] discrete_actions, float[B,2] echo",
        "discrete_actions = Identity(vector_observation)\necho = Identity(prev_action)",
        version_number=2, memory_size=0, discrete_action_output_shape=4,
    )  # fmt: skip
    with pytest.raises(SettingError, match="branches="):
        ModelRunner(path)
    echoes = []
    runner = ModelRunner(
        path,
        deterministic=True,
        branches=[2, 2],
        appliers={"echo": lambda t, _: echoes.append(t[0].tolist())},
    )
    assert runner.act({"ann": [[0, 1, 1, 0]]})["ann"].tolist() == [1, 0]
    assert runner.act({"ann": [[0, 1, 1, 0]]}, action_masks={"ann": [1, 1, 0, 1]})[
        "ann"
    ].tolist() == [1, 1]
    runner.act({}, done=["ann"])
    runner.act({"ann": [[0, 1, 1, 0]]})
    assert echoes == [[0, 0], [1, 0], [0, 0]]

    def taken(mask, **options):
        runner = ModelRunner(path, deterministic=True, branches=[2, 2], **options)
        return runner.act({"ann": [[0, 1, 1, 0]]}, action_masks={"ann": mask})["ann"].tolist()

    from_mlagents_envs = [np.array([False, True]), np.array([True, False])]
    with pytest.raises(SettingError, match='mask_marks="forbidden"'):
        taken(from_mlagents_envs)
    assert taken(from_mlagents_envs, mask_marks="forbidden") == [0, 1]
    assert taken(from_mlagents_envs, mask_marks="allowed") == [1, 0]
    assert taken([0, 0, 0, 1]) == [0, 1]


def test_an_unknown_input_needs_a_generator_and_a_foreign_file_is_refused(tmp_path):
    graph = (
        "float[B,1] obs_0, float[B,1] wind",
        "float[B,1] continuous_actions",
        "continuous_actions = Add(obs_0, wind)",
    )
    path = write(
        tmp_path, *graph, version_number=3, memory_size=0, continuous_action_output_shape=1
    )
    with pytest.raises(FormatError, match="no generator: wind"):
        ModelRunner(path)
    runner = ModelRunner(path, generators={"wind": lambda batch: np.full((batch.size, 1), 2)})
    assert runner.act({"ann": [[1]]})["ann"].tolist() == [3]
    with pytest.raises(ObservationError, match=r"obs_0\[0\]: nan.*'bob'"):
        runner.act({"bob": [[np.nan]]})
    with pytest.raises(FormatError, match=r"neither from rllib_ext.export nor from Unity"):
        ModelRunner(write(tmp_path, *graph))


def bare(name, count, rng):
    session = onnxruntime.InferenceSession(MODELS / name)
    feeds = {i.name: rng.random((count, *i.shape[1:]), np.float32) for i in session.get_inputs()}
    for key, fill in (("action_masks", 1), ("recurrent_in", 0)):
        if key in feeds:
            feeds[key][:] = fill
    sensors = [values for key, values in feeds.items() if "obs" in key]
    return session, feeds, {agent: [values[agent] for values in sensors] for agent in range(count)}


@needs_models
@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("deterContinuous2vis8vec2action_v2_0.onnx", "continuous"),
        ("deterDiscrete1obs3action_v2_0.onnx", "discrete"),
    ],
)
def test_deterministic_outputs_equal_bare_onnxruntimes(name, kind):
    session, feeds, requests = bare(name, 9, np.random.default_rng(0))
    actions = ModelRunner(MODELS / name, deterministic=True).act(requests)
    np.testing.assert_array_equal(
        list(actions.values()), session.run([f"deterministic_{kind}_actions"], feeds)[0]
    )


@needs_models
@pytest.mark.parametrize(
    "name",
    [
        "continuous2vis8vec2action_v1_0.onnx",
        "discrete_rank2_vector_v2_0.onnx",
        "hybrid0vis53vec_3c_2daction_v1_0.onnx",
        "hybrid0vis8vec_2c_2_3d_v2_0.onnx",
    ],
)
def test_sampled_actions_have_bare_onnxruntimes_distribution(name):
    session, feeds, requests = bare(name, 1, np.random.default_rng(0))
    count = 3000
    feeds = {key: values.repeat(count, axis=0) for key, values in feeds.items()}
    names = [
        o.name
        for o in session.get_outputs()
        if o.name in ("continuous_actions", "discrete_actions")
    ]
    actions = list(
        ModelRunner(MODELS / name, seed=0).act(dict.fromkeys(range(count), requests[0])).values()
    )
    parts = zip(*actions, strict=True) if len(names) == 2 else [actions]
    for output, mine, theirs in zip(names, parts, session.run(names, feeds), strict=True):
        if output == "discrete_actions" and "v1_0" in name:
            assert np.mean(mine) == pytest.approx(np.exp(theirs[0, 1]), abs=0.05)
        else:
            assert np.mean(mine, axis=0) == pytest.approx(theirs.mean(axis=0), abs=0.12)
            assert np.std(mine, axis=0) == pytest.approx(theirs.std(axis=0), abs=0.12)
    with pytest.raises(SettingError, match="deterministic_"):
        ModelRunner(MODELS / name, deterministic=True)


@needs_models
def test_memory_entity_lists_and_seeds():
    name, states = "hybrid0vis8vec_2c_2_3d_v2_0.onnx", []
    session, feeds, requests = bare(name, 3, np.random.default_rng(0))
    runner = ModelRunner(MODELS / name)
    recall = runner.generator["recurrent_in"]
    runner.generator["recurrent_in"] = lambda batch: states.append(recall(batch)) or states[-1]
    runner.act(requests)
    runner.act(dict(reversed(requests.items())))
    np.testing.assert_allclose(states[1][::-1], session.run(["recurrent_out"], feeds)[0], atol=1e-6)

    def act(entities):
        runner = ModelRunner(MODELS / "discrete_rank2_vector_v2_0.onnx", seed=5)
        return list(
            runner.act({agent: [entities, np.ones(10), np.ones(8)] for agent in range(50)}).values()
        )

    np.testing.assert_array_equal(
        act(np.ones((3, 23))), act(np.pad(np.ones((3, 23)), [(0, 17), (0, 0)]))
    )
    np.testing.assert_array_equal(act([]), act(np.zeros((20, 23))))
    with pytest.raises(ObservationError, match="21 entities are more than the model's 20"):
        act(np.ones((21, 23)))


@needs_models
@pytest.mark.parametrize(
    ("name", "why"),
    [("obsolete_recurr_v1_0", "version 2 and has memory"), ("v1_0", "should hold 5 values")],
)
def test_the_awkward_files_are_refused_with_the_reason(name, why):
    with pytest.raises(FormatError, match=why):
        ModelRunner(MODELS / f"discrete1vis0vec_2_3action_{name}.onnx")


def test_a_crowd_is_checked_and_converted_as_each_agent_would_be(tmp_path):
    path = write(
        tmp_path,
        "float[B,1,1,1] obs_0",
        "float[B,1] continuous_actions",
        "continuous_actions = Flatten(obs_0)",
        version_number=3, memory_size=0, continuous_action_output_shape=1,
    )  # fmt: skip
    runner, crowd = ModelRunner(path), {n: [np.full((1, 1, 1), n, "f")] for n in range(20)}
    assert np.ravel(list(runner.act(crowd).values())).tolist() == list(range(20))
    assert runner.act({**crowd, "ann": [np.full((1, 1, 1), 255, np.uint8)]})["ann"] == 1
    for bad in ([np.full((1, 1, 1), np.nan, "f")], [], crowd[0] * 2, [np.zeros(2, "f")]):
        with pytest.raises(ObservationError, match="'bob'"):
            runner.act({**crowd, "bob": bad})
