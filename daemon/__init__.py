"""The process's edge: the command line, the config, authentication, HTTP, and the wiring.

It may import every other package. Only `daemon.cli` may use the Gateway's client.
"""
