"""The resident agent: PID 1 of every sandbox.

It runs on the image's own Python (3.9 or later), in one thread, on the standard library alone.
It has the same rights as user code and holds no secret, so its checks give clear errors while the
mounts give the containment. Heavy modules such as `typing` and `asyncio` stay out, because each
idle sandbox pays for them.

`main` has the table of operations, which `files/`, `commands/` and `sessions/` carry out. `link`,
`frames` and `records` bring it requests. `helper`, `volumes` and `errands` are other programs in
the same bundle. Of the project, it may import only the contract's `errors` and `paths`.
"""
