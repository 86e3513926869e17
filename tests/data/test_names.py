"""Literal CSV values, mistyped names, classes that no source has, and labels that contradict their folders."""

import random
import re
import shutil
from functools import cache
from pathlib import Path

import pytest
from helpers import png_bytes, refused, write

from udg_bench.data.catalog import Catalog
from udg_bench.data.datasets import DATASETS
from udg_bench.errors import UserError
from udg_bench.progress import Progress
from udg_bench.store.cache import Cache

DOMAINS, CLASSES = ("cartoon", "photo", "sketch"), ("horse", "house", "person")
KEYS = [(domain, label, i) for domain in DOMAINS for label in CLASSES for i in range(4)]


def listed(row=lambda d, c, i: (d, c), place="all/{d}{c}{i}.png", keys=KEYS, **options):
    """Load a CSV in which `row` gives each image's domain and label."""
    paths = {key: place.format(d=key[0], c=key[1], i=key[2]) for key in keys}
    write({path: png_bytes(number) for number, path in enumerate(paths.values())}, "data")
    lines = [f"{path}\t" + "\t".join(map(str, row(*key))) for key, path in paths.items()]
    Path("data/list.csv").write_text("\n".join(["path\tdomain\tlabel", *lines]), encoding="utf-8")
    return Catalog("data/list.csv", Cache(), Progress(), **options).load("folder")


@pytest.mark.parametrize(
    "typed", ["sketch.", "sketch,", "skecth", "sketches", "sktch", "scetch", "sketch\u200b", "skétch", "Sketch"]
)
def test_a_mistyped_domain_is_refused(typed):
    def row(d, c, i):
        return typed if d == "sketch" and i == 0 else d, c

    with pytest.raises(UserError, match=r"The domains .*line 26.* look like one name.*--literal-names"):
        listed(row)
    assert len(listed(row, literal_names=True).domains) == 4


@pytest.mark.parametrize(
    ("typed", "where"), [("person.", DOMAINS), ("persons", ["photo"]), ("preson", ["photo"]), ("Person", ["photo"])]
)
def test_a_mistyped_label_is_refused(typed, where):
    with pytest.raises(UserError, match=r"The labels .* look like one name"):
        listed(lambda d, c, i: (d, typed if c == "person" and d in where and i < 2 else c))


@pytest.mark.parametrize(
    "names",
    [
        ("site_1", "site_2", "site_12"),
        ("site1", "site11", "site_1_1"),
        ("camera_a", "camera_b", "camera_c"),
        ("her2+", "her2", "c++"),
        ("1.5t", "15t", "3t"),
        ("night", "light", "day"),
        ("cat", "car", "cap"),
        ("male", "female", "normal"),
        ("rot_-15", "rot_15", "rot_0"),
        ("-30", "30", "+30"),
        ("A", "A-", "A+"),
        ("StageI", "StageII", "StageIII"),
        ("hospitalA", "hospitalB", "hospitalC"),
        ("patient_ab", "patient_ac", "patient_abc"),
    ],
)
def test_names_that_are_alike_by_design_run(names):
    expected = tuple(sorted(name.lower() for name in names))
    assert listed(lambda d, c, i: (names[DOMAINS.index(d)], c)).domains == expected
    assert listed(lambda d, c, i: (d, names[CLASSES.index(c)])).classes == expected


@pytest.mark.parametrize("names", [("mnist", "mnistm"), ("rot_-15", "rot_15"), ("a", "a-"), ("sketch", "sketches")])
def test_a_folders_name_is_never_a_typo(names):
    keys = [(domain, label, 0) for domain in names for label in names]
    from_csv = listed(place="{d}/{c}/{i}.png", keys=keys)
    from_tree = Catalog("data", Cache(), Progress()).load("folder")
    assert from_tree.domains == from_tree.classes == names
    assert from_csv.sha256 == from_tree.sha256


@pytest.mark.parametrize("value", ["-1", "-1.0", "null", "Na", "N/A", "?", "None"])
def test_a_label_that_could_mean_no_label_needs_a_flag(value):
    def row(d, c, i):
        return d, value if c == "house" else c

    with pytest.raises(UserError, match=rf"line 6: '{re.escape(value)}' could mean.*--unlabeled=.*--literal-names"):
        listed(row)
    literal, blank = listed(row, literal_names=True), listed(lambda d, c, i: (d, "" if c == "house" else c))
    assert set(literal.classes) == {"horse", "person", value.lower().removesuffix(".0")}
    assert blank.classes == ("horse", "person")
    assert listed(row, unlabeled=[value.removesuffix(".0")]).sha256 == blank.sha256


