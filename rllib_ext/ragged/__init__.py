"""Nested, variable-length observations as flat columns. Needs only numpy and gymnasium."""

from .actions import ActionLayout
from .batch import RaggedBatch
from .choices import Choices
from .columns import Columns
from .custom import register_space
from .layout import Layout
from .select import Select

__all__ = [
    "ActionLayout",
    "Choices",
    "Columns",
    "Layout",
    "RaggedBatch",
    "Select",
    "register_space",
]
