"""From a layout's nodes to their encoders, bottom up."""

from collections.abc import Collection
from functools import singledispatchmethod

from rllib_ext.errors import SpaceError
from rllib_ext.ragged import Layout
from rllib_ext.ragged.composites import Network
from rllib_ext.ragged.leaves import Categories, Flags, Leaf, Numbers
from rllib_ext.ragged.lists import Characters, ListNode
from rllib_ext.ragged.node import Node
from rllib_ext.ragged.paths import ROWS, Path, column_name
from rllib_ext.ragged.tables import Table

from ..options import Options
from .axes import Axis
from .boards import Board, is_board
from .forward_pass import Field
from .graphs import MessagePassing
from .leaves import Coded, Image, Scaled, Unscaled, UsersOwn, image_shape
from .lists import Bag, Pooled, Trigrams
from .relative import Origin, Relative
from .statistics import Statistics
from .weights import Weights


class Builder:
    def __init__(
        self,
        layout: Layout,
        options: Options,
        weights: Weights,
        skip: Collection[Path],
        root: str = "obs",
        choices: int = 0,
    ) -> None:
        """`root` begins the names of fields in labels and in the option `forms`.

        `choices` are for a `Board`.
        """
        self.root, self.choices = root, choices
        self.boards: list[Board] = []
        self.layout, self.options, self.weights, self.skip = layout, options, weights, skip
        #: Those in no other list: the entities that attend to each other.
        self.outer_lists: list[Pooled] = []
        #: What encodes each column, in words.
        self.described: dict[Path, str] = {}
        #: By field, what it is measured from, in words.
        self.origins: dict[Path, str] = {}
        #: The fields that are standardised.
        self.numbers: dict[Path, Numbers] = {}
        self.users_own: list[UsersOwn] = []
        #: The lists that are only counted.
        self.bags: dict[Path, Bag] = {}
        #: By any other list, a row's fields.
        self.row_axes: dict[Path | None, Axis] = {}
        #: By the path of a text's characters.
        self._alphabets: dict[Path, str] = {}
        self._factories = {
            layout.find(name, Leaf, "The option 'encoders'")[0]: factory
            for name, factory in options.encoders.items()
        }
        self._origins = {
            layout.find(name, Numbers, "The option 'relative'")[0]: origin
            for name, origin in options.relative.items()
        }

    def fields(self, node: Node, path: Path) -> list[Field]:
        """The encoders whose outputs, side by side, stand for `node`."""
        if path in self.skip or (isinstance(node, Leaf) and not node.size):
            return []
        weights = self.weights.under(column_name(path), column_name(path, self.root))
        if path in self._factories:
            encoder = self._factories[path](node, weights)
            self.users_own.append(UsersOwn(weights, path, node, encoder))
            fields: list[Field] = [self.users_own[-1]]
        else:
            fields = self._encode(node, path, weights)
        self.row_axes |= {own.path: own.row.axis for own in fields if isinstance(own, Pooled)}
        if isinstance(node, Leaf | ListNode | Network):
            own_path = (*path, "nodes") if isinstance(node, Network) else path
            self.described[own_path] = f"{type(fields[0]).__name__}, {fields[0].width} wide"
        return fields

    @singledispatchmethod
    def _encode(self, node: Node, path: Path, weights: Weights) -> list[Field]:
        children = node.children().items()
        return [field for key, child in children for field in self.fields(child, (*path, key))]

    @_encode.register
    def _numbers(self, node: Numbers, path: Path, weights: Weights) -> list[Field]:
        statistics = Statistics(node, self.options.standardize, keeps_zero=path in self._origins)
        self.numbers[path] = node
        if path in self._origins:
            return [self._relative(Scaled(weights, path, statistics), self._origins[path])]
        if self.options.boards and ROWS not in path and is_board(node):
            self.boards.append(Board(weights, path, statistics, self.options.width, self.choices))
            return [self.boards[-1]]
        if image_shape(node):
            return [Image(weights, path, statistics, self.options.width)]
        return [Scaled(weights, path, statistics)]

    @_encode.register
    def _categories(self, node: Categories, path: Path, weights: Weights) -> list[Field]:
        least = form if isinstance(form := self.options.forms.get(weights.field), int) else 0
        alphabet = self._alphabets.get(path, "")
        return [Coded(weights, path, node, self.options.width, least, alphabet)]

    @_encode.register
    def _flags(self, node: Flags, path: Path, weights: Weights) -> list[Field]:
        return [Unscaled(weights, path, node)]

    @_encode.register
    def _list(self, node: ListNode, path: Path, weights: Weights) -> list[Field]:
        row, row_path, options = node.row_node, (*path, ROWS), self.options
        plain = not isinstance(node, Characters | Table) and row_path not in self._factories
        is_inner, form = plain and ROWS in path, options.forms.get(weights.field)
        if (
            is_inner
            and isinstance(row, Categories)
            and not row.shape
            and (form == "counted" or (form is None and row.counts <= Bag.MAX_KINDS))
        ):
            self.bags[path] = Bag(weights, path, row, options.position)
            return [self.bags[path]]
        if isinstance(node, Characters):
            self._alphabets[row_path] = node.alphabet
        fields = self.fields(row, row_path)
        if isinstance(node, Characters):
            fields = [Trigrams(path, fields[0])]
        pooled = Pooled(weights, path, fields, options.width, options.position)
        if ROWS not in path and not isinstance(node, Characters):
            self.outer_lists.append(pooled)
        return [pooled]

    @_encode.register
    def _graph(self, node: Network, path: Path, weights: Weights) -> list[Field]:
        (nodes,) = self.fields(node.node, (*path, "nodes", ROWS))
        edges = self.fields(node.edge, (*path, "edges", ROWS, "edges"))[0] if node.edge else None
        graph = MessagePassing(
            weights, path, nodes, edges, self.options.width, self.options.position
        )
        if ROWS not in path:
            self.outer_lists.append(graph)
        return [graph]

    def _relative(self, field: Scaled, given: str | int) -> Field:
        name, lists = column_name(field.path), _enclosing_lists(field.path)
        if isinstance(given, int):
            if not lists or given < 0:
                raise SpaceError(f"{name} cannot be relative to row {given}: it has no such row.")
            self.origins[field.path] = f"row {given}"
            return Relative(field, Origin(field.path, lists[-1], given), lists[-1:], f"row {given}")
        path, leaf = self.layout.find(given, Numbers, "The option 'relative'")
        shared, origin = _enclosing_lists(path), Origin(path)
        self.origins[field.path] = column_name(path)
        if shared != lists[: len(shared)]:
            origin = Origin(path, shared.pop())
            self.origins[field.path] += " in row 0"
        if leaf.size != field.width or shared != lists[: len(shared)]:
            raise SpaceError(
                f"{name} cannot be relative to {column_name(path)}. The origin needs the same "
                "size, and may lie in at most one list that the field is not in."
            )
        return Relative(field, origin, lists[len(shared) :], self.origins[field.path])


def _enclosing_lists(path: Path) -> list[Path]:
    return [path[:depth] for depth, key in enumerate(path) if key == ROWS]
