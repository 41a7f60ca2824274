"""The control plane: the supervision tree, environments' lives, the database and object transfer.

It may import `runtime` and `gateway_client.contract`.
"""
