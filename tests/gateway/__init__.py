"""The Gateway's library against real databases, MinIO and the daemon."""
