"""Downloading one file from a server that is busy or breaks off, and reading Parquet."""

import hashlib
import random
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from udg_bench.data.io.download import RETRIES, DownloadError, HubFile, download, parquet_rows
from udg_bench.progress import Progress

BODY = random.Random(0).randbytes(20_000)


def fetch(server, source=None):
    server.pages.setdefault("file", BODY)
    download(source or server.url + "file", Path("got"), len(BODY), hashlib.sha256(BODY).hexdigest(), Progress())
    return Path("got").read_bytes()


def test_a_busy_server_is_asked_again(server):
    server.statuses = [503, 429, 502]
    assert fetch(server) == BODY
    assert len(server.asked) == 4


def test_a_download_goes_on_for_as_long_as_it_makes_progress(server):
    server.most = 1000
    assert fetch(server) == BODY
    assert [start for _, start in server.asked] == list(range(0, len(BODY), 1000))


@pytest.mark.parametrize(("fault", "words"), [({"statuses": [503] * 99}, "503"), ({"most": 0}, "broke off after 0")])
def test_a_download_that_makes_none_ends(server, fault, words):
    vars(server).update(fault)
    with pytest.raises(DownloadError, match=words):
        fetch(server)
    assert len(server.asked) == 1 + RETRIES


def test_the_hubs_mirror_is_used_and_its_token_goes_nowhere_else(server, monkeypatch):
    template = server.url + "{repo_id}/resolve/{revision}/{filename}"  # what HF_ENDPOINT sets on import
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setenv("HF_TOKEN", "hf_made_up")
    server.pages["datasets/some/set/resolve/abc/data/a.parquet"] = BODY
    assert fetch(server, HubFile("some/set", "abc", "data/a.parquet")) == BODY
    Path("got").unlink()
    assert fetch(server) == BODY
    assert server.tokens == ["Bearer hf_made_up", None]


def test_one_large_row_group_is_read_in_small_memory():
    rng = random.Random(0)
    table = pyarrow.table({"image": [{"bytes": rng.randbytes(20_000)} for _ in range(1500)]})
    pyarrow.parquet.write_table(table, "big.parquet", use_dictionary=False, write_batch_size=16)
    before = pyarrow.total_allocated_bytes()
    held = [pyarrow.total_allocated_bytes() - before for _ in parquet_rows(Path("big.parquet"))]
    assert len(held) == 1500
    assert max(held) < Path("big.parquet").stat().st_size / 4
