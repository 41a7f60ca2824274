"""Pins the present names, and stores a sample of each format version that has none."""

import anyio

from tests.promises import samples
from tests.promises.names import snapshots

if __name__ == "__main__":
    for path, lines in snapshots().items():
        before = path.read_text().splitlines() if path.exists() else []
        for line in sorted(set(before) - set(lines)):
            print(f"Gone from {path.name}; check that nothing breaks: {line}")
        path.write_text("\n".join(lines) + "\n")
    if not samples.SERVICE_SAMPLE.exists():
        samples.make_service_sample()
    for kind, sample in samples.GATEWAY_SAMPLES.items():
        if not sample.exists():
            anyio.run(samples.make_gateway_sample, kind)
