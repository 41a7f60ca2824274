"""The object store that holds inputs and artifacts: S3, or a directory on one machine."""
