"""The tables of the README and of the pages in results/. Each yields its headings, and then its rows."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from queries import (
    ABSENT,
    FRACTIONS,
    HERE,
    RECORDS,
    figure,
    gain,
    label,
    measured,
    published,
    read_records,
    seeds,
    select,
    with_interval,
)

from udg_bench.report.table import Group, TableCell

PERCENTS = [f"{100 * fraction:g}%" for fraction in FRACTIONS]
PROBE = {"protocol": "pacs-cross", "evaluator": "linear"}
SMALL, LAPTOP, MAE_BASE = {"preset": "small", "image_size": 160}, {"preset": "laptop"}, {"preset": "mae-base"}
TABLE_4 = ("dimae", "mae", "simclr-v2", "moco-v2", "byol", "adco", "diul", "moco-v3", "domclp", "no-pretrain")
FROZEN = {
    "DeiT-S": "deit_small_patch16_224.fb_in1k",
    "DeiT-Ti": "deit_tiny_patch16_224.fb_in1k",
    "ResNet-18": "resnet18.a1_in1k",
    "ResNet-50": "resnet50.a1_in1k",
    "DINOv2-S": "vit_w384_d12_h6_p14",
}
Lines = Iterator[Sequence[str]]


def probed(name: str, **where: Any) -> list[str]:
    """Return the linear probe's scores and their number of seeds."""
    row = {**PROBE, "name": name, **where}
    return [*(figure(**row, label_fraction=fraction) for fraction in FRACTIONS), seeds(row)]


def best_first(where: dict[str, Any]) -> list[str]:
    """Return the measured ones of Table 4's methods, by their linear probe's mean over the label fractions."""

    def mean(name: str) -> float:
        return fmean(row["cells"]["Avg."]["mean"] for row in select(**PROBE, **where, name=name))

    return sorted((name for name in TABLE_4 if select(**PROBE, **where, name=name)), key=mean, reverse=True)


def headline() -> Lines:
    yield "Initial weights", "Pretraining", *PERCENTS, "Seeds"
    for weights, where in {"MAE ViT-B": MAE_BASE, "Supervised DeiT-Ti": SMALL, "Random": LAPTOP}.items():
        others = [name for name in best_first(where) if name not in ("dimae", "mae", "no-pretrain")]
        for name in ("dimae", "mae", *others[:1]):
            yield weights, label(name), *probed(name, **where)
        yield weights, "None", *probed("no-pretrain", **where)


def table_4(where: dict[str, Any]) -> Lines:
    records = {record.id: record for record in RECORDS}
    yield "Method", *PERCENTS, "Seeds", "Gain at 1%", "Domain probe"
    for name in best_first(where):
        (row,) = select(**PROBE, **where, name=name, label_fraction=0.01)
        domains = fmean(records[record_id].domain_accuracy for record_id in row["records"])
        yield label(name), *probed(name, **where), gain(row), f"{domains:.1f}"


def table_4_at_mae_base() -> Lines:
    return table_4(MAE_BASE)


def ideas_at_mae_base() -> Lines:
    """Seed 0 on the two targets that every row has."""
    rows = {
        "DiMAE": ("dimae", {}),
        "DiMAE without the style mix": ("dimae", {"method.mix": "none"}),
        "DiMAE with a single decoder": ("dimae", {"method.decoders": "shared"}),
        "MAE": ("mae", {}),
        "SimCLR v2 at equal compute": ("simclr-v2", {"budget.tflop": 275}),
        "No pretraining": ("no-pretrain", {}),
    }
    yield "Cartoon and sketch", *PERCENTS, "Domain probe"
    records = [r for r in RECORDS if (r.preset, r.seed) == ("mae-base", 0) and r.target in ("cartoon", "sketch")]
    for name, row in rows.items():
        own = [record for record in records if (record.method, record.variant) == row]
        assert len(own) == 2 * len(FRACTIONS), f"{name} needs one record for each target and label fraction."
        scores = [fmean(r.accuracy for r in own if r.label_fraction == fraction) for fraction in FRACTIONS]
        yield name, *(f"{score:.1f}" for score in scores), f"{fmean(r.domain_accuracy for r in own):.1f}"


def table_4_at_small() -> Lines:
    return table_4(SMALL)


