"""Options that several commands take. Those of a run are declared in `RunSpec`."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from udg_bench.runner.spec import OPTIONS, RunSpec

F = TypeVar("F", bound=Callable[..., Any])


class Commands(click.Group):
    def resolve_command(self, ctx: click.Context, args: list[str]) -> Any:
        """click would keep the last of a repeated option, and drop the others without a word."""
        name, command, rest = super().resolve_command(ctx, args)
        if command and not ctx.resilient_parsing:
            _, _, given = command.make_parser(click.Context(command, resilient_parsing=True)).parse_args([*rest])
            for option in given:
                if isinstance(option, click.Option) and not option.multiple and given.count(option) > 1:
                    raise click.UsageError(f"{option.opts[0]} is given {given.count(option)} times. Give it once.", ctx)
        return name, command, rest


def list_option(flag: str, **facts: Any) -> Callable[[F], F]:
    """Of a comma-separated list, to which each repeat of the option adds. The command gets one text, or None."""
    return click.option(flag, multiple=True, callback=lambda _, __, texts: ",".join(texts) if texts else None, **facts)


def texts_option(flag: str, **facts: Any) -> Callable[[F], F]:
    """Likewise for names that may hold a comma themselves. The command gets each text as it was typed, or None."""
    return click.option(flag, multiple=True, callback=lambda _, __, texts: texts or None, **facts)


def together(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(command: F) -> F:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def of(*names: str) -> Callable[[F], F]:
    """The options of these fields of `RunSpec`."""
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
    """From the values of options that `of` declared."""
    return RunSpec.of(**{name: value for name, value in typed.items() if value != ()})


backbone = of("backbone")
cache = of("cache")
data = of("data")
plugins = of("plugins")
device = click.option("--device", default="auto", show_default=True, metavar=OPTIONS["device"].metavar)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")

# These choose a run's encoders.
pretraining = together(
    of("methods", "protocol", "preset", "seeds", "targets", "sources", "backbone", "init", "overrides"),
    of("data", "pretrain_data", "cache", "plugins", "device", "skip_unreadable", "allow_seen_target"),
    of("unlabeled", "literal_names", "accept_old_code"),
)
scoring = of("fractions", "shots", "labels", "evaluator")
tuning = of("tune", "select")
recording = of("results", "missing", "dry_run")
stepping = of("accumulate", "compile", "memory", "precision")
