"""Click options that several commands share. A run's options are generated from `RunSpec`."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from udg_bench.runner.spec import OPTIONS, RunSpec

F = TypeVar("F", bound=Callable[..., Any])


class Commands(click.Group):
    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        """Reject a repeated single-value option, of which click would silently keep the last."""
        name, command, rest = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            _, _, given = command.make_parser(click.Context(command, resilient_parsing=True)).parse_args([*rest])
            for option in given:
                if isinstance(option, click.Option) and not option.multiple and given.count(option) > 1:
                    raise click.UsageError(f"{option.opts[0]} is given {given.count(option)} times. Give it once.", ctx)
        return name, command, rest


def list_option(flag: str, **attributes: Any) -> Callable[[F], F]:
    """Declare a repeatable, comma-separated option. The command gets one joined string, or None."""
    return click.option(
        flag, multiple=True, callback=lambda _, __, texts: ",".join(texts) if texts else None, **attributes
    )


def texts_option(flag: str, **attributes: Any) -> Callable[[F], F]:
    """Declare a repeatable option whose values may contain commas. The command gets them as typed, or None."""
    return click.option(flag, multiple=True, callback=lambda _, __, texts: texts or None, **attributes)


def together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def of(*names: str) -> Callable[[F], F]:
    """Declare the options for these fields of `RunSpec`."""
    return together(*map(_click_option, names))


def _click_option(name: str) -> Callable[[Any], Any]:
    option = OPTIONS[name]
    flag = option.flag or "--" + name.replace("_", "-")
    if option.metavar is None:
        return click.option(flag, name, is_flag=True, help=option.help)
    return click.option(
        flag,
        name,
        type=option.type,
        metavar=option.metavar,
        help=option.help,
        multiple=option.repeats,
        required=name == "protocol",
    )


def spec(**typed: Any) -> RunSpec:
    """Build a `RunSpec` from the values that click parsed."""
    return RunSpec.of(**{name: value for name, value in typed.items() if value != ()})


backbone = of("backbone")
cache = of("cache")
data = of("data")
plugins = of("plugins")
record_lookup = click.option("--results", metavar="DIR", help="Where to look up a record's id. [default: ./results]")
device = click.option("--device", default="auto", show_default=True, metavar=OPTIONS["device"].metavar)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")

pretraining = together(
    of("methods", "protocol", "preset", "seeds", "targets", "sources", "backbone", "init", "overrides"),
    of("data", "pretrain_data", "cache", "plugins", "device", "skip_unreadable", "allow_seen_target"),
    of("unlabeled", "literal_names", "accept_old_code"),
)
scoring = of("fractions", "shots", "labels", "evaluator")
tuning = of("tune", "select")
recording = of("results", "missing", "dry_run")
stepping = of("accumulate", "compile", "memory", "precision")
