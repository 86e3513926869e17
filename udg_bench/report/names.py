"""The names of rows and groups. No other module makes one up.

A row's `name` is its id, which lists everything that produced it. Its `title` is for readers, and omits what the
group's heading already says.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import Any

from udg_bench.config import lookup
from udg_bench.config.recipes import MethodTable
from udg_bench.config.settings import COLUMN_KEYS, RECIPE_PREFIXES
from udg_bench.progress import UPPER_BOUND, row_name, tuned, value_text
from udg_bench.report.commands import weights_file
from udg_bench.report.row_identity import CONTROLS, Result, Values, grouped
from udg_bench.report.table import BACKBONE, INIT, Group, Row, Table
from udg_bench.store.records import Record

REFERENCE = " (reference)"  # follows a reference row's name if the user has a row of that name
_LETTERS = {"tiny": "Ti", "small": "S", "base": "B", "large": "L", "huge": "H", "giant": "g"}
_SIZE = f"(?P<size>{'|'.join(_LETTERS)})"
_MODELS = {
    r"resnet-?(?P<depth>\d+)": "ResNet-{depth}",
    rf"deit[-_]{_SIZE}[-_]patch16[-_]224": "DeiT-{size}",
    rf"dinov2-{_SIZE}": "DINOv2-{size}",
    rf"vit_{_SIZE}_patch14_dinov2": "DINOv2-{size}",
    rf"vit_{_SIZE}_patch(?P<patch>\d+)_224": "ViT-{size}/{patch}",
}
_STANDARD_VITS = {(192, 12, 3): "Ti", (384, 12, 6): "S", (768, 12, 12): "B", (1024, 24, 16): "L"}  # width, depth, heads
_PUBLISHERS = ("facebook", "microsoft", "timm")  # anyone else's `dinov2-small` may be different weights


@cache
def built_in_recipes() -> dict[str, MethodTable]:
    return {name: recipe.table for name, recipe in lookup.built_in_methods().items()}


def method_titles(records: Iterable[Record]) -> dict[str, str]:
    """Return each method's title. A plugin whose title is already taken goes by its id."""
    built_in = {name: recipe.title for name, recipe in built_in_recipes().items()}
    plugins = {record.method: record.facts.title.strip() for record in records if record.method not in built_in}
    titles = dict(built_in)
    for method, title in plugins.items():
        taken = [text.casefold() for pair in (built_in | plugins).items() if pair[0] != method for text in pair]
        titles[method] = title if title and title.casefold() not in taken else method
    return titles


def method_id(printed: str) -> str:
    """Return the id of the built-in method that a paper prints under this name, or else the name itself."""
    found = (
        name for name, recipe in built_in_recipes().items() if printed.casefold() in (name, recipe.title.casefold())
    )
    return next(found, printed)


def _model_title(name: str) -> str:
    """Return the usual name of a model such as `resnet18.a1_in1k`, or an empty string."""
    for pattern, title in _MODELS.items():
        found = re.fullmatch(rf"{pattern}(\.\w+)?", name)
        if found:
            return title.format(**{key: _LETTERS.get(value, value) for key, value in found.groupdict().items()})
    return ""


def backbone_title(name: str) -> str:
    sized = re.fullmatch(r"vit(c?)_w(\d+)_d(\d+)_h(\d+)_p(\d+)", name)
    if not sized:
        title = _model_title(name)
        return f"{title} ({name})" if title else name
    width, depth, heads, patch = map(int, sized.groups()[1:])
    if not sized[1] and (width, depth, heads) in _STANDARD_VITS:
        return f"ViT-{_STANDARD_VITS[width, depth, heads]}/{patch}"
    return f"{'Conv-stem ViT' if sized[1] else 'ViT'} (width {width}, depth {depth}, heads {heads}, patch {patch})"


def weights_title(backbone: str, init: str) -> str:
    """Return a short name for imported weights, such as DINOv2-S."""
    if init == "imagenet":
        return _model_title(backbone) or backbone
    kind, _, source = init.partition(":")
    if kind != "hf-hub":
        return source.rpartition("@")[0] or source or init
    publisher, _, model = source.partition("/")
    return (_model_title(model) or source) if publisher in _PUBLISHERS else source


def conditions(result: Result) -> list[str]:
    """Return the phrases for a result's tuning and for an unfinished pretraining, where they apply."""
    found = [tuned(*result.tuning)] if result.tuning else []
    if result.record.progress < 100:
        found.append(f"after {result.record.progress}% of the pretraining")
    return found


