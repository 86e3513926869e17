"""BrAD, BSS, DomCLP, DisMAE and CycleMAE: each loss as plain loops, and the property that defines it."""

import math

import numpy as np
import pytest
import torch
from helpers import ONE_CELL, make_method, outputs_of, png_bytes, refused, write
from PIL import Image, ImageEnhance, ImageOps
from skimage.feature import canny as reference_canny
from test_losses import array, close, cosine, cross_entropy, patch_of, probability, softmax, trained

from udg_bench.config import lookup
from udg_bench.data.images import read_image, resize
from udg_bench.data.sampler import Sources
from udg_bench.data.transforms import OPERATIONS
from udg_bench.nn.contrastive import Prototypes, paired_info_nce
from udg_bench.nn.edges import EdgeNetwork, canny
from udg_bench.nn.stylemix import swap_low_frequencies
from udg_bench.progress import Progress
from udg_bench.runner import checks
from udg_bench.runner.plan import make_plan, open_workspace
from udg_bench.runner.pretrain import Pretrain
from udg_bench.runner.spec import RunSpec


def squared_error(predicted, images, patches, encoder):
    return np.mean(
        [
            (row - patch_of(image, index, encoder)) ** 2
            for rows, image, indices in zip(predicted, images, patches, strict=True)
            for row, index in zip(rows, indices, strict=True)
        ]
    )


def calls_of(owner, name):
    """Collects the arguments and the result of each call of a method."""
    calls, original = [], getattr(owner, name)
    setattr(owner, name, lambda *args: (calls.append((*args, original(*args))), calls[-1][-1])[1])
    return calls


@pytest.mark.parametrize("with_self", [True, False])
def test_domclp(with_self):
    method, batch = trained("domclp", overrides={"temperature": 0.07, "self_in_denominator": with_self})
    projected = outputs_of(method.projector)
    loss = method.loss(batch)
    z1, z2, mixed = np.split(projected[0], 3)
    both, domains = np.concatenate([z1, z2]), batch.domains.tolist() * 2
    contrast = []
    for i, anchor in enumerate(both):
        partner = (i + 6) % 12
        others = [z for j, z in enumerate(both) if domains[j] == domains[i] and j != partner and (with_self or j != i)]
        contrast.append(-math.log(probability(anchor, both[partner], others, 0.07)))
    weight, partners, rest = batch.extras["weight"][0].item(), batch.extras["partners"].tolist(), []
    for prototypes in method.prototypes:
        centres, temperatures = array(prototypes.centres), array(prototypes.temperatures)
        clusters = [int(prototypes.assignments[domains[i], batch.rows[i]]) for i in range(6)]
        own = [centres[domains[i], clusters[i]] for i in range(6)]
        for i, d in enumerate(domains[:6]):
            logits = [cosine(z1[i], centre) / t for centre, t in zip(centres[d], temperatures[d], strict=True)]
            pull = cosine(mixed[i], weight * own[i] + (1 - weight) * own[partners[i]])
            rest.append(-math.log(softmax(logits)[clusters[i]]) - pull)
    close(loss, np.mean(contrast) + np.mean(rest))
    assert 0.5 <= weight <= 1
    assert sorted(partners) == list(range(6))
    torch.testing.assert_close(batch.views[2], weight * batch.views[0] + (1 - weight) * batch.views[0][partners])


def test_domclps_negatives_never_come_from_another_domain():
    method, batch = trained("domclp", per_domain=4)
    second = batch.views[1].requires_grad_()  # only the contrastive term sees it

    def gradient():
        return torch.autograd.grad(method.loss(batch), second)[0][batch.domains == 0][0]

    before = gradient()
    with torch.no_grad():
        for view in batch.views:
            view[batch.domains != 0] = torch.rand(8, 3, 32, 32)
    torch.testing.assert_close(gradient(), before, atol=1e-9, rtol=1e-5)
    with torch.no_grad():
        batch.views[0][3] = torch.rand(3, 32, 32)  # another image of domain 0
    assert not torch.allclose(gradient(), before, atol=1e-9, rtol=1e-3)


