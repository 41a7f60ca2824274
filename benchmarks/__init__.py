"""Speed, as ratios within one run. `nox -s bench` runs them all."""
