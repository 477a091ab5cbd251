"""Actions, and the masks that narrow them. Needs only numpy and gymnasium."""

from .choices import Choices
from .layout import ActionLayout

__all__ = ["ActionLayout", "Choices"]
