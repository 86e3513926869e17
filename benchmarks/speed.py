"""udg-bench at `small`, against `lightly_baseline.py` and against the machine's own matrix multiply.

    python benchmarks/speed.py --data DIR [--only steps,pretraining,command,table,memory] [--targets sketch]

DIR holds PACS. Run nothing else meanwhile. The two sides take turns, each in processes of its own, so that neither
shares the other's allocator or threads. On all four targets, `table` takes over an hour on two cores.
"""

import argparse
import multiprocessing
import os
import re
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import our_side

REFERENCE = Path(__file__).parents[1] / "results"
SPAWN = multiprocessing.get_context("spawn")
CORES = len(os.sched_getaffinity(0))


class Way(NamedTuple):
    """How the lightly baseline uses the cores."""

    jobs: int
    workers: int  # of each job's loader
    threads: int

    def __str__(self):
        return f"{self.jobs} at once, each with {self.workers} loader workers and {self.threads} threads"


WAYS = [Way(CORES, 0, 1), Way(1, 0, CORES), Way(1, max(1, CORES // 2), CORES)]


def baseline(name, *arguments):
    import lightly_baseline

    return getattr(lightly_baseline, name)(*arguments)


def together(pool, jobs, work, *arguments):
    """The sum of the rates of so many jobs at once."""
    return sum(job.result() for job in [pool.submit(work, *arguments) for _ in range(jobs)])


def timed(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def spread(values, digits=2):
    middle = f"{statistics.median(values):,.{digits}f}"
    return middle if len(values) == 1 else f"{middle} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def report(work, turns, digits=0):
    """`turns` are pairs: udg-bench's figure, and the one that it is set against."""
    ours, theirs = zip(*turns, strict=True)
    ratios = [a / b for a, b in turns]
    print(f"| {work} | {spread(ours, digits)} | {spread(theirs, digits)} | {spread(ratios)} |", flush=True)


def steps(ours, theirs, options, cache):
    """With a job on each core, as a run has them."""
    on_each_core = partial(together, ours, CORES)
    place = options.data, cache, options.seconds
    pretraining = {
        name: partial(on_each_core, our_side.pretraining_rate, name, "small", *place) for name in ("dimae", "mae")
    }
    finetuning = partial(on_each_core, our_side.finetuning_rate, *place)
    turns = [(pretraining["dimae"](), pretraining["mae"]()) for _ in range(options.repeats)]
    report("DiMAE against our MAE, images a second", turns)
    gflops = ours.submit(our_side.gflop_per_image, options.data, cache).result()
    for work, rate, gflop in zip(("DiMAE's", "A fine-tuning"), (pretraining["dimae"], finetuning), gflops, strict=True):
        turns = [(gflop * rate(), on_each_core(our_side.matrix_rate)) for _ in range(options.repeats)]
        report(f"{work} step against matrix multiply, GFLOP/s", turns)


def baseline_rate(theirs, work, seconds, way):
    return together(theirs, way.jobs, baseline, "pretraining_rate", *work, seconds, way.workers, way.threads)


def best_way(theirs, work, seconds):
    together(theirs, CORES, baseline, "pretraining_rate", *work, 0, 0, 1)  # so that each process has its imports
    return max(WAYS, key=partial(baseline_rate, theirs, work, seconds))


def pretraining(ours, theirs, options, cache):
    for preset, method in (("small", "mae"), ("small", "moco-v3"), ("laptop", "mae"), ("laptop", "moco-v3")):
        job = method, preset, options.data, cache
        work = ours.submit(our_side.describe_pretraining, *job).result()
        way = best_way(theirs, work, options.seconds)
        our_rate = partial(together, ours, CORES, our_side.pretraining_rate, *job, options.seconds)
        turns = [(our_rate(), baseline_rate(theirs, work, options.seconds, way)) for _ in range(options.repeats)]
        report(f"{method} at `{preset}` against lightly ({way}), images a second", turns)


def title_command(data, cache, *options):
    """Run DiMAE on `pacs-cross`, with its records in the cache's folder, and return what it printed."""
    command = [sys.executable, "-m", "udg_bench", "run", "--method=dimae", "--protocol=pacs-cross", "--device=cpu"]
    command += [f"--data={data}", f"--cache={cache}", f"--results={cache}/results", *options]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=True).stdout


def baseline_table(settings, encoders, way, folder):
    """The mean accuracy of the title command's cells. lightly has no DiMAE, so it pretrains MAE."""
    with ProcessPoolExecutor(way.jobs, SPAWN) as pool:
        probing = {}
        for number, encoder in enumerate(encoders):
            weights = Path(folder, f"{number}.safetensors")
            work = weights, settings, encoder.pretraining, encoder.probes, way.workers, way.threads
            probing[pool.submit(baseline, "probe", *work)] = weights, encoder.finetunings
        scores, finetunings = [], []
        for job in as_completed(probing):
            scores += job.result()
            weights, own = probing[job]
            for work in own:
                finetunings.append(
                    pool.submit(baseline, "finetune", weights, settings, *work, way.workers, way.threads)
                )
        return statistics.mean([*scores, *(job.result() for job in finetunings)])


def command(ours, theirs, options, cache):
    """The title command from an empty cache, once. Then the quick commands, against importing torch."""
    with TemporaryDirectory() as empty:
        run = partial(title_command, options.data, empty)
        began = time.perf_counter()
        planned = re.search(r"^time +(.*)", run(), re.MULTILINE)[1]
        print(f"| The title command, minutes | {(time.perf_counter() - began) / 60:.1f} | its plan: {planned} | |")
        if options.results:
            shutil.copytree(Path(empty, "results"), options.results)
        python = partial(subprocess.run, stdout=subprocess.DEVNULL, check=True)
        import_torch = partial(python, [sys.executable, "-c", "import torch"])
        leaderboard = partial(python, [sys.executable, "-m", "udg_bench", "leaderboard", f"--results={REFERENCE}"])
        for name, work in {"The same, all cached": run, "The whole leaderboard": leaderboard}.items():
            turns = [(timed(work), timed(import_torch)) for _ in range(options.repeats)]
            report(f"{name}, against importing torch, seconds", turns, digits=1)


def table(ours, theirs, options, cache):
    """The title command's table on `--targets`, once in each precision. Both sides' times include starting Python."""
    work = ours.submit(our_side.describe_pretraining, "mae", "small", options.data, cache).result()
    way = best_way(theirs, work, options.seconds)
    settings, encoders = ours.submit(our_side.describe_table, options.data, cache, options.targets).result()
    targets = [f"--targets={target}" for target in options.targets]
    for precision in dict.fromkeys([ours.submit(our_side.default_precision).result(), "float32"]):
        with TemporaryDirectory() as empty:
            minutes = timed(partial(title_command, options.data, empty, f"--precision={precision}", *targets)) / 60
            began = time.perf_counter()
            their_accuracy = baseline_table(settings | {"autocast": precision == "bf16"}, encoders, way, empty)
            their_minutes = (time.perf_counter() - began) / 60
            report(f"The table in {precision} against lightly ({way}), minutes", [(minutes, their_minutes)], digits=2)
            accuracy = our_side.mean_accuracy(Path(empty, "results"))
            report("The mean accuracy of their cells", [(accuracy, their_accuracy)], digits=1)


def memory(ours, theirs, options, cache):
    print(flush=True)
    subprocess.run([sys.executable, str(Path(__file__).with_name("folder_scale.py"))], check=False)


def main():
    parts = {part.__name__: part for part in (steps, pretraining, command, table, memory)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", required=True)
    parser.add_argument("--only", default=",".join(parts))
    parser.add_argument("--targets", nargs="+", default=[], help="of `table`; default: all")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=6, help="of each timing of steps")
    parser.add_argument("--results", help="a new folder that keeps the title command's records")
    options = parser.parse_args()
    print("| Work | udg-bench | Against | Ratio: median (range) |\n|---|---|---|---|")
    with TemporaryDirectory() as cache:
        for name in options.only.split(","):
            with ProcessPoolExecutor(CORES, SPAWN) as ours, ProcessPoolExecutor(CORES, SPAWN) as theirs:
                parts[name](ours, theirs, options, cache)


if __name__ == "__main__":
    main()
