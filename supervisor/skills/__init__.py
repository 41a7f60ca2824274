"""The operator's skills: who has which, and their copies in sandboxes.

It may import `store`, the agent's file code, and `environments`, whose tasks run a `projection`.
"""
