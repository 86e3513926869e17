from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

import pytest
from helpers import png_bytes

from udg_bench.config import lookup
from udg_bench.config.schema import Count, OpenUnitInterval, build, decode_file, parse_value, read_recipe, read_text
from udg_bench.errors import UserError

RECIPE = 'schema_version =\xa0"1"\nclass = "udg_bench.methods.mae:MAE"\ntitle = "Café"\n\n[method]\nmask_ratio = 0.5\n'


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_recipe_reads_the_same_however_it_was_saved(encoding, newline):
    Path("mine.toml").write_bytes(RECIPE.replace("\n", newline).encode(encoding))
    table = lookup.read_method(Path("mine.toml")).table
    assert (table.title, table.method) == ("Café", {"mask_ratio": 0.5})


@pytest.mark.parametrize(
    ("text", "words"),
    [("schema_version = 2", "Upgrade"), ("a = ", "not valid TOML"), ("#" * 2**20 + "\n", "limit of 1 MiB")],
    ids=range(3),
)
def test_unusable_recipes_are_named(text, words):
    Path("mine.toml").write_text(text)
    with pytest.raises(UserError, match=f"mine.toml.*{words}"):
        read_recipe(Path("mine.toml"))


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("3", 3),
        (".5", 0.5),
        ("1e-3", 0.001),
        ("False", False),
        ("val", "val"),
        ('"7"', "7"),
        ("[.9, 1]", [0.9, 1]),
        ("1,2", [1, 2]),
    ],
)
def test_command_line_values(text, value):
    assert parse_value(text) == value
    assert type(parse_value(text)) is type(value)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("name", ["art", "Café", "Größe", "猫", "собака", "é", "a+b-c"])
def test_unicode_text_is_read_exactly_even_after_a_long_ascii_start(name, encoding):
    for text in (f"{name}/1.jpg\n", "art/1.jpg\n" * 30_000 + name):
        Path("list.txt").write_bytes(text.encode(encoding))
        read, reported = decode_file(Path("list.txt"))
        assert read == text
        assert (reported == "utf-8") == encoding.startswith("utf-8")


def test_an_empty_file_is_text_and_a_binary_one_is_not():
    Path("odd.toml").write_bytes(b"")
    assert read_text(Path("odd.toml")) == ""
    Path("odd.toml").write_bytes(png_bytes(0))
    with pytest.raises(UserError, match=r"odd\.toml is not a text file"):
        read_text(Path("odd.toml"))


@dataclass(frozen=True)
class Inner:
    share: OpenUnitInterval = 0.5


@dataclass(frozen=True)
class Outer:
    steps: Count | None
    rate: float = 1.0
    flag: bool = False
    pair: tuple[float, float] = (0.1, 0.2)
    sizes: tuple[Count, ...] = ()
    kind: Literal["mean", "token"] = "mean"
    named: dict[str, Inner] = field(default_factory=dict)


def test_whole_numbers_and_lists_become_what_a_field_is():
    built = build(Outer, {"steps": 1e3, "rate": 2, "pair": [1, 2], "sizes": [3], "named": {"a": {"share": 0.1}}})
    assert repr(built) == repr(Outer(1000, 2.0, False, (1.0, 2.0), (3,), "mean", {"a": Inner(0.1)}))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"steps": 0}, "x.steps must be at least 1, not 0."),
        ({"steps": 1.5}, "x.steps must be a whole number, not 1.5."),
        ({"steps": True}, "x.steps must be a whole number, not True."),
        ({"steps": "3"}, "x.steps must be a whole number, not '3'."),
        ({"rate": float("nan")}, "x.rate must be a number, not nan."),
        ({"rate": 10**400}, "x.rate must be a number"),
        ({"flag": 1}, "x.flag must be true or false, not 1."),
        ({"pair": [1]}, "x.pair must be a list of 2 values, not [1]."),
        ({"pair": [1, 2, 3]}, "x.pair must be a list of 2 values, not [1, 2, 3]."),
        ({"sizes": 4}, "x.sizes must be a list, not 4."),
        ({"sizes": [4, 0]}, "x.sizes must be at least 1, not 0."),
        ({"kind": "tokn"}, "Unknown x.kind 'tokn'. Did you mean 'token'?"),
        ({"named": {"a": 1}}, "x.named.a must be a table, not 1."),
        ({"named": {"a": {"share": 1}}}, "x.named.a.share must be below 1, not 1."),
        ({"named": {"a": {"shar": 1}}}, "Unknown setting 'x.named.a.shar'. Did you mean 'x.named.a.share'?"),
    ],
)
def test_a_wrong_setting_is_named(table, message):
    with pytest.raises(UserError) as error:
        build(Outer, {"steps": None} | table, "x.")
    assert str(error.value).startswith(message)