def test_unlabeled_names_exact_values_and_must_match_a_row(cli):
    def row(d, c, i):
        return d, {"horse": "Na", "house": ("NA", "unsure")[i % 2]}.get(c, c)

    assert listed(row, unlabeled=["NA", "unsure"], literal_names=True).classes == ("na", "person")
    refused(cli("data", "check", "data/list.csv", "--unlabeled=NA"), "'Na' could mean")
    refused(cli("data", "check", "data/list.csv", "--unlabeled=unsur"), "matches no row", "Did you mean 'unsure'")
    checked = cli("data", "check", "data/list.csv", "--unlabeled=NA", "--unlabeled=unsure", "--literal-names")
    assert "12 unlabeled images" in checked.stdout


@pytest.mark.parametrize("name", [name for name, definition in DATASETS.items() if definition.classes])
def test_the_names_of_the_public_data_sets_run_as_a_users_own(name):
    definition = DATASETS[name]
    keys = [(domain, label, 0) for domain in definition.domains for label in definition.classes]
    assert len(listed(keys=keys).classes) == len(definition.classes)


@pytest.mark.parametrize("names", [("A", "a", "b"), ("01", "1", "2"), ("rot-15", "rot_15", "x")])
def test_two_labels_of_one_domain_are_never_merged(names):
    def row(d, c, i):
        return d, names[CLASSES.index(c)]

    with pytest.raises(UserError, match=rf"'{names[0]}' .* and '{names[1]}' .* look like one name"):
        listed(row)
    literal = listed(row, literal_names=True)
    assert literal.classes == names
    assert literal.of_classes(names[:1]).classes == names[:1]


def test_domains_may_spell_one_class_differently():
    assert listed(lambda d, c, i: (d, c.title() if d == "photo" else c)).classes == CLASSES


IN_FOLDERS = "{d}/{c}/{i}.png"


@pytest.mark.parametrize("share", [0.05, 0.3, 0.6, 1])
@pytest.mark.parametrize("as_number", [False, True])
def test_labels_that_contradict_their_folders_are_refused_however_many_do(share, as_number):
    draw = random.Random(0)
    wrong = draw.sample(KEYS, round(share * len(KEYS)))

    @cache
    def row(*key):
        number = (CLASSES.index(key[1]) + draw.randrange(1, 3) * (key in wrong)) % 3
        return key[0], number if as_number else CLASSES[number]

    with pytest.raises(UserError, match=r"contradict.*--literal-names"):
        listed(row, IN_FOLDERS)
    relabeled = listed(row, IN_FOLDERS, literal_names=True).samples
    assert all(s.label == str(row(s.domain, s.path.parent.name, int(s.path.stem))[1]) for s in relabeled)


def test_numbers_that_each_domain_counts_by_itself_are_refused():
    keys = [key for key in KEYS if key[:2] != ("sketch", "horse")]
    with pytest.raises(UserError, match="label 0 in house/"):
        listed(lambda d, c, i: (d, CLASSES.index(c) - (d == "sketch")), IN_FOLDERS, keys)


def test_a_domain_that_contradicts_its_folder_is_refused():
    with pytest.raises(UserError, match="domain photo in sketch/"):
        listed(lambda d, c, i: ("photo" if (d, i) == ("sketch", 0) else d, c), IN_FOLDERS)


@pytest.mark.parametrize(
    ("row", "place"),
    [
        (lambda d, c, i: (d, CLASSES.index(c) + 1), IN_FOLDERS),
        (lambda d, c, i: (d, "alive" if c != "house" else "built"), IN_FOLDERS),
        (lambda d, c, i: (d, CLASSES.index(c)), "{d}/batch{i}/{c}.png"),
        (lambda d, c, i: (d, CLASSES.index(c)), "{d}/{c}{i}.png"),
        (lambda d, c, i: (d, (i + len(d)) % 2), "{d}/patient{i}/{c}.png"),
    ],
)
def test_folders_that_agree_or_are_no_classes_run(row, place):
    assert len(listed(row, place).samples) == len(KEYS)


def test_a_target_class_that_no_source_has_is_refused_and_the_advice_works(run_tiny, tiny):
    shutil.copytree(tiny, "data")
    Path("data/photo/class2").rename("data/photo/zebra")
    with pytest.raises(UserError, match=r"photo has images of zebra, which no label .* `classes` in a protocol file"):
        run_tiny(data="data")
    Path("two.toml").write_text('classes = ["class0", "class1"]')
    assert run_tiny(data="data", protocol="two.toml")[0]["total"] == 24


@pytest.mark.parametrize("name", ["images.tgz", "images.tar.xz", "images.7z", "images.ZIP"])
def test_an_archive_is_to_be_unpacked(name):
    with pytest.raises(UserError, match=r"is an archive\. Unpack it"):
        Catalog(write({name: b"\x1f\x8b"}, ".") / name, Cache(), Progress()).load("folder")
