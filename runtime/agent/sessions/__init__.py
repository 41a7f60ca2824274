"""Shells and interpreters that stay between calls. The process of each is a command."""
