"""Environments, from admission to their usage record."""
