"""A data set as one choice of sources may use it: nothing of the scored images reaches the sources."""

from collections.abc import Sequence
from dataclasses import dataclass

from udg_bench.data.copies import find_copies
from udg_bench.data.dataset import SPLITS, Dataset, Sample, Shard
from udg_bench.data.pixels import with_shades
from udg_bench.errors import UserError
from udg_bench.progress import Progress
from udg_bench.store.cache import Cache


@dataclass(frozen=True)
class Separated:
    dataset: Dataset
    copies: dict[Sample, Sample]  # each source image that is left out, with the scored image that it is a copy of


def separate(
    dataset: Dataset, sources: Sequence[str], scored: Sequence[Shard], cache: Cache, progress: Progress
) -> Separated:
    """The sources lose their copies of `scored` images, and they alone set the range of images of more than 8 bits."""
    if dataset.is_outline:
        return Separated(dataset, {})
    source_shards = [dataset.shard(domain, split) for domain in sources for split in SPLITS]
    copies = find_copies([shard for shard in source_shards if shard not in scored], scored, cache, progress)
    kept = dataset.with_samples([sample for sample in dataset.samples if sample not in copies]) if copies else dataset
    for domain in sources:
        if dataset.pretraining_shards(domain) and not kept.pretraining_shards(domain):
            copy = dataset.pretraining_shards(domain)[0].samples[0]
            raise UserError(
                f"Every train image of the source {domain} is a copy of a scored image, as {copy.path} is of "
                f"{copies[copy].path}. Sources and targets need different images: remove the copies from one of them."
            )
    if any(sample.deep for sample in kept.samples):
        used = {*sources, *(shard.domain for shard in scored)}
        ranging = [
            sample for domain in sources for shard in kept.pretraining_shards(domain) for sample in shard.samples
        ]
        shaded = with_shades([sample for sample in kept.samples if sample.domain in used], ranging, cache, progress)
        kept = kept.with_samples([*shaded, *(sample for sample in kept.samples if sample.domain not in used)])
    return Separated(kept, copies)
