"""The names of a recording's columns, and what its files say about themselves."""

import json
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rllib_ext.actions import ActionLayout
from rllib_ext.errors import FormatError
from rllib_ext.ragged import Layout
from rllib_ext.ragged.keys import find_key
from rllib_ext.ragged.schema import to_schema

RECORDING_VERSION = 2
#: The key in a file's metadata.
METADATA_KEY = b"rllib_ext"

EPISODE, STEP, AGENT, POLICY = "episode", "step", "agent", "policy"
OBSERVATION, ACTION, REWARD, INFO = "observation", "action", "reward", "info"
TERMINATED, TRUNCATED = "terminated", "truncated"
#: What other programs call the columns.
OTHER_NAMES = {
    EPISODE: ("episode_id", "eps_id"),
    STEP: ("t", "timestep"),
    AGENT: ("agent_id",),
    POLICY: ("policy_id", "module_id"),
    OBSERVATION: ("obs", "observations"),
    ACTION: ("actions",),
    REWARD: ("rewards",),
    INFO: ("infos",),
    TERMINATED: ("terminateds", "terminations", "done", "dones"),
    TRUNCATED: ("truncateds", "truncations"),
}


@dataclass
class Header:
    """The metadata of a file that rllib_ext wrote."""

    #: The schemas of the observation and of the action.
    spaces: dict[str, Any]
    #: By its text in the column, the `repr` of each agent's id that is no `str`.
    agents: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, layout: Layout, actions: ActionLayout) -> "Header":
        return cls({OBSERVATION: layout.schema(), ACTION: to_schema(actions.root)})

    def note_agents(self, agent_ids: Iterable[Hashable]) -> None:
        self.agents |= {str(own): repr(own) for own in agent_ids if not isinstance(own, str)}

    def agent_id(self, text: Any) -> Any:
        return find_key(self.agents[text], text) if text in self.agents else text

    def metadata(self) -> dict[bytes, str]:
        stored = {"version": RECORDING_VERSION, "spaces": self.spaces, "agents": self.agents}
        return {METADATA_KEY: json.dumps(stored)}

    @classmethod
    def read(cls, metadata: Mapping[bytes, bytes] | None, path: Path) -> "Header | None":
        """None for a file that another program wrote."""
        if not metadata or METADATA_KEY not in metadata:
            return None
        try:
            stored = json.loads(metadata[METADATA_KEY])
            if (version := stored["version"]) <= RECORDING_VERSION:
                return cls(dict(stored["spaces"]), dict(stored["agents"]))
        except (KeyError, TypeError, ValueError) as error:
            raise FormatError(f"The metadata of {path} is damaged: {error!r}") from error
        raise FormatError(
            f"{path} has format version {version}, and this release of rllib_ext reads up to "
            f"version {RECORDING_VERSION}. Upgrade rllib_ext."
        )


def parquet_files(folder: Path) -> list[Path]:
    """At any depth. As for pandas and Ray Data, a name that starts with "." or "_" is no data."""
    return sorted(
        path
        for path in folder.rglob("*")
        if path.suffix.lower() in (".parquet", ".parq", ".pq")
        and path.is_file()
        and not any(part.startswith((".", "_")) for part in path.relative_to(folder).parts)
    )
