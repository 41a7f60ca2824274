"""The client of the service: `compute` for event loops, and `blocking` made from that.

Each call is written once, as a coroutine. `calls/` has the groups of methods, and `transport/`
carries them. It may import `contract` and `objects`.
"""