def finetuned() -> Lines:
    """Table 4's fine-tuned columns at `small`, in the order of the probe's table. ERM is their control."""
    yield "Fine-tuned", "10%", "100%"
    for name in best_first(SMALL):
        row = {**SMALL, "protocol": "pacs-cross", "evaluator": "finetune"}
        row["name"] = "erm" if name == "no-pretrain" else name
        yield label(name), figure(**row, label_fraction=0.1), figure(**row, label_fraction=1.0)


def table_4_at_laptop() -> Lines:
    return table_4(LAPTOP)


def recompressed() -> Lines:
    """The run at `paper` on sketch, whose records are kept apart since its images are not the official ones."""
    records = read_records(HERE.parent / "benchmarks" / "recompressed-pacs")
    rows = {
        "No pretraining": ("no-pretrain", "erm", 100),
        "DiMAE, after 100 epochs": ("dimae", "dimae", 10),
        "DiMAE, after 500 epochs": ("dimae", "dimae", 50),
        "DiMAE, after all 1000": ("dimae", "dimae", 100),
    }
    yield "Recompressed PACS", *PERCENTS, "Fine-tuned, 10%", "Source val., 100%", "Domain probe"
    cells = {(r.method, r.progress, r.evaluator, r.label_fraction): r for r in records}
    for name, (method, finetuned_as, progress) in rows.items():
        probes = [cells[method, progress, "linear", fraction] for fraction in FRACTIONS]
        finetuned = cells.get((finetuned_as, progress, "finetune", 0.1))
        scores = [f"{probe.accuracy:.1f}" for probe in probes] + [f"{finetuned.accuracy:.1f}" if finetuned else ABSENT]
        yield name, *scores, f"{probes[-1].source_val_accuracy:.1f}", f"{probes[-1].domain_accuracy:.1f}"


def frozen() -> Lines:
    yield "Weights", *PERCENTS, "Seeds"
    for name, backbone in FROZEN.items():
        yield name, *probed("no-pretrain", preset="paper", backbone=backbone)


def in_domain() -> Lines:
    yield "Method", "Accuracy", "Seeds", "Gain", "Published, not measured here"
    printed_names = {"domclp": "", "moco-v3": "MoCo V3", "dimae": "DiMAE", "mae": "MAE", "no-pretrain": ""}
    for name, printed in printed_names.items():
        where = {**SMALL, "protocol": "pacs-in-domain", "name": name}
        (row,) = select(**where)
        yield label(name), figure(**where), seeds(where), gain(row), published(protocol="pacs-in-domain", name=printed)


def ablated(kind: str, preset: str) -> Group:
    (group,) = measured(f"pacs-ablation-{kind}", preset).panels[0].groups
    return group


def one_idea_changed(preset: str) -> dict[str, TableCell]:
    mixes = ablated("augmentation", preset)
    cells = dict(mixes.rows[0].cells)
    cells["Single decoder"] = ablated("decoders", preset).rows[0].cells["Single decoder"]
    cells["No pretraining"] = mixes.control
    return cells


def beside_dimae(name: str, cells: dict[str, TableCell]) -> str:
    """Return a setting's difference from DiMAE's default."""
    if name not in cells:
        return ABSENT
    found = cells[name].minus(cells["CP-StyleMix"])
    return with_interval(found.seeds.mean, found.interval())


def ideas() -> Lines:
    one_style = {row.name: row.cells["Top-1"] for row in ablated("mixing", "small").rows}
    small, laptop = one_style | one_idea_changed("small"), one_idea_changed("laptop")
    yield "Change", "`small`, 128 px", "`laptop`"
    for name in small:
        if name != "CP-StyleMix":
            yield name, beside_dimae(name, small), beside_dimae(name, laptop)


def supervised() -> Lines:
    columns = {"Art": "art_painting", "Cartoon": "cartoon", "Photo": "photo", "Sketch": "sketch", "Avg.": "Avg."}
    yield "Measured", *columns
    yield "`erm`", *(figure(column, protocol="pacs-supervised", name="erm") for column in columns.values())


TABLES = {
    table.__name__: table
    for table in (
        headline,
        table_4_at_mae_base,
        ideas_at_mae_base,
        table_4_at_small,
        finetuned,
        table_4_at_laptop,
        recompressed,
        frozen,
        in_domain,
        ideas,
        supervised,
    )
}
