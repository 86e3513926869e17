"""Office-31. It has no official split."""

from udg_bench.data.definition import Definition

COUNTS = {"amazon": 2817, "dslr": 498, "webcam": 795}
CLASSES = """back_pack bike bike_helmet bookcase bottle calculator desk_chair desk_lamp desktop_computer file_cabinet
headphones keyboard laptop_computer letter_tray mobile_phone monitor mouse mug paper_notebook pen phone printer
projector punchers ring_binder ruler scissors speaker stapler tape_dispenser trash_can"""

DATASET = Definition(
    title="Office-31",
    description="Office-31 (Saenko et al., ECCV 2010): 4,110 images of 31 classes in 3 domains.",
    domains=tuple(COUNTS),
    classes=tuple(CLASSES.split()),
    counts=COUNTS,
    layouts=("<domain>/images/<class>/<image>", "<domain>/<class>/<image>"),
    aliases={"backpack": "back_pack"},
    citation="Saenko et al., Adapting Visual Category Models to New Domains, ECCV 2010",
    terms="no licence is known to us; see the authors' page",
    remark=(
        "Office-31's dslr and webcam show the same objects through two cameras. With either as the target, the "
        "sources hold other photographs of the objects that are scored."
    ),
    origin="https://people.eecs.berkeley.edu/~jhoffman/domainadapt/",
)
