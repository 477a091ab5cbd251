"""Nested, variable-length observations as flat columns. Needs only numpy and gymnasium."""

from .batch import RaggedBatch
from .columns import Columns
from .custom import register_space
from .layout import Layout
from .select import Select

__all__ = ["Columns", "Layout", "RaggedBatch", "Select", "register_space"]
