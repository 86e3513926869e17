import json
import os
import signal
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import refused, write
from processes import SMALL, Forked, finish, logs, marks, outcomes, small_folder, wait_for

from udg_bench.config.parse import sbatch
from udg_bench.engine.device import Device
from udg_bench.runner.checkpoint import CacheCheckpointer
from udg_bench.store.cache import Cache

SWEEP = [*SMALL, "--method=dimae,erm", "--fractions=5,50", "--set=finetune.batch=4"]
HUNGRY = """
import torch, udg_bench

@udg_bench.register_method("hungry")
class Hungry(udg_bench.LoopMethod):
    def loss(self, batch):
        if self.run.domain_sizes[0] < 12:  # where art is a source
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return self.encoder(batch.views[0]).square().mean()
"""


@pytest.fixture(autouse=True)
def images(isolated):
    small_folder()


def stored(folder):
    return {path.relative_to(folder): outcomes([json.loads(path.read_text())]) for path in Path(folder).rglob("*.json")}


def test_two_commands_split_the_work_and_leave_the_records_of_one():
    options = [*SWEEP, "--set=budget.steps=40"]
    first = Forked(*options, "--results=both")
    wait_for(lambda: marks("start"), first)
    first.send_signal(signal.SIGSTOP)  # it holds a job, however fast the machine is
    second = Forked(*options, "--results=both")
    try:
        wait_for(lambda: len(marks("start", "pretrain")) == 3, second)
    finally:
        first.send_signal(signal.SIGCONT)
    alone = Forked(*options, "--results=one", "--cache=alone")
    (one, said), (two, also), (expected, _) = map(finish, (first, second, alone))
    assert marks("start", "pretrain") == [0, 0, 0]
    assert all(sum("event" in e for e in log) == 1 for log in logs())
    assert "pretrain dimae" in said
    assert "pretrain dimae" in also
    assert json.loads(one) == json.loads(two)
    assert outcomes(json.loads(one)) == outcomes(json.loads(expected))
    assert stored("both") == stored("one")
    assert len(stored("one")) == 12


def test_a_job_out_of_memory_is_reported_and_status_shows_it(cli):
    Path("hungry.py").write_text(HUNGRY)
    options = [*SMALL, "--method=hungry", "--plugin=hungry.py", "--fractions=5", "--targets=art,neon"]
    assert "No run" in cli("status").stdout
    for _ in range(2):  # a failure is tried again by the next command
        result = cli(*options)
        assert result.exit_code == 1
        assert "--memory GIB" in result.stderr
        assert [record["target"] for record in json.loads(result.stdout)] == ["art"]
    assert len(marks("start")) == 3
    shown = cli("status").stdout
    assert "4 jobs: 2 done, 1 failed, 1 waiting" in shown
    assert "hungry on art, photo, seed 0: out of memory" in shown
    (sweep,) = json.loads(cli("status", "--json").stdout)
    assert Path(sweep["jobs"][0]["log"]).name == "metrics.jsonl"


def test_local_workers_leave_the_records_of_one_process(cli):
    Path("hungry.py").write_text(HUNGRY)
    options = [*SWEEP, "--method=dimae,hungry", "--plugin=hungry.py", "--targets=art,neon"]
    out, err = finish(Forked(*options, "--launcher=local", "--devices=cpu,cpu", "--results=spread"), 1)
    assert "1 job failed" in err
    assert "out of memory" in err
    assert marks("start", "pretrain") == [0] * 4
    assert "workers on cpu, cpu" in err
    assert json.loads(cli(*options, "--results=one").stdout) == json.loads(out)
    assert stored("spread") == stored("one")
    assert len(stored("one")) == 6


def test_mistakes_with_launchers(cli, monkeypatch):
    pytest.importorskip("submitit")
    refused(cli(*SWEEP, "--launcher=local"), "--devices cpu,cpu")
    refused(cli(*SWEEP, "--devices=cpu,tpu"), "Unknown device 'tpu'")
    refused(cli(*SWEEP, "--devices=cpu", "--slurm=time=5"), "--launcher slurm")
    refused(cli(*SWEEP, "--slurm=time=1:00:00"), "minutes")
    monkeypatch.setenv("PATH", "")
    refused(cli(*SWEEP, "--launcher=slurm"), "sbatch")
    plan = cli(*SWEEP, "--launcher=slurm", "--device=cuda", "--dry-run").stderr
    assert "an array of 6 SLURM jobs" in plan
    assert "bf16" in plan


def test_a_slurm_job_asks_for_what_the_user_left_open():
    pytest.importorskip("submitit")
    from udg_bench.runner.launch.slurm import sbatch_options

    def asked(*given):
        options = sbatch_options(sbatch(given), Device(torch.device("cuda")))
        return {key: value for key, value in options.items() if key.startswith(("cpus", "mem", "gpus", "srun"))}

    srun = ["--kill-on-bad-exit=1", "--cpus-per-task=4"]
    usual = {"cpus_per_task": 4, "mem": "32G", "gpus_per_node": 2, "srun_args": srun}
    assert asked("ntasks_per_node=2") == usual
    own = asked("mem_per_gpu=8G", "gpus_per_task=1", "cpus_per_gpu=2", "srun_args=-l --mpi=none")
    assert own == {
        "mem_per_gpu": "8G",
        "gpus_per_task": 1,
        "cpus_per_gpu": 2,
        "srun_args": [srun[0], "-l", "--mpi=none"],
    }
    assert asked("ntasks_per_node=2", "gpus_per_task=1") == usual  # NCCL needs each task to see the other's GPU
    assert asked("ntasks_per_node=4", "gpus_per_task=a100:1")["gpus_per_node"] == "a100:4"


