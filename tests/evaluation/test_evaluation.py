from collections import Counter

import numpy as np
import pytest
import torch
from helpers import CPU, logistic_regression, make_method
from scipy.optimize import minimize
from scipy.special import log_softmax, softmax
from sklearn.neighbors import KNeighborsClassifier, NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from udg_bench.data.pixels import ImageRows
from udg_bench.errors import DivergedError
from udg_bench.evaluation.base import FineTuning
from udg_bench.evaluation.diagnostics import domain_accuracy, effective_rank
from udg_bench.evaluation.evaluators import EVALUATORS, linear
from udg_bench.evaluation.evaluators.finetune import Finetune, FinetuneConfig
from udg_bench.evaluation.evaluators.linear import fit_logistic
from udg_bench.evaluation.features import extract
from udg_bench.runner.trial import noise


def blobs(n_classes, count=120, seed=0):
    rng = np.random.default_rng(seed)
    labels = np.arange(count) % n_classes
    features = np.random.default_rng(9).normal(size=(n_classes, 6))[labels] + 1.5 * rng.normal(size=(count, 6))
    return (features * [1, 10, 0.1, 1, 5, 1] + 3).astype(np.float32), labels


def probabilities(model, features):
    return softmax(model.logits(features), axis=1)


def scikit_learns_probe(features, labels, c):
    return make_pipeline(StandardScaler(), logistic_regression(c, solver="newton-cg", tol=1e-9)).fit(features, labels)


def fitted(name, features, labels, **settings):
    cls = EVALUATORS[name]
    evaluator = cls(cls.Config(**settings), labels.max() + 1)
    evaluator.fit(features, labels)
    return evaluator


@pytest.mark.parametrize("n_classes", [2, 3, 7])
def test_the_probe_minimises_the_stated_objective(n_classes):
    features, labels = blobs(n_classes)
    std = features.std(axis=0, dtype=float)
    floor = 0.1 * np.sqrt(np.mean(std**2))
    assert std.min() < floor < np.median(std)
    z = (features - features.mean(axis=0, dtype=float)) / np.maximum(std, floor)

    def logits(theta):
        return z @ theta[n_classes:].reshape(6, n_classes) + theta[:n_classes]

    def objective(theta):
        return 0.5 * np.sum(theta[n_classes:] ** 2) - 0.1 * log_softmax(logits(theta), axis=1)[range(120), labels].sum()

    best = minimize(objective, np.zeros(7 * n_classes), method="BFGS").x
    ours = probabilities(fit_logistic(features, labels, 0.1), features)
    np.testing.assert_allclose(ours, softmax(logits(best), axis=1), atol=1e-4)


