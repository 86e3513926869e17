"""Label lists, as people save them."""

from pathlib import Path

import pytest

from udg_bench.data.dataset import Dataset, Sample
from udg_bench.data.io.label_lists import match_paths, read_label_list
from udg_bench.errors import UserError

DOMAINS, CLASSES = ("Real World", "café"), ("Alarm Clock", "dog", "train")
KEYS = [(d, c, f"pic {i}.jpg") for d in DOMAINS for c in CLASSES for i in range(3)]
CHOSEN = KEYS[::2]


def made(place=lambda *key: "/".join(key), keys=KEYS):
    def name(text):
        return text.lower().replace(" ", "_")

    samples = [Sample(repr(k), name(k[1]), name(k[0]), "train", Path("here/set", place(*k))) for k in keys]
    return Dataset("set", map(name, DOMAINS), samples)


def read(content, dataset=None):
    Path("list.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    return [sample.sha256 for sample in read_label_list(Path("list.txt"), dataset or made())]


def lines(form, newline="\n"):
    return "".join(form.format(*key, n=CLASSES.index(key[1]), m=CLASSES.index(key[1]) + 1) + newline for key in CHOSEN)


LISTS = {
    "paths alone": lines("{0}/{1}/{2}"),
    "from zero": lines("{0}/{1}/{2} {n}"),
    "from one, tabs, CRLF": lines("{0}/{1}/{2}\t{m}", "\r\n"),
    "with the domain's number": lines("{0}/{1}/{2} {n} 3"),
    "class names": lines("{0}/{1}/{2} {1}"),
    "another root": lines("/home/a b/data/PACS/{0}/{1}/{2} {n}"),
    "Windows, UTF-16": lines("C:\\data\\{0}\\{1}\\{2} {n}", "\r\n").encode("utf-16"),
    "byte-order mark, comments": ("# 1 per cent\n\n" + lines("./{0}/{1}/{2} {n}")).encode("utf-8-sig"),
    "other spelling": lines("{0}/{1}/{2}").replace("Real World", "real_world").upper(),
    "another layout": lines("../{0}/images/{1}/{2} {n}"),
    "no header": lines('"{0}/{1}/{2}",{0},{1}'),
    "spreadsheet": lines("{0}/{1}/{2};{n},0;"),
    "header": "Label;File Name\n" + lines("{n}.0;{0}/{1}/{2}"),
    "domain column": "path,domain\n" + lines("{1}/{2},{0}"),
    "twice": lines("{0}/{1}/{2} {n}") * 2,
}


@pytest.mark.parametrize("kind", LISTS)
def test_a_label_list_reads_alike_however_it_was_saved(kind):
    assert read(LISTS[kind]) == [repr(key) for key in CHOSEN]


@pytest.mark.parametrize("layout", ["{0}/images/{1}/{2}", "{0}/train/{1}/{2}", "val/{0}/{1}/{2}"])
def test_a_list_fits_a_copy_in_another_layout(layout):
    assert read(LISTS["another root"], made(layout.format)) == [repr(key) for key in CHOSEN]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("sketch/dog/pic 0.jpg 1", "name no image of set:\n  line 10"),
        ("dog/pic 0.jpg 1", "fit several images"),
        ("café/dog/pic 0.jpg 2", r"contradict the dataset:\n  line 10.*says dog"),
        ("café/dog/pic 0.jpg train", r"contradict the dataset:\n  line 10"),
    ],
)
def test_a_line_that_cannot_be_trusted_is_named(line, words):
    with pytest.raises(UserError, match=words):
        read(LISTS["from zero"] + line)


def test_an_absent_image_is_never_taken_for_its_namesake():
    dataset = made(keys=[*KEYS[1:], ("café", "dog", "PIC 0.jpg")])
    paths = ["/x/" + "/".join(KEYS[0]), "café/dog/PIC 0.jpg", "café/dog/Pic 0.jpg", "pic 1.jpg", ""]
    assert [len(found) for found in match_paths(paths, dataset)] == [0, 1, 2, 6, 0]


@pytest.mark.parametrize(
    "text", ['["a/b.jpg", "a/c.jpg"]', '{\n "train": ["a/b.jpg"]\n}', '{"path": "a"}\n{"path": "b"}']
)
def test_json_is_called_json(text):
    with pytest.raises(UserError, match=r"list\.txt is JSON\. Expected an image's path on each line"):
        read(text)


def test_paths_that_a_guessed_encoding_loses_are_blamed_on_it():
    with pytest.raises(UserError, match=r"list\.txt is not UTF-8\..*Save it as UTF-8"):
        read((LISTS["from zero"] + "thé/dog/pic 0.jpg 1").encode("cp1252"))
