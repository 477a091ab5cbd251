"""Experiment files, their runs, and the reports of those."""
