"""The datasets that udg-bench cannot download, and reads from the user's own copy."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import combinations
from pathlib import Path

from udg_bench.data.dataset import Dataset
from udg_bench.data.definition import Definition, ReadRequest, read_folders
from udg_bench.data.io.folders import Survey, image_files, subfolders
from udg_bench.data.io.index import VALIDATION_SHARE, Entry, build_dataset, collect
from udg_bench.data.io.manifest import read_manifest, read_metadata
from udg_bench.data.io.tables import CsvTable, TextFile
from udg_bench.data.io.tree import read_tree
from udg_bench.data.names import canonical, canonical_value
from udg_bench.errors import UserError, describe


def _words(text: str) -> tuple[str, ...]:
    return tuple(text.split())


def _read_own_images(request: ReadRequest) -> Dataset:
    root, options, progress = request.root, request.options, request.progress
    if root.is_dir():
        entries, survey = read_metadata(root, options, progress) or read_tree(root, request.classes, options, progress)
    else:
        entries, survey = read_manifest(root, options, progress)
    return build_dataset(request.name, entries, survey, classes=request.classes)


FOLDER = Definition(
    title="Your own images",
    description="Your own: <domain>/<class>/<image>, or a CSV of path, domain and label.",
    layouts=("a folder of <domain>/<class>/<image>", "a CSV of path, domain and label"),
    read=_read_own_images,
)

OFFICE_31 = Definition(
    title="Office-31",
    description="Office-31 (Saenko et al., ECCV 2010): 4,110 images of 31 classes in 3 domains.",
    domains=("amazon", "dslr", "webcam"),
    classes=_words("""
        back_pack bike bike_helmet bookcase bottle calculator desk_chair desk_lamp desktop_computer file_cabinet
        headphones keyboard laptop_computer letter_tray mobile_phone monitor mouse mug paper_notebook pen phone printer
        projector punchers ring_binder ruler scissors speaker stapler tape_dispenser trash_can
    """),
    counts={"amazon": 2817, "dslr": 498, "webcam": 795},
    layouts=("<domain>/images/<class>/<image>", "<domain>/<class>/<image>"),
    aliases={"backpack": "back_pack"},
    citation="Saenko et al., Adapting Visual Category Models to New Domains, ECCV 2010",
    terms="no license is known to us; see the authors' page",
    remark=(
        "Office-31's dslr and webcam show the same objects through two cameras. With either as the target, the "
        "sources hold other photographs of the objects that are scored."
    ),
    origin="https://people.eecs.berkeley.edu/~jhoffman/domainadapt/",
)

OFFICE_HOME = Definition(
    title="Office-Home",
    description="Office-Home (Venkateswara et al., CVPR 2017): 15,588 images of 65 classes in 4 domains.",
    domains=("art", "clipart", "product", "real_world"),
    classes=_words("""
        alarm_clock backpack batteries bed bike bottle bucket calculator calendar candles chair clipboards computer
        couch curtains desk_lamp drill eraser exit_sign fan file_cabinet flipflops flowers folder fork glasses hammer
        helmet kettle keyboard knives lamp_shade laptop marker monitor mop mouse mug notebook oven pan paper_clip pen
        pencil postit_notes printer push_pin radio refrigerator ruler scissors screwdriver shelf sink sneakers soda
        speaker spoon table telephone toothbrush toys trash_can tv webcam
    """),
    counts={"art": 2427, "clipart": 4365, "product": 4439, "real_world": 4357},
    layouts=("<domain>/<class>/<image>", "<domain>/<split>/<class>/<image>"),
    aliases={"realworld": "real_world"},
    citation="Venkateswara et al., Deep Hashing Network for Unsupervised Domain Adaptation, CVPR 2017",
    terms="for non-commercial research and education; see the authors' page",
    origin="http://hemanthdv.org/OfficeHome-Dataset/",
)

_VLCS_CLASSES = ("bird", "car", "chair", "dog", "person")  # Dassl's copy numbers its class folders in this order


def _read_vlcs(request: ReadRequest) -> Dataset:
    """Accept truncated JPEGs, as the usual loaders for VLCS do."""
    dataset = read_folders(request)
    return replace(dataset, samples=[replace(sample, allow_truncated=True) for sample in dataset.samples])


VLCS = Definition(
    title="VLCS",
    description="VLCS (Fang et al., ICCV 2013): 10,729 photos of 5 classes from 4 older datasets.",
    domains=("caltech", "labelme", "sun", "pascal"),
    classes=_VLCS_CLASSES,
    counts={"caltech": 1415, "labelme": 2656, "sun": 3282, "pascal": 3376},
    layouts=("<domain>/<class>/<image>", "<domain>/<split>/<class number>/<image>"),
    aliases={"caltech101": "caltech", "sun09": "sun", "voc2007": "pascal", "voc": "pascal"}
    | {str(number): name for number, name in enumerate(_VLCS_CLASSES)},
    citation="Fang, Xu and Rockmore, Unbiased Metric Learning, ICCV 2013; Torralba and Efros, CVPR 2011",
    terms="those of Caltech-101, LabelMe, SUN09 and PASCAL VOC 2007, from which the photos come",
    origin="DomainBed's download script, https://github.com/facebookresearch/DomainBed",
    read=_read_vlcs,
)

# The counts that DomainBed's script gives. Its paper counted 24,788, from files that are no longer served.
_TERRA_COUNTS = {"location_100": 4741, "location_38": 9736, "location_43": 3970, "location_46": 5883}
_TERRA_CLASSES = ("bird", "bobcat", "cat", "coyote", "dog", "empty", "opossum", "rabbit", "raccoon", "squirrel")
_TERRA_IMAGES, _TERRA_ANNOTATIONS = "eccv_18_all_images_sm", "eccv_18_annotation_files"


def _read_annotations(file: Path, folder: Path) -> set[Entry]:
    """Read a COCO annotation file. An image that shows two species counts for each, as in DomainBed."""
    try:
        coco = json.loads(file.read_bytes())
        labels = {category["id"]: category["name"] for category in coco["categories"]}
        images = {i["id"]: (folder / Path(i["file_name"]).name, f"location_{i['location']}") for i in coco["images"]}
        entries = {Entry(*images[mark["image_id"]], labels[mark["category_id"]]) for mark in coco["annotations"]}
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UserError(f"{file} is not an annotation file of Caltech Camera Traps: {describe(error)}") from None
    return {entry for entry in entries if entry.domain in _TERRA_COUNTS and entry.label in _TERRA_CLASSES}


def _read_terra_incognita(request: ReadRequest) -> Dataset:
    if not (request.root / _TERRA_ANNOTATIONS).is_dir():
        return read_folders(request)
    files = (request.root / _TERRA_ANNOTATIONS).glob("[!.]*.json")
    entries = sorted(
        {entry for file in files for entry in _read_annotations(file, request.root / _TERRA_IMAGES)}, key=repr
    )
    return request.build(
        entries, Survey.of_parts(request.root, [request.root / _TERRA_IMAGES], "of another camera or species")
    )


TERRA_INCOGNITA = Definition(
    title="Terra Incognita",
    description="Terra Incognita (Beery et al., ECCV 2018): 24,330 photos of 10 classes from 4 camera traps.",
    domains=tuple(_TERRA_COUNTS),
    classes=_TERRA_CLASSES,
    counts=_TERRA_COUNTS,
    layouts=("location_<number>/<class>/<image>", f"{_TERRA_IMAGES}/ beside {_TERRA_ANNOTATIONS}/"),
    aliases={"landscape": "empty"} | {domain.replace("location_", "l"): domain for domain in _TERRA_COUNTS},
    markers=(_TERRA_IMAGES, _TERRA_ANNOTATIONS),
    citation="Beery, Van Horn and Perona, Recognition in Terra Incognita, ECCV 2018",
    terms="Community Data License Agreement, permissive variant; see the dataset's page",
    origin="https://lila.science/datasets/caltech-camera-traps",
    read=_read_terra_incognita,
)

_HOSPITALS = {"hospital_0": 59436, "hospital_1": 34904, "hospital_2": 85054, "hospital_3": 129838, "hospital_4": 146722}
_TISSUES = ("normal", "tumor")
_PATCH_COLUMNS = ("patient", "node", "x_coord", "y_coord", "tumor", "center")


def _patches(path: Path) -> Iterator[tuple[str, str, int, str]]:
    """Yield the hospital, class, patient and file of each patch in WILDS's `metadata.csv`."""
    table = CsvTable.find(TextFile.read(path), _PATCH_COLUMNS, {column: (column,) for column in _PATCH_COLUMNS})
    if not table:
        raise UserError(f"{path} has no header with the columns {', '.join(_PATCH_COLUMNS)}.")
    for line, cells in table.rows():
        try:
            patient, node, x, y, tumor, center = (int(canonical_value(cells[column])) for column in _PATCH_COLUMNS)
        except ValueError:
            tumor = center = -1
        if not (0 <= tumor < len(_TISSUES) and 0 <= center < len(_HOSPITALS)):
            raise UserError(f"{path}, line {line}: expected whole numbers, with tumor 0 or 1 and center 0 to 4.")
        slide = f"patient_{patient:03}_node_{node}"
        yield f"hospital_{center}", _TISSUES[tumor], patient, f"patches/{slide}/patch_{slide}_x_{x}_y_{y}.png"


