"""The probes and the operator's routes. `routes` is their table, and the rest their models."""
