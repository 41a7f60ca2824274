"""Runs in the sandbox: summarises a CSV file of made-up weather readings."""

import csv
import statistics
import sys
from collections import defaultdict
from pathlib import Path

readings: dict[str, list[dict[str, str]]] = defaultdict(list)
with open(sys.argv[1], newline="", encoding="utf-8-sig") as file:
    for row in csv.DictReader(file):
        readings[row["station"]].append(row)

lines = ["# Weather by station", "", "| Station | Days | Mean °C | Rain mm |", "|---|---|---|---|"]
for station, rows in sorted(readings.items()):
    mean = statistics.mean(float(row["temperature_c"]) for row in rows)
    rain = sum(float(row["rain_mm"]) for row in rows)
    lines.append(f"| {station} | {len(rows)} | {mean:.1f} | {rain:.1f} |")
Path("report.md").write_text("\n".join(lines) + "\n", encoding="utf-8")
print(f"analysed {sum(map(len, readings.values()))} rows from {len(readings)} stations")
