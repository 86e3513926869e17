"""The encoder that every method of a run starts from."""

import copy

from udg_bench.nn.architectures import repooled, specify
from udg_bench.nn.encoder import Encoder
from udg_bench.nn.scratch import random_encoder
from udg_bench.nn.weights.importer import import_encoder
from udg_bench.settings import Backbone


class Start:
    def __init__(self, settings: Backbone, named: bool) -> None:
        self.imported = settings.init != "scratch"
        if self.imported:
            self._first, self.init = import_encoder(settings, named)
        else:
            self._first, self.init = random_encoder(specify(settings.name, settings), 0), "scratch"
        self.spec, self.width = self._first.spec, self._first.width
        self.scored_spec = repooled(self.spec, settings.scored_pooling)
        self.repools = self.scored_spec != self.spec
        self.family = "vit" if self._first.is_vit else "resnet"
        self.weights_sha256 = self._first.sha256() if self.imported else None
        self._identities: dict[int, str] = {}

    def encoder(self, seed: int) -> Encoder:
        """A new copy."""
        return copy.deepcopy(self._first) if self.imported or seed == 0 else random_encoder(self.spec, seed)

    def identity(self, seed: int) -> str:
        seed = 0 if self.imported else seed
        if seed not in self._identities:
            self._identities[seed] = (random_encoder(self.spec, seed) if seed else self._first).identity()
        return self._identities[seed]
