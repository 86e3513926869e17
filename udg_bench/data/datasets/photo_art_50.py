"""Photo-Art-50, on which udg-bench chooses its own settings. No table reports it.

Some of its photos are Caltech-256's, as some of PACS's are, so the classes that the two share are left out.
"""

import re

from udg_bench.data.dataset import Dataset
from udg_bench.data.definition import Copy, Definition
from udg_bench.data.io.folders import image_files, subfolders
from udg_bench.data.io.index import Entry
from udg_bench.data.io.survey import Survey
from udg_bench.data.names import canonical

COUNTS = {"art": 2415, "photo": 2408}
CLASSES = """american_flag baseball_bat beer_mug boom_box butterfly camel car_side covered_wagon crab desk_globe
eiffel_tower fried_egg frying_pan goldfish hamburger head_phones hot_air_balloon hourglass human_skeleton ice_cream_cone
ketch laptop lightbulb mandolin menorah mountain_bike palm_tree penguin pyramid refrigerator rotary_phone starfish
sunflower superman swan teapot teddy_bear teepee tower_pisa umbrella washing_machine watch windmill wine_bottle zebra"""
_IN_PACS = ("elephant", "giraffe", "horse", "people", "faces_easy")
_DOMAINS = {"a": "art", "p": "photo"}
_CLASS_FOLDER = re.compile(r"\d{3}\.(.+?)(-101)?")
_FILE_NAME = re.compile(r"\d{3}([ap])_")


def read(copy: Copy) -> Dataset:
    """The three images that are filed under both domains are left out of both."""
    entries, folders = [], []
    for folder in subfolders(copy.root):
        named = _CLASS_FOLDER.fullmatch(folder.name)
        if not named or canonical(named[1]) in _IN_PACS:
            continue
        folders.append(folder)
        for file in image_files(folder):
            domain = _FILE_NAME.match(file.name)
            if domain:
                entries.append(Entry(file, _DOMAINS[domain[1]], canonical(named[1])))
    dataset = copy.indexed(entries, Survey(folders, otherwise="named as neither art nor photo"))
    art = {sample.sha256 for sample in dataset.samples if sample.domain == "art"}
    in_both = {sample.sha256 for sample in dataset.samples if sample.domain == "photo" and sample.sha256 in art}
    return dataset.with_samples([sample for sample in dataset.samples if sample.sha256 not in in_both])


DATASET = Definition(
    title="Photo-Art-50",
    description="Photo-Art-50 (Wu et al., ECCV 2014) without PACS's classes: 45 classes in 2 domains, for development.",
    domains=tuple(COUNTS),
    classes=tuple(CLASSES.split()),
    counts=COUNTS,
    layouts=("<id>.<class>/<id>a_<number>.jpg for art and <id>p_<number>.jpg for photos",),
    markers=("002.american-flag", "250.zebra"),
    citation="Wu, Cai and Hall, Learning Graphs to Model Visual Objects across Different Depictive Styles, ECCV 2014",
    terms="for non-commercial research",
    origin="https://github.com/BathVisArtData/PhotoArt50",
    read=read,
)
