"""Numbers measured from an origin: another field, or one row of their own list."""

from rllib_ext.ragged.paths import Path

from .forward_pass import ForwardPass
from .leaves import Scaled, signed_log
from .ops import Ops, Tensor


class RelativeToField:
    """`lists` leads from the origin's level down to the field's, outermost first."""

    def __init__(self, field: Scaled, origin: Path, lists: list[Path]) -> None:
        self.field, self.origin, self.lists = field, origin, lists
        self.width = 2 * field.width

    def __call__(self, forward: ForwardPass) -> Tensor:
        ops = forward.ops
        origin = ops.cast(
            ops.reshape(forward.column(self.origin), (-1, self.field.width)), self.field.dtype
        )
        for path in self.lists:
            origin = ops.gather(origin, forward.segments(path).owner)
        return _offsets(ops, self.field, self.field.read(forward) - origin)


class RelativeToRow:
    """The origin is row `row` of the list, or its last where the list is shorter."""

    def __init__(self, field: Scaled, within: Path, row: int) -> None:
        self.field, self.within, self.row = field, within, row
        self.width = 2 * field.width

    def __call__(self, forward: ForwardPass) -> Tensor:
        ops, segments = forward.ops, forward.segments(self.within)
        origins = segments.starts + ops.clip(segments.lengths - 1, None, self.row)
        x = self.field.read(forward)
        return _offsets(ops, self.field, x - ops.gather(x, ops.gather(origins, segments.owner)))


def _offsets(ops: Ops, field: Scaled, differences: Tensor) -> Tensor:
    """Also magnified, since what is near in a wide world would otherwise all look alike."""
    scaled = field.rescale(ops, differences)
    return ops.concat([scaled, signed_log(ops, scaled * 1000.0) * 0.25])
