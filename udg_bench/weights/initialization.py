"""An encoder that a user hands over to be scored as it is, in place of a backbone with its weights.

The encoder that every method of a run begins with.
"""

import copy
from collections.abc import Sequence
from functools import cached_property

from timm.layers import BatchNormAct2d

from udg_bench.config.schema import Portable
from udg_bench.config.settings import NORMALIZATIONS, Statistics
from udg_bench.data.dataset import Dataset, Shard
from udg_bench.errors import UserError
from udg_bench.evaluation.features import Features
from udg_bench.nn.architectures import family, family_of, repooled, specify
from udg_bench.nn.decoder import StoredDecoder
from udg_bench.nn.encoder import Encoder, EncoderSpec
from udg_bench.nn.scratch import random_encoder
from udg_bench.weights.importer import Imported, import_encoder
from udg_bench.weights.metadata import Wish
from udg_bench.weights.seen import UNKNOWN, Seen


class Initialization(Portable):
    # The features of an encoder that no file can hold. They never go into the cache.
    held: dict[Shard, Features] | None = None
    has_weights = True
    is_cached = True  # whether its identity covers all that it computes

    def __init__(self, wish: Wish) -> None:
        self._wish = wish
        self.imported = wish.settings.init != "scratch"
        loaded = self._load()
        self._first, self.label, self.notes = loaded.encoder, loaded.init, loaded.notes
        self.at_own_size = not wish.sized
        self.spec, self.width = self._first.spec, self._first.width
        self.scored_spec = repooled(self.spec, wish.settings.scored_pooling)
        self.pooling = self.scored_spec.pooling
        self.is_vit = self._first.is_vit
        if self.is_vit or self.spec.is_transformers:
            self.family = "vit" if self.is_vit else family_of(self._first.backbone)
        else:
            self.family = family(self.spec.architecture)
        self.weights_sha256 = self._first.sha256() if self.imported else None
        self.seen = Seen.parse(self._first.seen) if self.imported else Seen()
        self._identities = {0: self._first.identity()}

    def _load(self) -> Imported:
        if self.imported:
            return import_encoder(self._wish)
        settings = self._wish.settings
        return Imported(random_encoder(specify(settings.name, settings), 0), "scratch", [])

    @cached_property
    def _first(self) -> Encoder:
        """In another process than the one that planned."""
        encoder = self._load().encoder
        if self.imported and encoder.identity() != self._identities[0]:
            raise UserError(f"The weights of {self._wish.settings.init} are not those that the run was planned with.")
        return encoder

    def encoder(self, seed: int) -> Encoder:
        """A new copy."""
        return copy.deepcopy(self._first) if self.imported or seed == 0 else random_encoder(self.spec, seed)

    def identity(self, seed: int) -> str:
        seed = 0 if self.imported else seed
        if seed not in self._identities:
            self._identities[seed] = random_encoder(self.spec, seed).identity()
        return self._identities[seed]

    @property
    def stored_decoder(self) -> StoredDecoder | None:
        """The decoder that came with the weights, which each copy of the encoder hands to its method."""
        stored: StoredDecoder | None = self._first.stored_decoder
        return stored

    @cached_property
    def n_weights(self) -> int:
        return sum(parameter.numel() for parameter in self._first.parameters())

    @property
    def has_fused_batch_norm(self) -> bool:
        """Whether it has timm's BatchNorm with an activation inside."""
        return any(isinstance(layer, BatchNormAct2d) for layer in self._first.modules())

    def check_trainable(self) -> None:
        """Told that an evaluator will fine-tune it."""

    def attach(self, dataset: Dataset, needed: Sequence[Shard]) -> None:
        """Told which images will be scored, before anything asks for its identity."""


class Given(Initialization):
    def __init__(
        self,
        backbone: str,
        image_size: int,
        width: int,
        label: str,
        sha256: str,
        statistics: Statistics = NORMALIZATIONS["none"],
    ) -> None:
        self.spec = self.scored_spec = EncoderSpec(backbone, "", {}, image_size, *statistics)
        self.at_own_size = False
        self.width = width
        self.label = f"{label}@{sha256[:8]}"
        self.weights_sha256 = sha256
        self.imported = True
        self.pooling = "own"
        self.is_vit = False
        self.family = "resnet"
        self.seen = UNKNOWN
        self.notes = []
        self.held = {}
        self._identities = {0: sha256}
