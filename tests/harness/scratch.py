import os

# Where other programs keep their files: MinIO, PostgreSQL and installed packages. Writing and
# deleting them on a disk takes minutes. The daemon's own folders are always on the disk.
SCRATCH = "/dev/shm" if os.environ.get("TEST_IN_MEMORY") else None
