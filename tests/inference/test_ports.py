"""What a host in another language gets: finished actions, the JSON, and the JavaScript example."""

import json
import shutil
import subprocess

import numpy as np
import onnxruntime
import pytest

from rllib_ext import ModelRunner, export
from rllib_ext.errors import SettingError
from rllib_ext.inference.exported import ExportedPolicy
from rllib_ext.inference.tensors import Batch
from tests.conftest import ROOT
from tests.inference.shipped import POLICIES, algorithm, environment, episode, numbers

EXAMPLE = ROOT / "examples" / "javascript"
pytestmark = [pytest.mark.xdist_group("shipped"), pytest.mark.usefixtures("local_ray")]
needs_node = pytest.mark.skipif(not shutil.which("npm"), reason="Node.js is not installed.")

PLAY = """
import { readFileSync } from "node:fs";
import * as ort from "onnxruntime-node";
import { Policy } from "./policy.mjs";

const { path, steps } = JSON.parse(readFileSync(0, "utf8")), results = [];
const policy = await Policy.load(ort, path, JSON.parse(readFileSync(`${path}.json`, "utf8")));
for (const { observations, done = [], ...options } of steps) {
  done.forEach((agent) => policy.forget(agent));
  results.push(await policy.act(observations, options).catch((error) => error.message));
}
console.log(JSON.stringify(results));
"""


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shipped")

    def file(name, **options):
        path = folder / f"{name}{''.join(options)}.onnx"
        return path if path.exists() else export(algorithm(name), path, **options)

    return file


def node(*arguments, given=""):
    assert (EXAMPLE / "node_modules").is_dir(), "Run `scripts/setup test`."
    done = subprocess.run(
        ["node", *arguments], cwd=EXAMPLE, input=given, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def play(path, steps):
    given = json.dumps({"path": str(path), "steps": steps}, default=lambda array: array.tolist())
    return json.loads(node("--input-type=module", "--eval", PLAY, given=given))


@needs_node
@pytest.mark.parametrize(
    "name", [name for name in POLICIES if name not in ("own_pointing", "flat")]
)
def test_javascript_acts_as_the_runner(files, name):
    steps = [{"observations": own, "greedy": True} for own in episode(name, steps=5)]
    steps[2]["done"], expected, rewards = ["agent1"], [], {}
    del steps[3]["observations"]["agent0"]

    def last_rewards(batch):
        return np.array([rewards[agent] for agent in batch.agent_ids])

    generators = {"prev_reward": last_rewards} if name in ("recall", "own") else {}
    runner = ModelRunner(files(name), deterministic=True, generators=generators)
    for time, step in enumerate(steps):
        step["rewards"] = dict.fromkeys(step["observations"], 1.5)
        rewards = {a: 1.5 * (time and a not in step.get("done", ())) for a in step["rewards"]}
        runner.act({}, done=step.get("done", ()))
        expected.append(runner.act(step["observations"]))
    assert len({str(action) for step in expected for action in step.values()}) > 2
    for found, wanted in zip(play(files(name), steps), expected, strict=True):
        np.testing.assert_allclose(numbers(found), numbers(wanted), atol=1e-4)
    assert node("check.mjs", files(name)) == "All 4 cases agree.\n"


@needs_node
def test_javascript_samples_structured_actions_that_the_environment_accepts(files):
    env, (seen,) = environment("army"), episode("army", agents=20, steps=1)
    first, second = play(files("army"), [{"observations": seen, "done": list(seen)}] * 2)
    assert first != second
    for agent, action in first.items():
        env.seen = seen[agent]
        env.check(action | {"aims": np.array(action["aims"])})


@needs_node
def test_javascript_obeys_a_mask_beside_the_observation_and_names_bad_input(files):
    (seen,) = episode("fields", agents=1, steps=1)
    spans = ExportedPolicy.load(files("fields")).action_layout.spans
    steps = []
    for turn in range(3):
        forbidden = np.zeros(max(span.stop for span in spans.values()), bool)
        forbidden[spans["turn",]] = np.arange(3) != turn
        steps.append({"observations": seen, "forbidden": {"agent0": forbidden}})
    good = seen["agent0"]
    for bad in ({**good, "home": [1]}, {k: v for k, v in good.items() if k != "grid"}):
        steps.append({"observations": {"agent0": bad}})
    *actions, short, missing = play(files("fields", mask_input=True), steps)
    assert [action["agent0"]["turn"] for action in actions] == [-1, 0, 1]
    assert short.startswith("obs.home needs 2") and missing == "The field grid is missing."
    assert "--mask-input" in play(files("fields"), steps[:1])[0]
    masked, plain = (
        ModelRunner(path, deterministic=True).act(seen)
        for path in (files("fields", mask_input=True), files("fields"))
    )
    assert numbers(masked) == numbers(plain)


@needs_node
def test_the_sample_cases_catch_a_wrong_port(files, tmp_path):
    path = shutil.copy(files("recall"), tmp_path)
    schema = json.loads(files("recall").with_suffix(".onnx.json").read_text())
    memory = schema["memory"]
    memory["state_in_0"], memory["state_in_1"] = memory["state_in_1"], memory["state_in_0"]
    (tmp_path / "recall.onnx.json").write_text(json.dumps(schema))
    with pytest.raises(AssertionError, match="Case 1 differs"):
        node("check.mjs", path)


@pytest.mark.parametrize("name", ["fields", "sac", "dqn"])
def test_sampled_outputs_have_the_runners_distribution(files, name):
    policy, count = ExportedPolicy.load(files(name)), 2000
    columns = policy.layout.pack([episode(name)[0]["agent2"]] * count).as_dict()
    batch = Batch(range(count), columns, None, np.random.default_rng(0), False)
    policy.run(batch, np.arange(count), np.ones(count, bool))
    expected = policy.action_layout.to_env(policy.parts(batch), policy.normalize, clip=True)
    feeds = {key: np.zeros((count, *shape[1:]), np.float32) for key, shape in policy.shapes.items()}
    onnxruntime.set_seed(0)
    session = onnxruntime.InferenceSession(files(name))
    names = [own.name for own in session.get_outputs()]
    outputs = dict(zip(names, session.run(None, feeds | columns), strict=True))
    assert "logits" in names[: 1 + 2 * (name == "fields")]  # Those of format 1 keep their places.
    sampled = [outputs[key] for key in names if key.startswith("sampled_action")]
    for ours, theirs in zip(sampled, expected, strict=True):
        assert ours.shape == theirs.shape
        tolerance = 0.15 * theirs.std(axis=0).max() + 1e-6
        for figure in (np.mean, np.std):
            np.testing.assert_allclose(figure(ours, 0), figure(theirs, 0), atol=tolerance)
    assert any(own.std(axis=0).any() for own in sampled) == (name != "dqn")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "Unity"}, "Did you mean 'unity'"),
        ({"max_lengths": 3}, "max_lengths is for the format 'unity'"),
        ({"mask_input": True}, "mask_input needs"),
    ],
)
def test_a_setting_that_cannot_hold_is_refused(tmp_path, options, message):
    with pytest.raises(SettingError, match=message):
        export(algorithm("sac"), tmp_path / "policy.onnx", **options)
    assert not list(tmp_path.iterdir())
