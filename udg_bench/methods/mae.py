"""MAE: He et al., "Masked Autoencoders Are Scalable Vision Learners", CVPR 2022.

Departure: the encoder's positions are learned from a sine-cosine initialization rather than fixed,
because every method here shares one backbone.

If the initial weights include a decoder, training continues from it, with the same reconstruction target.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor
from torch.nn import functional as F

from udg_bench.config.schema import Count, Depth, OpenUnitInterval, Width
from udg_bench.data.augment import View
from udg_bench.errors import UserError
from udg_bench.methods.base import Batch, LoopMethod
from udg_bench.nn.decoder import Decoder, StoredDecoder
from udg_bench.nn.patches import count_visible, random_mask


@dataclass(frozen=True)
class AutoencoderConfig:
    mask_ratio: OpenUnitInterval = 0.75
    decoder_width: Width = 512
    decoder_depth: Depth = 8
    decoder_heads: Count = 16
    min_crop: OpenUnitInterval = 0.2
    normalize_patches: bool = True
    # "new", or "stored" for the decoder of the initial weights. A run appends that decoder's digest.
    decoder_init: str = "new"


class MAE(LoopMethod):
    Config = AutoencoderConfig
    config: AutoencoderConfig
    takes_stored_decoder: ClassVar[bool] = True

    def build(self) -> None:
        self.n_visible = count_visible(self.encoder.grid**2, self.config.mask_ratio)
        self.took_stored_decoder = False
        self.build_decoders()
        if self.config.decoder_init != "new" and not self.took_stored_decoder:
            raise UserError("It builds a decoder without new_decoder. Set takes_stored_decoder = False in its class.")

    def build_decoders(self) -> None:
        self.decoder = self.new_decoder()

    def new_decoder(self) -> Decoder:
        """Create a decoder: a copy of the one stored with the initial weights, or a random one."""
        config = self.config
        if config.decoder_init == "new":
            return Decoder(self.encoder, config.decoder_width, config.decoder_depth, config.decoder_heads)
        stored: StoredDecoder | None = self.encoder.stored_decoder
        if stored is None or stored.label != config.decoder_init:
            raise UserError(f"method.decoder_init is {config.decoder_init}, and the weights hold no such decoder.")
        for key, size in stored.sizes.items():
            if getattr(config, key) != size:
                raise UserError(f"method.{key} is {size} in the stored decoder. Add --set method.decoder_init=new.")
        self.took_stored_decoder = True
        return stored.to_train(self.encoder, config.normalize_patches)

    def views(self) -> Sequence[View]:
        return [View(min_crop=self.config.min_crop)]

    def prepare(self, batch: Batch) -> None:
        batch.extras["visible"], batch.extras["masked"] = random_mask(batch.rand(self.encoder.grid**2), self.n_visible)

    def mask(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return the indices of the visible patches (B, V) and of the masked ones (B, M)."""
        return batch.extras["visible"], batch.extras["masked"]

    def encode(self, batch: Batch) -> Tensor:
        """Encode the last view's visible patches to (B, prefix + V, D), also stored as `batch.extras["tokens"]`."""
        batch.extras["tokens"] = self.encoder.encode_visible(batch.views[-1], batch.extras["visible"])
        return batch.extras["tokens"]

    def target(self, images: Tensor, masked: Tensor) -> Tensor:
        """Return the masked patches (B, M, 3 * patch * patch), in the units of the encoder's input."""
        patches = self.encoder.patches(images, masked)
        if self.config.normalize_patches:
            # As (x - mean) / sqrt(var + 1e-6) with the unbiased variance, in one pass.
            size = patches.shape[2]
            bias = (size - 1) / size
            patches = F.layer_norm(patches, [size], patches.new_full([size], bias**0.5), eps=1e-6 * bias)
        return patches

    def loss(self, batch: Batch) -> Tensor:
        (images,) = batch.views
        visible, masked = self.mask(batch)
        predicted = self.decoder(self.encode(batch), visible, masked)
        return F.mse_loss(predicted.float(), self.target(images, masked))
