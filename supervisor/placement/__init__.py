"""Where environments go: the backends, the choice among them, and the warm pools."""
