"""Hooks for MkDocs, by which pages that are written to be read in the repository make a site.

The README becomes the home page, and each file outside `docs/` that a page links to gets a page of
its own. A link to a missing file is left as it is, so that MkDocs fails on it.
"""

import posixpath
import re
import shutil
import tempfile
from pathlib import Path

from mkdocs.plugins import event_priority
from mkdocs.structure.files import File, InclusionLevel

from rllib_ext.cli.main import parser

ROOT = Path(__file__).resolve().parents[2]
LINK = re.compile(r'(?:(?<=\]\()|(?<=<img src="))[\w./-]+(?=[#)"])')
SHOWN_OF_A_FOLDER = (".js", ".md", ".mjs", ".py", ".yaml")
INSTALLED = tempfile.TemporaryDirectory()


@event_priority(100)  # Before mkdocstrings reads its settings.
def on_config(config):
    """Gives mkdocstrings the source as it is installed, with `models` and `envs` in the package."""
    package = Path(INSTALLED.name, "rllib_ext")
    for folder, target in (("rllib_ext", ""), ("models", "models"), ("envs", "envs")):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / folder, package / target, ignore=ignore, dirs_exist_ok=True)
    for path in package.rglob("*.py"):  # It shows code as such only under the plural.
        path.write_text(path.read_text().replace("  Example:\n", "  Examples:\n"))
    config.plugins["mkdocstrings"].config.handlers["python"]["paths"] = [INSTALLED.name]


def on_files(files, config):
    pending = [ROOT / "README.md", *(Path(own.abs_src_path) for own in files.documentation_pages())]
    for path in pending:
        if not path.is_relative_to(ROOT / "docs"):
            files.append(
                File.generated(
                    config,
                    place_of(path),
                    content=page_of(path),
                    inclusion=InclusionLevel.NOT_IN_NAV,
                )
            )
        if path.suffix == ".md":
            targets = {(path.parent / own).resolve() for own in LINK.findall(path.read_text())}
            pending += [own for own in sorted(targets) if own.exists() and own not in pending]
    files.append(File.generated(config, "commands.md", content=commands_page()))


def on_page_markdown(markdown, page, **_):
    return markdown if page.file.generated_by else relinked(markdown, Path(page.file.abs_src_path))


def place_of(path):
    """Within the site's sources."""
    if path.is_relative_to(ROOT / "docs"):
        return path.relative_to(ROOT / "docs").as_posix()
    name = path.relative_to(ROOT).as_posix()
    return "index.md" if name == "README.md" else f"files/{name.removesuffix('.md')}.md"


def relinked(markdown, path):
    def new(match):
        target = (path.parent / match[0]).resolve()
        here = posixpath.dirname(place_of(path)) or "."
        return posixpath.relpath(place_of(target), here) if target.exists() else match[0]

    return LINK.sub(new, markdown)


def page_of(path):
    if path.suffix == ".md":
        return relinked(path.read_text(), path)
    members = (own for own in sorted(path.glob("*")) if own.suffix in SHOWN_OF_A_FOLDER)
    return "\n".join(
        f"# `{own.relative_to(ROOT)}`\n\n````{own.suffix[1:]}\n{own.read_text()}````\n"
        for own in (members if path.is_dir() else [path])
    )


def commands_page():
    [commands] = parser()._subparsers._group_actions
    return "# Commands\n" + "".join(
        f"\n## {name}\n\n```text\n{command.format_help()}```\n"
        for name, command in commands.choices.items()
    )
