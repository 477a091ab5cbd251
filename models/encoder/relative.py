"""Numbers measured from an origin: another field, or one row of their own list."""

from rllib_ext.ragged.paths import Path

from .leaves import Scaled
from .ops import Tensor
from .run import Run


class RelativeToField:
    """`lists` leads from the origin's level down to the field's, outermost first."""

    def __init__(self, field: Scaled, origin: Path, lists: list[Path]) -> None:
        self.field, self.origin, self.lists = field, origin, lists
        self.width = field.width

    def __call__(self, run: Run) -> Tensor:
        ops = run.ops
        origin = ops.cast(ops.reshape(run.column(self.origin), (-1, self.width)), self.field.dtype)
        for path in self.lists:
            origin = ops.gather(origin, run.segments(path).owner)
        return self.field.rescale(ops, self.field.read(run) - origin)


class RelativeToRow:
    """The origin is row `row` of the list, or its last where the list is shorter."""

    def __init__(self, field: Scaled, within: Path, row: int) -> None:
        self.field, self.within, self.row = field, within, row
        self.width = field.width

    def __call__(self, run: Run) -> Tensor:
        ops, segments = run.ops, run.segments(self.within)
        origins = segments.starts + ops.clip(segments.lengths - 1, None, self.row)
        x = self.field.read(run)
        return self.field.rescale(ops, x - ops.gather(x, ops.gather(origins, segments.owner)))