def test_a_job_that_is_submitted_from_inside_another_inherits_none_of_its_variables(cli, monkeypatch):
    pytest.importorskip("submitit")
    for name, script in {"sbatch": "env > seen; echo Submitted batch job 7", "squeue": "", "srun": ""}.items():
        write({name: f"#!/bin/sh\n{script}\n".encode()}, "bin").joinpath(name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{Path('bin').absolute()}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr("udg_bench.runner.launch.slurm.time.sleep", lambda seconds: None)
    inherited = {"SLURM_CPU_BIND": "mask", "SLURM_MEM_PER_CPU": "1", "MASTER_PORT": "1"}
    for name, value in (inherited | {"SLURM_CONF": "site", "SBATCH_ACCOUNT": "lab"}).items():
        monkeypatch.setenv(name, value)
    assert "Submitted job 7" in cli(*SWEEP, "--targets=art", "--launcher=slurm").stderr
    seen = {line.partition("=")[0] for line in Path("seen").read_text().splitlines()}
    assert seen.isdisjoint(inherited)
    assert {"SLURM_CONF", "SBATCH_ACCOUNT"} <= seen
    assert os.environ.items() >= inherited.items()


def stand_in_for_slurm(submit, monkeypatch):
    submitit = pytest.importorskip("submitit")
    monkeypatch.setattr("udg_bench.runner.launch.slurm._submit", submit)
    monkeypatch.setattr("udg_bench.runner.launch.slurm._wait", lambda *arguments: None)
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.setattr(submitit, "JobEnvironment", lambda: SimpleNamespace(num_tasks=1))


def test_a_pre_empted_worker_keeps_a_checkpoint_and_waits_to_be_requeued(cli, monkeypatch):
    heard = []

    def run_here(workers, *others):
        for number in (signal.SIGTERM, signal.SIGUSR2):  # submitit's handlers pass over the first, and then requeue
            signal.signal(number, lambda number, frame: heard.append(number))
        workers[0]()

    def pre_empt(self, step):
        if step in (2, 4):
            signal.raise_signal(signal.SIGTERM if step == 2 else signal.SIGUSR2)
        return False

    stand_in_for_slurm(run_here, monkeypatch)
    monkeypatch.setattr(CacheCheckpointer, "is_due", pre_empt)
    cli(*SMALL, "--method=mae", "--targets=art", "--fractions=5", "--launcher=slurm")
    assert heard == [signal.SIGTERM, signal.SIGUSR2]
    assert marks("checkpoint") == [3, 5]  # after the step that is under way


def test_a_worker_whose_job_failed_exits_with_an_error(cli, monkeypatch):
    statuses = []

    def run_here(workers, folder, wait):
        try:
            statuses.append(workers[0]())
        except SystemExit as stop:
            statuses.append(stop.code)

    stand_in_for_slurm(run_here, monkeypatch)
    Path("hungry.py").write_text(HUNGRY)
    for target in ("art", "neon"):
        cli(*SMALL, "--method=hungry", "--plugin=hungry.py", "--fractions=5", f"--targets={target}", "--launcher=slurm")
    assert statuses == [None, 1]


def test_cache_shows_sizes_and_prunes_only_what_was_asked(cli):
    records = cli(*SWEEP, "--targets=art").stdout

    def sizes():
        return {item["name"]: item["bytes"] for item in json.loads(cli("cache", "--json").stdout)}

    before, (encoder, _) = sizes(), sorted(Path("cache").glob("encoders/*/*/"))
    assert before["pixels"] == sum(path.stat().st_size for path in Path("cache/pixels").rglob("*") if path.is_file())
    leftover, mine = encoder.with_suffix(".partial"), Path("cache/features/notes/today/mine.txt")
    for path in (leftover / "half", mine, encoder.with_name("0" * 16) / "older"):
        path.parent.mkdir(parents=True)
        path.write_text("x")
        os.utime(path, (time.time() - 5 * 86400,) * 2)
    assert "Would remove" in cli("cache", "prune", "--older-than=0", "--dry-run").stdout
    assert leftover.exists()
    with Cache().in_use():
        refused(cli("cache", "prune"), "A run is using")
    assert "1 of encoders" in cli("cache", "prune").stdout
    assert sizes()["encoders"] == before["encoders"] + 1
    assert "Nothing" in cli("cache", "prune", "--older-than=6").stdout
    assert "1 of encoders" in cli("cache", "prune", "--old-code").stdout
    assert sizes() == before
    cli("cache", "prune", "--kind=features,pixels")
    assert sizes() == before | {"features": 0, "pixels": 0}
    assert mine.exists()
    assert cli(*SWEEP, "--targets=art").stdout == records
    refused(cli("cache", "prune", "--kind=feature"), "Did you mean 'features'")


def test_a_finished_run_needs_no_writable_cache(cli, monkeypatch):
    records, make = cli(*SWEEP, "--targets=art").stdout, Path.mkdir

    def read_only(path, *args, **kwargs):
        if path.absolute().is_relative_to(Cache().root):
            raise OSError(30, "Read-only file system", str(path))
        make(path, *args, **kwargs)

    monkeypatch.setattr(Path, "mkdir", read_only)
    assert cli(*SWEEP, "--targets=art").stdout == records
    refused(cli(*SWEEP, "--targets=art", "--seeds=1"), "Cannot write to the cache", "Read-only")
