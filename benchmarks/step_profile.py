"""Where the time of a step at `small` goes on one core, by kind of operation.

python benchmarks/step_profile.py --data DIR
"""

import argparse
from collections import Counter
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory

import our_side
from torch.profiler import ProfilerActivity, profile, schedule

from udg_bench.runner.train import train

KINDS = {
    "matrix products and convolutions": ("aten::mm", "aten::addmm", "aten::bmm", "convolution"),
    "attention": ("attention",),
    "GELU and norms": ("gelu", "_norm"),
    "optimizer": ("Optimizer", "adam"),
    "Fourier transforms": ("fft",),
    "other": ("",),
}
WARM_UP, STEPS = 2, 5


def pretrain(method, data, cache, is_over):
    evaluation, workspace = our_side.one_cell(method, "small", data, cache)
    job = evaluation.pretrain
    workspace.pixels.fill(job.pixel_needs(), workspace.progress)
    train(job, workspace, replace(job.training(workspace), is_over=is_over))


def print_shares(name, training):
    with profile(
        activities=[ProfilerActivity.CPU], schedule=schedule(wait=1, warmup=WARM_UP - 1, active=STEPS)
    ) as profiler:

        def is_over(step):
            profiler.step()
            return step == WARM_UP + STEPS

        training(is_over)
    shares = Counter()
    for event in profiler.key_averages():
        kind = next(kind for kind, words in KINDS.items() if any(word in event.key for word in words))
        shares[kind] += event.self_cpu_time_total
    parts = ", ".join(f"{kind} {shares[kind] / shares.total():.0%}" for kind in KINDS)
    print(f"{name}, {shares.total() / STEPS / 1000:.0f} ms a step: {parts}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", required=True)
    data = parser.parse_args().data
    with TemporaryDirectory() as cache:
        for method in ("mae", "dimae"):
            print_shares(method, partial(pretrain, method, data, cache))
        print_shares("fine-tuning", our_side.finetuning(data, cache)[0])


if __name__ == "__main__":
    main()
