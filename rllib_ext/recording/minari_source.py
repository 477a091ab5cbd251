"""Streams a Minari dataset that is on this machine."""

from collections.abc import Iterator, Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from rllib_ext.errors import FormatError, InputError

from .arrays import Array, nested_lists, struct
from .stretches import Cast, Stretch, episode_hashes

PREFIX = "minari:"


def is_minari(source: str) -> bool:
    return source.startswith(PREFIX) or _data_folder(source) is not None


def _data_folder(source: str) -> Path | None:
    for folder in (Path(source), Path(source) / "data"):
        metadata = folder / "metadata.json"
        if metadata.is_file() and b'"minari_version"' in metadata.read_bytes():
            return folder
    return None


def minari_stretches(
    source: str, mask_key: str, cast: Cast, rng: np.random.Generator | None
) -> Iterator[Stretch]:
    dataset = _dataset(source)
    if not cast.wants(None, None):
        return
    numbers = rng.permutation(dataset.episode_indices) if rng else dataset.episode_indices
    for episode in dataset.iterate_episodes(numbers):
        # Observations and infos have one more item, which no action follows.
        count, masks = len(episode.rewards), (episode.infos or {}).get(mask_key)
        steps = np.arange(count)
        yield Stretch(
            _to_arrow(episode.observations, count),
            _to_arrow(episode.actions, count),
            None if masks is None else _to_arrow(masks, count),
            _to_arrow(episode.rewards, count),
            steps == 0,
            None,
            episode_hashes(np.full(count, episode.id), dataset.id),
            steps,
            f"{source}, episode {episode.id}, step",
        )


def _dataset(source: str) -> Any:
    if not find_spec("minari"):
        raise InputError(f"{source} needs a package that is missing: pip install minari[hdf5]")
    import minari

    name = source.removeprefix(PREFIX)
    try:
        if folder := _data_folder(name):
            return minari.MinariDataset(folder)
        return minari.load_dataset(name, download=False)
    except FileNotFoundError:
        raise InputError(
            f"The Minari dataset {name} is not on this machine. Get it with: minari download {name}"
        ) from None
    except (ImportError, KeyError, OSError, ValueError) as error:
        raise FormatError(f"The Minari dataset {name} cannot be read: {error}") from error


def _to_arrow(stacked: Any, count: int) -> Array:
    """The first `count` values of Gymnasium's batched form."""
    if isinstance(stacked, Mapping | tuple):
        members = stacked.items() if isinstance(stacked, Mapping) else enumerate(stacked)
        return struct({key: _to_arrow(own, count) for key, own in members}, count)
    values = np.asarray(stacked[:count])
    return nested_lists(values) if values.dtype.kind in "biuf" else pa.array(values.tolist())
