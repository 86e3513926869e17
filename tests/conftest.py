import json
import os
import platform
import signal
import sys
import threading
from dataclasses import replace
from functools import wraps
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

# With AVX2's kernels a CPU trains in float32 by default, so every x86 machine tests the same thing.
os.environ.update({"ATEN_CPU_CAPABILITY": "avx2"} if platform.machine() in ("x86_64", "AMD64") else {})

import pytest
from click.testing import CliRunner
from helpers import overriding
from hypothesis import settings
from tiny import write_tiny

import udg_bench
from udg_bench.cli import main
from udg_bench.config import plugins
from udg_bench.data.catalog import Catalog
from udg_bench.data.copies import thumbnails
from udg_bench.data.datasets import DATASETS, domainnet
from udg_bench.data.io import download
from udg_bench.data.io.folders import locate
from udg_bench.data.pixels import PixelCache
from udg_bench.progress import Progress
from udg_bench.store.cache import Cache

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with it ignored
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
USERS_DATA = Path(os.environ["UDG_BENCH_DATA"]).resolve() if os.environ.get("UDG_BENCH_DATA") else None


@pytest.fixture
def redefine(monkeypatch):
    """Changes a data set's definition for one test."""
    return lambda name, **changes: monkeypatch.setitem(DATASETS._loaded, name, replace(DATASETS[name], **changes))


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch, redefine):
    """Each test has its own working folder and an empty cache, and knows no address to download data from."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("UDG_BENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("UDG_BENCH_DATA", raising=False)
    monkeypatch.delenv("UDG_BENCH_TRACEBACK", raising=False)
    for name, definition in DATASETS.items():
        if definition.download:
            redefine(name, download=replace(definition.download, sources=()))
    monkeypatch.setattr(domainnet, "LISTS", replace(domainnet.LISTS, sources=()))
    monkeypatch.setattr(plugins, "REGISTERED", {})
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder of 144 small images, on which a whole run takes well under a second. Tests must not change it."""
    return write_tiny(tmp_path_factory.mktemp("data") / "tiny")


@pytest.fixture(scope="session")
def demo_data(tmp_path_factory):
    return Catalog(None, Cache(tmp_path_factory.mktemp("demo")), Progress()).index("demo")


@pytest.fixture(scope="session")
def decoded_demo(demo_data, tmp_path_factory):
    cache = Cache(tmp_path_factory.mktemp("decoded"))
    shards = [demo_data.shard(domain, split) for domain in demo_data.domains for split in ("train", "val")]
    PixelCache(cache).fill([(shard, 32) for shard in shards], Progress())
    for shard in shards:
        thumbnails(shard, cache, Progress())
    return cache


@pytest.fixture
def quick_demo(demo_data, decoded_demo, redefine, monkeypatch):
    """The demo's images, drawn and decoded once for all tests. Nothing else is shared."""
    find = Cache.find
    monkeypatch.setattr(
        Cache, "find", wraps(find)(lambda own, address: find(own, address) or find(decoded_demo, address))
    )
    root = demo_data.samples[0].path.parents[2]
    redefine("demo", generate=lambda cache: root, read=lambda copy: demo_data.of_classes(copy.classes))


@pytest.fixture
def cli(quick_demo):
    """Runs a command with `overriding` options. `cli.verbatim` runs it as it stands."""

    def verbatim(*arguments):
        return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)

    def invoke(*arguments):
        return verbatim(*overriding(arguments))

    invoke.verbatim = verbatim
    return invoke


@pytest.fixture
def records(cli):
    """The records of a smoke run. Later options replace the defaults."""

    def run(*arguments):
        usual = ("--method=dimae", "--protocol=demo-cross", "--preset=smoke", "--device=cpu")
        result = cli("run", *usual, "--json", *arguments)
        assert result.exit_code == 0, result.stderr
        run.stderr = result.stderr
        return json.loads(result.stdout)

    return run


@pytest.fixture(scope="session")
def real_pacs():
    root = USERS_DATA and USERS_DATA.is_dir() and locate(USERS_DATA, "pacs", DATASETS["pacs"].is_copy)
    if not root:
        pytest.skip("needs PACS: point UDG_BENCH_DATA at a copy")
    return root


@pytest.fixture(scope="session")
def domainnet_lists():
    if not (USERS_DATA and (USERS_DATA / "domainnet-20-lists").is_dir()):
        pytest.skip("needs DomainNet's lists in $UDG_BENCH_DATA/domainnet-20-lists")
    return USERS_DATA / "domainnet-20-lists"


@pytest.fixture
def server(monkeypatch):
    """A web server on the loopback address. It serves `pages`, and hangs up at byte `cuts[name]` of one.

    It gives no more than `most` bytes an answer, and first answers with each status in `statuses`.
    """
    state = SimpleNamespace(pages={}, cuts={}, asked=[], tokens=[], statuses=[], ranges=True, most=None)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path[1:]
            start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if state.ranges else 0
            state.asked.append((name, start))
            body = b"" if state.statuses else state.pages.get(name, b"")
            state.tokens.append(self.headers.get("Authorization"))
            status = 404 if name not in state.pages else 206 if start else 200
            self.send_response(state.statuses.pop(0) if state.statuses else status)
            self.send_header("Content-Type", "text/html" if body.startswith(b"<html") else "application/octet-stream")
            self.send_header("Content-Length", str(len(body[start:])))
            self.end_headers()
            self.wfile.write(body[start : state.cuts.get(name)][: state.most])

        def log_message(self, *args):
            pass

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr(download, "FIRST_WAIT", 0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as httpd:
        state.url = f"http://127.0.0.1:{httpd.server_port}/"
        threading.Thread(target=httpd.serve_forever, args=(0.01,), daemon=True).start()
        yield state
        httpd.shutdown()


@pytest.fixture
def on_tiny(tiny):
    """The keywords of a quick `udg_bench.run` or `udg_bench.evaluate`."""
    return {"protocol": "folder-cross", "data": tiny, "preset": "smoke", "device": "cpu", "targets": "photo"}


@pytest.fixture
def run_tiny(on_tiny, capsys):
    """The records of a run on `tiny`. What it said is in `stderr`."""

    def run(method="no-pretrain", **options):
        amount = {} if {"shots", "labels"} & set(options) else {"fractions": 9}
        capsys.readouterr()
        table = udg_bench.run(method, **on_tiny | amount | options)
        run.stderr = capsys.readouterr().err
        return json.loads(table.to_json(orient="records", double_precision=15))

    return run
