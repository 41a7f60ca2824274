"""The real control plane and workers on a virtual clock, over fakes that lag and fail."""
