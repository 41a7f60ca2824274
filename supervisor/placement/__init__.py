"""Where environments go: the backends, the choice among them, and the warm pools.

`scheduler` and `pool_plan` only decide. `warm_pools` acts, through the registry of `environments`.
It may import that and `store`.
"""
