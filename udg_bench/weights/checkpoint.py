"""Finding a backbone in a checkpoint, under any prefix, and loading it strictly.

A *part* is the set of tensors under one prefix. If several parts fit the backbone, or the file has tensors that could
change the features, the user must name one with `--init FILE#PART`.
"""

import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from udg_bench.config.settings import Backbone
from udg_bench.errors import UserError, listing
from udg_bench.nn.architectures import check_name, default_pooling, is_plain_vit, specify
from udg_bench.nn.encoder import Encoder, EncoderSpec
from udg_bench.nn.scratch import build_encoder, random_encoder
from udg_bench.weights.conversion import StateDict, convert_keys, convert_with_timm, is_stem, is_transformers_vit
from udg_bench.weights.metadata import ModelConfig

# Known layouts with two networks: the project, and a word in the path of the network it evaluates and of the other.
_LAYOUTS = (
    ("DINO", "teacher", "student"),
    ("MoCo", "q|query|encoder|backbone", "k|key"),
    ("MoCo v3 and solo-learn", "encoder|backbone|model", "momentum"),
    ("BYOL", "online", "target"),
    ("timm", "state dict ema", "state dict"),
)
# Words in the names of heads and of training state, neither of which changes the features.
_IGNORED = (
    r"\w*heads?|fc|\w*classif\w*|linear|pooler|pre logits|aux logits|proj|project(ors?|ions?)|predict(ors?|ions?)"
    r"|prototypes?|\w*decoders?|discriminator|text model|mask token|logit (scale|bias)|queues?|bank|cent(er|re)"
    r"|loss|criterion|opt|optim|optimi[sz]ers?|schedulers?|scaler|rng|callbacks|loops"
)
# These words override the ones above: layers before the backbone, and changes to the backbone's weights.
_INPUT_LAYERS = r"in|input|pixel|patch|stem|norm|normali[sz]\w*|mean|std|token proj"
_WEIGHT_CHANGES = r"lo ?ra|adapt[eo]rs?|prompts?|ema|swa|shadow|averaged"
# What torch.compile, FSDP and activation checkpointing insert into a key.
_WRAPPERS = re.compile(r"\b(?:_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
_BATCH_COUNTER = "num_batches_tracked"  # does not affect the features, and older files lack it


@dataclass
class Part:
    """The tensors under one prefix, compared with a backbone's state dict."""

    prefix: str  # a container's name ends in a slash, as in `state_dict/module.encoder_q.`
    state_dict: StateDict = field(default_factory=dict)  # the tensors that fit, under timm's keys
    missing: list[str] = field(default_factory=list)
    mismatched: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)  # inside the backbone, so they would change the features
    outside: StateDict = field(default_factory=dict)  # under the prefix but outside the backbone, such as a head
    file_keys: set[str] = field(default_factory=set)  # the file's keys of all tensors inside the backbone
    grid: int | None = None  # patches per side in a ViT's saved position embeddings
    has_fc_norm: bool = False  # a fine-tuned MAE normalizes after mean pooling
    is_transformers_vit: bool = False

    @property
    def path(self) -> str:
        """The PART of `FILE#PART`. The top level is `.`."""
        return self.prefix.rstrip("./") or "."

    @property
    def fits(self) -> bool:
        return not (self.missing or self.mismatched or self.unexpected)

    @property
    def n_matched(self) -> int:
        return sum(not key.endswith(_BATCH_COUNTER) for key in self.state_dict)

    def describe_mismatch(self) -> str:
        problems = {"missing": self.missing, "of the wrong shape": self.mismatched, "unexpected": self.unexpected}
        counts = ", ".join(f"{len(keys)} {kind} (first: {keys[0]})" for kind, keys in problems.items() if keys)
        total = self.n_matched + len(self.missing) + len(self.mismatched)
        return f"{'' if self.path == '.' else f'in {self.path}, '}{self.n_matched} of {total} tensors match, {counts}"

    def load(self, config: ModelConfig, settings: Backbone) -> Encoder:
        encoder = random_encoder(_spec(config, settings, self.has_fc_norm), seed=0)
        counters = {key: value for key, value in encoder.weights().items() if key.endswith(_BATCH_COUNTER)}
        encoder.backbone.load_state_dict(counters | self.state_dict, strict=True)
        return encoder


def build_template(config: ModelConfig, settings: Backbone) -> Encoder:
    """Build the encoder on the meta device, for its keys and shapes."""
    with torch.device("meta"):
        return build_encoder(_spec(config, settings, fc_norm=False))


def _spec(config: ModelConfig, settings: Backbone, fc_norm: bool) -> EncoderSpec:
    name, arguments = config.name, config.arguments
    check_name(name)
    if is_plain_vit(name):
        pooling = arguments.get("global_pool") or ("avg" if fc_norm else default_pooling(name))
        if pooling not in ("avg", "token", "map", "max", "avgmax"):
            raise UserError(f"{name} has global_pool={pooling!r}, which gives no single feature vector for an image.")
        arguments = arguments | {"global_pool": pooling, "fc_norm": fc_norm}
    return specify(name, settings, arguments, config.mean, config.std, config.norm_eps)


