"""Shots, label lists, chosen sources, other pretraining data, and the mark of a leak."""

import json
import shutil
from collections import Counter
from pathlib import Path

import pytest
from helpers import refused
from safetensors.torch import load_file, save_file

import udg_bench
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
    with pytest.raises(UserError, match=r"names 6 images of the target art\. It suits --targets photo\."):
        run_tiny(labels="few.txt", targets=None)
    with pytest.raises(UserError, match="may name only images of art, ink"):
        run_tiny(labels="few.txt", sources="ink,art")


def test_sources_are_all_that_is_pretrained_on_and_labelled(run_tiny, dataset):
    (record,) = run_tiny("mae", sources="ink")
    assert (record["sources"], record["n_labeled"], record["pretraining"]["batch_size"]) == (["ink"], 3, 8)
    assert record["protocol_targets"] == ["art", "neon", "photo"] and record["sources_chosen"]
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


def test_a_domain_may_have_a_comma_in_its_name(tiny, records):
    for old, new in (("art", "Paris, FR"), ("ink", "Lyon, FR"), ("photo", "NA")):
        shutil.copytree(tiny / old, Path("cities", new))
    options = ("--method=no-pretrain", "--protocol=folder-cross", "--data=cities", "--shots=1")
    done = records(*options, "--targets=Paris, FR,NA,Lyon, FR")
    assert sorted(record["target"] for record in done) == ["lyon,_fr", "na", "paris,_fr"]


def test_pretraining_elsewhere_reads_no_image_of_the_scored_data(run_tiny, tiny):
    for domain in ("art", "ink"):
        shutil.copytree(tiny / domain, Path("other", domain))
    moved = run_tiny("mae,no-pretrain", pretrain_data="other", targets="photo,art")
    assert "1 to run, 0 cached" in run_tiny.stderr and "pretrained on images of the target art" in run_tiny.stderr
    assert [(r["target_seen"], (r["pretrain_data"] or {}).get("name")) for r in moved] == [
        *[(True, "other"), (False, "other")],
        *[(False, None), (False, None)],
    ]
    assert moved[1]["encoder_id"] == run_tiny("mae", sources="art,ink")[0]["encoder_id"]
    assert moved[1]["sources"] == ["art", "ink", "neon"]
    with pytest.raises(UserError, match=r"absent \(from --pretrain-data\) does not exist"):
        run_tiny("mae", pretrain_data="absent")


def test_what_an_encoder_has_seen_follows_it_everywhere(run_tiny, on_tiny, cli, tiny):
    def marks(**options):
        return [record["target_seen"] for record in run_tiny(targets="art,photo", **options)]

    (first,) = run_tiny("mae", sources="art,ink")
    assert first["target_seen"] is False and cli("export", first["encoder_id"], "--out=first").exit_code == 0
    assert marks(init="first", cache="elsewhere") == [True, False]

    (second,) = run_tiny("mae", init="first", sources="neon")
    cli("export", second["encoder_id"], "--out=second")
    assert marks(init="second", cache="elsewhere") == [True, False]
    cli("embed", "second", tiny, "--out=second.npz")
    for given in ("second.npz", udg_bench.load_encoder("second")):
        table = udg_bench.evaluate(
            given, name="x", **on_tiny | {"targets": "art,photo", "shots": 1, "cache": "elsewhere"}
        )
        assert list(table["target_seen"]) == [True, False]

    save_file(load_file("first/model.safetensors"), "bare.safetensors")
    bare = {"init": "bare.safetensors", "backbone": first["backbone"]}
    assert marks(**bare) == [True, False] and marks(**bare, cache="elsewhere") == [None, None]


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


def test_a_repeated_option_and_fractions_that_are_not_percentages_are_warned_of(cli, tiny):
    options = ("--protocol=folder-cross", "--preset=smoke", "--data", tiny, "--targets=art", "--json")
    result = cli("run", "--method=mae", "--method=no-pretrain", "--fractions=0.01,0.05,0.1", *options)
    assert {record["method"] for record in json.loads(result.stdout)} == {"no-pretrain"}
    assert "--method is repeated, and only the last counts: no-pretrain. For several" in result.stderr
    assert "Fractions are percentages, so 0.01 is 0.01% of the labels. Did you mean 1?" in result.stderr
    result = cli(
        "run", "--method=no-pretrain", "--fractions=0.5,5", "--set=linear.c=1", "--set=labels.split=train", *options
    )
    assert "Warning" not in result.stderr
