"""The operations that run user code. `execution` admits a command, and `runner` starts it."""
