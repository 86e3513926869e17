"""`udg-bench leaderboard` and `udg-bench compare`."""

import gc
import json
import sys
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from udg_bench.cli import options
from udg_bench.config import parse
from udg_bench.errors import UserError, listing
from udg_bench.progress import plural
from udg_bench.report import formats
from udg_bench.store.files import check_replaceable, write_whole

if TYPE_CHECKING:
    from udg_bench.report.selection import Choice
    from udg_bench.report.table import Table

_DEFAULT = "results"
_choices = options.together(
    click.option("--results", metavar="DIR", multiple=True, help="May be repeated. [default: ./results]"),
    options.list_option("--protocol", metavar="NAME[,NAME...]", help="Only these protocols."),
    options.list_option("--preset", metavar="NAME[,NAME...]", help="Only these presets."),
    options.list_option("--fractions", metavar="1,5", help="Labels, in per cent."),
    options.list_option("--shots", metavar="1,3", help="Labels for each class and source domain."),
    options.list_option("--evaluator", metavar="NAME[,NAME...]", help="Only these evaluators."),
    click.option("--skip-unreadable", is_flag=True, help="Leave out files that are not records, and say so."),
)


class _Records:
    """Those of some results folders. `portable` tables name no folder, so they are the same wherever they are made."""

    def __init__(self, results: Sequence[str], skip_unreadable: bool, portable: bool = False) -> None:
        from udg_bench.report.reference import reference_ids
        from udg_bench.report.tabulate import Tabulator
        from udg_bench.store.results import Results

        self._folders = [Path(folder).expanduser() for folder in results or [_DEFAULT]]
        absent = [folder for folder in self._folders if results and not folder.is_dir()]
        if absent:
            raise UserError(f"--results takes a folder, and {absent[0]} is none.")
        if gc.isenabled():  # records are many small objects without cycles, which it would scan again and again
            gc.disable()
            click.get_current_context().call_on_close(gc.enable)
        problems: dict[Path, str] = {}
        self._records = [record for folder in self._folders for record in Results(folder).read(problems)]
        if problems and not skip_unreadable:
            count, lines = plural(len(problems), "file"), listing(list(problems.values()))
            raise UserError(
                f"A table would leave out {count}. Restore or remove them, or give --skip-unreadable:{lines}"
            )
        for problem in problems.values():
            click.echo(f"Warning: {problem}", err=True)
        self._notes = [f"Left out, as not readable: {', '.join(path.name for path in problems)}."] if problems else []
        self._named = "" if portable or not results else results[0]
        self._tabulator = Tabulator(self._records, self._named, reference_ids(self._folders))

    def tables(self, choice: "Choice", rename: Sequence[str] = ()) -> "list[Table]":
        from udg_bench.report import selection
        from udg_bench.report.means import over_data_sets
        from udg_bench.report.published import add_published, all_published

        tables = selection.choose_tables(self._tabulator.tables(), choice)
        if choice.average:
            tables = over_data_sets(tables, selection.protocol_names(choice), self._named)
        if choice.published:
            add_published(tables, all_published(self._folders), selection.protocol_names(choice))
        choice = replace(choice, rename=choice.rename | selection.renames(rename, tables))
        if tables:
            tables = selection.lay_out(tables, choice, self._named)
        if not tables:
            which = "that match these options " if self._records else ""
            raise UserError(
                f"There are no records {which}in {', '.join(map(str, self._folders))}. "
                "`udg-bench run` writes them; smoke and demo runs only when given --results."
            )
        for table in tables:
            table.warnings = self._notes
            table.notes += self._notes
        return tables


table_options = options.together(
    _choices,
    options.texts_option("--rows", metavar="A,B", help="Only these rows, in this order."),
    click.option("--rename", metavar="OLD=NEW", multiple=True, help="Rename a row or a column. May be repeated."),
)


def load_tables(
    results: Sequence[str], skip_unreadable: bool, rename: Sequence[str] = (), **chosen: Any
) -> "list[Table]":
    """Return the finished tables for the values of `table_options`."""
    from udg_bench.report.selection import Choice

    return _Records(results, skip_unreadable).tables(Choice(**_given(**chosen)), rename)


def _given(fractions: str | None, shots: str | None, **others: Any) -> dict[str, Any]:
    """The fields of a `Choice` that the command line sets."""
    for key in ("protocol", "average", "preset", "evaluator", "rows", "columns"):
        parse.domains(others.get(key), key)  # an empty list is an error
    fields = {**others, "fractions": parse.percents(fractions), "shots": parse.shots(shots)}
    return {key: value for key, value in fields.items() if value not in (None, ())}


