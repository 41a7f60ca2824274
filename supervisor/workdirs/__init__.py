"""Live workdirs: their life, their quota, and the bridge to their files."""
