"""Live workdirs: their life, their quota, and the bridge to their files.

It may import `store`, `objects`, the agent's file code, and what `environments` has for uploads.
"""
