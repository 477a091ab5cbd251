"""Attention within ragged lists, in torch. Lists of similar length are padded together."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..encoder import Segments

#: What one more group of lists costs in overhead, counted in attention scores.
_GROUP_COST = {"cpu": 8_000, "gpu": 20_000_000}


@dataclass
class _Plan:
    #: The row that fills each padded place, for all groups in turn.
    spread: Tensor
    #: The padded place of each row.
    collect: Tensor
    #: For each group, (lists, 1, 1, length): which places hold a row.
    masks: list[Tensor]


def attend(qkv: Tensor, segments: Segments, heads: int, width: int) -> Tensor:
    if not len(qkv):
        return qkv[:, :width]
    if "plan" not in segments.cache:
        segments.cache["plan"] = _plan(segments.lengths.cpu().numpy(), qkv.device)
    plan = segments.cache["plan"]
    groups = qkv.index_select(0, plan.spread).split([mask.numel() for mask in plan.masks])
    outputs = []
    for group, mask in zip(groups, plan.masks, strict=True):
        q, k, v = (
            group.view(len(mask), -1, 3, heads, width // heads).permute(2, 0, 3, 1, 4).unbind()
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, attn_mask=mask)
        outputs.append(mixed.transpose(1, 2).reshape(-1, width))
    return torch.cat(outputs).index_select(0, plan.collect)


def _plan(lengths: np.ndarray, device: torch.device) -> _Plan:
    starts = lengths.cumsum() - lengths
    spread, masks = [], []
    for lists in _groups(lengths, _GROUP_COST["cpu" if device.type == "cpu" else "gpu"]):
        places = np.arange(lengths[lists].max())
        masks.append(places < lengths[lists, None])
        spread.append((starts[lists, None] + places * masks[-1]).ravel())
    rows = np.concatenate(spread)
    filled = np.flatnonzero(np.concatenate([mask.ravel() for mask in masks]))
    collect = np.empty(len(filled), np.int64)
    collect[rows[filled]] = filled
    return _Plan(
        torch.from_numpy(rows).to(device),
        torch.from_numpy(collect).to(device),
        [torch.from_numpy(mask[:, None, None, :]).to(device) for mask in masks],
    )


def _groups(lengths: np.ndarray, group_cost: int) -> list[np.ndarray]:
    """The lists that are not empty, split wherever that saves more padding than a group costs."""
    order = np.argsort(lengths, kind="stable")
    pending, groups = [order[lengths[order] > 0]], []
    while pending:
        lists = pending.pop()
        squares = lengths[lists] ** 2
        savings = np.arange(1, len(lists) + 1) * (squares[-1] - squares)
        cut = int(savings.argmax()) + 1
        if savings[cut - 1] > group_cost:
            pending += [lists[:cut], lists[cut:]]
        else:
            groups.append(lists)
    return groups
