"""The control: the initial weights that every other method starts from, unchanged."""

from udg_bench.data.sampler import Sources
from udg_bench.methods.base import Method
from udg_bench.nn.encoder import Encoder


class NoPretrain(Method):
    def pretrain(self, sources: Sources) -> Encoder:
        return self.encoder


class ERM(NoPretrain):
    """The supervised baseline: no pretraining, and fine-tuning at every label fraction."""
