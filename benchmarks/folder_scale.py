"""How `folder-cross` at `smoke` grows from 10,000 generated images to 100,000: time and memory.

    python benchmarks/folder_scale.py [--sizes 10000 100000]

Each size runs from an empty cache. Memory is sampled from /proc, so this needs Linux. The exit
status is 1 if a target is missed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

DOMAINS, CLASSES, SIDE = 4, 10, 32
MAX_MEMORY_GB = 4
MAX_SLOWDOWN = 1.2  # of the time for each image


def generate(root: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    patterns = rng.uniform(0, 120, (CLASSES, SIDE, SIDE, 3))
    tints = rng.uniform(0, 70, (DOMAINS, 3))
    for i in range(count):
        domain, label = i % DOMAINS, i // DOMAINS % CLASSES
        folder = root / f"domain{domain}" / f"class{label}"
        folder.mkdir(parents=True, exist_ok=True)
        pixels = patterns[label] + tints[domain] + rng.uniform(0, 60, (SIDE, SIDE, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{i}.jpg")


def own_memory_gb(pid: int) -> float:
    """Resident memory that is not a mapped file, such as the image cache."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(("RssAnon", "RssShmem"))) * 1024 / 1e9


def measure(count: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as output:
        generate(Path(folder, "data"), count)
        command = [sys.executable, "-m", "udg_bench", "run", "--method=dimae", "--protocol=folder-cross"]
        command += ["--preset=smoke", "--device=cpu", f"--data={folder}/data", f"--cache={folder}/cache", "--json"]
        command += ["--jobs=1"]  # a second job's process would escape the samples
        began, peak = time.perf_counter(), 0.0
        process = subprocess.Popen(command, stdout=output)
        while process.poll() is None:
            peak = max(peak, own_memory_gb(process.pid))
            time.sleep(0.05)
        seconds = time.perf_counter() - began
        if process.returncode:
            sys.exit(f"The run on {count:,} images failed.")
        output.seek(0)
        scored = sum(record["total"] for record in json.load(output))
        if scored != 4 * count:  # at four fractions
            sys.exit(f"The run on {count:,} images made {scored:,} predictions.")
        return seconds, peak


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--sizes", type=int, nargs=2, default=[10_000, 100_000])
    small, large = parser.parse_args().sizes
    results = {count: measure(count) for count in (small, large)}
    for count, (seconds, memory) in results.items():
        print(f"{count:>9,} images  {seconds:6.1f} s  {memory:.2f} GB")
    ratio, limit = results[large][0] / results[small][0], MAX_SLOWDOWN * large / small
    print(f"{ratio:.1f} times the time (target: at most {limit:g}); memory target: under {MAX_MEMORY_GB} GB")
    return int(ratio > limit or results[large][1] >= MAX_MEMORY_GB)


if __name__ == "__main__":
    sys.exit(main())
