"""MoCo v2: Chen, Fan, Girshick and He, "Improved Baselines with Momentum Contrastive Learning", 2020.

Departures: the queue holds no more keys than there are source images, and BatchNorm runs in
shuffled groups on one device instead of across eight.
"""

from torch import Tensor

from udg_bench.methods.base import Batch
from udg_bench.methods.momentum_contrast import ContrastConfig, MomentumContrast
from udg_bench.nn.contrastive import Held, Queue, positive_log_probability


class MoCoV2(MomentumContrast):
    Config = ContrastConfig

    def build(self) -> None:
        super().build()
        self.queue = Queue(self.n_negatives, self.config.output_width)
        self.new_keys = Held()

    def loss(self, batch: Batch) -> Tensor:
        queries, keys = self.queries_and_keys(batch)
        self.new_keys.add(keys)
        return -positive_log_probability(queries, keys, self.queue.keys, self.config.temperature).mean()

    def after_step(self, progress: float) -> None:
        super().after_step(progress)
        self.queue.push(self.run.group.gather(self.new_keys.take()))
