"""The same work as udg-bench's, written with lightly's modules and transforms on torchvision's ImageFolder.

It needs lightly 1.6, which has the MAE decoder.
"""

import copy
import itertools
import time
import warnings
from pathlib import Path

import numpy as np
import timm
import torch
from lightly.models import utils
from lightly.models.modules import MAEDecoderTIMM, MaskedVisionTransformerTIMM
from lightly.models.modules.heads import MoCoProjectionHead
from lightly.transforms import BYOLTransform, BYOLView1Transform, BYOLView2Transform, MAETransform
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from timm.models.vision_transformer import VisionTransformer
from torch import nn
from torch.nn import functional as F
from torch.utils.data import ConcatDataset, DataLoader, Dataset, RandomSampler, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader

from udg_bench.nn.conv_stem import ARCHITECTURE, conv_stem_vit

warnings.filterwarnings("ignore", "MAEDecoderTIMM is deprecated")
WARM_UP = 5  # steps; they also empty what the loader fetched ahead


def vit(settings):
    """Neither lightly nor timm has the convolutional stem, so that alone is udg-bench's."""
    create = conv_stem_vit if settings["encoder"]["architecture"] == ARCHITECTURE else VisionTransformer
    return create(num_classes=0, **settings["encoder"]["arguments"])


class MAE(nn.Module):
    def __init__(self, settings):
        super().__init__()
        backbone, self.config = vit(settings), settings["method"]
        self.patch, size = backbone.patch_embed.patch_size[0], settings["encoder"]["image_size"]
        self.backbone = MaskedVisionTransformerTIMM(backbone, weight_initialization="skip")
        self.blanks = settings["encoder"]["architecture"] == ARCHITECTURE
        self.decoder = MAEDecoderTIMM(
            num_patches=backbone.patch_embed.num_patches,
            patch_size=self.patch,
            embed_dim=backbone.embed_dim,
            decoder_embed_dim=self.config["decoder_width"],
            decoder_depth=self.config["decoder_depth"],
            decoder_num_heads=self.config["decoder_heads"],
        )
        self.transform = MAETransform(size, self.config["min_crop"])

    def forward(self, views):
        (images,), length = views, self.backbone.sequence_length
        keep, mask = utils.random_token_mask((len(images), length), self.config["mask_ratio"])
        patches = utils.patchify(images, self.patch)
        target, shown = utils.get_at_index(patches, mask - 1), images
        if self.blanks:  # or the stem would see hidden pixels
            shown = utils.unpatchify(utils.set_at_index(patches, mask - 1, torch.zeros_like(target)), self.patch)
        seen = self.decoder.embed(self.backbone.encode(shown, idx_keep=keep))
        tokens = utils.set_at_index(utils.repeat_token(self.decoder.mask_token, (len(images), length)), keep, seen)
        predicted = self.decoder.predict(utils.get_at_index(self.decoder.decode(tokens), mask))
        return F.mse_loss(predicted, utils.normalize_mean_var(target))


class MoCoV3(nn.Module):
    def __init__(self, settings):
        super().__init__()
        backbone, self.config, size = vit(settings), settings["method"], settings["encoder"]["image_size"]
        hidden, output = self.config["hidden_width"], self.config["output_width"]
        projector = MoCoProjectionHead(backbone.embed_dim, hidden, output, num_layers=3, batch_norm=True)
        self.online = nn.Sequential(backbone, projector)
        self.predictor = MoCoProjectionHead(output, hidden, output, num_layers=2, batch_norm=True)
        self.slow = copy.deepcopy(self.online).requires_grad_(False)
        view = {"input_size": size, "min_scale": self.config["min_crop"], "cj_strength": self.config["colour"]}
        view["sigmas"] = (0.1 * size / 224, 2 * size / 224)
        self.transform = BYOLTransform(BYOLView1Transform(**view), BYOLView2Transform(**view))

    def forward(self, views):
        utils.update_momentum(self.online, self.slow, self.config["momentum"])
        queries = [F.normalize(self.predictor(self.online(view))) for view in views]
        with torch.no_grad():
            keys = [F.normalize(self.slow(view)) for view in reversed(views)]
        t, own = self.config["temperature"], torch.arange(len(views[0]))
        return 2 * t * sum(F.cross_entropy(q @ k.T / t, own) for q, k in zip(queries, keys, strict=True))


def loader(dataset, workers, **options):
    return DataLoader(dataset, num_workers=workers, multiprocessing_context="fork" if workers else None, **options)


