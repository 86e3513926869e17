"""Each shortcut against the plain computation, and what can be checked of a GPU step without a GPU."""

import json
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import CPU, make_method, outputs_of, refused

from udg_bench.config.settings import Backbone
from udg_bench.data.sampler import Sources
from udg_bench.evaluation.evaluators.knn import nearest
from udg_bench.evaluation.features import extract
from udg_bench.methods import base
from udg_bench.nn.architectures import specify
from udg_bench.nn.momentum import MomentumCopy
from udg_bench.nn.patches import patchify
from udg_bench.nn.scratch import random_encoder
from udg_bench.runner.trial import noise


def same_with_gradients(ours, plain, module):
    torch.testing.assert_close(ours, plain, atol=1e-5, rtol=0)
    direction = torch.randn_like(ours)
    found = [torch.autograd.grad(out, list(module.parameters()), direction, allow_unused=True) for out in (ours, plain)]
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("vit_tiny_patch16_224", {}),
        ("vit_tiny_patch16_224", {"reg_tokens": 2, "no_embed_class": True}),
        ("vit_tiny_patch16_224", {"pre_norm": True, "class_token": False}),
        ("vit_tiny_patch16_224", {"dynamic_img_size": True}),
        ("deit_tiny_distilled_patch16_224", {"global_pool": "token"}),
    ],
)
def test_embedding_only_the_visible_patches(name, arguments):
    torch.manual_seed(0)
    encoder = random_encoder(specify(name, Backbone(name, "scratch", 48), {"depth": 1, **arguments}), 0)
    vit, images, visible = encoder.backbone, torch.rand(2, 3, 48, 48), torch.tensor([[7, 0, 3], [8, 3, 1]])
    every = vit.norm_pre(vit._pos_embed(vit.patch_embed(encoder.normalize(images))))
    prefix = list(range(vit.num_prefix_tokens))
    plain = torch.stack([every[i, prefix + (len(prefix) + rows).tolist()] for i, rows in enumerate(visible)])
    same_with_gradients(encoder.embed_visible(images, visible), plain, encoder)


@pytest.mark.parametrize("depth", [1, 3])
def test_the_decoders_last_block_on_masked_positions_only(depth):
    torch.manual_seed(0)
    decoder = make_method("mae", overrides={"decoder_depth": depth})[0].decoder
    tokens, order = torch.randn(1, 5, 32), torch.randperm(16)
    visible, masked = order[:4], order[4:]
    projected = decoder.project(tokens)[0]
    grid = decoder.mask_token[0].repeat(16, 1).index_copy(0, visible, projected[1:]) + decoder.positions
    plain = decoder.head(decoder.norm(decoder.blocks(torch.cat([projected[:1], grid])[None])))[:, 1:]
    same_with_gradients(decoder(tokens, visible[None], masked[None]), plain[:, masked], decoder)


