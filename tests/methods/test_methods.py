import copy
from dataclasses import replace
from functools import cache

import pytest
import torch
from helpers import ALL_METHODS, AUTOENCODERS, PRETRAINING, make_method
from torch.utils._python_dispatch import TorchDispatchMode

import udg_bench
from udg_bench.config.schema import field_names
from udg_bench.config.settings import Optimizer
from udg_bench.engine.device import Device
from udg_bench.engine.optim import ScheduledOptimizer, lr_factor
from udg_bench.nn.contrastive import Queue
from udg_bench.nn.momentum import rising

ON_RESNETS = [name for name in PRETRAINING if name not in AUTOENCODERS]


@cache
def built(name):
    return make_method(name, steps=1, seed=3)


def fresh(name, device):
    """A copy of a method that is built once, since building costs more than a step."""
    method, sources = built(name)
    method = copy.deepcopy(method).to(device.where)
    method.run = replace(method.run, device=device)
    return method, sources


@pytest.mark.parametrize("name", ALL_METHODS)
def test_every_method_passes_check_method(cli, name):
    result = cli("check-method", name, "--set=budget.batch_per_domain=2")
    assert result.exit_code == 0, result.output
    assert result.stdout.count("  pass  ") == (7 if name in PRETRAINING else 6)
    if name in PRETRAINING:
        assert "yes   it resumes exactly" in result.stdout
        assert "yes   it runs on several processes" in result.stdout
        exact = name in ("dimae", "mae", "cyclemae", "moco-v2", "diul")
        assert f"{'yes' if exact else 'no '}   it accumulates" in result.stdout


@pytest.mark.parametrize("name", ON_RESNETS)
def test_baselines_train_a_resnet_with_their_published_optimiser(name):
    settings = field_names(udg_bench.method_class(name).Config)
    narrow = {key: 64 for key in ("hidden_width", "output_width", "prototypes") if key in settings}
    small = {"backbone": "resnet10t", "init": "scratch", "overrides": {"backbone.image_size": 16, **narrow}}
    method, sources = make_method(name, n_domains=2, steps=1, images=28, preset="paper", **small)
    first = next(method.encoder.parameters())
    before = first.clone()
    method.pretrain(sources)
    assert not torch.equal(before, first)


def test_a_decoder_gets_gradient_only_from_its_own_domains_images():
    method, sources = make_method("dimae", n_domains=4)
    batch = method.batch(sources, 0)
    for position, loss in enumerate(method.image_losses(batch)):
        for domain, decoder in enumerate(method.decoders):
            gradients = torch.autograd.grad(loss, list(decoder.parameters()), retain_graph=True)
            assert any(gradient.any() for gradient in gradients) == (batch.domains[position] == domain)


def test_one_step_of_paper_size_dimae():
    method, sources = make_method("dimae", n_domains=2, per_domain=1, steps=1, preset="paper", init="scratch")
    encoder = method.encoder
    assert (encoder.width, encoder.image_size, encoder.patch_size, len(encoder.backbone.blocks)) == (384, 224, 16, 12)
    assert [(len(d.blocks), d.project.out_features) for d in method.decoders] == [(8, 512)] * 2
    assert method.run.optimizer.peak_lr(768) == 1.5e-4
    before = encoder.sha256()
    assert method.pretrain(sources).sha256() != before
    assert 0 < method.losses[0] < 10


def test_the_encoder_cannot_see_masked_patches_and_embeds_from_all():
    method, _ = make_method("mae")
    encoder, images, visible = method.encoder, torch.rand(1, 3, 32, 32), torch.tensor([[5, 0, 3]])
    changed = images.clone()
    changed[:, :, 16:] = 0
    assert torch.equal(encoder.encode_visible(images, visible), encoder.encode_visible(changed, visible))
    assert not torch.allclose(method.embed(images), method.embed(changed))
    everything = encoder.encode_visible(images, torch.randperm(16)[None])
    torch.testing.assert_close(everything[:, 1:].mean(dim=1), method.embed(images))


def test_a_seed_gives_every_method_the_same_initialisation():
    starts = {name: built(name)[0].encoder.sha256() for name in ALL_METHODS}
    assert len(set(starts.values())) == 1
    assert make_method("dimae", seed=4)[0].encoder.sha256() != starts["dimae"]


