"""`udg-bench list` and `udg-bench settings`."""

import ast
import json
import sys
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from udg_bench.cli import options
from udg_bench.config import lookup
from udg_bench.config.recipes import Facts
from udg_bench.config.schema import field_names
from udg_bench.data.datasets import DATASETS
from udg_bench.evaluation import evaluators
from udg_bench.evaluation.evaluators import EVALUATORS
from udg_bench.progress import value_text

_FLAGS = {"needs_vit": "needs a ViT", "uses_domains": "uses domain ids", "reconstructed": "reconstructed"}


def _plugins(files: tuple[str, ...]) -> lookup.Plugins:
    with redirect_stdout(sys.stderr):
        return lookup.Plugins(files)


def _warn(plugins: lookup.Plugins) -> None:
    for problem in plugins.problems:
        click.echo(f"Warning: {problem}", err=True)


def _methods(plugins: lookup.Plugins) -> list[dict[str, Any]]:
    with redirect_stdout(sys.stderr):
        recipes = plugins.usable_methods()
    return [
        {"name": name, **{key: getattr(recipe.table, key) for key in field_names(Facts)}, "origin": recipe.origin}
        for name, recipe in recipes.items()
    ]


def _evaluators(plugins: lookup.Plugins) -> list[dict[str, Any]]:
    """Describe the evaluators. Built-in ones are parsed rather than imported, since they import torch."""
    known, items = plugins.extend(EVALUATORS), []
    for name in known:
        file = Path(evaluators.__path__[0], f"{name.replace('-', '_')}.py")
        text = ast.get_docstring(ast.parse(file.read_bytes())) if name in EVALUATORS else known[name].__doc__
        origin = "built-in" if name in EVALUATORS else "plugin"
        items.append({"name": name, "description": (text or "").partition("\n")[0], "origin": origin})
    return items


def _print(headings: list[str], rows: list[list[str]]) -> None:
    from rich.table import Column, Table

    from udg_bench.report.console import print_table

    table = Table(Column(headings[0], no_wrap=True), *headings[1:], box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    print_table(table, wrap=True)


@click.command("list")
@click.argument("what", type=click.Choice(["methods", "evaluators", "protocols", "presets", "datasets"]))
@options.plugins
@options.as_json
def list_(what: str, plugins: tuple[str, ...], as_json: bool) -> None:
    """Show the names that `run` takes."""
    if what in ("methods", "evaluators"):
        found = _plugins(plugins)
        items = _methods(found) if what == "methods" else _evaluators(found)
        _warn(found)
    elif what == "datasets":
        items = [{"name": name, **definition.facts()} for name, definition in DATASETS.items()]
    else:
        items = [asdict(item) for item in (lookup.protocols() if what == "protocols" else lookup.presets()).values()]
    if as_json:
        click.echo(json.dumps(items, indent=1))
    elif what == "methods":
        rows = []
        for item in items:
            notes = [text for key, text in _FLAGS.items() if item[key]]
            if item["origin"] != "built-in":
                notes.append(item["origin"])
            rows.append([item["name"], item["title"], item["citation"], ", ".join(notes)])
        _print(["name", "title", "source", "notes"], rows)
    else:
        _print(["name", "description"], [[item["name"], item["description"]] for item in items])


@click.command()
@click.argument("method")
@click.option("--preset", default="small", show_default=True, metavar="NAME")
@options.backbone
@options.plugins
@options.as_json
def settings(method: str, preset: str, backbone: str | None, plugins: tuple[str, ...], as_json: bool) -> None:
    """Show the keys that --set takes for METHOD, with their values at a preset."""
    from udg_bench.nn.architectures import family
    from udg_bench.runner.identity import code_of
    from udg_bench.runner.rows import Resolver, method_class, resolve_backbone

    presets, overrides = lookup.preset_chain(preset), {"backbone.name": backbone} if backbone else {}
    found = _plugins(plugins)
    resolver = Resolver(presets, {name: code_of(cls) for name, cls in found.extend(EVALUATORS).items()})
    with redirect_stdout(sys.stderr):
        recipe, *_ = found.choose(found.methods, [method]).values()
        _warn(found)
        kind = family(resolve_backbone(presets, overrides).name)
        values = resolver.row(recipe, code_of(method_class(recipe)), kind, overrides, {}).all_settings()
    if as_json:
        click.echo(json.dumps(values, indent=1))
    else:
        _print(
            ["key", "value"],
            [[key, "(not set)" if value is None else value_text(value)] for key, value in values.items()],
        )
