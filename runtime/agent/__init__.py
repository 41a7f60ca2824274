"""The resident agent: PID 1 of every sandbox.

It runs on the image's own Python (3.9 or later), in one thread, on the standard library alone.
It has the same rights as user code and holds no secret, so its checks give clear errors while the
mounts give the containment. Heavy modules such as `typing` and `asyncio` stay out, because each
idle sandbox pays for them.
"""
