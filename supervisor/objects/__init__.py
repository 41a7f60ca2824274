"""The object store that holds inputs and artifacts: S3, or a directory on one machine.

It knows nothing of environments, and imports none of the packages beside it.
"""
