"""An encoder from one file of tensors, which timm runs. Every tensor must fit: none stays random."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from udg_bench.errors import UserError
from udg_bench.nn.architectures import untagged
from udg_bench.nn.encoder import Encoder, saved_spec
from udg_bench.weights.bare import describe_bare
from udg_bench.weights.choice import choose
from udg_bench.weights.files import WeightFiles, is_safetensors, read_checkpoint
from udg_bench.weights.fitting import at_own_size, filled, parts_of
from udg_bench.weights.metadata import (
    Description,
    Question,
    Wish,
    from_timm_config,
    from_timm_training,
    open_facts,
    renamed,
    saved_by_us,
    stop_if_open,
)
from udg_bench.weights.misfit import misfit, resembled
from udg_bench.weights.notes import taken_note
from udg_bench.weights.parts import Part


def from_checkpoint(files: WeightFiles, wish: Wish) -> tuple[Encoder, Description, str]:
    """The encoder, what its files say of it, and a note on what was taken."""
    entries = read_checkpoint(files.weights)
    stored = {name: value for name, value in entries.items() if isinstance(value, Tensor)}
    configured = _configuration(files, entries, wish)
    name, parts, template, questions = _architecture(stored, configured, wish)
    choice = choose(stored, [part for part in parts if part.fits], wish.source, wish.part)
    described = configured or describe_bare(name, wish.named or bool(questions), choice.part, template)
    _learn_from_tensors(described, choice.part, template)
    stop_if_open(wish.source, [*choice.questions, *questions, *open_facts(described, wish.settings, wish.sized)])

    settings = at_own_size(wish.settings, described, wish.sized)
    part = choice.part
    if settings.image_size != template.image_size:
        part = next(other for other in parts_of(stored, described, settings)[0] if other.prefix == part.prefix)
    taken = f"{part.matched} tensors from {'the top level' if part.path == '.' else part.path}"
    if part.converted:
        taken += ", renamed or resized by timm"
    return filled(part, described, settings), described, taken_note(taken, choice.reason, choice.left_aside)


def _configuration(files: WeightFiles, entries: dict[str, Any], wish: Wish) -> Description | None:
    """None for a bare checkpoint."""
    spec = saved_spec(files.weights) if is_safetensors(files.weights) else None
    try:
        if spec:
            described = saved_by_us(spec, wish.source)
        elif "architecture" in files.config:
            described = from_timm_config(files.config)
        else:
            trained = from_timm_training(entries)
            is_overruled = trained and wish.named and untagged(wish.settings.name) != untagged(trained.name)
            return None if is_overruled else trained
    except (KeyError, TypeError, ValueError, IndexError, AttributeError) as error:
        raise UserError(f"The configuration of {wish.source} is incomplete or malformed: {error!r}.") from None
    return renamed(described, wish.settings.name, wish.source) if wish.named else described


def _architecture(
    stored: Mapping[str, Tensor], configured: Description | None, wish: Wish
) -> tuple[str, list[Part], Encoder, list[Question]]:
    """The backbone that a part fits, the parts, its layers, and a question if it is not the backbone that was asked."""
    asked = configured or Description(wish.settings.name)
    parts, template = parts_of(stored, asked, at_own_size(wish.settings, asked, wish.sized))
    if parts[0].fits:
        return asked.name, parts, template, []
    for name in [] if configured else resembled(stored):
        other = Description(name)
        other_parts, other_template = parts_of(stored, other, at_own_size(wish.plain_settings, other, sized=False))
        if other_parts[0].fits:
            place = ", in place of your --backbone" if wish.named else ""
            text = f"The architecture. They do not fit {asked.name}, and they look like this one{place}:"
            return name, other_parts, other_template, [Question(text, [f"--backbone {name}"])]
    raise misfit(wish.source, stored, parts[0], template, configured is not None)


def _learn_from_tensors(described: Description, part: Part, template: Encoder) -> None:
    if part.fc_norm and "pooling" in described.unknown:
        described.unknown.remove("pooling")
        described.sources["pooling"] = "the weights normalise after the mean, in fc_norm"
    if part.grid and part.grid * template.patch_size != described.image_size:
        described.unknown.discard("image_size")
        described.image_size = part.grid * template.patch_size
        described.sources["image_size"] = f"the weights have positions for {part.grid} x {part.grid} patches"
