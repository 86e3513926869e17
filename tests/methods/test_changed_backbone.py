"""A method may change the backbone while it trains, and is scored as the shared architecture."""

import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from helpers import make_method
from torch import nn

import udg_bench
from udg_bench.errors import InvalidWeightsError, JobError
from udg_bench.runner.trial import pretrain, scored_encoder

PAGE = (Path(__file__).parents[2] / "docs" / "adding-a-method.md").read_text(encoding="utf-8")


def example(name):
    """Writes the manual's example that registers this method."""
    (code,) = [block for block in re.findall(r"```python\n(.*?)```", PAGE, re.S) if f'"{name}"' in block]
    Path("example.py").write_text(code)
    return "example.py"


def scored(run_tiny, name, **options):
    (record,) = run_tiny(name, **options)
    return udg_bench.load_encoder(record["encoder_id"]).weights()


@pytest.mark.parametrize("name", ["dimae-aligned", "dimae-lora", "simclr-mixstyle"])
def test_the_manuals_examples_pass_check_method(cli, name):
    result = cli("check-method", name, f"--plugin={example(name)}", "--set=budget.batch_per_domain=2")
    assert result.stdout.count("  pass  ") == 7, result.output
    assert "yes   it resumes exactly" in result.stdout


def test_a_lora_is_scored_as_a_change_of_its_rank_to_the_layers_that_it_adapts(run_tiny):
    start, end = scored(run_tiny, "no-pretrain"), scored(run_tiny, "dimae-lora", plugins=example("dimae-lora"))
    assert end.keys() == start.keys()
    changes = {name: end[name] - start[name] for name in start if not torch.equal(end[name], start[name])}
    assert changes.keys() == {name for name in start if name.endswith("attn.qkv.weight")}
    assert {int(torch.linalg.matrix_rank(change, rtol=1e-3)) for change in changes.values()} == {4}


def test_mixstyle_changes_the_training_and_leaves_no_layer_behind(run_tiny):
    plain = scored(run_tiny, "simclr-v2")
    mixed = scored(run_tiny, "simclr-mixstyle", plugins=example("simclr-mixstyle"))
    assert mixed.keys() == plain.keys()
    assert not torch.equal(mixed["patch_embed.proj.weight"], plain["patch_embed.proj.weight"])


class Wrapped(nn.Module):
    """A linear layer with another beside it, as PEFT wraps them."""

    def __init__(self, base, activation):
        super().__init__()
        self.base, self.activation = base, activation
        self.beside = nn.Linear(base.in_features, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.activation(self.beside(x))


def wrapped_mae(activation=torch.positive, scale=1.0):
    method, sources = make_method("mae")
    mlp = method.encoder.backbone.blocks[0].mlp
    layer = mlp.fc1 = Wrapped(mlp.fc1, activation)
    method.merged_weights = lambda: {
        "blocks.0.mlp.fc1.weight": layer.base.weight + scale * layer.beside.weight,
        "blocks.0.mlp.fc1.bias": layer.base.bias,
    }
    return method, sources


def test_a_wrapped_layer_is_scored_by_its_merged_weights_and_the_method_stays_as_it_is():
    method, sources = wrapped_mae()
    before = pretrain(method, sources).sha256()
    encoder, images = scored_encoder(method, method.encoder.spec), torch.rand(3, 3, 32, 32)
    torch.testing.assert_close(encoder.embed(images), method.embed(images), atol=1e-5, rtol=0)
    assert type(encoder.backbone.blocks[0].mlp.fc1) is nn.Linear
    assert method.encoder.sha256() == before
    assert method.training


@pytest.mark.parametrize("fault", [{"activation": torch.relu}, {"scale": 0.5}])
def test_an_adapter_that_cannot_merge_or_a_wrong_merge_is_refused(fault):
    method, _ = wrapped_mae(**fault)
    with pytest.raises(InvalidWeightsError, match="other features"):
        scored_encoder(method, method.encoder.spec)


@pytest.mark.parametrize(
    ("merged", "words"),
    [
        ({}, "blocks.0.mlp.fc1.weight is gone"),
        ({"fc1.weight": torch.zeros(1)}, "no tensor of the backbone"),
        ({"blocks.0.mlp.fc1.weight": torch.zeros(1)}, "no longer has the shape"),
    ],
)
def test_missing_or_misnamed_merged_weights_are_named(merged, words):
    method, _ = wrapped_mae()
    method.merged_weights = lambda: merged
    with pytest.raises(InvalidWeightsError, match=words):
        scored_encoder(method, method.encoder.spec)


def test_a_larger_encoder_is_refused():
    method, _ = make_method("mae")
    shared = method.encoder.spec
    method.encoder = udg_bench.Encoder(replace(shared, arguments=shared.arguments | {"depth": 5}))
    with pytest.raises(InvalidWeightsError, match="another architecture"):
        scored_encoder(method, shared)


def test_a_momentum_copy_refuses_layers_that_changed_after_it_was_made():
    method, sources = make_method("byol")
    nn.utils.parametrizations.weight_norm(method.encoder.backbone.blocks[0].attn.proj)
    with pytest.raises(JobError, match=r"before super\(\)\.build"):
        pretrain(method, sources)


def test_a_snapshot_along_the_way_is_merged_too_and_changes_no_step(run_tiny):
    options = {"plugins": example("dimae-lora"), "overrides": {"optimizer.heads_first": 0}}
    (alone,) = run_tiny("dimae-lora", cache="other", **options)
    by_progress = {record["progress"]: record for record in run_tiny("dimae-lora", score_at=[60], **options)}
    assert by_progress[100]["encoder_sha256"] == alone["encoder_sha256"] != by_progress[60]["encoder_sha256"]
    assert "blocks.0.attn.qkv.weight" in udg_bench.load_encoder(by_progress[60]["encoder_id"]).weights()


@pytest.mark.parametrize("name", ["dino", "msn"])
def test_a_teacher_that_is_scored_at_the_end_is_scored_along_the_way(name):
    method, _ = make_method(name, steps=4)
    torch.nn.init.zeros_(method.encoder.backbone.norm.weight)  # the student's alone
    found = scored_encoder(method, method.encoder.spec)
    assert found.sha256() == method.teacher.network[0].sha256() != method.encoder.sha256()


def test_the_manuals_simclr_with_the_style_mix_differs_from_simclr_only_by_the_mix(run_tiny):
    example("simclr-stylemix")
    mixed, plain = run_tiny(["simclr-stylemix", "simclr-v2"], plugins="example.py")
    assert mixed["settings"] == plain["settings"]
    assert mixed["encoder_sha256"] != plain["encoder_sha256"]
