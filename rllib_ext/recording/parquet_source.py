"""Streams Parquet files, whoever wrote them, and puts each agent's episode together.

A first look at a file's small columns finds the row at which each episode ends. Rows are then held
only until their episode's last one has come.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rllib_ext.errors import FormatError, InputError, suggestion
from rllib_ext.ragged.node import BadValue

from .arrays import Array, open_struct, plain
from .format import (
    ACTION,
    AGENT,
    EPISODE,
    INFO,
    OBSERVATION,
    OTHER_NAMES,
    POLICY,
    REWARD,
    STEP,
    TERMINATED,
    TRUNCATED,
    Header,
    parquet_files,
)
from .row_keys import KEY_COLUMNS, KeyReader, Keys
from .stretches import Cast, Stretch

_MASK = "mask"
_KEY_ROWS, _LEAST_ROWS = 65_536, 256
#: Without a buffer of its own, pyarrow reads a row group's whole column at once.
_BUFFER_BYTES = 1 << 16


def parquet_stretches(
    source: Path, mask_key: str, cast: Cast, size: int, rng: np.random.Generator | None
) -> Iterator[Stretch]:
    if not source.exists():
        raise InputError(f"There is no recording at {source}.")
    paths = parquet_files(source) if source.is_dir() else [source]
    if not paths:
        raise InputError(f"{source} holds no file whose name ends in .parquet.")
    for number in rng.permutation(len(paths)) if rng else range(len(paths)):
        path = paths[number]
        name = path.relative_to(source) if source.is_dir() else Path(path.name)
        with opened(path) as file:
            if file.metadata.num_rows:
                yield from _File(file, path, name, mask_key, cast).stretches(size, rng)


@contextmanager
def opened(path: Path) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(
            path, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
        ) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise FormatError(f"{path} cannot be read as Parquet: {error}") from error


class _File:
    def __init__(
        self, file: pq.ParquetFile, path: Path, name: Path, mask_key: str, cast: Cast
    ) -> None:
        self.file, self.path, self.mask_key, self.cast = file, path, mask_key, cast
        self.header = Header.read(file.metadata.metadata, path)
        present = file.schema_arrow.names
        # Files that were partitioned by a column have its value in a folder's name instead.
        folders = dict(part.split("=", 1) for part in name.parts[:-1] if "=" in part)
        #: By our name for a column, the file's; or the value that it has in all rows.
        self.names, self.constants = dict[str, str](), dict[str, str | int]()
        for own, others in (OTHER_NAMES | {_MASK: ()}).items():
            names = (mask_key,) if own == _MASK else (own, *others)
            if found := self._column(names, present):
                self.names[own] = found
            elif own in (EPISODE, AGENT, POLICY) and (keys := folders.keys() & names):
                text = unquote(folders[min(keys)])
                self.constants[own] = int(text) if text.isdecimal() and own == AGENT else text
        # Other programs may count each file's episodes from 0, unless they split one table.
        self.scope = "" if self.header or self.constants else name.as_posix()
        for needed in (OBSERVATION, ACTION):
            if needed not in self.names:
                raise FormatError(f"{path} has no column {needed!r}. {suggestion(needed, present)}")
        sizes = [file.metadata.row_group(own).num_rows for own in range(file.num_row_groups)]
        #: The row at which each row group starts, and the last one ends.
        self.edges = np.cumsum([0, *sizes])

    def _column(self, names: Sequence[str], present: Sequence[str]) -> str | None:
        """The first of `names` that the file has, or else spells as a heading: "Episode ID"."""
        if exact := next((name for name in names if name in present), None):
            return exact
        for name in names:
            found = [own for own in present if _letters(own) == _letters(name)]
            if len(found) > 1:
                raise FormatError(f"{self.path} has the columns {found}. Keep one as {name!r}.")
            if found:
                return found[0]
        return None

    def stretches(self, size: int, rng: np.random.Generator | None) -> Iterator[Stretch]:
        episodes, lasts, parts = self._survey()
        reader = KeyReader(self.scope, self.header, self.cast)
        for number in rng.permutation(len(parts)) if rng else range(len(parts)):
            held: list[tuple[pa.Table, Keys]] = []
            left, end = 0, self.edges[parts[number].stop]
            batches = self._batches(parts[number], list(self.names), max(size, _LEAST_ROWS), reader)
            for table, keys, read in batches:
                held.append((table, keys))
                # Waiting for twice as many keeps the work linear, however long episodes are.
                if read < end and sum(len(own) for own, _ in held) < 2 * left:
                    continue
                table = pa.concat_tables([own for own, _ in held])
                keys = Keys(*map(np.concatenate, zip(*(own for _, own in held), strict=True)))
                is_whole = np.ones(len(table), bool)
                if len(episodes):
                    is_whole = lasts[episodes.searchsorted(keys.episodes)] < read
                if is_whole.any():
                    yield self._in_order(table, keys, np.flatnonzero(is_whole), reader)
                rest = np.flatnonzero(~is_whole)
                held, left = [(_taken(table, rest), keys.take(rest))], len(rest)

    def _survey(self) -> tuple[np.ndarray, np.ndarray, list[range]]:
        """The wanted episodes, sorted; their last rows; and runs of row groups that none leaves.

        Where nothing marks episodes, each row is one, and none is listed.
        """
        groups, reader = range(len(self.edges) - 1), KeyReader(self.scope, self.header, self.cast)
        known = self.names.keys() | self.constants.keys()
        if not known & {EPISODE, STEP, TERMINATED, TRUNCATED}:
            return np.zeros(0), np.zeros(0), [range(own, own + 1) for own in groups]
        found = [
            _spans(keys.episodes, keys.rows, keys.rows)
            for _, keys, _ in self._batches(groups, KEY_COLUMNS, _KEY_ROWS, reader)
        ]
        episodes, firsts, lasts = _spans(*map(np.concatenate, zip(*found, strict=True)))
        if not len(episodes) or EPISODE not in known:  # Episodes with no ids are counted in turn.
            return episodes, lasts, [groups] if len(episodes) else []
        begun, ended = (np.sort(own).searchsorted(self.edges) for own in (firsts, lasts))
        cuts = np.flatnonzero(begun == ended).tolist()
        return episodes, lasts, list(map(range, cuts, cuts[1:]))

    def _batches(
        self, groups: range, names: Sequence[str], size: int, reader: KeyReader
    ) -> Iterator[tuple[pa.Table, Keys, int]]:
        """The wanted rows: their other columns, their keys, and the next row to be read."""
        theirs = {own: self.names[own] for own in names if own in self.names}
        start = int(self.edges[groups.start])
        # Some column must be read, for the batches to have a length.
        asked = list(dict.fromkeys(theirs.values())) or [self.names[ACTION]]
        for batch in self.file.iter_batches(size, list(groups), asked, use_threads=False):
            if not len(batch):
                continue
            rows, start = np.arange(start, start + len(batch)), start + len(batch)
            columns = {own: batch[name] for own, name in theirs.items()}
            columns |= {own: pa.repeat(value, len(batch)) for own, value in self.constants.items()}
            try:
                keys, is_wanted = reader.read(columns, rows)
            except BadValue as fault:
                raise self._error(str(fault.keys[0]), fault.reason, rows[fault.index]) from None
            table = pa.table({own: columns[own] for own in theirs if own not in KEY_COLUMNS})
            wanted = np.flatnonzero(is_wanted)
            yield _taken(table, wanted) if table.num_columns else table, keys.take(wanted), start

    def _error(self, column: str, reason: str, row: int) -> InputError:
        return InputError(f"{self.names[column]}: {reason} ({self.path}, row {row})")

    def _in_order(
        self, table: pa.Table, keys: Keys, chosen: np.ndarray, reader: KeyReader
    ) -> Stretch:
        own = keys.take(chosen)
        _, firsts, places = np.unique(own.episodes, return_index=True, return_inverse=True)
        _, starts, pairs = np.unique(
            places * (own.agents.max() + 1) + own.agents, return_index=True, return_inverse=True
        )
        chosen = chosen[np.lexsort((own.steps, starts[pairs], firsts[places]))]
        table, (rows, episodes, agents, steps, done) = _taken(table, chosen), keys.take(chosen)
        goes_on = (episodes[1:] == episodes[:-1]) & (agents[1:] == agents[:-1])
        for index in np.flatnonzero(goes_on & (steps[1:] == steps[:-1]))[:1]:
            reason = (
                f"{steps[index]} is also in row {rows[index]}, for the same episode and agent. "
                f"The columns {EPISODE!r} and {AGENT!r} must tell such rows apart"
            )
            raise self._error(STEP, reason, rows[index + 1])
        columns = {name: plain(table[name]) for name in table.column_names}
        agent_ids = reader.agent_ids
        return Stretch(
            columns[OBSERVATION],
            columns[ACTION],
            columns.get(_MASK, self._mask_in(columns.get(INFO))),
            columns.get(REWARD),
            np.append(True, ~goes_on | done[:-1]),
            None if agent_ids.tolist() == [None] else agent_ids[agents],
            episodes,
            rows,
            f"{self.path}, row",
        )

    def _mask_in(self, infos: Array | None) -> Array | None:
        is_struct = infos is not None and pa.types.is_struct(infos.type)
        return open_struct(infos).get(self.mask_key) if is_struct else None


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.casefold()))


def _spans(episodes: np.ndarray, firsts: np.ndarray, lasts: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each distinct episode, with its first and last row. They are given in the order of rows."""
    distinct, first = np.unique(episodes, return_index=True)
    return distinct, firsts[first], lasts[::-1][np.unique(episodes[::-1], return_index=True)[1]]


def _taken(table: pa.Table, rows: np.ndarray) -> pa.Table:
    if len(rows) and (np.diff(rows) != 1).any():
        return table.take(rows)
    return table.slice(rows[0] if len(rows) else 0, len(rows))
