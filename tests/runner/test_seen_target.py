"""An encoder that saw the target is refused, or scored in a marked row."""

import shlex
import shutil
from pathlib import Path

import pytest
from helpers import refused
from PIL import Image
from safetensors.torch import load_file, save_file

import udg_bench
from udg_bench import UserError
from udg_bench.report.commands import row_command
from udg_bench.report.row_identity import Result
from udg_bench.store.results import read_record


def saved_again(source, folder):
    for file in Path(source).glob("*/*"):
        Path(folder, file.parent.name).mkdir(parents=True, exist_ok=True)
        Image.open(file).resize((64, 64)).save(Path(folder, file.parent.name, f"{file.stem}.jpg"), quality=90)


@pytest.mark.parametrize(
    ("source", "name", "copy", "words"),
    [
        ("photo", "web", shutil.copytree, "copies of scored images"),
        ("photo", "web", saved_again, "copies of scored images"),
        ("ink", "Photo", shutil.copytree, "a domain named photo"),
    ],
)
def test_pretraining_data_that_holds_the_target_needs_the_flag(run_tiny, cli, tiny, source, name, copy, words):
    shutil.copytree(tiny / "art", "other/art")
    copy(tiny / source, f"other/{name}")
    with pytest.raises(UserError, match=f"{words}.*--allow-seen-target"):
        run_tiny("mae", pretrain_data="other")
    marked = run_tiny("mae,no-pretrain", pretrain_data="other", allow_seen_target=True, results="r")
    assert [record["target_seen"] for record in marked] == [True, False]
    assert "MAE §" in cli("leaderboard", "--results=r").stdout
    record = read_record(next(Path("r/runs/folder-cross/mae").iterdir()))
    assert cli(*shlex.split(row_command(Result(record)))[1:], "--targets=photo", f"--data={tiny}").exit_code == 0


@pytest.fixture
def first(run_tiny, cli):
    """Exported, and pretrained on art and ink."""
    (record,) = run_tiny("mae", sources="art,ink")
    assert record["target_seen"] is False
    assert cli("export", record["encoder_id"], "--out=first").exit_code == 0
    return record


def test_what_an_encoder_has_seen_follows_it_everywhere(first, run_tiny, on_tiny, cli, tiny):
    def marks(**options):
        with pytest.raises(UserError, match="pretrained on a domain named art"):
            run_tiny(targets="art,photo", **options)
        return [record["target_seen"] for record in run_tiny(targets="art,photo", allow_seen_target=True, **options)]

    assert marks(init="first", cache="elsewhere") == [True, False]
    (second,) = run_tiny("mae", init="first", sources="neon")
    cli("export", second["encoder_id"], "--out=second")
    assert marks(init="second", cache="elsewhere") == [True, False]

    cli("embed", "second", tiny, "--out=second.npz")
    evaluate = ("evaluate", "second.npz", "--name=x", "--protocol=folder-cross", f"--data={tiny}", "--shots=1")
    refused(cli(*evaluate), "--allow-seen-target")
    assert "x §" in cli(*evaluate, "--allow-seen-target").stdout
    with pytest.raises(UserError, match="domain named art"):
        udg_bench.evaluate(udg_bench.load_encoder("second"), name="x", **on_tiny | {"targets": "art"})

    save_file(load_file("first/model.safetensors"), "bare.safetensors")
    facts = {"backbone.pooling": "mean", "backbone.normalization": "imagenet"}
    bare = {"init": "bare.safetensors", "backbone": first["backbone"], "overrides": facts}
    assert marks(**bare) == [True, False]
    assert run_tiny(targets="art", cache="elsewhere", **bare)[0]["target_seen"] is None


@pytest.mark.parametrize("copy", [shutil.copytree, saved_again])
def test_a_target_under_another_name_is_known_by_its_pixels(first, run_tiny, tiny, copy):
    for old, new in (("art", "drawn"), ("neon", "lit"), ("photo", "shot")):
        copy(tiny / old, Path("renamed", new))
    options = {"init": "first", "data": "renamed", "cache": "elsewhere"}
    assert [record["target_seen"] for record in run_tiny(targets="lit,shot", **options)] == [False, False]
    with pytest.raises(UserError, match="scored images of drawn, or on copies"):
        run_tiny(targets="drawn", **options)


def test_in_domain_only_the_held_out_images_count(first, run_tiny, tiny):
    options = {"protocol": "folder-in-domain", "targets": "art"}
    assert run_tiny(init="first", **options)[0]["target_seen"] is None
    for split in ("train", "val"):
        shutil.copytree(tiny / ("art" if split == "val" else "neon"), Path("other/art", split))
    shutil.copytree(tiny / "photo", "other/photo")
    with pytest.raises(UserError, match="scored images of art"):
        run_tiny(init="first", data="other", **options)
