import json
import os
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner
from hypothesis import settings

from udg_bench import plugins
from udg_bench.cli import main
from udg_bench.data import demo, pacs, pacs_download
from udg_bench.store.cache import Cache

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=30, database=None)
settings.load_profile("seeded")
USERS_DATA = Path(os.environ["UDG_BENCH_DATA"]).resolve() if os.environ.get("UDG_BENCH_DATA") else None


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Each test has its own working folder and an empty cache, and knows no address to get PACS from."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("UDG_BENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("UDG_BENCH_DATA", raising=False)
    monkeypatch.delenv("UDG_BENCH_TRACEBACK", raising=False)
    monkeypatch.setattr(pacs_download, "SOURCES", ())
    monkeypatch.setattr(plugins, "REGISTERED", {})
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(scope="session")
def demo_data(tmp_path_factory):
    return demo.load(Cache(tmp_path_factory.mktemp("demo")))


@pytest.fixture
def quick_demo(demo_data, monkeypatch):
    """The demo's images, drawn once for all tests. Nothing else is shared."""
    monkeypatch.setattr(demo, "load", lambda cache: demo_data)


@pytest.fixture
def cli(quick_demo):
    def invoke(*arguments):
        return CliRunner().invoke(main, [str(argument) for argument in arguments], catch_exceptions=False)

    return invoke


@pytest.fixture
def records(cli):
    """The records of a smoke run. Later options replace the defaults."""

    def run(*arguments):
        result = cli(
            "run", "--method=dimae", "--protocol=demo-cross", "--preset=smoke", "--device=cpu", "--json", *arguments
        )
        assert result.exit_code == 0, result.stderr
        run.stderr = result.stderr
        return json.loads(result.stdout)

    return run


@pytest.fixture(scope="session")
def real_pacs():
    root = USERS_DATA and USERS_DATA.is_dir() and pacs.locate(USERS_DATA)
    if not root:
        pytest.skip("needs PACS: point UDG_BENCH_DATA at a copy")
    return root
