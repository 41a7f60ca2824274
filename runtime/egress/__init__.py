"""A local sandbox's only way out: an HTTP proxy in the daemon, and the rules that it applies."""
