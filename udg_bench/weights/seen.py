"""Which images an encoder was pretrained on. It travels in the encoder's file, so that a leak stays known."""

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256

import numpy as np

from udg_bench.data import copies
from udg_bench.data.dataset import Shard
from udg_bench.data.names import is_slip
from udg_bench.errors import UserError
from udg_bench.progress import Progress
from udg_bench.store.cache import Cache

SEEN_VERSION = 2  # the first has no fingerprints
_LENGTH = 8  # bytes of the digest that stands for each image


@dataclass(frozen=True)
class Seen:
    images: frozenset[bytes] = frozenset()  # digests, which find the same files
    prints: frozenset[bytes] = frozenset()  # fingerprints, which find recompressed and resized ones
    domains: frozenset[str] = frozenset()  # such as "pacs/sketch"
    complete: bool = True  # false if it began from weights whose training data is unknown

    @staticmethod
    def of(shards: Sequence[Shard], dataset: str, cache: Cache, progress: Progress) -> "Seen":
        return Seen(
            images=_digests(shards),
            prints=frozenset(row.tobytes() for row in copies.fingerprints(shards, cache, progress)),
            domains=frozenset(f"{dataset}/{shard.domain}" for shard in shards),
        )

    def __or__(self, other: "Seen") -> "Seen":
        return Seen(
            images=self.images | other.images,
            prints=self.prints | other.prints,
            domains=self.domains | other.domains,
            complete=self.complete and other.complete,
        )

    def domain_like(self, name: str) -> str | None:
        """One of its domains that bears this name, in whichever data set."""
        names = sorted(domain.partition("/")[2] for domain in self.domains)
        return next((own for own in names if is_slip(own, name)), None)

    def has_images_of(self, shards: Sequence[Shard], cache: Cache, progress: Progress) -> bool:
        if not self.images.isdisjoint(_digests(shards)):
            return True
        if not self.prints:
            return False
        known = np.frombuffer(b"".join(self.prints), np.uint8).reshape(-1, copies.FINGERPRINT_LENGTH)
        return copies.are_among(copies.fingerprints(shards, cache, progress), known)

    def text(self) -> str:
        return json.dumps(
            {
                "schema_version": SEEN_VERSION,
                "complete": self.complete,
                "domains": sorted(self.domains),
                "images": _packed(self.images),
                "fingerprints": _packed(self.prints),
            }
        )

    @staticmethod
    def parse(text: str | None) -> "Seen":
        if text is None:
            return UNKNOWN
        try:
            fields = json.loads(text)
            version = fields["schema_version"]
            if version not in (1, SEEN_VERSION):
                raise UserError(f"These weights list their training images in version {version}. Upgrade udg-bench.")
            return Seen(
                images=_unpacked(fields["images"], _LENGTH),
                prints=_unpacked(fields["fingerprints"], copies.FINGERPRINT_LENGTH) if version > 1 else frozenset(),
                domains=frozenset(map(str, fields["domains"])),
                complete=fields["complete"] is True,
            )
        except (ValueError, KeyError, TypeError):
            raise UserError("The list of training images in these weights is damaged. Export them again.") from None


UNKNOWN = Seen(complete=False)


def _digests(shards: Sequence[Shard]) -> frozenset[bytes]:
    return frozenset(sha256(sample.sha256.encode()).digest()[:_LENGTH] for shard in shards for sample in shard.samples)


def _packed(items: frozenset[bytes]) -> str:
    return base64.b64encode(b"".join(sorted(items))).decode()


def _unpacked(text: str, length: int) -> frozenset[bytes]:
    packed = base64.b64decode(text, validate=True)
    if len(packed) % length:
        raise ValueError("it ends within an item")
    return frozenset(packed[start : start + length] for start in range(0, len(packed), length))
