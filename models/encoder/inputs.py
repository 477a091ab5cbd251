"""A model's inputs, whose padded observations are built only if they are read."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from .forward_pass import ForwardPass


@dataclass(eq=False)
class Deferred:
    """Observations that are still columns, and what makes the tensors that a model expects."""

    #: Gives the columns.
    read: Callable[[], ForwardPass]
    #: The axes before each observation: the batch, and for a recurrent module the time.
    leading: tuple[Any, ...]
    build: Callable[[ForwardPass], Any]
    _fields_as_built: tuple[Any, ...] | None = None
    #: By an encoder's `id`, what it last made of them.
    encoded: dict[int, Any] = field(default_factory=dict)

    @cached_property
    def value(self) -> Any:
        value = self.build(self.read())
        self._fields_as_built = _fields(value)
        return value

    @property
    def is_unchanged(self) -> bool:
        """False once the model has put a value of its own in a field's place."""
        before = self._fields_as_built
        return before is None or list(map(id, before)) == list(map(id, _fields(self.value)))


def _fields(value: Any) -> tuple[Any, ...]:
    if hasattr(value, "lengths"):
        return (value.lengths, *_fields(value.values))
    if isinstance(value, dict | list | tuple):
        members = value.values() if isinstance(value, dict) else value
        return tuple(own for member in members for own in _fields(member))
    return (value,)


class LazyInputs(dict[str, Any]):
    """A dict that gives each `Deferred` in it as its value."""

    def __getitem__(self, key: str) -> Any:
        found = deferred_in(self, key)
        return found.value if found else super().__getitem__(key)

    def __iter__(self) -> Iterator[str]:
        # With this overridden, `dict(inputs)` and `**inputs` go through `__getitem__`.
        return super().__iter__()

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default

    def items(self) -> Any:
        return dict(self).items()

    def values(self) -> Any:
        return dict(self).values()

    def pop(self, key: str, *default: Any) -> Any:
        found = super().pop(key, *default)
        return found.value if isinstance(found, Deferred) else found

    def copy(self, shallow: bool = True) -> Any:
        return self.over(self, {})

    @classmethod
    def over(cls, inputs: dict[str, Any], added: Mapping[str, Any]) -> Any:
        """A shallow copy of `inputs`, with the attributes that a `SampleBatch` has."""
        lazy = cls.__new__(cls)
        dict.update(lazy, dict.items(inputs), **added)
        vars(lazy).update(getattr(inputs, "__dict__", {}))
        if "intercepted_values" in vars(lazy):
            vars(lazy)["intercepted_values"] = dict(vars(lazy)["intercepted_values"])
        return lazy


def deferred_in(inputs: Any, key: str = "obs") -> Deferred | None:
    found = dict.get(inputs, key) if isinstance(inputs, LazyInputs) else None
    return found if isinstance(found, Deferred) else None
