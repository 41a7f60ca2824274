"""Environments, from admission to their usage record.

A request for one comes to `manager`, is checked in `applications`, and is given a place by
`admission`. `registry` then keeps an `environment` for it, on which callers ask and wait, and a
task that acts. `runs`, `streams`, `cleanup` and `smoke` are such callers.

    task/       The phases of its life.
    tools/      What a call does in its sandbox.
    transfer/   Inputs from the object store, and outputs to it.

Each of the three may import those below it, and none above.
"""
