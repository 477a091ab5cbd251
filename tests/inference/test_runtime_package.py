"""`runtime/`, which installs only what runs an export."""

import shutil
import subprocess
import sys
import tomllib
import zipfile

from tests.conftest import ROOT
from tests.test_packaging import SETUP

USE = """
import sys
sys.path.insert(0, "site")
sys.modules.update(dict.fromkeys(sys.argv[2:]))  # These can no longer be imported.
import rllib_ext
assert rllib_ext.__file__.endswith("site/rllib_ext/__init__.py")
runner = rllib_ext.ModelRunner(sys.argv[1], deterministic=True)
print(runner.act({"ann": [{"colour": 2, "items": [3]}]}))
print(rllib_ext.HeuristicPolicy(abs).act({1: -2}))
try:
    rllib_ext.export
except ImportError as error:
    print(error)
"""


def test_its_wheel_runs_an_export_with_only_its_own_requirements(tmp_path):
    needs = tomllib.loads((ROOT / "runtime/pyproject.toml").read_text())["project"]["dependencies"]
    whole = SETUP["options"]["install_requires"].split()
    assert set(needs) < set(whole)
    for folder in ("runtime", "rllib_ext"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("build"))
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", ".", "runtime"]
    subprocess.run(build, cwd=tmp_path, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    others = "PIL filelock onnx psutil pyarrow pydantic ray scipy torch tree yaml"
    command = [
        sys.executable,
        "-I",
        "-c",
        USE,
        ROOT / "tests/stored/1/policy.onnx",
        *others.split(),
    ]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert output.splitlines() == [
        "{'ann': 2}",
        "{1: 2}",
        "rllib_ext.export needs the whole of rllib-ext, and only its runtime is installed.",
    ]