@pytest.mark.parametrize(("name", "part"), [("moco-v3", "key_encoder"), ("moco-v2", "key_encoder"), ("byol", "target")])
def test_the_momentum_copy_is_a_moving_average(name, part):
    method, sources = make_method(name, steps=1, overrides={"momentum": 0.75})
    before = method.encoder.backbone.norm.weight.clone()
    method.pretrain(sources)
    after, follower = method.encoder.backbone.norm.weight, getattr(method, part).network[0].backbone.norm.weight
    assert (after - before).abs().max() > 5e-4
    torch.testing.assert_close(follower, 0.75 * before + 0.25 * after, atol=1e-6, rtol=0)
    assert [rising(0.9, progress) for progress in (0, 0.5, 1)] == pytest.approx([0.9, 0.95, 1])


def test_shuffled_batch_norm_returns_each_key_to_its_own_image():
    method, sources = make_method("moco-v2", per_domain=4, backbone="resnet18", overrides={"batch_norm_groups": 3})
    batch = method.batch(sources, 0)
    assert not torch.allclose(method.queries_and_keys(batch)[1], method.key_encoder(batch.views[1]), atol=1e-3)
    method.eval()
    torch.testing.assert_close(method.queries_and_keys(batch)[1], method.key_encoder(batch.views[1]), atol=1e-4, rtol=0)


def test_the_queue_loses_no_key_at_the_wrap():
    queue, keys = Queue(100, 240), torch.eye(240)
    for end in range(24, 241, 24):
        queue.push(keys[end - 24 : end])
        assert set(range(max(0, end - 100), end)) <= set(queue.keys.argmax(dim=1).tolist())
    assert set(queue.state_dict()) == {"keys", "position"}


def test_the_schedule_warms_up_then_follows_torchs_cosine():
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    cosine, expected = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 16), [0.25, 0.5, 0.75, 1]
    for _ in range(16):
        expected.append(cosine.get_last_lr()[0])
        optimizer.step()
        cosine.step()
    assert [lr_factor(Optimizer(warmup=0.2), step, 20) for step in range(20)] == pytest.approx(expected)


def test_tokens_positions_norms_and_biases_get_no_weight_decay():
    method, _ = make_method("mae")
    decayed = ScheduledOptimizer(method.named_parameters(), Optimizer(), 6, 1).optimizer.param_groups[0]["params"]
    layers = [module for module in method.modules() if isinstance(module, torch.nn.Linear | torch.nn.Conv2d)]
    assert set(decayed) == {layer.weight for layer in layers}


class OneDevice(TorchDispatchMode):
    """CUDA's rule, which the meta device does not enforce: only scalars and indices may stay on the host."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        flat = [item for arg in args for item in (arg if isinstance(arg, list | tuple) else [arg])]
        devices = {item.device.type for item in flat if isinstance(item, torch.Tensor) and item.ndim}
        assert len(devices) < 2 or function.__name__.startswith(("copy_", "index.")), function
        return function(*args, **(kwargs or {}))


# lightly's NT-Xent needs values.
@pytest.mark.parametrize("name", [name for name in PRETRAINING if name not in ("simclr-v2", "bss")])
def test_a_step_stays_on_its_device_and_reads_nothing_back(name, monkeypatch):
    monkeypatch.setattr(Device, "autocast", lambda self: torch.enable_grad())
    monkeypatch.setattr(torch, "autocast", lambda *args, **kwargs: torch.enable_grad())
    method, sources = fresh(name, Device(torch.device("meta")))
    with OneDevice():
        with torch.no_grad():
            method.setup(sources)
        method.loss_at(sources, 0).backward()
        method.after_step(0.5)
    assert method.encoder.backbone.norm.weight.grad.is_meta


@pytest.mark.parametrize("name", PRETRAINING)
def test_bf16_gives_nearly_the_float32_loss(name):
    where = Device.choose("auto")
    losses = []
    for precision in ("float32", "bf16"):
        method, sources = fresh(name, replace(where, precision=precision))
        method.pretrain(sources)
        losses += method.losses
    assert losses[0] != losses[1]
    assert losses[1] == pytest.approx(losses[0], rel=0.05)
