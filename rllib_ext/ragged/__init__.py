"""Nested, variable-length observations as flat columns. Needs only numpy and gymnasium."""

from .action_spaces import Chain, ForEach
from .batch import RaggedBatch
from .columns import Columns
from .custom import register_space
from .layout import Layout
from .select import Select

__all__ = ["Chain", "Columns", "ForEach", "Layout", "RaggedBatch", "Select", "register_space"]
