"""The images that an encoder was pretrained on. The list is saved with the weights, so leaks stay detectable."""

import base64
import json
from collections.abc import Sequence
from dataclasses import dataclass
from hashlib import sha256

import numpy as np

from udg_bench.data import copies
from udg_bench.data.dataset import Shard
from udg_bench.errors import UserError
from udg_bench.progress import Progress
from udg_bench.store.cache import Cache

SEEN_VERSION = 2  # version 1 has no fingerprints
_DIGEST_BYTES = 8


@dataclass(frozen=True)
class Seen:
    images: frozenset[bytes] = frozenset()  # file digests, which match identical files
    fingerprints: frozenset[bytes] = frozenset()  # these also match recompressed and resized copies
    domains: frozenset[str] = frozenset()  # such as "pacs/sketch"
    complete: bool = True  # False if the initial weights' training data is unknown

    @staticmethod
    def of(shards: Sequence[Shard], dataset: str, cache: Cache, progress: Progress) -> "Seen":
        return Seen(
            images=_digests(shards),
            fingerprints=frozenset(row.tobytes() for row in copies.fingerprints(shards, cache, progress)),
            domains=frozenset(f"{dataset}/{shard.domain}" for shard in shards),
        )

    def __or__(self, other: "Seen") -> "Seen":
        return Seen(
            images=self.images | other.images,
            fingerprints=self.fingerprints | other.fingerprints,
            domains=self.domains | other.domains,
            complete=self.complete and other.complete,
        )

    def domain_like(self, name: str) -> str | None:
        """Return a pretraining domain with this name, from any dataset."""
        names = sorted(domain.partition("/")[2] for domain in self.domains)
        return next((other for other in names if other.casefold() == name.casefold()), None)

    def has_images_of(self, shards: Sequence[Shard], cache: Cache, progress: Progress) -> bool:
        if not self.images.isdisjoint(_digests(shards)):
            return True
        if not self.fingerprints:
            return False
        known = np.frombuffer(b"".join(self.fingerprints), np.uint8).reshape(-1, copies.FINGERPRINT_LENGTH)
        return copies.are_among(copies.fingerprints(shards, cache, progress), known)

    def text(self) -> str:
        return json.dumps(
            {
                "schema_version": SEEN_VERSION,
                "complete": self.complete,
                "domains": sorted(self.domains),
                "images": _pack(self.images),
                "fingerprints": _pack(self.fingerprints),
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
                images=_unpack(fields["images"], _DIGEST_BYTES),
                fingerprints=_unpack(fields["fingerprints"], copies.FINGERPRINT_LENGTH) if version > 1 else frozenset(),
                domains=frozenset(map(str, fields["domains"])),
                complete=fields["complete"] is True,
            )
        except (ValueError, KeyError, TypeError):
            raise UserError("The list of training images in these weights is damaged. Export them again.") from None


UNKNOWN = Seen(complete=False)


def _digests(shards: Sequence[Shard]) -> frozenset[bytes]:
    return frozenset(
        sha256(sample.sha256.encode()).digest()[:_DIGEST_BYTES] for shard in shards for sample in shard.samples
    )


def _pack(items: frozenset[bytes]) -> str:
    return base64.b64encode(b"".join(sorted(items))).decode()


def _unpack(text: str, length: int) -> frozenset[bytes]:
    packed = base64.b64decode(text, validate=True)
    if len(packed) % length:
        raise ValueError("truncated list")
    return frozenset(packed[start : start + length] for start in range(0, len(packed), length))
