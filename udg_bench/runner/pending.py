"""Which of a plan's work is not in the cache yet."""

from dataclasses import dataclass, field

from udg_bench.data.dataset import Shard
from udg_bench.runner.frozen import features_address
from udg_bench.runner.plan import Plan
from udg_bench.runner.pretraining import Pretraining
from udg_bench.runner.recording import Entry
from udg_bench.runner.repooling import scored_id
from udg_bench.runner.scoring import Scoring
from udg_bench.store.cache import Address


@dataclass
class Pending:
    """Work that several cells share appears once."""

    pretrainings: list[Pretraining] = field(default_factory=list)
    scorings: list[Scoring] = field(default_factory=list)
    fits: dict[str, Scoring] = field(default_factory=dict)  # a scoring for each classifier
    feature_images: int = 0
    pixels: list[tuple[Shard, int]] = field(default_factory=list)
    cached: set[Entry] = field(default_factory=set)
    cached_pretrainings: int = 0
    outdated: int = 0  # of the pretrainings and scorings, those that only a change of code repeats


def find_pending(plan: Plan) -> Pending:
    space, pending = plan.space, Pending()
    seen: set[Address] = set()

    def is_new(address: Address) -> bool:
        new = address not in seen
        seen.add(address)
        return new

    for job, entries in plan.by_pretraining():
        artifact = space.find(job.address)
        if job.row.pretrains and is_new(job.address):
            if artifact:
                pending.cached_pretrainings += 1
            else:
                pending.pretrainings.append(job)
                pending.pixels += job.pixel_needs()
                pending.outdated += space.is_outdated(job.address)
        encoder_id = scored_id(job, artifact)
        for entry in entries:
            scoring, address = entry.scoring, entry.scoring.address(encoder_id)
            if space.find(address):
                pending.cached.add(entry)
            elif is_new(address):
                pending.scorings.append(scoring)
                pending.fits[scoring.fit_key(encoder_id)] = scoring
                pending.pixels += scoring.pixel_needs()
                pending.outdated += space.is_outdated(address)
                for shard in scoring.feature_needs():
                    features = features_address(encoder_id, shard)
                    pending.feature_images += len(shard) * (is_new(features) and not space.cache.find(features))
    return pending
