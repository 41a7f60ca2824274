"""A turn, from its hold to its charge. `runner` runs one, and `turn` is what the application holds.

Of the package above, it may import `closing` and `counters`.
"""
