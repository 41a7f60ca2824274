"""The operations on files. A caller's path passes through `confine` first.

The daemon's bridge runs this code too, on the host, through the view in `unlinked`.
"""
