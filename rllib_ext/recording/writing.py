"""Writes whole episodes, so that a folder holds only whole files whenever a process dies."""

import os
import secrets
import time
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rllib_ext.actions import ActionLayout
from rllib_ext.actions.layout import declared_leaves
from rllib_ext.errors import ObservationError, SettingError
from rllib_ext.ragged import Layout, RaggedBatch
from rllib_ext.ragged.node import Node

from .arrays import struct
from .format import (
    ACTION,
    AGENT,
    EPISODE,
    INFO,
    OBSERVATION,
    POLICY,
    REWARD,
    STEP,
    TERMINATED,
    TRUNCATED,
    Header,
    parquet_files,
)
from .from_arrow import no_rows
from .masks import CHANGING_FORM, masks_to_arrow
from .parquet_source import opened
from .to_arrow import to_arrow

#: A smaller file is written again with the next episodes, as a folder of tiny files reads slowly.
_FULL_BYTES = 1 << 17
#: About how many rows a reader can shuffle as one.
_GROUP_ROWS = 4096


@dataclass
class Finished:
    """Whole episodes. Those of one episode's agents follow each other."""

    #: These four have an item for each agent's episode. The last two are None for one agent.
    lengths: np.ndarray
    episodes: np.ndarray
    agent_ids: Sequence[Hashable] | None
    policies: Sequence[str] | None
    #: The others have one for each step.
    steps: np.ndarray
    observations: RaggedBatch
    #: As `action_columns` gives them.
    actions: Sequence[np.ndarray]
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    masks: Sequence[Any]


def action_columns(actions: ActionLayout, values: Sequence[Any]) -> list[np.ndarray]:
    """The columns of `actions.root`, from parts as `ActionLayout.stack` gives them."""
    by_path = dict(zip(actions.paths, values, strict=True))
    leaves = {own.path: own.leaf for own in actions.parts}
    lists = {own.path: own.actions for own in actions.lists}
    columns = []
    for path, _ in declared_leaves(actions.root, in_columns=True):
        own = by_path[path]
        if path in lists:
            columns += [own.lengths.astype(np.int32), *action_columns(lists[path], own.values)]
        else:
            columns.append(leaves[path].narrow(own))
    return columns


def column_types(layout: Layout, actions: ActionLayout) -> pa.Schema:
    def type_of(root: Node) -> pa.DataType:
        return to_arrow(root, iter(no_rows(root)), 0).type

    return pa.schema({OBSERVATION: type_of(layout.root), ACTION: type_of(actions.root)})


class Folders:
    """Other programs read a folder as one table, so each kind of row gets one of its own."""

    def __init__(self, root: str | os.PathLike[str], expected: Iterable[pa.Schema]) -> None:
        self.root = Path(root).absolute()  # The working directory may change.
        self._is_free = len(set(map(str, expected))) < 2
        self._by_types: dict[str, Path] = {}
        self.root.mkdir(parents=True, exist_ok=True)

    def of(self, name: Hashable, types: pa.Schema) -> Path:
        if str(types) not in self._by_types:
            own = self.root if self._is_free else self.root / f"for-{quote(str(name), safe='')}"
            own.mkdir(exist_ok=True)
            _require_alike(own, types)
            self._by_types[str(types)], self._is_free = own, False
        return self._by_types[str(types)]


def _require_alike(folder: Path, types: pa.Schema) -> None:
    for path in parquet_files(folder)[:1]:
        with opened(path) as file:
            Header.read(file.metadata.metadata, path)
            found = {own.name: own.type for own in file.schema_arrow}
        if any(found.get(own.name) != own.type for own in types):
            raise SettingError(
                f"{folder} already holds other observations or actions, in {path.name}. "
                "Record into another folder."
            )


class Writer:
    """For agents with the same spaces. It touches no file but those that it has begun."""

    def __init__(self, folder: Path, layout: Layout, actions: ActionLayout, mask_key: str) -> None:
        self.folder, self.layout, self.actions, self.mask_key = folder, layout, actions, mask_key
        self._header = Header.of(layout, actions)
        #: The rows of the newest file, which may still grow, and how many are on the disk.
        self._table: pa.Table | None = None
        self._written = 0
        self._path: Path | None = None
        self._owner = (os.getpid(), id(self))

    def add(self, finished: Finished) -> None:
        table = self._to_table(finished)
        if self._table is not None:
            try:  # Even with no rows left, so that a column of masks keeps its type.
                table = pa.concat_tables([self._table, table], promote_options="permissive")
            except pa.ArrowException:
                raise ObservationError(CHANGING_FORM) from None
        self._table = table

    def flush(self) -> None:
        if self._table is None or len(self._table) == self._written:
            return
        if self._owner != (owner := (os.getpid(), id(self))):  # A fork or a copy starts its own.
            self._owner = owner
            self._leave_file()
        self._path = self._path or self.folder / _new_name()
        hidden = self._path.with_name(f".{self._path.stem}.partial")
        try:
            _write(self._table.replace_schema_metadata(self._header.metadata()), hidden)
            hidden.replace(self._path)
        finally:
            hidden.unlink(missing_ok=True)
        self._written = len(self._table)
        if self._table.nbytes >= _FULL_BYTES:
            self._leave_file()

    def _leave_file(self) -> None:
        assert self._table is not None
        rest = self._table[self._written :]
        # An empty slice would keep all the memory.
        rest = rest if len(rest) else rest.schema.empty_table()
        self._table, self._written, self._path = rest, 0, None

    def _to_table(self, own: Finished) -> pa.Table:
        count, owners = len(own.steps), np.arange(len(own.lengths)).repeat(own.lengths)
        columns = {EPISODE: own.episodes[owners], STEP: own.steps}
        self._header.note_agents(set(own.agent_ids or ()))
        for name, values in ((AGENT, own.agent_ids), (POLICY, own.policies)):
            if values is not None:
                columns[name] = pa.array(list(map(str, values))).take(owners)
        columns |= {
            OBSERVATION: to_arrow(self.layout.root, iter(own.observations.arrays), count),
            ACTION: to_arrow(self.actions.root, iter(own.actions), count),
            REWARD: own.rewards,
            TERMINATED: own.terminated,
            TRUNCATED: own.truncated,
        }
        # As in training, an action with no choices has no mask, whatever its info holds.
        masks = masks_to_arrow(own.masks if self.actions.has_choices else ())
        if masks.null_count < len(masks):
            columns[INFO] = struct({self.mask_key: masks}, count)
        return pa.table(columns)


def _new_name() -> str:
    """It sorts by time, and no other writer picks it."""
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    moment = time.strftime("%Y%m%d-%H%M%S", time.gmtime(seconds))
    return f"{moment}-{nanoseconds // 1000:06}-{secrets.token_hex(6)}.parquet"


def _write(table: pa.Table, path: Path) -> None:
    """No episode crosses a row group."""
    table = table.combine_chunks()
    episodes = table[EPISODE].to_numpy()
    starts = np.flatnonzero(np.append(True, episodes[1:] != episodes[:-1]))
    starts = starts[np.unique(starts // _GROUP_ROWS, return_index=True)[1]].tolist()
    with pq.ParquetWriter(
        path,
        table.schema,
        compression="snappy",
        use_dictionary=False,
        write_statistics=[EPISODE],
        write_page_checksum=True,
    ) as file:
        for start, stop in zip(starts, [*starts[1:], len(table)], strict=True):
            file.write_table(table[start:stop], row_group_size=stop - start)
