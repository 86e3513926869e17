"""A user's module, features and evaluator, and the numbers beside the accuracy."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import refused
from sklearn.metrics import balanced_accuracy_score, confusion_matrix
from sklearn.neighbors import KNeighborsClassifier
from torch import nn

import udg_bench
from udg_bench import UserError
from udg_bench.data.catalog import Catalog
from udg_bench.progress import Progress
from udg_bench.store.cache import Cache
from udg_bench.store.results import read_record

RAW = {"mean": 0, "std": 1}
CENTROID = '''
import torch
import udg_bench

@udg_bench.register_evaluator("centroid")
def centroid(train_features, train_labels, test_features, p=2.0):
    """The nearest class mean."""
    means = torch.stack([train_features[train_labels == c].mean(0) for c in train_labels.unique()])
    train_features.zero_()
    return torch.cdist(test_features, means, p).argmin(1)
'''


@pytest.fixture
def features(run_tiny, cli, tiny):
    """Of an encoder that is exported as `weights`."""
    cli("export", run_tiny()[0]["encoder_id"], "--out=weights")
    assert cli("embed", "weights", tiny, "--out=features.npz").exit_code == 0
    with np.load("features.npz") as arrays:
        return dict(zip(arrays["paths"].tolist(), arrays["features"], strict=True))


def test_a_module_its_features_and_its_weights_give_the_same_counts(features, run_tiny, on_tiny):
    options, encoder = {"fractions": [9, 50]}, udg_bench.load_encoder("weights")
    module = nn.Sequential(encoder).train()
    weights = run_tiny(init="weights", **options)
    own = udg_bench.evaluate(module, name="mine", image_size=32, **RAW, **on_tiny, **options)
    assert list(own["hits"]) == [record["hits"] for record in weights]
    assert list(own["evaluator"]) == ["linear", "finetune"]
    dropping = udg_bench.evaluate(
        module.append(nn.Dropout(0.5)), name="mine", image_size=32, **RAW, **on_tiny, fractions=9
    )
    assert dropping["hits"][0] == own["hits"][0]
    assert module.training
    assert encoder.sha256() == weights[0]["encoder_sha256"]
    names = list(reversed(features))
    np.savez("mine.npz", features=np.float64([features[n] for n in names]), paths=[f"C:\\x\\{n}" for n in names])
    filed = udg_bench.evaluate("mine.npz", name="filed", **on_tiny, **options)
    assert list(filed["hits"]) == [record["hits"] for record in run_tiny(init="weights", evaluator="linear", **options)]
    assert (list(own["name"]), list(filed["name"]), list(own["variant"])) == (["mine"] * 2, ["filed"] * 2, [{}] * 2)


def test_two_modules_that_differ_only_in_code_never_share_a_score(on_tiny):
    class Corner(nn.Module):
        def forward(self, images):
            return images[:, :, :side, :side].view(len(images), -1) if side == 16 else images.mean((2, 3))

    found = []
    for side in (16, 1):  # noqa: B007
        found.append(
            udg_bench.evaluate(Corner(), name="x", image_size=16, **RAW, shots=5, **on_tiny)["effective_rank"][0]
        )
    assert found[0] > 3 >= found[1]


def test_knn_classes_and_predictions_equal_scikit_learns(features, cli, tiny):
    arguments = ("--protocol=folder-cross", "--data", tiny, "--targets=photo", "--fractions=100", "--results=r")
    result = cli("evaluate", "features.npz", "--name=mine", "--evaluator=knn", "--set=knn.k=7", *arguments)
    assert "mine" in result.stdout
    record = read_record(path := next(Path("r").rglob("*.json")))
    samples = Catalog(tiny, Cache(), Progress()).load("folder").samples
    train = [s.path.relative_to(tiny).as_posix() for s in samples if s.domain != "photo" and s.split == "train"]
    test = sorted(name for name in features if name.startswith("photo/"))
    x, queries = (np.float64([features[name] for name in names]) for names in (train, test))
    y, truth = ([name.split("/")[1] for name in names] for names in (train, test))
    knn = KNeighborsClassifier(7, metric="cosine", weights=lambda gap: np.exp((1 - gap) / 0.07))
    predicted = knn.fit(x, y).predict(queries)
    matrix = confusion_matrix(truth, predicted)
    assert record.per_class == {f"class{i}": [matrix[i, i], matrix[i].sum()] for i in range(3)}
    assert record.balanced_accuracy == pytest.approx(100 * balanced_accuracy_score(truth, predicted))
    assert np.unpackbits(np.frombuffer(record.draw_bits[0], np.uint8), count=record.total).sum() == matrix.trace()
    assert cli("predictions", path, "--out=p.csv").exit_code == 0
    rows = list(csv.reader(Path("p.csv").read_text().splitlines()))
    assert rows == [["path", "label", "prediction"], *map(list, zip(test, truth, predicted, strict=True))]
    refused(cli("predictions", path, "--out=p.csv"), "already exists")
    refused(cli("predictions", path, "--out=q.csv", "--cache=empty"), "holds no predictions")
    refused(cli("rerun", path), "Repeat it with `evaluate`")


def test_a_faulty_file_of_features_is_refused(features, cli, tiny):
    names, values = list(features), np.array(list(features.values()))
    faults = {
        "has no features of 1 images": {"features": values[:-1], "paths": names[:-1]},
        "a path for each": {"features": values, "paths": names[:-1]},
        "no array named paths": {"features": values},
        "not finite": {"features": np.where(values == values[5, 0], np.nan, values), "paths": names},
        "all zeros": {"features": np.vstack([values[:-9], 0 * values[-9:]]), "paths": names},
        "one number throughout": {"features": np.vstack([values[:-1], 0 * values[-1] - 1]), "paths": names},
        "order of magnitude": {"features": np.vstack([values[:-1], 1e-38 * values[-1]]), "paths": names},
        "numbers (N, D)": {"features": values[:, 0], "paths": names},
        "matches several images": {"features": values, "paths": [name.partition("/")[2] for name in names]},
        "two different features": {"features": np.vstack([values, values[1]]), "paths": [*names, names[0]]},
        "dtype=str": {"features": values, "paths": np.array(names, dtype=object)},
    }
    arguments = ("--name=x", "--protocol=folder-cross", "--data", tiny)
    for words, arrays in faults.items():
        np.savez("bad.npz", **arrays)
        refused(cli("evaluate", "bad.npz", *arguments), words)
    refused(cli("evaluate", "weights/config.json", *arguments), "Cannot read")
    refused(cli("evaluate", "features.npz", *arguments, "--evaluator=finetune"), "holds none")


def test_a_row_of_an_image_that_is_not_in_the_dataset_is_ignored(features, on_tiny):
    names, values = list(features), np.array(list(features.values()))
    np.savez("more.npz", features=np.vstack([values, np.nan * values[0], 0 * values[0]]), paths=[*names, "x/1", "x/2"])
    scores = [
        udg_bench.evaluate(file, name="x", shots=2, **on_tiny)["hits"][0] for file in ("features.npz", "more.npz")
    ]
    assert scores[0] == scores[1]


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (nn.Identity(), {"image_size": 8}, r"features \(B, D\). For B = 3 it gave \(3, 3, 8, 8\)"),
        (nn.Linear(5, 5), {"image_size": 8}, "cannot be copied and run"),
        (nn.Flatten(), {}, "Pass image_size"),
        (nn.Flatten(), {"image_size": 8, "backbone": "resnet18"}, "takes no backbone"),
        (torch.flatten, {"image_size": 8}, "takes a torch.nn.Module"),
    ],
)
def test_an_unusable_module_is_refused(on_tiny, model, options, words):
    with pytest.raises(UserError, match=words):
        udg_bench.evaluate(model, name="x", **RAW, **on_tiny, **options)


def test_a_plugin_evaluator_is_listed_set_cached_and_computed_again_after_an_edit(run_tiny, cli):
    Path("centroid.py").write_text(CENTROID)
    listed = json.loads(cli("list", "evaluators", "--plugin=centroid.py", "--json").stdout)
    assert listed[-1] == {"name": "centroid", "description": "The nearest class mean.", "origin": "plugin"}
    options = {"plugins": "centroid.py", "evaluator": "centroid", "shots": 1}
    (record,) = run_tiny(**options)
    assert (record["evaluator"], record["train_accuracy"] > 40) == ("centroid", True)  # it was given copies
    assert run_tiny(**options) == [record]
    assert run_tiny(overrides={"centroid.p": 1}, **options)[0]["settings"]["centroid"] == {"p": 1}
    Path("centroid.py").write_text(CENTROID.replace(".argmin(1)", ".argmin(1) * 0 + 2"))
    assert run_tiny(**options)[0]["per_class"] == {"class0": [0, 12], "class1": [0, 12], "class2": [12, 12]}
    for ending, words in (
        (".argmin(1) + 3", "labels are 0 to 2"),
        ("", "must return 36 labels"),
        (".x", r"py, line 10"),
    ):
        Path("centroid.py").write_text(CENTROID.replace(".argmin(1)", ending))
        with pytest.raises(UserError, match=words):
            run_tiny(**options)


def test_evaluators_made_by_one_factory_never_share_a_score(run_tiny):
    def register(answer):
        udg_bench.register_evaluator("constant")(lambda train, labels, test: [answer] * len(test))

    for answer in range(2):
        register(answer)
        assert run_tiny(evaluator="constant")[0]["per_class"][f"class{answer}"] == [12, 12]


def test_an_unknown_evaluator_lists_the_known_ones_and_a_built_in_name_cannot_be_taken(run_tiny):
    with pytest.raises(UserError, match=r"Did you mean 'knn'\? Choose from: finetune, knn, linear, retrieval"):
        run_tiny(evaluator="kn")
    Path("own.toml").write_text('evaluator = "probe"')
    with pytest.raises(UserError, match="Unknown evaluator 'probe'"):
        run_tiny(protocol="own.toml")
    Path("knn.py").write_text(CENTROID.replace('"centroid"', '"knn"'))
    with pytest.raises(UserError, match="defined twice"):
        run_tiny(plugins="knn.py", evaluator="knn")
