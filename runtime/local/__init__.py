"""Sandboxes on the daemon's own machine, run by Podman or bubblewrap."""