def test_domclp_clusters_each_image_with_its_nearest_prototype_and_again_every_epoch():
    method, sources = make_method("domclp", steps=7, overrides={"cluster_every": 1})  # an epoch is 3 steps
    fits = calls_of(method.prototypes[1], "fit")
    method.pretrain(sources)
    assert [call[0] for call in fits] == [0, 1, 2] * 3
    assert [len(call[1]) for call in fits[:3]] == [5, 6, 7]
    generator = torch.Generator().manual_seed(0)
    spreads = torch.tensor([0.01, 0.02, 0.04]).repeat(20)[:, None]
    points = torch.eye(8)[:3].repeat(20, 1) + spreads * torch.randn(60, 8, generator=generator)
    prototypes = Prototypes((10, 60), 3, 8)
    prototypes.fit(1, points, 0.2, 0)
    found = prototypes.assignments[1]
    assert torch.equal(found, found[:3].repeat(20))
    assert torch.equal((points @ prototypes.centres[1].T).argmax(1), found)
    temperatures = prototypes.temperatures[1][found[:3]].tolist()
    assert temperatures == sorted(temperatures)
    assert np.mean(temperatures) == pytest.approx(0.2)


def test_brad():
    method, batch = trained("brad", overrides={"temperature": 0.2, "edge_weight": 0.7, "domain_weight": 0.3})
    queries, keys, logits = (outputs_of(m) for m in (method.projector, method.key_encoder, method.domain_classifier))
    drawn = [outputs_of(bridge) for bridge in method.bridges]
    loss, contrast, left_out = method.loss(batch), [], 0
    for direction in range(2):
        for i, d in enumerate(batch.domains.tolist()):
            queue = method.queues[d]
            others = [key for key, owner in zip(array(queue.keys), queue.owners, strict=True) if owner != batch.rows[i]]
            left_out += len(queue.keys) - len(others)
            contrast.append(-math.log(probability(queries[direction][i], keys[direction][i], others, 0.2)))
    edges = np.mean([(drawn[i % 3][0][i // 3] - array(batch.extras["canny"][i])) ** 2 for i in range(6)])
    close(loss, np.mean(contrast) + 0.7 * edges + 0.3 * cross_entropy(logits[0], batch.domains))
    assert left_out


def test_brad_pairs_an_image_with_an_edge_map_and_keeps_a_queue_for_each_domain():
    method, batch = trained("brad")
    pairs, keys = calls_of(method, "features_and_keys"), outputs_of(method.key_encoder)
    method.loss(batch)
    assert [[bool((side == side[:, :1]).all()) for side in call[:2]] for call in pairs] == [
        [False, True],
        [True, False],
    ]
    method.after_step(0.5)
    for i in range(6):
        held = [max(cosine(keys[0][i], key) for key in array(queue.keys)) > 1 - 1e-9 for queue in method.queues]
        assert held == [d == i % 3 for d in range(3)]


def test_brads_encoder_opposes_its_domain_classifier():
    def gradients(weight):
        method, sources = make_method("brad", overrides={"domain_weight": weight})
        batch, features = method.batch(sources, 0), calls_of(method, "features_and_keys")
        loss, edge_features = method.loss(batch), features[1][-1][0]
        plain = method.domain_classifier(torch.nn.functional.normalize(edge_features))
        wanted = [edge_features, method.domain_classifier[0].weight]
        entropy = torch.nn.functional.cross_entropy(plain, batch.domains)
        return torch.autograd.grad(loss, wanted, retain_graph=True), torch.autograd.grad(entropy, wanted)

    (without, _), (found, plain) = gradients(0), gradients(1)
    torch.testing.assert_close(found[0] - without[0], -plain[0], atol=1e-7, rtol=1e-3)
    torch.testing.assert_close(found[1], plain[1])


def test_canny_finds_scikit_images_edges(demo_data):
    images = np.stack([resize(read_image(sample.path), 64) for sample in demo_data.samples[:24]]) / np.float32(255)
    ours = canny(torch.from_numpy(images), 1.0)[:, 0].numpy() > 0
    theirs = np.stack([reference_canny(image.mean(axis=0), 1.0, mode="mirror") for image in images])
    assert (ours & theirs).sum() / (ours | theirs).sum() > 0.95
    assert sum(p.numel() for p in EdgeNetwork(64, 5).stages.parameters()) == 14_714_688  # VGG-16's convolutions


def test_bss():
    method, batch = trained("bss", overrides={"temperature": 0.1})
    projected = outputs_of(method.projector)
    loss, z = method.loss(batch), np.concatenate(projected)
    others = [[z[j] for j in range(12) if j not in (i, (i + 6) % 12)] for i in range(12)]
    close(loss, np.mean([-math.log(probability(z[i], z[(i + 6) % 12], others[i], 0.1)) for i in range(12)]))


@pytest.mark.parametrize(("side", "area"), [(16, 0.1), (15, 0.3), (16, 1.0), (16, 0.0)])
def test_the_swap_equals_one_on_the_centred_spectrum(side, area):
    images = 0.4 + 0.2 * torch.rand(3, 3, side, side, generator=torch.Generator().manual_seed(0))
    spectra = np.fft.fftshift(np.fft.fft2(array(images)), axes=(2, 3))
    amplitudes = np.abs(spectra)
    for row in range(side):
        for column in range(side):
            if max(abs(row - side // 2), abs(column - side // 2)) <= side * math.sqrt(area) / 2:
                amplitudes[:, :, row, column] = amplitudes[1, :, row, column]
    expected = np.fft.ifft2(np.fft.ifftshift(amplitudes * np.exp(1j * np.angle(spectra)), axes=(2, 3))).real
    np.testing.assert_allclose(swap_low_frequencies(images, images[1], area), expected, atol=1e-5)


def test_within_a_view_of_bss_all_images_have_one_style():
    method, _ = make_method("bss")
    colours = np.random.default_rng(0).integers(40, 200, (3, 5, 3, 1, 1), dtype=np.uint8)
    sources = Sources(list(np.tile(colours, (1, 1, 1, 32, 32))))  # flat images: nothing but a style
    views = [view.mean(dim=(2, 3)) for step in range(4) for view in method.batch(sources, step).views]
    assert all((view - view[0]).abs().max() < 1e-3 for view in views)
    assert len({round(view[0].sum().item(), 3) for view in views}) > 6


def test_dismae():
    settings = {"swap_weight": 0.5, "temperature": 0.4, "margin": 0.008, "min_confidence": 0.33}
    method, batch = trained("dismae", per_domain=3, overrides=settings)
    masks, variations = calls_of(method, "mask"), calls_of(method, "encode")
    logits, (x,), encoder = outputs_of(method.domain_classifier), batch.views, method.encoder
    loss = method.loss(batch)
    (visible, masked), variation = masks[0][-1], variations[0][-1][:, :1]
    semantics = encoder.encode_visible(x, visible)

    def decoded(i, j):
        tokens = torch.cat([variation[j], semantics[i]])[None]
        return array(method.decoder(tokens, visible[i][None], masked[i][None])[0])

    swap = 0
    for d in range(3):
        truth = np.stack([patch_of(x[d], index, encoder) for index in masked[d]])
        errors = [np.maximum((decoded(d, j) - truth) ** 2 - 0.008, 0).mean() for j in range(d, 9, 3)]
        swap -= math.log(softmax([-error / 0.4 for error in errors])[0]) / max(softmax(logits[0][d])[d], 0.33)
    reconstruction = squared_error([decoded(i, i) for i in range(9)], x, masked, encoder)
    close(loss, reconstruction + 0.5 * swap + cross_entropy(logits[0], batch.domains))


def test_dismae_swaps_variations_within_a_domain_and_its_classifier_leaves_the_encoder_alone():
    method, batch = trained("dismae", per_domain=3)
    decodings, logits = calls_of(method.decoder, "features"), []
    method.domain_classifier.register_forward_hook(lambda _, __, output: logits.append(output))
    method.loss(batch)
    own, swapped = decodings[0][0], decodings[1][0]
    assert torch.equal(swapped[:, 0], own[:, 0])
    assert torch.equal(swapped[:, 1:], own[batch.domains, 1:])
    assert set(torch.autograd.grad(logits[0].sum(), list(method.encoder.parameters()), allow_unused=True)) == {None}


def cycle_by_hand(method, x, visible, masked, shift):
    """For one image at a time: its own reconstruction, its return from another domain, and both decoders' means."""
    encoder, size, count = method.encoder, method.encoder.patch_size, visible.shape[1]
    for i in range(len(x)):
        own, other = method.decoders[i % 3], method.decoders[(i + shift) % 3]
        arguments = encoder.encode_visible(x[i][None], visible[i][None]), visible[i][None], masked[i][None]
        converted = torch.full_like(x[i], torch.nan)
        for patch, index in zip(other(*arguments)[0], masked[i].tolist(), strict=True):
            row, column = (size * place for place in divmod(index, encoder.grid))
            pixels = patch.view(3, size, size) * encoder.std[0] + encoder.mean[0]
            converted[:, row : row + size, column : column + size] = pixels
        seen, rest = masked[i][None, :count], torch.cat([masked[i][count:], visible[i]])[None]
        returned = own(encoder.encode_visible(converted[None], seen), seen, rest)
        means = [array(decoder.features(*arguments)[0].mean(dim=0)) for decoder in (own, other)]
        yield array(own(*arguments)[0]), array(returned[0]), rest[0], means


def test_cyclemae_returns_through_another_domains_decoder_from_its_patches_alone():
    method, batch = trained("cyclemae", overrides={"cycle_weight": 0.7, "contrast_weight": 0.3, "temperature": 0.2})
    masks, decodings, (x,) = calls_of(method, "mask"), calls_of(method, "decode"), batch.views
    loss = method.loss(batch)
    (visible, masked), shift = masks[0][-1], decodings[1][3]
    restored, returned, rest, means = zip(*cycle_by_hand(method, x, visible, masked, shift), strict=True)
    contrast = []
    for group in (range(3), range(3, 6)):
        outputs = [((i + way * shift) % 3, means[i][way]) for i in group for way in range(2)]
        for decoder, anchor in outputs:
            (positive,) = (mean for d, mean in outputs if d == decoder and mean is not anchor)
            contrast.append(-math.log(probability(anchor, positive, [m for d, m in outputs if d != decoder], 0.2)))
    errors = squared_error(restored, x, masked, method.encoder), squared_error(returned, x, rest, method.encoder)
    close(loss, errors[0] + 0.7 * errors[1] + 0.3 * np.mean(contrast))
    _, sources = make_method("cyclemae")
    for step in range(12):
        method.loss_at(sources, step)
    assert {call[3] for call in decodings[1::3]} == {1, 2}


def test_paired_info_nce_is_lightlys_nt_xent():
    from lightly.loss import NTXentLoss

    first, second = torch.randn(2, 1, 7, 5, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(paired_info_nce(first, second, 0.3), NTXentLoss(0.3)(first[0], second[0]))


def affine(*terms):
    return lambda image: image.transform(image.size, Image.Transform.AFFINE, terms)


PILLOWS = {
    "autocontrast": ImageOps.autocontrast,
    "equalize": ImageOps.equalize,
    "invert": ImageOps.invert,
    "rotate": lambda image: image.rotate(9),
    "posterize": lambda image: ImageOps.posterize(image, 1),
    "solarize": lambda image: ImageOps.solarize(image, 76.8),
    "solarize-add": lambda image: ImageOps.solarize(image.point(lambda value: min(value + 33, 255))),
    "colour": lambda image: ImageEnhance.Color(image).enhance(0.64),
    "contrast": lambda image: ImageEnhance.Contrast(image).enhance(0.64),
    "brightness": lambda image: ImageEnhance.Brightness(image).enhance(0.64),
    "sharpness": lambda image: ImageEnhance.Sharpness(image).enhance(0.64),
    "shear-x": affine(1, 0.09, 0, 0, 1, 0),
    "shear-y": affine(1, 0, 0, 0.09, 1, 0),
    "cutout": lambda image: (image.paste((120, 120, 120), (162, 162, 174, 174)), image)[1],
    "shift-x": affine(1, 0, 30, 0, 1, 0),
    "shift-y": affine(1, 0, 0, 0, 1, 30),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_of_rand_augment_is_pillows(name):
    pixels = (20 + 200 * np.random.default_rng(0).random((224, 224, 3)) ** 2).astype(np.uint8)
    ours = OPERATIONS[name](torch.from_numpy(pixels).permute(2, 0, 1)[None] / 255, torch.full((1, 2), 0.75))
    gap = np.abs(255 * ours[0].permute(1, 2, 0).numpy() - np.asarray(PILLOWS[name](Image.fromarray(pixels))))
    assert (gap > 1.5).mean() < (0.005 if name == "rotate" else 1e-9)  # rotation rounds a few ties otherwise


def test_what_a_method_cannot_use_is_refused_before_training(cli, monkeypatch):
    def run(method, *options):
        return cli("run", "--method", method, "--protocol=demo-cross", "--preset=smoke", *ONE_CELL, *options)

    for name in ("dismae", "cyclemae"):
        refused(run(name, "--backbone=resnet18"), "needs a ViT")
    refused(run("cyclemae", "--set=mask_ratio=0.3"), "at least 0.5")
    refused(run("dismae", "--set=variation_mask_ratio=0.99"), "variation_mask_ratio")
    refused(run("bss", "--set=min_area=0.5", "--set=max_area=0.2"), "min_area")
    sizes = {"art": 2, "neon": 9, "photo": 9}
    files = [(f"{d}/{label}/{i}.png") for d, count in sizes.items() for label in "ab" for i in range(count)]
    write({name: png_bytes(n) for n, name in enumerate(files)}, "three")
    write({name: png_bytes(n) for n, name in enumerate(files) if not name.startswith("art")}, "two")
    # The first target's sources are large enough. The second's are not.
    refused(run("domclp", "--protocol=folder-cross", "--data=three", "--targets=art,neon"), "3 clusters", "2 images")
    recipes = lookup.shipped  # `all` of fewer methods, since a dry run takes steps of each
    few = [path for path in recipes("methods") if path.stem in ("domclp", "mae", "no-pretrain")]
    with monkeypatch.context() as patch:
        patch.setattr(lookup, "shipped", lambda folder: few if folder == "methods" else recipes(folder))
        result = run("all", "--protocol=folder-cross", "--data=three", "--targets=neon", "--dry-run")
    assert result.exit_code == 0
    assert "It is left out" in result.stderr
    assert "domclp" not in result.stdout
    for name in ("brad", "domclp", "dismae", "cyclemae"):
        refused(run(name, "--protocol=folder-cross", "--data=two"), "at least two source domains")
    assert run("bss", "--protocol=folder-cross", "--data=two").exit_code == 0


def test_all_builds_a_method_once_for_each_set_of_sources_and_checks_its_encoder_once(cli, monkeypatch):
    built, checked, training = [], [], Pretrain.training

    def record_build(job, workspace):
        built.append((job.row.name, job.sources))
        return training(job, workspace)

    monkeypatch.setattr(Pretrain, "training", record_build)
    monkeypatch.setattr(checks, "build_method", lambda row, encoder, run: row.name)
    monkeypatch.setattr(checks, "scored_encoder", lambda method, spec: checked.append(method))
    spec = RunSpec(("all",), "demo-cross", preset="smoke", device="cpu", dry_run=True)
    plan = make_plan(spec, open_workspace(spec, Progress()))
    jobs = [job.pretrain for job in plan.graph.jobs if job.pretrain.row.pretrains]
    assert sorted(built) == sorted((job.row.name, job.sources) for job in jobs)
    assert len(built) > len(checked)
    assert sorted(checked) == sorted({job.row.name for job in jobs})
