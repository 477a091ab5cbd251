"""YAML as people write it, and no more."""

import re
from collections.abc import Hashable
from itertools import pairwise
from typing import Any

import yaml

from rllib_ext.errors import SettingError

MAX_BYTES, MAX_VALUES, MAX_DEPTH = 1_000_000, 100_000, 32


class _Loader(yaml.SafeLoader):
    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self.depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise SettingError(f"it is nested more than {MAX_DEPTH} deep")
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


# YAML 1.1 reads 3e-4 and Python's None as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"[-+]?(\d[\d_]*\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+.0123456789"),
)
_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("None$"), ["N"])


def parse(text: bytes | str, name: str) -> Any:
    """Anchors give copies, so changing one part changes no other."""
    try:
        if len(text) > MAX_BYTES:
            raise SettingError(f"it is larger than {MAX_BYTES} bytes")
        loader = _Loader(text)
        node = loader.get_single_node()
        if node is None:
            return None
        _check(node)
        return _copied(loader.construct_document(node))
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        pasted = isinstance(text, bytes) and "\xa0".encode() in text
        hint = ". It has no-break spaces, as text from a web page may: retype them." * pasted
        raise SettingError(f"{name}{line}: {error.problem}{hint}") from None
    except yaml.reader.ReaderError as error:
        raise SettingError(f"{name} is not UTF-8 or UTF-16 text: {error.reason}") from None
    except (SettingError, ValueError) as error:
        raise SettingError(f"{name}: {error}") from None


def _check(root: yaml.Node) -> None:
    """Walks what aliases expand to, before anything is built from it."""
    pending, count = [(root, 0)], 0
    while pending:
        node, depth = pending.pop()
        count += 1
        if count + len(pending) > MAX_VALUES or depth > MAX_DEPTH:
            raise SettingError(
                f"its aliases expand to over {MAX_VALUES} values, or {MAX_DEPTH} levels"
            )
        if isinstance(node, yaml.SequenceNode):
            pending += [(child, depth + 1) for child in node.value]
        elif isinstance(node, yaml.MappingNode):
            _refuse_commas_in_numbers(node)
            seen: set[Hashable] = set()
            for key, value in node.value:
                line = key.start_mark.line + 1
                if not isinstance(key, yaml.ScalarNode):
                    raise SettingError(f"the key on line {line} is not a plain name")
                if key.value in seen and key.value != "<<":
                    raise SettingError(
                        f"the key {key.value!r} is there twice, again on line {line}"
                    )
                seen.add(key.value)
                pending.append((value, depth + 1))


def _refuse_commas_in_numbers(node: yaml.MappingNode) -> None:
    """YAML reads `{steps: 50,000}` as 50 steps, and a further key `000` with no value."""
    for (_, before), (key, value) in pairwise(node.value):
        if key.start_mark.index == before.end_mark.index + 1 and value.value == "":
            number = f"{before.value},{key.value}"
            if re.fullmatch(r"[-+]?[\d.]+,[\d.]+", number):
                raise SettingError(
                    f"the number {number} on line {key.start_mark.line + 1} has a comma. "
                    "Write numbers as in 50000, 50_000 or 0.5."
                )


def _copied(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return list(map(_copied, value)) if isinstance(value, list) else value