def _with_overrides(result: Result, method: str, overrides: dict[str, Any]) -> str:
    name = result.record.name or row_name(method, overrides)
    return f"{name}, edited" if result.code.edited else name


def row_id(result: Result) -> str:
    record = result.record
    parts = [_with_overrides(result, record.method, result.variant)]
    if record.pretrain_data and record.method not in CONTROLS:
        parts.append(f"pretrained on {record.pretrain_data.name}")
    return ", ".join([*parts, *conditions(result)])


def _subject(result: Result, weights_only: bool = False) -> str:
    """Return a title such as "DiMAE" or "No pretraining (DeiT-Ti, 128 px)". With `weights_only`: "DeiT-Ti (128 px)"."""
    record = result.record
    if not result.is_imported_control:
        return result.method_title
    size = record.encoder.get("image_size")
    parts = [result.method_title, weights_title(record.backbone, record.init), *([f"{size} px"] if size else [])]
    name, *details = parts[1:] if weights_only else parts
    return f"{name} ({', '.join(details)})" if details else name


def row_title(result: Result, in_heading: Collection[str] = (), subject: str = "") -> str:
    """Return a row's title, without the overrides that are `in_heading`."""
    overrides = {key: value for key, value in _row_overrides(result).items() if key not in in_heading}
    title = _with_overrides(result, subject or _subject(result), overrides)
    return f"{title}, {UPPER_BOUND}" if result.is_upper_bound else title


def _with_version(name: str, result: Result, neighbors: Sequence[Result]) -> str:
    """Add a method's version only beside another version, so that a method otherwise goes by its own name."""
    method, version = result.record.method, result.record.facts.version
    has_others = any(other.record.method == method and other.record.facts.version != version for other in neighbors)
    return f"{name}, version {version}" if has_others and version > 1 else name


def make_distinct(results: Sequence[Result], names: Sequence[str], neighbors: Sequence[Result]) -> list[str]:
    """Return the names of some rows, extending equal names by the settings in which their results differ."""
    names = [_with_version(name, result, neighbors) for result, name in zip(results, names, strict=True)]
    users = {name for result, name in zip(results, names, strict=True) if not result.record.reference}
    distinct = [
        name + REFERENCE if result.record.reference and name in users else name
        for result, name in zip(results, names, strict=True)
    ]
    for positions in grouped(range(len(results)), lambda position: distinct[position]):
        twins = [results[position] for position in positions]
        extras = [_assignments(own) for own in _differences([result.own for result in twins])]
        if len({result.record.method for result in twins}) > 1:  # several methods under one --name
            extras = [result.record.method for result in twins]
        for position, extra in zip(positions, extras, strict=True):
            if len(twins) > 1:
                distinct[position] += f" ({extra or 'other settings'})"
    return distinct


def _differences(settings: Sequence[Values]) -> list[dict[str, str]]:
    common = frozenset.intersection(*settings)
    return [{key: value for key, value in own - common if key not in COLUMN_KEYS} for own in settings]


def _assignments(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key}={value_text(value)}" for key, value in sorted(settings.items()))


def _row_overrides(result: Result) -> dict[str, Any]:
    """Return the overrides in which the rows of a group may differ. A control ignores the recipe's."""
    uses_recipe = result.record.method not in CONTROLS
    return {
        key: value
        for key, value in result.variant.items()
        if (uses_recipe if key.startswith(RECIPE_PREFIXES) else key in result.searched_by_any)
    }


def group_overrides(results: Sequence[Result]) -> dict[str, Any]:
    """Return the overrides that apply to a whole group, except those that its setup names anyway."""
    sections = ("backbone.", "budget.", "labels.", f"{results[0].record.evaluator}.")
    return {
        key: value
        for result in results
        for key, value in result.variant.items()
        if key.startswith(sections) and key not in (*COLUMN_KEYS, "backbone.image_size", *result.searched_by_any)
    }


def _neighbors(results: Sequence[Result], every: Sequence[Result]) -> list[Result]:
    """Return a table's rows that share the setup of `results`, under any label budget and evaluator."""
    setups = {result.group_but_evaluator for result in results}
    return [result for result in every if result.group_but_evaluator in setups]


