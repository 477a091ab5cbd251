"""Numbers measured from an origin: another field, or one row of a list."""

from dataclasses import dataclass, replace

from rllib_ext.ragged.paths import Path

from .axes import Axis, as_aspect
from .forward_pass import ForwardPass
from .leaves import Scaled, signed_log
from .ops import Tensor


@dataclass(frozen=True)
class Origin:
    """The field at `path`. With a `row`, its value in that row of the list `within`."""

    path: Path
    within: Path | None = None
    #: Where the list is shorter, its last row serves.
    row: int = 0


class Relative:
    """`lists` leads from the origin's level down to the field's, outermost first.

    `words` name the origin.
    """

    def __init__(self, field: Scaled, origin: Origin, lists: list[Path], words: str) -> None:
        self.field, self.origin, self.lists = field, origin, lists
        self.width = 2 * field.width
        kind = f"numbers whose option 'relative' is {words}"
        own = (replace(field.axis[0], kind=kind),)
        self.axis: Axis = own + as_aspect(own, "magnified")

    def __call__(self, forward: ForwardPass) -> Tensor:
        ops, field, within = forward.ops, self.field, self.origin.within
        origin, present = field.finite(forward, self.origin.path), None
        if within is not None:
            segments = forward.segments(within)
            # An empty list points at a row of zeros before the first.
            present = ops.clip(segments.lengths, None, 1)
            rows = (
                segments.starts + ops.clip(segments.lengths, None, self.origin.row + 1)
            ) * present
            zeros = ops.cast(ops.reshape(ops.arange(field.width) * 0, (1, -1)), field.dtype)
            origin = ops.gather(ops.concat([zeros, origin], axis=0), rows)
        for path in self.lists:
            owner = forward.segments(path).owner
            origin = ops.gather(origin, owner)
            present = None if present is None else ops.gather(present, owner)
        differences = field.finite(forward, field.path) - origin
        if present is not None:  # With no origin, there is no difference.
            differences = differences * ops.cast(ops.reshape(present, (-1, 1)), field.dtype)
        scaled = field.standardized(forward, differences)
        # Also magnified, since what is near in a wide world would otherwise all look alike.
        return ops.concat([scaled, signed_log(ops, scaled * 1000.0) * 0.25])