def test_normalising_a_target_in_one_pass():
    method, _ = make_method("mae")
    images = torch.rand(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    images[1] = method.encoder.mean + 3e-4 * images[1]  # here the constant under the root matters
    patches = patchify(method.encoder.normalize(images), 8)
    plain = (patches - patches.mean(dim=2, keepdim=True)) / (patches.var(dim=2, keepdim=True) + 1e-6).sqrt()
    torch.testing.assert_close(method.target(images, torch.arange(16).expand(2, -1)), plain, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["byol", "dino", "moco-v3"])
@pytest.mark.parametrize(("backbone", "passes"), [("vit_w32_d1_h2_p8", 3), ("vitc_w32_d1_h2_p8", 5)])
def test_a_frozen_encoders_features_serve_its_momentum_copy(name, backbone, passes):
    overrides = {"optimizer.heads_first": 0.4}
    (shared, sources), (plain, _) = (make_method(name, steps=5, backbone=backbone, overrides=overrides) for _ in "ab")
    plain.shares_features = lambda batch: False
    (copy,) = (module for module in shared.modules() if isinstance(module, MomentumCopy))
    embedded = outputs_of(copy.network[0])
    shared.pretrain(sources)
    plain.pretrain(sources)
    assert sum(map(len, embedded)) == passes * 2 * shared.run.batch_size
    assert shared.losses == pytest.approx(plain.losses, rel=1e-4)


@pytest.mark.parametrize("backbone", ["vit_w192_d2_h3_p8", "resnet18"])
def test_an_images_features_do_not_depend_on_which_others_are_embedded(backbone):
    encoder, images = make_method("no-pretrain", backbone=backbone)[0].encoder, noise(20, 32)
    together = extract(encoder, images)
    for count in (1, 2, 9):
        np.testing.assert_array_equal(extract(encoder, images[3 : 3 + count]), together[3 : 3 + count])


@pytest.mark.parametrize("name", ["mae", "simclr-v2"])
def test_plain_attention_in_bf16_gives_the_fused_kernels_gradients(name):
    method, sources = make_method(name, per_domain=4, device=CPU.in_precision("bf16"))
    gradients = []
    for attention in (method.run.device.fastest_attention(method), nullcontext()):
        with attention:
            found = torch.autograd.grad(method.loss_at(sources, 0), list(method.encoder.backbone.blocks.parameters()))
        gradients.append(torch.cat([gradient.flatten() for gradient in found]))
    assert 0.98 < torch.cosine_similarity(*gradients, dim=0) < 1
    assert method.encoder.backbone.blocks[0].attn.fused_attn


@pytest.mark.parametrize("k", [2, 7, 30, 99])
def test_the_nearest_neighbors_are_those_of_a_stable_sort(k):
    rng = np.random.default_rng(k)
    known = np.eye(4, dtype=np.float32)[rng.integers(4, size=30)]  # many ties
    queries = rng.integers(1, 4, (20, 4)).astype(np.float32)
    ((_, rows),) = nearest(queries, known, k, "cosine")
    np.testing.assert_array_equal(rows, np.argsort(-queries @ known.T, 1, "stable")[:, :k])


def test_a_resnets_features_in_its_fast_memory_layout():
    encoder = make_method("no-pretrain", backbone="resnet18")[0].encoder.eval()
    images = noise(3, 32)
    plain = encoder.backbone(encoder.normalize(torch.from_numpy(images) / 255)).detach()
    np.testing.assert_allclose(extract(encoder, images), plain, atol=1e-5 * plain.abs().max().item())


def test_images_kept_on_the_device_give_the_same_batches():
    pixels = [noise(count, 8) for count in (5, 300)]
    plain, kept = Sources(pixels), Sources(pixels)
    kept.keep_on(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    for rows in (plain.balanced_rows(100, step, 1) for step in range(3)):
        assert torch.equal(kept.interleaved(rows).cpu(), plain.interleaved(rows))


@pytest.mark.parametrize("name", ["dimae", "mae", "moco-v3"])
def test_the_loss_traces_as_one_graph_that_serves_every_step(name, monkeypatch):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    torch.compiler.reset()
    monkeypatch.setattr(base, "compiled", lambda loss: torch.compile(loss, backend=backend, fullgraph=True))
    (plain, sources), (traced, _) = make_method(name), make_method(name)
    traced.run = replace(traced.run, compile=True)
    assert traced.pretrain(sources).sha256() == plain.pretrain(sources).sha256()
    assert len(graphs) == 1


def test_speed_reports_each_method_and_writes_no_result(cli, tmp_path):
    options = ["speed", "--protocol=demo-cross", "--preset=smoke", "--device=cpu", "--seconds=0", "--seeds=0,1"]
    mae, erm = json.loads(cli(*options, "--method=mae,erm", "--json").stdout)
    assert mae["pretraining_seconds"] * mae["images_per_second"] == pytest.approx(2 * 4 * 5 * 24)
    assert (erm["images_per_second"], erm["pretraining_seconds"]) == (None, 0)
    assert erm["scoring_seconds"] > 0
    assert not (tmp_path / "results").exists()
    assert not (tmp_path / "cache/encoders").exists()
    refused(cli(*options, "--method=mae", "--seconds=-1"), "--seconds")
