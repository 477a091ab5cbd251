"""Actions, and the masks that narrow them. Needs only numpy and gymnasium."""

from .choices import Choices
from .layout import ActionLayout
from .structured import StructuredChoices, choices_for

__all__ = ["ActionLayout", "Choices", "StructuredChoices", "choices_for"]