@pytest.mark.parametrize(("count", "width", "c"), [(400, 12, 0.1), (85, 100, 0.1), (120, 30, 100.0)])
def test_the_solver_for_many_classes_finds_scikit_learns_optimum(count, width, c):
    generator, labels = np.random.default_rng(count), 3 * (np.arange(count) ** 2 // count % 40)  # unequal, with gaps
    labels[:40] = 3 * np.arange(40)
    features = generator.normal(size=(120, width))[labels] + generator.normal(size=(count, width))
    features = features @ generator.normal(size=(width, width))
    features[:, 0] = 7
    theirs = scikit_learns_probe(features, labels, c)
    ours, queries = fit_logistic(features, labels, c), features + generator.normal(size=features.shape)
    np.testing.assert_allclose(probabilities(ours, queries), theirs.predict_proba(queries), atol=2e-3)
    assert (ours.predict(features) == theirs.predict(features)).all()


@pytest.mark.parametrize("noise", [0.1, 0.7])
@pytest.mark.parametrize("seed", range(5))
def test_many_classes_of_very_unequal_size_reach_the_optimum(seed, noise):
    """In two of these, a Newton step leaves some class without any probability."""
    generator = np.random.default_rng(seed)
    labels = np.concatenate([np.arange(40), generator.choice(40, 800, p=generator.dirichlet(np.full(40, 2.0)))])
    features = generator.normal(size=(40, 16))[labels] + noise * generator.normal(size=(840, 16))
    expected = scikit_learns_probe(features, labels, 0.1).predict_proba(features)
    np.testing.assert_allclose(probabilities(fit_logistic(features, labels, 0.1), features), expected, atol=1e-3)


@pytest.mark.parametrize("n_classes", [2, 7, 40])
def test_a_solver_that_stops_short_of_the_optimum_gives_no_score(n_classes, monkeypatch):
    monkeypatch.setattr(linear, "_TOLERANCE", 1e-2)
    with pytest.raises(DivergedError, match="did not converge"):
        fit_logistic(*blobs(n_classes), 0.1)


@pytest.mark.parametrize("n_classes", [2, 5, 40])
def test_features_that_fire_only_on_the_target_do_not_decide_the_probe(n_classes):
    generator = np.random.default_rng(n_classes)
    centers, labels = generator.normal(size=(n_classes, 24)), np.arange(6 * n_classes) % n_classes

    def domain(activity):
        rare = activity * generator.exponential(size=(len(labels), 40)) * (generator.random((len(labels), 40)) < 0.2)
        return np.hstack([centers[labels] + 0.3 * generator.normal(size=(len(labels), 24)), rare]).astype(np.float32)

    source, target = domain(1e-4), domain(0.1)
    assert (fitted("linear", source, labels).predict(target) == labels).all()
    assert np.mean(fitted("linear", source, labels, min_std=0).predict(target) == labels) < 0.8


def test_the_floor_leaves_features_of_similar_spread_as_scikit_learn_scales_them():
    features, labels = blobs(5)
    features = features.astype(float) / [1, 5, 0.2, 1, 5, 1]
    expected = scikit_learns_probe(features, labels, 0.1).predict_proba(features)
    np.testing.assert_allclose(probabilities(fit_logistic(features, labels, 0.1), features), expected, atol=1e-5)


@pytest.mark.parametrize("scale", [0.01, 100])
@pytest.mark.parametrize("name", ["linear", "knn", "retrieval"])
def test_the_scale_of_features_changes_nothing(name, scale):
    (features, labels), (queries, _) = blobs(5), blobs(5, seed=1)
    scaled = fitted(name, scale * features, labels).predict(scale * queries)
    assert (scaled == fitted(name, features, labels).predict(queries)).all()


def test_a_constant_feature_and_a_class_without_labels_do_no_harm():
    features, labels = blobs(3)
    padded = np.hstack([features, np.full((120, 1), 0.1, np.float32)])
    plain = fitted("linear", features, labels).predict(features)
    assert (fitted("linear", padded, 2 * labels).predict(padded) == 2 * plain).all()


@pytest.mark.parametrize(
    ("k", "temperature", "metric"),
    [(1, 0.07, "cosine"), (20, 0.07, "cosine"), (7, 1.0, "correlation"), (500, 0.1, "cosine")],
)
def test_knn_equals_scikit_learns(k, temperature, metric, monkeypatch):
    monkeypatch.setattr("udg_bench.evaluation.evaluators.knn._PAIRS_AT_ONCE", 9000)
    (features, labels), (queries, _) = blobs(5), blobs(5, count=400, seed=1)
    theirs = KNeighborsClassifier(min(k, 120), metric=metric, weights=lambda gap: np.exp((1 - gap) / temperature))
    ours = fitted("knn", features, labels, k=k, temperature=temperature, metric=metric)
    assert (ours.predict(queries) == theirs.fit(features.astype(float), labels).predict(queries.astype(float))).all()


def test_retrieval_gives_the_precision_of_scikit_learns_neighbours_and_none_past_the_gallery():
    (features, labels), (queries, truth) = blobs(5), blobs(5, count=200, seed=1)
    rows = NearestNeighbors(metric="cosine").fit(features.astype(float)).kneighbors(queries.astype(float), 15)[1]
    expected = {f"precision_at_{k}": 100 * np.mean(labels[rows[:, :k]] == truth[:, None]) for k in (1, 5, 15)}
    ours = fitted("retrieval", features, labels)
    assert ours.metrics(queries, truth) == pytest.approx(expected)
    assert 100 * np.mean(ours.predict(queries) == truth) == pytest.approx(expected["precision_at_1"])
    assert list(fitted("retrieval", features[:14], labels[:14]).metrics(queries, truth)) == list(expected)[:2]


def test_effective_rank_counts_equal_directions_and_sees_collapse():
    five = np.vstack([np.eye(8)[:5], -np.eye(8)[:5]]).astype(np.float32) + 4
    assert effective_rank(five) == pytest.approx(5)
    assert effective_rank(np.full((10, 8), 0.3, np.float32)) == 0


def test_domain_accuracy_is_chance_for_invariant_features_whatever_the_domains_sizes():
    rng = np.random.default_rng(0)
    alike = [rng.normal(size=(count, 200)).astype(np.float32) for count in (5000, 600, 900)]
    assert domain_accuracy(alike) == pytest.approx(100 / 3, abs=6)
    assert domain_accuracy([part + domain for domain, part in enumerate(alike)]) > 99
    assert domain_accuracy([np.ones_like(part) for part in alike]) == pytest.approx(100 / 3)
    assert domain_accuracy(alike[:1]) is None


def test_a_frozen_resnet_is_unchanged_and_ignores_the_batch():
    encoder, images = make_method("no-pretrain", backbone="resnet18")[0].encoder.train(), noise(64, 32)
    before = encoder.sha256()
    alone = np.concatenate([extract(encoder, images[i : i + 1]) for i in range(64)])
    np.testing.assert_allclose(extract(encoder, images), alone, atol=1e-4)
    assert encoder.sha256() == before
    assert encoder.training


@pytest.mark.parametrize("batch", [4, 9, 256])
def test_fine_tuning_uses_every_one_of_ten_labels(batch):
    seen = Counter()

    class Watched(ImageRows):
        def __getitem__(self, index):
            seen.update(index.tolist())
            return super().__getitem__(index)

    encoder = make_method("no-pretrain", backbone="resnet10t")[0].encoder
    evaluator = Finetune(FinetuneConfig(1, 1, batch, 1e-3, 1e-4), 2, 0, FineTuning(encoder, False, CPU))
    evaluator.fit(Watched([(noise(10, 32), range(10))]), np.arange(10) % 2)
    assert set(seen) == set(range(10))
    assert max(seen.values()) - min(seen.values()) <= 1


@pytest.mark.parametrize(("imported", "learns"), [(False, True), (True, False)])
def test_fine_tuning_fits_a_copy_at_the_learning_rate_for_its_initialisation(imported, learns):
    encoder, labels = make_method("no-pretrain")[0].encoder, np.arange(12) % 3
    pixels = noise(12, 32) // 2 + (127 * np.eye(3, dtype=np.uint8)[labels])[:, :, None, None]
    images, before = ImageRows([(pixels, range(12))]), encoder.sha256()
    classifier = Finetune(FinetuneConfig(1, 40, 12, 1e-2, 1e-9), 3, 0, FineTuning(encoder, imported, CPU))
    classifier.fit(images, labels)
    assert (classifier.losses[-1] < 0.2) == learns
    assert encoder.sha256() == before
    if learns:
        assert (classifier.predict(images) == labels).all()
        assert not torch.allclose(classifier.model.encoder.backbone.pos_embed, encoder.backbone.pos_embed)
