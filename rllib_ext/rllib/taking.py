"""Cuts rows out of a train batch, wherever its columns are."""

from typing import Any

import numpy as np
import torch
import tree


def taken(columns: dict[str, Any], numbers: np.ndarray, device: torch.device) -> dict[str, Any]:
    """Some rows of a train batch, with one upload of their `numbers`."""
    on_host = torch.from_numpy(numbers)
    on_device = on_host.to(device, non_blocking=True)

    def take(column: Any) -> Any:
        if isinstance(column, torch.Tensor):
            return column.index_select(0, on_host if column.is_cpu else on_device)
        if isinstance(column, np.ndarray):
            return column.take(numbers, axis=0)
        return tree.map_structure(take, column)

    return {name: take(column) for name, column in columns.items()}
