"""The board of a game, which is an image in which every cell counts."""

from rllib_ext.actions import ActionLayout
from rllib_ext.actions.kinds import DiscretePart
from rllib_ext.ragged.leaves import Numbers
from rllib_ext.ragged.paths import Path

from .forward_pass import ForwardPass
from .leaves import Image, image_shape
from .ops import Tensor
from .statistics import Statistics
from .weights import Linear, Weights

#: Go's.
MAX_SIDE = 19
_LAYERS, _CHANNELS = 3, 32
#: The features of a column or a row. All cells together get about as many as seven of those.
_LINE_WIDTH, _ALL_CELLS = 64, 448
#: A small last layer starts all choices level.
_UNDECIDED = 1e-3


def is_board(leaf: Numbers) -> bool:
    return (shape := image_shape(leaf)) is not None and max(shape[:2]) <= MAX_SIDE


def plain_choices(actions: ActionLayout) -> int:
    """Those of an action that is one `Discrete`. Otherwise 0."""
    if actions.is_structured or len(actions.parts) > 1:
        return 0
    (part,) = actions.parts
    return part.width if type(part) is DiscretePart and not part.leaf.shape else 0


class Board(Image):
    """Convolutions at full size, then the same layer for each place: a cell, a column or a row.

    Where an action has a choice for each place, the place scores it. What is learned in one place
    then holds in all.
    """

    def __init__(
        self, weights: Weights, path: Path, statistics: Statistics, width: int, choices: int
    ) -> None:
        """`choices` are those of the policy's one discrete action, or 0."""
        shape = image_shape(statistics.leaf)
        assert shape
        height, across, cells = shape[0], shape[1], shape[0] * shape[1]
        self.by_column = choices == across
        self.places = choices if choices in (across, height) else cells
        self.place_width = max(min(_LINE_WIDTH, _ALL_CELLS // self.places), 8)
        self.place_inputs = cells // self.places * _CHANNELS
        self.place = Linear(weights.under("place"), self.place_inputs, self.place_width)
        self.score = None
        if choices in (self.places, cells + 1):  # One more is for passing.
            self.score = Linear(weights.under("score"), self.place_width, 1, _UNDECIDED, added=True)
        self.passes = choices == cells + 1
        self.kind = f"a board of {self.places} {'columns' if self.by_column else 'places'},"
        super().__init__(weights, path, statistics, width)

    def _plan(self, height: int, across: int) -> tuple[list[tuple[int, int]], int]:
        return [(_CHANNELS, 1)] * _LAYERS, self.places * self.place_width

    def _flattened(self, forward: ForwardPass, x: Tensor) -> Tensor:
        ops = forward.ops
        x = ops.transpose(x, (0, 2, 1, 3)) if self.by_column else x
        x = ops.relu(self.place(ops, ops.reshape(x, (-1, self.place_inputs))))
        if self.score:
            scores = ops.reshape(self.score(ops, x), (-1, self.places))
            if self.passes:
                scores = ops.concat([scores, ops.columns(scores, 0, 1) * 0.0])
            forward.place_scores.append(scores)
        return super()._flattened(forward, x)
