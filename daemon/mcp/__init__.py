"""The Model Context Protocol. Its SDK takes a second to load, so import these modules late."""
