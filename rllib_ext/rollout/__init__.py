"""The one loop that steps environments and policies. Needs no Ray."""