def name_rows(table: Table) -> None:
    """Name every measured row and group. A row keeps its title across label budgets."""
    every = [row.plainest for row in table.measured_rows]
    weights_only = (
        all(r.is_imported_control for r in every) and len({(r.record.backbone, r.record.init) for r in every}) > 1
    )
    if weights_only:
        table.row_heading = "Encoder"
    placed = [(panel, group) for panel in table.panels for group in panel.measured]
    for alike in grouped(placed, lambda pair: (pair[0].evaluator, pair[1].first.group)):
        same_rows = grouped((row for _, group in alike for row in group.rows), lambda row: row.plainest.row)
        results = [min((row.plainest for row in rows), key=lambda result: len(result.variant)) for rows in same_rows]
        # An override of the recipe that every pretrained row has moves to the heading.
        first, *rest = [_row_overrides(r) for r in results if r.record.method not in CONTROLS] or [{}]
        common = {
            k: v for k, v in first.items() if k.startswith(RECIPE_PREFIXES) and all((k, v) in o.items() for o in rest)
        }
        neighbors = _neighbors(results, every)
        titles = make_distinct(results, [row_title(r, common, _subject(r, weights_only)) for r in results], neighbors)
        short_ids = make_distinct(results, [row_title(r, common, r.record.method) for r in results], neighbors)
        for rows, result, title, short_id in zip(same_rows, results, titles, short_ids, strict=True):
            for row in rows:
                row.title, row.short_names = title, [title, short_id]
                if result.is_imported_control and not result.record.name:
                    row.short_names += [result.method_title, weights_title(row.backbone, row.init)]
        for _, group in alike:
            group.changes = group_overrides(results) | common
    for panel in table.panels:
        panel.groups = describe_groups(panel.groups)
        for group in panel.groups:
            group.rows.sort(key=lambda row: (row_id(row.plainest), row.plainest.record.facts.version))
            results = [row.plainest for row in group.rows]
            ids = make_distinct(results, list(map(row_id, results)), _neighbors(results, every))
            for row, name in zip(group.rows, ids, strict=True):
                row.name = name


def drop_ambiguous_names(tables: Sequence[Table]) -> None:
    """Remove each short name that is another row's id."""
    rows = [row for table in tables for row in table.rows]
    ids = {row.name for row in rows}
    for row in rows:
        row.short_names = [name for name in row.short_names if name not in ids]


def aliases(row: Row) -> list[str]:
    """Return every name by which a command accepts a row, the most exact first."""
    setups = [row.backbone, row.init, *filter(None, [weights_file(row.init)]), f"{row.backbone}@{row.init}"]
    names = [row.name, *(f"{row.name}@{setup}" for setup in setups)]
    if row.name == "no-pretrain":
        names += setups
    if row.is_reference:
        names.append(row.name.removesuffix(REFERENCE) + REFERENCE)
    return [*names, *row.short_names, *(f"{short}@{setup}" for short in row.short_names for setup in setups)]


def describe_groups(groups: Sequence[Group]) -> list[Group]:
    """Set the `setting` and `setup` of a panel's groups, and return them in order."""

    def kind(group: Group) -> tuple[str, str, list[str]]:
        record = group.first.record
        data = record.pretrain_data
        phrases = [f"pretrained on {data.name} ({data.sha256[:6]})"] if data else []
        encoder = ("", "") if group.compares_weights else (record.backbone, record.init)
        return *encoder, [*phrases, *conditions(group.first)]

    def settings(group: Group) -> Values:
        return group.first.shared_but_encoder if group.compares_weights else group.first.shared

    ordered = sorted(groups, key=lambda group: (kind(group), sorted(settings(group))))
    for alike in grouped(ordered, lambda group: str(kind(group))):
        by_size = grouped(alike, lambda group: dict(settings(group)).get("backbone.image_size"))
        has_same_weights = all(len({dict(settings(group)).get("weights") for group in own}) == 1 for own in by_size)
        for group, own in zip(alike, _differences(list(map(settings, alike))), strict=True):
            if has_same_weights:  # their digests differ only because positions are resampled to the image size
                own.pop("weights", None)
            group.setting = ", ".join(filter(None, [_assignments(own | group.changes), *kind(group)[2]]))
            group.setup = _setup(group)
    return ordered


def _setup(group: Group) -> str:
    init, sizes = group.shared(INIT), {row.image_size for row in group.rows if row.results}
    parts = [backbone_title(group.shared(BACKBONE))]
    if init:
        parts.append("from ImageNet" if init == "imagenet" else f"from {init.removeprefix('hf-hub:')}")
    setting = re.sub(r"budget\.tflop=([^,]+)", r"equal compute (\1 TFLOP)", group.setting)
    if group.compares_weights:
        parts = ["Initial weights, without pretraining"]
    elif len(sizes) == 1 and all(sizes):
        (size,) = sizes
        parts.append(f"{size} px")
        setting = re.sub(rf"backbone\.image_size={size}(, |$)", "", setting).removesuffix(", ")
    return ", ".join(filter(None, [*parts, setting]))