def _validation_patients(patients: Mapping[int, Counter[str]]) -> tuple[int, ...]:
    """Choose the one or two patients of a hospital whose patches come nearest to a tenth of each class.

    Neighboring patches look alike, so no slide or patient is divided between the splits.
    """
    totals = sum(patients.values(), Counter())

    def distance(chosen: tuple[int, ...]) -> tuple[int, float]:
        shares = [sum(patients[patient][label] for patient in chosen) / total for label, total in totals.items()]
        return sum(share in (0, 1) for share in shares), sum(abs(share - VALIDATION_SHARE) for share in shares)

    choices = [chosen for size in (1, 2) if size < len(patients) for chosen in combinations(sorted(patients), size)]
    return min(choices, key=distance, default=())


def _read_camelyon17(request: ReadRequest) -> Dataset:
    root = request.root
    patches = dict.fromkeys(_patches(root / "metadata.csv"))
    counts: dict[str, dict[int, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for hospital, label, patient, _ in patches:
        counts[hospital][patient][label] += 1
    val = {hospital: _validation_patients(patients) for hospital, patients in counts.items()}
    entries = (
        Entry(root / file, hospital, label, "val" if patient in val[hospital] else "train")
        for hospital, label, patient, file in patches
    )
    survey = Survey.of_parts(root, [root / "patches"], "not listed in metadata.csv")
    return request.build(collect(entries, root), survey)


CAMELYON17 = Definition(
    title="Camelyon17",
    description="Camelyon17 (WILDS): 455,954 tissue patches, with or without tumor, from 5 hospitals.",
    domains=tuple(_HOSPITALS),
    classes=_TISSUES,
    counts=_HOSPITALS,
    layouts=("patches/ beside metadata.csv",),
    markers=("metadata.csv", "patches"),
    citation="Bandi et al., IEEE Transactions on Medical Imaging 38(2), 2018; Koh et al., WILDS, ICML 2021",
    terms="public domain (CC0)",
    origin="WILDS, https://github.com/p-lambda/wilds",
    read=_read_camelyon17,
)

# Photo-Art-50 and PACS both have photos from Caltech-256, so the classes that they share are left out.
_IN_PACS = ("elephant", "giraffe", "horse", "people", "faces_easy")


def _read_photo_art(request: ReadRequest) -> Dataset:
    """Leave out the three images that are filed under both domains."""
    entries, folders = [], []
    for folder in subfolders(request.root):
        label = re.fullmatch(r"\d{3}\.(.+?)(-101)?", folder.name)
        if not label or canonical(label[1]) in _IN_PACS:
            continue
        folders.append(folder)
        for file in image_files(folder):
            if domain := re.match(r"\d{3}([ap])_", file.name):
                entries.append(Entry(file, "art" if domain[1] == "a" else "photo", canonical(label[1])))
    dataset = request.build(entries, Survey(folders, default_reason="named as neither art nor photo"))
    art = {sample.sha256 for sample in dataset.samples if sample.domain == "art"}
    in_both = {sample.sha256 for sample in dataset.samples if sample.domain == "photo" and sample.sha256 in art}
    return dataset.with_samples([sample for sample in dataset.samples if sample.sha256 not in in_both])


PHOTO_ART_50 = Definition(
    title="Photo-Art-50",
    description="Photo-Art-50 (Wu et al., ECCV 2014) without PACS's classes: 45 classes in 2 domains, for development.",
    domains=("art", "photo"),
    classes=_words("""
        american_flag baseball_bat beer_mug boom_box butterfly camel car_side covered_wagon crab desk_globe eiffel_tower
        fried_egg frying_pan goldfish hamburger head_phones hot_air_balloon hourglass human_skeleton ice_cream_cone
        ketch laptop lightbulb mandolin menorah mountain_bike palm_tree penguin pyramid refrigerator rotary_phone
        starfish sunflower superman swan teapot teddy_bear teepee tower_pisa umbrella washing_machine watch windmill
        wine_bottle zebra
    """),
    counts={"art": 2415, "photo": 2408},
    layouts=("<id>.<class>/<id>a_<number>.jpg for art and <id>p_<number>.jpg for photos",),
    markers=("002.american-flag", "250.zebra"),
    citation="Wu, Cai and Hall, Learning Graphs to Model Visual Objects across Different Depictive Styles, ECCV 2014",
    terms="for non-commercial research",
    origin="https://github.com/BathVisArtData/PhotoArt50",
    read=_read_photo_art,
)
