"""Quick checks of a method, for its author."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from safetensors.torch import load, save

from udg_bench.config.plugins import located
from udg_bench.data.sampler import Sources
from udg_bench.engine.device import CPU, seeded
from udg_bench.engine.snapshot import tensors_of
from udg_bench.errors import JobError
from udg_bench.methods.base import LoopMethod, Method, Training
from udg_bench.runner.rows import ResolvedMethod
from udg_bench.runner.trial import Equivalence, build_method, noise, pretrain, scored_encoder
from udg_bench.weights.initialization import Initialization

_DOMAIN_SIZES = (96, 80, 64)
_STEPS = 3


class CheckFailedError(Exception):
    pass


class NotApplicableError(Exception):
    pass


@dataclass(frozen=True)
class Verdict:
    check: str
    status: str  # "pass", "FAIL" or "skip"; "yes" or "no" for what a method need not be able to do
    reason: str = ""


def _require(condition: object, reason: str) -> None:
    if not condition:
        raise CheckFailedError(reason)


class Checks:
    """Each check trains for three steps on noise from three domains, on the CPU."""

    def __init__(self, row: ResolvedMethod, init: Initialization) -> None:
        self._row, self._init = row, init
        size = row.settings.backbone.decoded_size
        self._sources = Sources([noise(count, size) for count in _DOMAIN_SIZES])
        self._images = torch.from_numpy(noise(6, init.spec.image_size)) / 255
        per_domain = row.settings.budget.per_domain(len(_DOMAIN_SIZES))
        self._run = Training(_DOMAIN_SIZES, _STEPS, per_domain, 0, row.settings.optimizer, CPU)

    def run(self) -> Iterator[Verdict]:
        checks: dict[str, Callable[[], None]] = {
            "the loss is finite": self._finite,
            "the loss reaches the encoder": self._reaches_encoder,
            "embed is deterministic": self._deterministic,
            "embed is independent of the batch": self._independent,
            "a seed repeats": self._repeats,
            "saved state restores": self._restores,
            "the saved encoder is the one that embeds": self._scored,
        }
        trains = True
        for name, check in checks.items():
            try:
                if not trains:
                    raise NotApplicableError("it does not train")
                check()
                yield Verdict(name, "pass")
            except NotApplicableError as reason:
                yield Verdict(name, "skip", str(reason))
            except Exception as error:
                yield Verdict(
                    name, "FAIL", str(error) if isinstance(error, CheckFailedError | JobError) else located(error)
                )
                trains = "_trained" in vars(self)
        if trains and self._row.pretrains:
            trials = Equivalence(self._row, self._init, self._run)
            abilities = {
                "it resumes exactly": trials.resuming,
                "it runs on several processes": trials.data_parallel,
                "it accumulates gradients exactly": trials.accumulating,
            }
            for name, trial in abilities.items():
                problem = trial()
                yield Verdict(name, "no" if problem else "yes", problem)

    def _new(self, run: Training | None = None) -> Method:
        run = run or self._run
        return build_method(self._row, self._init.encoder(0), run)

    def _train(self, sources: Sources | None = None, run: Training | None = None) -> Method:
        method = self._new(run)
        pretrain(method, sources or self._sources)
        return method

    @cached_property
    def _trained(self) -> Method:
        return self._train()

    def _finite(self) -> None:
        _require(
            all(value.float().isfinite().all() for value in tensors_of(self._trained).values()),
            "weights are not finite",
        )
        white = Sources([0 * noise(count, self._row.settings.backbone.decoded_size) + 255 for count in _DOMAIN_SIZES])
        try:
            self._train(white, replace(self._run, steps=1))
        except JobError as error:
            raise CheckFailedError(f"on all-white images, {str(error).partition(';')[0]}") from None

    def _reaches_encoder(self) -> None:
        if not self._row.pretrains:
            raise NotApplicableError("it has no loss")
        # Without weight decay, only a gradient moves a parameter.
        method = self._train(run=replace(self._run, optimizer=replace(self._run.optimizer, weight_decay=0.0)))
        before = dict(self._new().encoder.named_parameters())  # with any that the method adds, such as a LoRA's
        trainable = {name: value for name, value in method.encoder.named_parameters() if value.requires_grad}
        still = [name for name, value in trainable.items() if name in before and torch.equal(value, before[name])]
        _require(trainable, "every parameter of the encoder is frozen")
        _require(
            2 * len(still) < len(trainable), f"{len(still)} of the encoder's {len(trainable)} tensors got no gradient"
        )

    def _deterministic(self) -> None:
        first, second = (self._trained.embed(self._images) for _ in range(2))
        _require(first.isfinite().all(), "the features are not finite")
        _require(torch.equal(first, second), "the same images gave other features the second time")

    def _independent(self) -> None:
        with seeded(0):
            together = self._trained.embed(self._images)
            alone = torch.cat([self._trained.embed(image[None]) for image in self._images])
        gap = (together - alone).abs().max() / together.abs().max().clamp(min=1e-12)
        _require(
            gap < 1e-3, f"an image's features change by {gap:.1e} of their scale with the other images of its batch"
        )

    def _repeats(self) -> None:
        first, second = tensors_of(self._trained), tensors_of(self._train())
        differing = [name for name in first if not torch.equal(first[name], second[name])]
        _require(not differing, f"{differing and differing[0]} differs between two runs; draw with batch.rand or torch")

    def _restores(self) -> None:
        original, restored = self._train(), self._new()
        restored.load_state_dict(load(save(tensors_of(original))))
        if isinstance(original, LoopMethod) and isinstance(restored, LoopMethod):
            losses = []
            for method in (original, restored):
                with seeded(0), torch.no_grad():
                    method.train()
                    losses.append(method.loss_at(self._sources, _STEPS))
                    method.after_step(0.5)
                    losses[-1] += method.loss_at(self._sources, _STEPS + 1)
            _require(
                torch.equal(*losses), "a restored copy gives another loss; keep all state in parameters or buffers"
            )
        first, second = tensors_of(original), tensors_of(restored)
        _require(all(torch.equal(first[name], second[name]) for name in first), "a restored copy goes on differently")

    def _scored(self) -> None:
        scored_encoder(self._trained, self._init.spec)