def find_parts(tensors: StateDict, template: Encoder, antialias: bool) -> list[Part]:
    """Match every prefix where a backbone may begin against `template`. The best match comes first."""
    parameters = list(template.backbone.named_parameters())
    prefixes = {""}
    for key, value in tensors.items():
        for name, parameter in (parameters[0], parameters[-1]):
            if key.endswith(name) and value.shape == parameter.shape:
                prefixes.add(key.removesuffix(name))
        if is_stem(value):  # finds a backbone whose keys another library named
            prefixes |= {key[: separator.end()] for separator in re.finditer(r"[./]", key)}
    parts = [match_part(tensors, prefix, template, antialias) for prefix in prefixes]
    return sorted(parts, key=lambda part: (not part.fits, -part.n_matched, len(part.path), part.path))


def match_part(tensors: StateDict, prefix: str, template: Encoder, antialias: bool) -> Part:
    file_keys = {
        _WRAPPERS.sub("", key.removeprefix(prefix).replace("/", ".")): key for key in tensors if key.startswith(prefix)
    }
    given = {key: tensors[file_key] for key, file_key in file_keys.items()}
    converted, grid = convert_keys(given, template, antialias)
    part = _compare(prefix, converted, template)
    part.grid, part.is_transformers_vit = grid, is_transformers_vit(given)
    if not part.fits and not template.is_vit:
        layers = dict(template.backbone.named_children())
        heads = {key: value for key, value in given.items() if _root(key) not in layers and is_ignorable(key)}
        headless = {key: value for key, value in given.items() if key not in heads}
        other = _compare(prefix, convert_with_timm(headless, template), template)
        if other.fits or other.n_matched > part.n_matched:
            part, other.outside = other, other.outside | heads
    outside = set(map(id, part.outside.values()))  # a renamed tensor is still the same object
    part.file_keys = {file_keys[key] for key, value in given.items() if id(value) not in outside}
    return part


def _compare(prefix: str, given: StateDict, template: Encoder) -> Part:
    part, backbone = Part(prefix), template.backbone
    expected = backbone.state_dict()
    if template.is_vit and "fc_norm.weight" in given and "norm.weight" not in given:
        part.has_fc_norm = True
        expected = {re.sub(r"^norm\.", "fc_norm.", key): value for key, value in expected.items()}
    for key, value in expected.items():
        if key in given and given[key].shape == value.shape:
            part.state_dict[key] = given[key]
        elif key in given:
            part.mismatched.append(f"{key} is {tuple(given[key].shape)}, not {tuple(value.shape)}")
        elif not key.endswith(_BATCH_COUNTER):
            part.missing.append(key)

    classifiers = classifier_prefixes(backbone.pretrained_cfg)
    # A layer that this backbone leaves out, such as `reg_token`, is None or an Identity.
    optional = {*dict(backbone.named_children()), *(name for name, value in vars(backbone).items() if value is None)}
    layers = (optional - set(map(_root, classifiers))) | set(map(_root, expected))
    buffers = dict(backbone.named_buffers())  # older versions of timm also saved non-persistent ones
    for key, value in given.items():
        if key in expected or key in buffers:
            continue
        # Registers, prompts and distillation tokens would join a ViT's sequence.
        is_token = template.is_vit and "." not in key and value.ndim == 3 and value.shape[::2] == (1, template.width)
        if (_root(key) in layers and not key.startswith(classifiers)) or (is_token and not is_ignorable(key)):
            part.unexpected.append(key)
        else:
            part.outside[key] = value
    return part


def classifier_prefixes(pretrained_cfg: dict[str, str | Sequence[str]]) -> tuple[str, ...]:
    """Return the key prefixes of a timm model's classifier."""
    names = pretrained_cfg.get("classifier") or ()
    return tuple(f"{name}." for name in ([names] if isinstance(names, str) else names))


@dataclass(frozen=True)
class Selection:
    part: Part
    note: str = ""  # why this part, and what is ignored
    choices: dict[str, list[str]] = field(default_factory=dict)  # if any, `part` is only one of the candidates


def select_part(tensors: StateDict, parts: list[Part], source: str, requested: str | None) -> Selection:
    """Choose among the parts that fit. `requested` is the user's PART, which ignores the rest of the file."""
    networks: list[list[Part]] = []  # a network is often saved under several names
    for part in parts if requested is None else _parts_named(requested, parts, source):
        copies = next((copies for copies in networks if _equal(copies[0].state_dict, part.state_dict)), None)
        if copies:
            copies.append(part)
        else:
            networks.append([part])

    for network in networks:
        layouts = {other[0].path: _layout(network, other) for other in networks if other is not network}
        if all(layouts.values()):
            break
    else:
        heading = f"The file has {len(networks)} different networks. Replace your --init with"
        return Selection(networks[0][0], choices={heading: [_init_flag(source, each[0].path) for each in networks]})

    part = network[0]
    if requested is not None:
        return Selection(part, " (as requested; the rest of the file is ignored)")
    ignored, unknown = _extra_keys(tensors, parts)
    reasons = "".join(f" (not {path}, following {project})" for path, project in layouts.items())
    return Selection(part, reasons + ignored_note(ignored), extra_key_choices(unknown, source, part.path))


