"""Decisions a second, from raw observations to actions."""

import os
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

from rllib_ext import ModelRunner, export

from .relic import scenes
from .timing import rate, rates, show
from .training import Case


def _works(runner, observations):
    def in_three_steps():
        for agent, observation in observations.items():
            runner.put_observations(agent, observation)
        runner.decide_batch()
        return len([runner.get_action(agent) for agent in observations])

    return {"act": lambda: len(runner.act(observations)), "put-decide-get": in_three_steps}


def exported(name):
    case, seen = Case(env_config={"size": "medium"}), [scene for scene, _ in scenes("medium", 256)]
    algo = case.config("flat").build_algo()
    stock = rate(lambda: len([algo.compute_single_action(scene) for scene in seen]))
    algo.stop()
    algo = case.config("modelv2").build_algo()
    with tempfile.TemporaryDirectory() as folder:
        runner = ModelRunner(export(algo, Path(folder) / "policy.onnx"))
    algo.stop()
    works = _works(runner, dict(enumerate(seen)))
    works["one agent"] = lambda: len([runner.act({0: scene}) for scene in seen])
    show(f"{name}, 256 agents, decisions/s", rates(works), {"compute_single_action": stock})


def ml_agents(name):
    path = os.environ.get("ML_AGENTS_MODEL")
    if not path:
        print(f"{name}: set ML_AGENTS_MODEL to a model file of version 3")
        return
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    session, rng = onnxruntime.InferenceSession(path, options), np.random.default_rng(0)
    feeds = {i.name: rng.random((256, *i.shape[1:]), np.float32) for i in session.get_inputs()}
    sensors = [values for key, values in feeds.items() if key.startswith("obs")]
    runner = ModelRunner(path)
    works = _works(runner, {agent: [values[agent] for values in sensors] for agent in range(256)})
    outputs = list(runner.applier)
    found = rates({"bare": lambda: len(session.run(outputs, feeds)[0]), **works})
    bare = {"bare onnxruntime": found.pop("bare")}
    show(f"{name}, 256 agents, decisions/s", found, bare)


CASES = {"runner": exported, "runner-ml-agents": ml_agents}