@click.command()
@_choices
@options.texts_option("--average", metavar="A,B", help="One table of these protocols, with their mean and mean rank.")
@options.texts_option("--rows", metavar="A,B", help="Only these rows, in this order.")
@options.texts_option("--columns", metavar="A,B", help="Only these columns, in this order.")
@click.option("--rename", metavar="OLD=NEW", multiple=True, help="Of a row or a column. May be repeated.")
@click.option("--caption", metavar="TEXT", help="Instead of the table's title.")
@click.option("--label", metavar="TEXT", help="To refer to the table by, such as tab:main.")
@click.option("--layout", metavar="FILE", help="A TOML file that holds these choices for each table of a paper.")
@click.option("--format", "form", type=click.Choice(["table", *formats.FORMATS]), help="[default: table]")
@click.option("--published/--no-published", default=None, help="Papers' numbers too. [default: in files and HTML]")
@click.option("--out", metavar="DIR", help="Write leaderboard.* there, in every format or in --format.")
@click.option("--check", is_flag=True, help="Write nothing, and fail if the files in --out or --results are stale.")
def leaderboard(
    results: Sequence[str],
    skip_unreadable: bool,
    rename: Sequence[str],
    layout: str | None,
    form: str | None,
    out: str | None,
    check: bool,
    **chosen: Any,
) -> None:
    """Make the comparison tables from the records."""
    from udg_bench.report.selection import Choice, read_layout

    to_files = out is not None or check
    if to_files and form == "table":
        raise UserError(f"--format table is for the terminal. Files come as {', '.join(formats.FORMATS)}.")
    with_papers = (to_files or form == "html") and not chosen["average"]  # the page keeps them behind a switch
    choices = read_layout(Path(layout).expanduser()) if layout is not None else [Choice(published=with_papers)]
    choices = [replace(choice, **_given(**chosen)) for choice in choices]
    records, by_file = _Records(results, skip_unreadable, portable=to_files), dict[str, list["Table"]]()
    for choice in choices:
        by_file.setdefault(choice.file, []).extend(records.tables(choice, rename))
    if to_files:
        folder = Path(out or [*results, _DEFAULT][0]).expanduser()
        forms = [form] if form else list(formats.FORMATS)
        files = {folder / f"{stem}{formats.FORMATS[f][1]}": (own, f) for stem, own in by_file.items() for f in forms}
        if check:  # of several formats, a folder need keep only the first
            files = {path: made for path, made in files.items() if made[1] == forms[0] or path.exists()}
        (_check if check else _write)({path: formats.render(*made) for path, made in files.items()}, folder)
        return
    tables = [table for own in by_file.values() for table in own]
    if form in formats.FORMATS:
        sys.stdout.buffer.write(formats.render(tables, str(form)).encode())  # UTF-8, whatever the terminal's locale
    else:
        from udg_bench.report.formats import terminal
        from udg_bench.runner.terminal import print_report

        print_report(terminal.leaderboard(tables))


def _write(files: dict[Path, str], folder: Path) -> None:
    for path in files:
        check_replaceable(path, formats.SIGNATURES[path.suffix])
    try:
        for path, text in files.items():
            write_whole(path, text.encode())
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another folder with --out.") from None
    click.echo(f"Wrote {', '.join(path.name for path in files)} in {folder}.")


def _check(files: dict[Path, str], folder: Path) -> None:
    def is_current(path: Path) -> bool:
        try:
            return path.read_bytes().replace(b"\r\n", b"\n") == files[path].encode()  # git may change line ends
        except OSError:
            return False

    stale = [str(path) for path in files if not is_current(path)]
    if stale:
        raise UserError(f"Stale or missing. To write them, give --out {folder} instead of --check:{listing(stale)}")
    click.echo(f"{plural(len(files), 'file')} in {folder} up to date.")


@click.command()
@click.argument("a")
@click.argument("b")
@_choices
@options.as_json
def compare(a: str, b: str, results: Sequence[str], skip_unreadable: bool, as_json: bool, **chosen: Any) -> None:
    """Show A minus B, paired by seed and image, with 95% intervals.

    A and B are rows' ids or titles. Where rows share a name, add @BACKBONE or @INIT.
    """
    from udg_bench.report.compare import compare as compare_rows
    from udg_bench.report.selection import Choice

    found = compare_rows(_Records(results, skip_unreadable).tables(Choice(**_given(**chosen))), a, b)
    if as_json:
        click.echo(json.dumps([asdict(comparison) for comparison in found], indent=1))
        return
    from udg_bench.report.formats import terminal
    from udg_bench.runner.terminal import print_report

    print_report(terminal.comparisons(found))
