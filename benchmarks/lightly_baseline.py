"""The same work as udg-bench's, written with lightly's modules and transforms on torchvision's ImageFolder.

It needs lightly 1.6, which has the MAE decoder.
"""

import copy
import itertools
import time
import warnings

import numpy as np
import timm
import torch
from lightly.models import utils
from lightly.models.modules import MAEDecoderTIMM, MaskedVisionTransformerTIMM
from lightly.models.modules.heads import MoCoProjectionHead
from lightly.transforms import BYOLTransform, BYOLView1Transform, BYOLView2Transform, MAETransform
from safetensors.torch import load_file, save_file
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_limits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import ConcatDataset, DataLoader, Dataset, RandomSampler
from torchvision import transforms
from torchvision.datasets import ImageFolder
from torchvision.datasets.folder import default_loader

from udg_bench.nn.conv_stem import ARCHITECTURE, conv_stem_vit

warnings.filterwarnings("ignore", "MAEDecoderTIMM is deprecated")
BICUBIC = transforms.InterpolationMode.BICUBIC
WARM_UP = 4  # steps; they also empty what the loader fetched ahead


def vit(settings):
    """Neither lightly nor timm has the convolutional stem, so that alone is udg-bench's."""
    encoder = settings["encoder"]
    if encoder["architecture"] == ARCHITECTURE:
        return conv_stem_vit(num_classes=0, **encoder["arguments"])
    return timm.create_model(encoder["name"], pretrained=True, num_classes=0, **encoder["arguments"])


class MAE(nn.Module):
    def __init__(self, settings):
        super().__init__()
        backbone, self.config = vit(settings), settings["method"]
        self.patch, size = backbone.patch_embed.patch_size[0], settings["encoder"]["image_size"]
        # By default lightly replaces the pretrained weights, and the positions too.
        self.backbone = MaskedVisionTransformerTIMM(
            backbone, weight_initialization="skip", pos_embed_initialization="skip"
        )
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
        seen = self.decoder.embed(self.backbone.encode(shown, idx_keep=keep)).float()  # as the mask token is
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


class Files(Dataset):
    def __init__(self, samples, transform):
        self.samples, self.transform = samples, transform

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, row):
        path, label = self.samples[row]
        return self.transform(default_loader(path)), label


def train(model, loss, images, batch, steps, lr, workers, autocast):
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, lr, steps, pct_start=0.1, cycle_momentum=False)
    model.train()
    sampler = RandomSampler(images, num_samples=steps * batch)
    for inputs, labels in loader(images, workers, batch_size=batch, sampler=sampler):
        with torch.autocast("cpu", enabled=autocast):
            value = loss(inputs, labels)
        value.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def transform(settings, first):
    encoder = settings["encoder"]
    return transforms.Compose([*first, transforms.ToTensor(), transforms.Normalize(encoder["mean"], encoder["std"])])


@torch.no_grad()
def outputs(model, settings, samples, workers):
    size = settings["encoder"]["image_size"]
    whole = transform(settings, [transforms.Resize((size, size), BICUBIC)])
    return np.concatenate([model.eval()(x) for x, _ in loader(Files(samples, whole), workers, batch_size=32)])


def pretrained(settings, sources, batch, steps, workers):
    """As in udg-bench, the decoder first trains alone. The encoder's rate then serves both, which is the same work."""
    mae, optimizer = MAE(settings), settings["optimizer"]
    images, waiting = Files(sources, mae.transform), int(optimizer["heads_first"] * steps)
    mae.backbone.requires_grad_(False)
    train(mae, lambda views, _: mae(views), images, batch, waiting, optimizer["lr"], workers, settings["autocast"])
    mae.backbone.requires_grad_(True)
    slow = optimizer["lr"] * optimizer["encoder_rate"]
    train(mae, lambda views, _: mae(views), images, batch, steps - waiting, slow, workers, settings["autocast"])
    return mae.backbone.vit


def probe(weights, settings, pretraining, cells, workers, threads):
    """Pretrain, unless this is the control, and save the weights. Returns the accuracy of each cell's linear probe.

    A cell is its draws of labeled files and its target's files. Each file is embedded once.
    """
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    backbone = pretrained(settings, *pretraining, workers) if pretraining else vit(settings)
    save_file(backbone.state_dict(), weights)
    files = list({sample for draws, target in cells for samples in (*draws, target) for sample in samples})
    features = dict(zip(files, outputs(backbone, settings, files, workers), strict=True))

    def arrays(samples):
        return np.stack([features[sample] for sample in samples]), [label for _, label in samples]

    def accuracy(labeled, target):
        model = make_pipeline(StandardScaler(), LogisticRegression(C=0.1, tol=1e-6, max_iter=5000))
        return 100 * model.fit(*arrays(labeled)).score(*arrays(target))

    with threadpool_limits(threads):
        return [np.mean([accuracy(labeled, target) for labeled in draws]) for draws, target in cells]


def finetune(weights, settings, labeled, steps, target, workers, threads):
    """The accuracy on the target's files."""
    torch.set_num_threads(threads)
    torch.manual_seed(0)
    backbone, config = vit(settings), settings["finetune"]
    backbone.load_state_dict(load_file(weights))
    model = nn.Sequential(backbone, nn.Linear(backbone.embed_dim, 1 + max(label for _, label in labeled)))
    crop = transforms.RandomResizedCrop(
        settings["encoder"]["image_size"], (config["min_crop"], 1), interpolation=BICUBIC
    )
    images = Files(labeled, transform(settings, [crop, transforms.RandomHorizontalFlip()]))

    def loss(inputs, labels):
        return F.cross_entropy(model(inputs), labels)

    train(model, loss, images, config["batch"], steps, config["lr_imported"], workers, settings["autocast"])
    return 100 * np.mean(outputs(model, settings, target, workers).argmax(axis=1) == [label for _, label in target])
