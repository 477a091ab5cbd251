"""Timings beside stock RLlib. `docs/performance.md` has the commands and the results."""
