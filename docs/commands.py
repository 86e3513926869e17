"""Write the reference of commands in commands.md from click: python docs/commands.py"""

from collections.abc import Iterator
from pathlib import Path

import click

from udg_bench.cli import main

PAGE = Path(__file__).with_name("commands.md")
MARK = "<!-- docs/commands.py writes all that follows. -->\n"


def commands(group: click.Group, prefix: str = "") -> Iterator[tuple[str, click.Command]]:
    for name, command in group.commands.items():
        if not isinstance(command, click.Group) or command.invoke_without_command:
            yield prefix + name, command
        if isinstance(command, click.Group):
            yield from commands(command, f"{prefix}{name} ")


def section(name: str, command: click.Command, described: set[tuple[str, str]]) -> str:
    """An option that an earlier command has `described` in the same words is only named."""
    context = click.Context(command)
    arguments = [one.make_metavar(context) for one in command.params if isinstance(one, click.Argument)]
    paragraphs = [f"## {name}", " ".join((command.help or "").split())]
    if arguments:
        paragraphs.insert(1, f"`udg-bench {name} {' '.join(arguments)}`")
    rows, repeated = [], []
    for option in command.params:
        record = option.get_help_record(context) if isinstance(option, click.Option) else None
        if record in described:
            repeated.append(f"`{option.opts[0]}`")
        elif record:
            described.add(record)
            usage, meaning = (" ".join(text.split()).replace("|", r"\|") for text in record)
            rows.append(f"| `{usage}` | {meaning} |")
    if rows:
        paragraphs.append("\n".join(["| Option | Meaning |", "|---|---|", *rows]))
    if repeated:
        paragraphs.append(f"As above, it takes {', '.join(repeated)}.")
    return "\n\n".join(paragraphs)


def page() -> str:
    described: set[tuple[str, str]] = set()
    opening = PAGE.read_text(encoding="utf-8").partition(MARK)[0]
    return opening + MARK + "".join(f"\n{section(name, command, described)}\n" for name, command in commands(main))


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