def pretraining_rate(method, settings, folders, batch, seconds, workers, threads):
    """Images a second."""
    torch.set_num_threads(threads)
    model = {"mae": MAE, "moco-v3": MoCoV3}[method](settings)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3, fused=True)
    images = ConcatDataset([ImageFolder(folder, model.transform) for folder in folders])
    batches = loader(images, workers, batch_size=batch, shuffle=True, drop_last=True, persistent_workers=bool(workers))
    for step, (views, _) in enumerate(itertools.chain.from_iterable(itertools.repeat(batches)), 1):
        model(views).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == WARM_UP:
            began = time.perf_counter()
        elif step > WARM_UP and time.perf_counter() - began > seconds:
            return batch * (step - WARM_UP) / (time.perf_counter() - began)


@torch.no_grad()
def linear_table(backbone, size, root, cells, workers, threads):
    """Each cell's accuracy. A cell is its labelled files and its target domain."""
    torch.set_num_threads(threads)
    model = timm.create_model(backbone, pretrained=True, num_classes=0).eval().to(memory_format=torch.channels_last)
    resize = transforms.Resize((size, size), transforms.InterpolationMode.BICUBIC)
    normalize = transforms.Normalize(model.pretrained_cfg["mean"], model.pretrained_cfg["std"])
    view = transforms.Compose([resize, transforms.ToTensor(), normalize])
    domains = {name: ImageFolder(Path(root, name), view) for name in ("photo", "art_painting", "cartoon", "sketch")}
    every = ConcatDataset(list(domains.values()))
    rows = {path: row for row, (path, _) in enumerate(pair for folder in domains.values() for pair in folder.samples)}

    def embedded(dataset):
        batches = loader(dataset, workers, batch_size=64)
        parts = [(model(x.contiguous(memory_format=torch.channels_last)), y) for x, y in batches]
        return [np.concatenate(part) for part in zip(*parts, strict=True)]

    scores = []
    for labelled, target in cells:
        probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, tol=1e-6, max_iter=5000))
        probe.fit(*embedded(Subset(every, [rows[path] for path in labelled])))
        scores.append(100 * probe.score(*embedded(domains[target])))
    return scores


class Files(Dataset):
    def __init__(self, samples, transform):
        self.samples, self.transform = samples, transform

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, row):
        path, label = self.samples[row]
        return self.transform(default_loader(path)), label


def train(model, loss, images, batch, steps, lr, workers):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, steps, pct_start=0.1, cycle_momentum=False)
    model.train()
    for inputs, labels in loader(
        images, workers, batch_size=batch, sampler=RandomSampler(images, False, steps * batch)
    ):
        loss(inputs, labels).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def mae_table(settings, branches, workers, threads):
    """Each cell's accuracy. A branch is a pretraining's files and steps, its target's files, and its cells."""
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    size, tuning, scores = settings["encoder"]["image_size"], settings["finetune"], []
    to_tensor = [transforms.ToTensor(), transforms.Normalize(settings["encoder"]["mean"], settings["encoder"]["std"])]
    whole = transforms.Compose([transforms.Resize((size, size), transforms.InterpolationMode.BICUBIC), *to_tensor])
    crop = transforms.RandomResizedCrop(
        size, (tuning["min_crop"], 1), interpolation=transforms.InterpolationMode.BICUBIC
    )
    cropped = transforms.Compose([crop, transforms.RandomHorizontalFlip(), *to_tensor])

    @torch.no_grad()
    def outputs(model, samples):
        batches = loader(Files(samples, whole), workers, batch_size=256)
        return np.concatenate([model.eval()(x) for x, _ in batches]), np.array([label for _, label in samples])

    def finetuned(backbone, labelled, steps):
        model = nn.Sequential(copy.deepcopy(backbone), nn.Linear(backbone.embed_dim, 1 + max(y for _, y in labelled)))
        work = Files(labelled, cropped), tuning["batch"], steps, tuning["lr_scratch"], workers
        train(model, lambda images, labels: F.cross_entropy(model(images), labels), *work)
        return model

    for sources, batch, steps, target, cells in branches:
        mae = MAE(settings)
        train(
            mae,
            lambda views, _, mae=mae: mae(views),
            Files(sources, mae.transform),
            batch,
            steps,
            settings["lr"],
            workers,
        )
        frozen = outputs(mae.backbone.vit, target)
        for labelled, tuning_steps in cells:
            if tuning_steps:
                logits, truth = outputs(finetuned(mae.backbone.vit, labelled, tuning_steps), target)
                scores.append(100 * np.mean(logits.argmax(axis=1) == truth))
            else:
                probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, tol=1e-6, max_iter=5000))
                scores.append(100 * probe.fit(*outputs(mae.backbone.vit, labelled)).score(*frozen))
    return scores
