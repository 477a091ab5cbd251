"""What `setup.cfg` puts into a wheel. A checkout would import the rest without complaint."""

from configparser import ConfigParser
from fnmatch import fnmatch

from tests.conftest import ROOT

SETUP = ConfigParser()
SETUP.read(ROOT / "setup.cfg")
FOLDERS = dict(line.split(" = ") for line in SETUP["options"]["package_dir"].strip().splitlines())


def source_files():
    """Each file's package as it is installed, and its name."""
    for package, folder in FOLDERS.items():
        for path in (ROOT / folder).rglob("*.*"):
            if "__pycache__" not in path.parts and not path.name.startswith("."):
                yield ".".join([package, *path.parent.relative_to(ROOT / folder).parts]), path.name


def test_every_package_is_listed():
    found = {package for package, name in source_files() if name.endswith(".py")}
    assert found == set(SETUP["options"]["packages"].split())


def test_every_data_file_is_listed():
    data = [(package, name) for package, name in source_files() if not name.endswith(".py")]
    assert data
    for package, name in data:
        patterns = SETUP["options.package_data"].get(package, "").replace(",", " ").split()
        assert any(fnmatch(name, pattern) for pattern in patterns), (package, name)
