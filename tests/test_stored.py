"""What a release has stored, every later one opens.

`stored/N` holds samples of format version N.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from rllib_ext import Layout, ModelRunner, compute_actions
from rllib_ext.envs.tasks import KeyHolder
from rllib_ext.inference.exported import EXPORT_VERSION
from rllib_ext.models.options import FORMAT_VERSION
from tests.rllib.test_training import EVERYTHING
from tests.spaces import member
from tests.support import mean_return

VERSIONS = sorted((Path(__file__).parent / "stored").iterdir())


def share_right(decide):
    env = KeyHolder()
    questions, answers = zip(*[(env.reset(seed=n)[0], env.answer) for n in range(200)], strict=True)
    return np.equal(decide(questions), answers).mean()


def test_the_current_versions_have_samples():
    assert {FORMAT_VERSION, EXPORT_VERSION} <= {int(folder.name) for folder in VERSIONS}


@pytest.mark.parametrize("folder", VERSIONS, ids=lambda folder: folder.name)
def test_a_schema_an_export_and_a_checkpoint_open_whole(folder, build, tmp_path):
    space = EVERYTHING["observations"]
    seen = [member(space, np.random.default_rng(seed)) for seed in range(5)]
    stored = Layout.from_schema(json.loads((folder / "schema.json").read_bytes()))
    np.testing.assert_equal(stored.pack(seen).as_dict(), Layout(space).pack(seen).as_dict())

    runner = ModelRunner(folder / "policy.onnx", deterministic=True)
    assert share_right(lambda seen: list(runner.act(dict(enumerate(seen))).values())) > 0.98

    shutil.unpack_archive(folder / "checkpoint.tar.xz", tmp_path / "saved")
    assert share_right(lambda seen: compute_actions(tmp_path / "saved", seen)) > 0.98
    assert mean_return(build(tmp_path / "saved").train()) > 7.5
