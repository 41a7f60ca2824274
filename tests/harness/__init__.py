"""Real servers and accounts for the tests and the benchmarks."""
