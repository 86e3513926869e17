"""What earlier releases stored still opens. The samples in `stored/` must never be rewritten."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import refused

import udg_bench
from udg_bench.config.settings import Optimizer
from udg_bench.data.catalog import Catalog
from udg_bench.engine.optim import ScheduledOptimizer
from udg_bench.engine.snapshot import restore
from udg_bench.hashing import digest, file_digest
from udg_bench.progress import Progress
from udg_bench.store.cache import Cache
from udg_bench.store.checkpoints import read_checkpoint
from udg_bench.store.records import pack, with_defaults
from udg_bench.store.results import find_record, read_packed, read_record, write_packed
from udg_bench.weights.seen import Seen

V1 = Path(__file__).parents[1] / "stored" / "v1"


def test_a_version_1_record_opens_whole():
    stored = json.loads((V1 / "record.json").read_text())
    assert read_record(V1 / "record.json").dump().items() >= stored.items()


def test_a_tuned_record_opens_whole():
    record = read_record(V1 / "tuned-record.json")
    assert record.dump() == json.loads((V1 / "tuned-record.json").read_text())
    assert record.cell == record.cell_id
    assert record.tuning.history[record.tuning.winner - 1].settings == record.tuning.chosen


def test_a_version_1_encoder_gives_the_features_that_it_gave():
    encoder = udg_bench.load_encoder(V1 / "encoder")
    features = encoder.embed(torch.linspace(0, 1, 3 * 16 * 16).view(1, 3, 16, 16))
    assert features[0].tolist() == pytest.approx(json.loads((V1 / "features.json").read_text()), abs=1e-4)
    assert encoder.sha256() == read_record(V1 / "record.json").encoder_sha256


def test_a_version_1_checkpoint_carries_a_training_on():
    checkpoint, model = read_checkpoint(V1 / "000000000002.checkpoint"), torch.nn.Linear(2, 1)
    optimizer = ScheduledOptimizer(model.named_parameters(), Optimizer(lr=0.1), 1, 4)
    losses = restore(checkpoint.tensors, model, [optimizer])
    assert (checkpoint.step, checkpoint.seconds, checkpoint.older_code, len(losses)) == (2, 1.5, False, 2)
    model(torch.tensor([1.0, 2.0])).square().sum().backward()
    optimizer.step(2)
    assert model.weight[0].tolist() == pytest.approx(json.loads((V1 / "weights-after-step-3.json").read_text()))


def test_version_1_recipes_still_run(records):
    shutil.copytree(V1 / "methods", "methods")
    (record,) = records("--method=half-masked", "--protocol", V1 / "protocol.toml")
    stored = read_record(V1 / "record.json").dump()
    assert all(record[key] == stored[key] for key in ("backbone", "sources", "target", "n_labeled", "total"))
    assert record["settings"]["method"].items() >= stored["settings"]["method"].items()


@pytest.mark.parametrize(
    ("text", "words"),
    [('{"schema_version": 2}', "Upgrade"), ("[]", "not a udg-bench record"), ('{"sch', "not a whole")],
)
def test_newer_foreign_and_truncated_records_are_named(cli, text, words):
    Path("record.json").write_text(text)
    refused(cli("export", "record.json", "--out=out"), "record.json", words)


def test_the_first_releases_encoders_scores_and_checkpoints_are_reused(run_tiny):
    shutil.copytree(V1 / "cache", "cache")
    stored = read_record(V1 / "cache-record.json")
    options = {"init": V1 / "encoder", "overrides": {"backbone.image_size": 16}}
    run_tiny("mae", fractions=5, cache=shutil.copytree(V1 / "cache", "unasked"), **options)
    assert "pretrain  0 to run, 1 cached" in run_tiny.stderr
    options["accept_old_code"] = True  # that release's scores lack their predictions
    probed, tuned = run_tiny("mae", fractions=[5, 100], results="out", **options)
    assert (probed["older_code"], probed["created"]) == (["score"], stored.created)
    assert (probed["correct"], probed["hits"]) == (stored.correct, None)
    (file,) = (path for path in Path("out").rglob("*.json") if read_record(path).id == probed["id"])
    same_probe = read_record(file).changed(code=None)  # the probe's floor may move this encoder's scores
    assert len({record.cell for record in with_defaults([stored, same_probe])}) == 1
    assert (tuned["encoder_id"], tuned["evaluation"]["resumed_at"]) == (stored.encoder_id, 1)
    assert run_tiny("mae", fractions=5, seeds=1, **options)[0]["pretraining"]["resumed_at"] == 1


@pytest.mark.parametrize("file", [V1 / "seen.json", V1.with_name("v2") / "seen.json"])
def test_a_list_of_seen_images_still_finds_them(tiny, file):
    seen, dataset = Seen.parse(file.read_text()), Catalog(tiny, Cache(), Progress()).load("folder")
    found = {d: seen.has_images_of([dataset.shard(d, "train")], Cache(), Progress()) for d in dataset.domains}
    assert found == {"art": True, "ink": False, "neon": False, "photo": False}
    assert len(seen.fingerprints) == (0 if file.parent == V1 else 33)


def test_a_version_3_encoder_gives_the_features_that_it_gave():
    folder = V1.with_name("v3")
    encoder = udg_bench.load_encoder(folder / "transformers-encoder.safetensors")
    features = encoder.embed(torch.linspace(0, 1, 3 * 16 * 16).view(1, 3, 16, 16))
    assert features[0].tolist() == pytest.approx(json.loads((folder / "features.json").read_text()), abs=1e-4)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"correct": 1425, "accuracy": 950.0}, "impossible accuracy: 950"),
        ({"source_val_accuracy": 950.0}, "impossible source_val_accuracy"),
        ({"correct": 83}, "83 of 150 is not"),
        ({"per_class": {"star": [82, 149]}}, "classes do not add up"),
        ({"hits": pack([True] * 81 + [False] * 69)}, "hits are not 82 of 150"),
        ({"shots": 3}, "just one of"),
        ({"seed": "0"}, "lacks seed"),
    ],
)
def test_an_impossible_record_is_refused(change, words):
    Path("record.json").write_text(json.dumps(json.loads((V1 / "record.json").read_text()) | change))
    with pytest.raises(udg_bench.UserError, match=words):
        read_record(Path("record.json"))


def test_a_record_with_large_details_opens():
    stored = json.loads((V1 / "record.json").read_text())
    stored["pretraining"]["details"] = {"all": "x" * 1_200_000}
    Path("record.json").write_text(json.dumps(stored), encoding="utf-16")
    assert read_record(Path("record.json")).dump() == stored


def test_a_version_1_classifier_gives_the_probabilities_that_it_gave():
    model, expected = udg_bench.load_classifier(V1 / "classifier"), json.loads((V1 / "probabilities.json").read_text())
    (found,) = model.predict_proba(torch.linspace(0, 1, 3 * 16 * 16).view(1, 3, 16, 16)).tolist()
    assert dict(zip(model.classes, found, strict=True)) == pytest.approx(expected, abs=1e-4)


def test_version_1_packed_records_open_whole():
    plain = [read_record(V1 / name) for name in ("record.json", "tuned-record.json", "cache-record.json")]
    assert [record.dump() for record in read_packed(V1 / "packed.jsonl")] == [record.dump() for record in plain]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda lines: lines[:-1], "should hold 3 records, but has 2"),
        (lambda lines: [*lines[:-1], lines[-1][:50]], "Line 4"),
        (lambda lines: lines[1:], "header line is missing"),
        (lambda lines: [*lines[:-1], lines[1]], "a record twice"),
        (lambda lines: ['{"schema_version": 2}'], "Upgrade"),
    ],
)
def test_a_damaged_packed_file_gives_no_record(damage, words):
    Path("row.jsonl").write_text("\n".join(damage((V1 / "packed.jsonl").read_text().splitlines())))
    with pytest.raises(udg_bench.UserError, match=words):
        read_packed(Path("row.jsonl"))


def test_a_packed_record_is_found_by_its_id_however_its_file_was_saved(cli, run_tiny, tiny):
    (record,) = run_tiny("mae", results="live")
    write_packed(Path("results/runs/row.jsonl"), [find_record(record["id"], "live")])
    text = Path("results/runs/row.jsonl").read_text()
    Path("results/runs/row.jsonl").write_text(text + "\n", encoding="utf-8-sig", newline="\r\n")
    assert cli("export", record["id"][:6], "--out=exported").exit_code == 0
    assert udg_bench.load_encoder("exported").sha256() == record["encoder_sha256"]
    assert "It agrees" in cli("rerun", record["id"][:6], f"--data={tiny}").stdout
    refused(cli("predictions", "abcdef", "--out=x.csv"), "No record in results")


def test_an_array_that_an_earlier_release_cached_cut_short_is_built_again(run_tiny):
    (before,) = run_tiny()
    arrays = {path: path.read_bytes() for path in Path("cache").rglob("*.npy")}
    for path, content in arrays.items():
        path.write_bytes(content[:-10])
        manifest = json.loads(path.with_name("artifact.json").read_text())
        manifest["files"][path.name] = file_digest(path)
        manifest["sha256"] = digest({key: manifest[key] for key in ("code", "created", "info", "files")})
        path.with_name("artifact.json").write_text(json.dumps(manifest))
    shutil.rmtree("cache/scores")
    assert run_tiny()[0]["hits"] == before["hits"]
    features = [path for path in arrays if path.name == "features.npy"]
    assert features
    assert all(path.read_bytes() == arrays[path] for path in features)
