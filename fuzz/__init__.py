"""Targets for Atheris, which scripts/fuzz runs.

Each has `check(data)`, which raises if a property fails, `SEEDS` to begin from, and `WORDS` for
the mutator to insert.
"""