def _parts_named(name: str, parts: list[Part], source: str) -> list[Part]:
    """Match a whole path, or else some of its components: `student` names `student/module.backbone`."""

    def dotted(path: str) -> str:
        return "." + path.replace("/", ".").strip(".") + "."

    exact = [part for part in parts if part.path == name] or [p for p in parts if dotted(p.path) == dotted(name)]
    matches = exact or [part for part in parts if dotted(name) in dotted(part.path)]
    if not matches:
        flags = [_init_flag(source, part.path) for part in parts]
        raise UserError(f"No part {name!r} of {source} fits the backbone. These do:{listing(flags)}")
    return matches


def _equal(one: StateDict, other: StateDict) -> bool:
    return one.keys() == other.keys() and all(torch.equal(one[key].float(), other[key].float()) for key in one)


def _layout(network: list[Part], other: list[Part]) -> str | None:
    """Return the project that would evaluate `network` rather than `other`, if there is one."""
    first, second = (" ".join(part.path for part in parts) for parts in (network, other))
    for project, evaluated, skipped in _LAYOUTS:
        in_reverse = _has_word(evaluated, second) and _has_word(skipped, first)
        if _has_word(evaluated, first) and _has_word(skipped, second) and not in_reverse:
            return project
    return None


def _extra_keys(tensors: StateDict, parts: list[Part]) -> tuple[set[str], set[str]]:
    """Sort the tensors outside all parts into ignorable and unknown ones. Both are given by their first name."""
    inside = {key for part in parts for key in part.file_keys}
    ignored, unknown = {}, {}
    for key in (key for key in tensors if key not in inside):
        # A name starts where its path leaves a backbone's, as `head` does in `teacher/head.mlp.0.weight`.
        names = [_after_common_path(key, part.prefix) for part in parts]
        is_scalar = tensors[key].numel() == 1  # such as an epoch
        harmless = [name for name in names if is_ignorable(name) or (is_scalar and not _may_change_features(name))]
        if harmless:
            ignored[key] = _root(harmless[0])
        else:
            unknown[key] = min(names, key=len)
    # DomainBed saves its classifier a second time, as `network.1`.
    heads = [tensors[key] for key in ignored if tensors[key].numel() > 1 and tensors[key].any()]
    unknown = {key: name for key, name in unknown.items() if not any(_same(tensors[key], head) for head in heads)}
    return set(ignored.values()), set(map(_root, unknown.values()))


def _same(one: Tensor, other: Tensor) -> bool:
    return one.dtype == other.dtype and torch.equal(one, other)


def is_ignorable(key: str) -> bool:
    """Return whether a key outside the backbone belongs to a head or to the training state."""
    return _has_word(_IGNORED, _root(key)) and not _may_change_features(key)


def _may_change_features(key: str) -> bool:
    is_input_layer = _has_word(_INPUT_LAYERS, _root(key)) and not key.lower().startswith(("decoder", "head"))
    return is_input_layer or _has_word(_WEIGHT_CHANGES, key)


def _has_word(pattern: str, name: str) -> bool:
    """Search the words of a snake_case, CamelCase or dotted name."""
    words = " ".join(re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()
    return re.search(rf"\b({pattern})\b", words) is not None


def _after_common_path(key: str, prefix: str) -> str:
    """Drop the leading components that `key` shares with `prefix`, and those that DDP and torch.compile add."""
    tail, other = (
        [n for n in re.split(r"[./]", path) if n not in ("", "module", "_orig_mod")] for path in (key, prefix)
    )
    while len(tail) > 1 and other and tail[0] == other[0]:
        tail, other = tail[1:], other[1:]
    return ".".join(tail)


def _root(key: str) -> str:
    return key.partition(".")[0]


def extra_key_choices(unknown: Collection[str], source: str, path: str) -> dict[str, list[str]]:
    """Offer the flag that ignores unknown tensors, in the form that `check_complete` takes."""
    heading = (
        f"Outside the backbone are tensors under {_abridge(unknown)}. If they affect the features, pass your module "
        "to udg_bench.evaluate. To ignore them, replace your --init with"
    )
    return {heading: [_init_flag(source, path)]} if unknown else {}


def ignored_note(names: Collection[str]) -> str:
    return f"; ignored: {_abridge(names)}" if names else ""


def _abridge(names: Collection[str], limit: int = 6) -> str:
    names = sorted(names)
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def _init_flag(source: str, path: str) -> str:
    return f"--init {shlex.quote(f'{source}#{path}')}"
