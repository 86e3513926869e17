"""Shots, label lists, chosen sources, and other pretraining data."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
from helpers import png_bytes, refused, write

from udg_bench import UserError
from udg_bench.data.catalog import Catalog
from udg_bench.data.subsets import Subset
from udg_bench.progress import Progress
from udg_bench.store.cache import Cache


@pytest.fixture
def dataset(tiny):
    return Catalog(tiny, Cache(), Progress()).load("folder")


def test_shots_are_for_each_class_and_domain_and_are_nested(run_tiny, dataset):
    one, three = run_tiny(shots=[3, 1])
    assert [(r["shots"], r["n_labeled"], r["label_fraction"], r["evaluator"]) for r in (one, three)] == [
        (1, 9, None, "linear"),
        (3, 27, None, "linear"),
    ]
    pool = Subset.of(dataset.shard(domain, "train") for domain in dataset.domains)
    for seed in range(3):
        few, more = (set(pool.shots(count, seed)) for count in (2, 5))
        assert few < more != set(pool.shots(5, seed + 1))
        assert set(Counter((sample.domain, sample.label) for sample in more).values()) == {5}
    run_tiny(shots=99)
    assert "too few images for 99 shots in art/class0" in run_tiny.stderr


def test_a_list_of_the_images_that_were_drawn_gives_their_score(run_tiny, dataset, tiny, cli):
    (drawn,) = run_tiny(shots=2, seeds=4)
    samples = Subset.of(dataset.shard(domain, "train") for domain in drawn["sources"]).shots(2, 4)
    Path("few.txt").write_text("".join(f"{s.path.relative_to(tiny)} {s.label[-1]}\r\n" for s in samples))
    (listed,) = run_tiny(labels="few.txt", seeds=4, results="r")
    assert all(listed[key] == drawn[key] for key in ("labels_sha256", "hits", "n_labeled"))
    assert (listed["label_list"]["name"], listed["shots"], listed["label_fraction"]) == ("few.txt", None, None)
    assert "It agrees" in cli("rerun", next(Path("r").rglob("*.json")), "--data", tiny).stdout
    with pytest.raises(UserError, match=r"names images of art and none of photo"):
        run_tiny(labels="few.txt", targets=None)
    assert run_tiny(labels="few.txt", sources="ink,art")[0]["n_labeled"] == 12


def test_repeated_lists_are_joined_and_each_cell_leaves_out_its_targets(run_tiny, dataset, tiny):
    for domain in dataset.domains:
        samples = Subset.of([dataset.shard(domain, "train")]).shots(2, 4)
        Path(f"{domain}.txt").write_text("".join(f"{sample.path.relative_to(tiny)}\n" for sample in samples))
    files = [f"{domain}.txt" for domain in dataset.domains]
    drawn, joined = run_tiny(shots=2, seeds=4, targets=None), run_tiny(labels=files, seeds=4, targets=None)
    assert [record["n_labeled"] for record in joined] == [18] * 4
    assert [(r["labels_sha256"], r["hits"]) for r in joined] == [(r["labels_sha256"], r["hits"]) for r in drawn]
    assert run_tiny(labels=[*files[::-1], files[0]], seeds=4)[0]["id"] == joined[-1]["id"]


def test_a_list_may_not_name_images_that_an_in_domain_run_scores(run_tiny, dataset):
    samples = [*dataset.shard("photo", "train").samples, dataset.shard("photo", "val").samples[0]]
    Path("all.txt").write_text("".join(f"{sample.path}\n" for sample in samples))
    with pytest.raises(UserError, match="names images that are scored for photo"):
        run_tiny(labels="all.txt", protocol="folder-in-domain")


def test_sources_are_all_that_is_pretrained_on_and_labelled(run_tiny, dataset):
    (record,) = run_tiny("mae", sources="ink")
    assert (record["sources"], record["n_labeled"], record["pretraining"]["batch_size"]) == (["ink"], 3, 8)
    assert record["protocol_targets"] == ["art", "neon", "photo"]
    assert record["sources_chosen"]
    assert run_tiny(sources="ink,art")[0]["id"] == run_tiny(sources=["Art", "ink"])[0]["id"]
    for method, sources, words in (
        ("mae", "photo", "is a source"),
        ("dimae", "ink", "two source"),
        ("mae", "inc", "'ink'"),
    ):
        with pytest.raises(UserError, match=words):
            run_tiny(method, sources=sources)


@pytest.mark.parametrize("missing", [False, True])
def test_naming_the_usual_sources_fills_their_own_table_and_leaves_the_protocols_alone(run_tiny, missing):
    (usual,) = run_tiny(results="r")
    (named,) = run_tiny(results="r", sources=usual["sources"], missing=missing)
    kept = [json.loads(path.read_text()) for path in Path("r").rglob("*.json")]
    assert {(record["id"], record["sources_chosen"]) for record in kept} == {(usual["id"], False), (named["id"], True)}
    assert named["hits"] == usual["hits"]


def test_pretraining_elsewhere_reads_no_image_of_the_scored_data(run_tiny, tiny):
    for domain in ("art", "ink"):
        shutil.copytree(tiny / domain, Path("other", domain))
    moved = run_tiny("mae,no-pretrain", pretrain_data="other", targets="photo,neon")
    assert "1 to run, 0 cached" in run_tiny.stderr
    assert [(record["pretrain_data"] or {}).get("name") for record in moved] == ["other", "other", None, None]
    assert moved[1]["encoder_id"] == run_tiny("mae", sources="art,ink")[0]["encoder_id"]
    assert moved[1]["sources"] == ["art", "ink", "neon"]
    with pytest.raises(UserError, match=r"absent \(from --pretrain-data\) does not exist"):
        run_tiny("mae", pretrain_data="absent")


def test_pretraining_data_needs_no_labels(run_tiny):
    write({f"{domain}/{i}.png": png_bytes([len(domain), i]) for domain in ("web", "scans") for i in range(8)}, "pool")
    (record,) = run_tiny("dimae", pretrain_data="pool")
    assert record["pretrain_data"]["name"] == "pool"
    assert run_tiny("mae", pretrain_data="pool/web")[0]["pretrain_data"]["name"] == "web"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--shots=1", "--fractions=5"], "--fractions and --shots both"),
        (["--shots=0"], "Shots are whole numbers"),
        (["--shots=1.5"], "Shots are whole numbers"),
        (["--labels=absent.txt"], "absent.txt"),
        (["--name=a\nb"], "one line"),
        (["--name=x", "--method=mae,dimae"], "one method"),
    ],
)
def test_bad_choices_are_refused(cli, tiny, arguments, words):
    refused(cli("run", "--method=mae", "--protocol=folder-cross", "--preset=smoke", "--data", tiny, *arguments), words)
