"""The daemon's long-lived loops, one in each file. The supervisor restarts any that fails.

They may import `supervisor`, `runtime` and `gateway_client.contract`. An outage of the database is
no failure of a worker: it tries again on its next round.
"""
