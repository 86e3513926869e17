"""The HTML page in a browser, as a reader uses it. All tests share one page and one tab."""

import json
import re
import shlex
from itertools import combinations

import pytest
from axe_playwright_python.sync_playwright import Axe
from boards import DOMAINS, NASTY, SAMPLE, program, record, row, save, with_work
from click.testing import CliRunner
from playwright.sync_api import expect, sync_playwright

from udg_bench.cli import main

PAPER = """source = "A preprint"
protocols = ["folder-cross"]
columns = ["art", "Avg."]
[[blocks]]
percent = 1
rows.MAE = ["12.30", "45.60"]
rows.Theirs = ["7.80", "9.10"]
"""
GRID = {"rows": {"key": "mix", "values": ["x", "y"], "labels": []}, "columns": None}
SCORES = {  # at 1% of the labels; 5% gives 4 points more
    "mae": [60, 63, 62],
    "dimae": [50, 52],
    "byol": [47, 46],
    "dino": [40, 44],
    "swav": [36, 35],
    "no-pretrain": [30, 32, 33],
    NASTY: [20, 21],
}
SMALL = {"preset": "small"}
RANKED = ["MAE", "DiMAE", "BYOL", "DINO", "SwAV", "No pretraining", "=1+1"]
DINOV2 = {"backbone": "vit_w384_d12_h6_p14", "init": "hf-hub:facebook/dinov2-small", "preset": "paper"}
RESNET = {"backbone": "resnet18.a1_in1k", "init": "imagenet", "preset": "paper"}
PACS = ["photo", "art_painting", "cartoon", "sketch"]
PHONE, DESKTOP = {"width": 360, "height": 640}, {"width": 1280, "height": 700}


def invoke(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def made_up_rows():
    for fraction, more in ((0.01, 0), (0.05, 4)):
        common = SMALL | {"fraction": fraction, "chance": 10.0, "source_val_accuracy": 77.7, "balanced_accuracy": 55.5}
        for position, (name, scores) in enumerate(SCORES.items()):
            job = SAMPLE["pretraining"] | {"tflop": 0.5 * 3**position}
            yield row(name, [score + more for score in scores], pretraining=job, **common)
        for name, score, tflop in (("byol", 41, 0.501), ("dino", 41.2, 0.5)):  # their points overlap
            budget = {"variant": {"budget.tflop": 0.5}, "settings": {"budget.tflop": 0.5}, "total": 1000}
            yield row(name, [round(10 * (score + more))], **with_work(tflop), **budget, **common)
        for position, name in enumerate(["resnet34", "resnet50", "resnet101", "resnet152"]):
            weights = RESNET | {"backbone": name, "variant": {"linear.c": 2.0}, "settings": {"linear.c": 2.0}}
            yield row("no-pretrain", [60 + position + more], **common | weights)
        yield row("holed", [99], **common)[:1]
        yield row("no-pretrain", [70 + more], **common | RESNET)
        yield row("no-pretrain", [90 + more], **common | DINOV2)
        yield row("no-pretrain", [80 + more], name="#0", init="module:Net@12345678", **common | {"preset": "paper"})
    for fraction, evaluator in ((0.01, "finetune"), (0.1, "finetune"), (0.05, "knn")):
        yield row("erm" if evaluator == "finetune" else "mae", [25], fraction=fraction, evaluator=evaluator, **SMALL)
    yield row("mae", [35], fraction=0.1, evaluator="finetune", **SMALL)
    for name, scores in (("mae", [30, 50] * 4), ("dimae", [30, 31] * 4), ("no-pretrain", [39, 40] * 4)):
        yield row(name, scores, fraction=0.01, preset="laptop", backbone="resnet18")
    pacs = {"dataset": "pacs", "domains": PACS, "data_sha256": "a" * 64, "preset": "paper", "synthetic": False}
    for protocol in ("pacs-cross", "pacs-supervised", "pacs-in-domain"):
        yield [record("no-pretrain", target, 90, protocol=protocol, **pacs | DINOV2) for target in PACS]
    yield [record("mae", "photo", 80, protocol="pacs-in-domain", n_copies=1, **pacs | SMALL)]
    grid = {"protocol": "ablation", "protocol_definition": SAMPLE["protocol_definition"] | {"ablation": GRID}}
    places = ({"keys": ["mix"], "title": "Mix", "row": value, "column": ""} for value in "xy")
    yield [record("dimae", "art", 40, ablation=place, **grid) for place in places]


@pytest.fixture(scope="module")
def address(tmp_path_factory, tiny):
    """The address of a page of made-up records and one real run."""
    folder = tmp_path_factory.mktemp("page")
    (folder / "published").mkdir()
    (folder / "published/paper.toml").write_text(PAPER)
    save(*made_up_rows(), folder=folder)
    real = "run --method mae --protocol folder-in-domain --preset smoke --targets photo --seeds 3 --set mask_ratio=0.5"
    real += " --precision bf16"
    invoke(
        *real.split(),
        "--device=cpu",
        f"--data={tiny}",
        f"--results={folder}",
        f"--cache={tmp_path_factory.mktemp('cache')}",
    )
    protocols = "--protocol=folder-cross,folder-in-domain,ablation,pacs-cross,pacs-supervised,pacs-in-domain"
    (folder / "page.html").write_text(invoke("leaderboard", f"--results={folder}", protocols, "--format=html"), "utf-8")
    return (folder / "page.html").as_uri()


@pytest.fixture(scope="module")
def tab(address):
    """A browser tab, and a list of the errors, alerts and requests that the page must never cause."""
    quiet = [f"--disable-{name}" for name in ("background-networking", "component-update", "sync", "quic", "gpu")]
    with sync_playwright() as driver:
        chromium = program("chromium", "chromium-browser", "google-chrome")
        browser = driver.chromium.launch(executable_path=chromium, args=quiet)
        page, trouble = browser.new_page(permissions=["clipboard-read", "clipboard-write"], viewport=DESKTOP), []
        page.set_default_timeout(10_000)
        page.on("request", lambda request: None if request.url == address else trouble.append(request.url))
        for event in ("dialog", "pageerror", "console"):
            page.on(event, lambda what: trouble.append(what))
        page.goto(address)
        yield page, trouble


@pytest.fixture
def page(tab, address):
    """The opening view. An empty fragment leads there without reloading the page."""
    page, trouble = tab
    page.goto(f"{address}#")
    yield page
    if page.viewport_size != DESKTOP:
        page.set_viewport_size(DESKTOP)
    found = trouble.copy()
    trouble.clear()
    assert found == []


def names(page, group="measured"):
    first_lines = "all => all.map(one => one.firstChild.textContent.split(' <')[0])"
    return page.locator(f".{group} .row .name > span:last-child").evaluate_all(first_lines)


def choose(page, **choices):
    for menu, value in choices.items():
        page.select_option(f"#{menu}", value)


def press(locator):
    locator.press("Enter")


def violations(page, part, **options):
    """Return the accessibility rules that a part of the page breaks."""
    if not page.evaluate("'axe' in window"):
        page.evaluate(Axe().axe_script)
    run = "async ([part, options]) => (await axe.run(part, options)).violations.map(one => one.id)"
    return page.evaluate(run, [part, {"resultTypes": ["violations"], **options}])


def hover(plot, marker):
    marker.hover(force=True)
    return plot.locator(".readout").inner_text()


def pick(page, *titles):
    if page.locator("#picker").is_hidden():
        press(page.locator("#pick"))
    press(page.locator("#none"))
    for title in titles:
        page.get_by_label(title, exact=True).press("Space")


def open_cell(page, title):
    press(page.get_by_title(title).first)
    expect(page.locator("dialog")).to_be_visible()


def test_it_opens_on_the_default_preset_and_the_mean_over_the_label_fractions(page):
    answer = page.inner_text("#answer")
    assert page.input_value("#preset") == "small"  # although laptop has more runs
    assert "also results for laptop and paper" in page.inner_text("#about")
    assert "mean of 1% and 5% of labels" in answer
    assert "MAE leads with 63.7%" in answer
    assert "Its gain over no pretraining is +30.0 [" in answer
    assert names(page) == RANKED
    assert "<script>alert(1)</script>" in page.inner_text("table")
    assert page.locator(".row .bold").all_inner_texts() == ["63.7", "61.7", "65.7"]
    choose(page, preset="laptop")
    assert "]: not significant." in page.inner_text("#answer")
    assert set(page.locator(".row").nth(1).locator(".sign").all_inner_texts()) == {"~"}


def test_a_switch_brings_the_papers_numbers_into_view_beside_the_chosen_methods(page):
    assert not page.locator(".published").count()
    page.get_by_label("Published results").press("Space")
    expect(page.locator(".published")).to_be_in_viewport(ratio=0.99)
    assert names(page, "published") == ["MAE", "Theirs"]
    pick(page, "MAE")
    assert (names(page), names(page, "published")) == (["MAE"], ["MAE"])
    cells = page.locator(".published .row td:not(.strip)").all_inner_texts()
    assert [text.strip() for text in cells[:4]] == ["\N{EN DASH}", "\N{EN DASH}", "45.60", "\N{EN DASH}"]  # no mean


def test_frozen_weights_are_an_unranked_reference_in_the_opening_view(page):
    assert names(page, "frozen") == ["DINOv2-S (16 px)", "#0", "ResNet-18 (16 px)"]
    assert "92.0" in page.inner_text(".frozen .row")
    assert not page.locator(".frozen .rank, .frozen .bold").count()
    choose(page, preset="paper")
    assert "Nothing was pretrained under this preset" in page.inner_text("#about")


def test_the_plot_against_labels_can_be_read(page):
    plot = page.get_by_label("Accuracy against labels", exact=True)

    def lines(selector):
        return plot.locator(selector).evaluate_all("all => all.map(one => one.dataset.series)")

    assert lines(".series:not(.faint)") == ["MAE", "DiMAE", "BYOL", "No pretraining"]
    assert len(lines(".faint")) == 3
    heights = plot.locator(".series .marker").evaluate_all("all => all.map(one => one.getBoundingClientRect().y)")
    assert max(heights) - min(heights) > 0.5 * plot.get_by_role("img").bounding_box()["height"]
    for title in ("SwAV", "MAE"):
        press(plot.get_by_role("button", name=title, exact=True))
    assert lines(".series:not(.faint)") == ["DiMAE", "BYOL", "SwAV", "No pretraining"]
    choose(page, evaluator="finetune", labels="10% of labels")
    points = [hover(plot, marker) for marker in plot.locator(".series .marker").all()]
    assert points == ["MAE, 10% of labels: 35.0", "ERM, 1% of labels: 25.0", "ERM, 10% of labels: 25.0"]


def test_a_sentence_and_labeled_points_say_which_method_gives_most_for_its_compute(page):
    choose(page, labels="1% of labels")
    assert page.inner_text("#for-compute").startswith("At equal compute (0.5 TFLOP), DINO leads with 41.2%")
    plot = page.get_by_label("Accuracy against compute", exact=True)
    points = plot.locator(".series").all()
    assert len(points) == 8  # the control is a line
    for point in points:
        assert hover(plot, point.locator(".marker")).startswith(point.locator(".label").text_content().rstrip("…"))
    left_to_right = sorted(points, key=lambda point: point.locator(".marker").bounding_box()["x"])
    assert [point.get_attribute("data-series") for point in left_to_right[3:7]] == ["DiMAE", "BYOL", "DINO", "SwAV"]
    boxes = [point.locator(".label").bounding_box() for point in points]
    for a, b in combinations(boxes, 2):
        assert abs(a["y"] - b["y"]) > 10 or a["x"] + a["width"] < b["x"] or b["x"] + b["width"] < a["x"]


def test_rows_follow_the_arrow(page):
    choose(page, preset="paper", labels="1% of labels")
    best_first = ["DINOv2-S (16 px)", "#0", "ResNet-18 (16 px)"]
    others = [f"ResNet-{depth} (16 px)" for depth in (34, 50, 101, 152)]  # a group of their own
    for direction, expected in (("ascending", best_first[::-1]), ("descending", best_first)):
        press(page.locator('[id="sort-Avg."]'))
        assert page.inner_text(f"[aria-sort={direction}]") == "Avg."
        assert [name for name in names(page) if name not in others] == expected
    choose(page, preset="small")
    assert names(page) == [*RANKED, "holed"]
    press(page.locator("#sort-art"))
    assert names(page) == ["holed", *RANKED]
    assert page.evaluate("document.activeElement.textContent") == "art"


def test_no_menu_undoes_another(page):
    choose(page, labels="1% of labels", evaluator="finetune")
    choose(page, labels="1% of labels")
    assert page.inner_text("#table-title").endswith("1% of labels, fine-tuned")
    assert names(page) == ["ERM"]
    choose(page, evaluator="knn")
    assert (page.input_value("#labels"), page.input_value("#evaluator")) == ("1% of labels", "knn")
    assert "No run under preset small has this evaluator with these labels" in page.inner_text("#answer")
    press(page.get_by_role("button", name="5% of labels, nearest neighbor"))
    assert names(page) == ["MAE"]
    choose(page, data="ablation")
    assert names(page) == ["x", "y"]


def test_picked_methods_outlast_a_change_of_preset_and_none_clears_them_all(page):
    pick(page, "DiMAE", "BYOL")
    choose(page, preset="laptop")
    assert names(page) == ["DiMAE"]
    page.get_by_label("MAE", exact=True).press("Space")
    choose(page, preset="small")
    assert names(page) == ["MAE", "DiMAE", "BYOL"]
    press(page.locator("#share"))
    expect(page.locator("#share")).to_have_text("Copied")
    shared = page.evaluate("navigator.clipboard.readText()")
    page.fill("#search", "byol")
    press(page.locator("#none"))
    assert names(page) == []
    page.fill("#search", "")
    page.goto(shared)
    assert names(page) == ["MAE", "DiMAE", "BYOL"]


def test_a_phone_keeps_the_headings_and_folds_the_commands_away(page):
    page.set_viewport_size(PHONE)
    page.locator(".row").nth(4).evaluate("row => row.scrollIntoView()")
    page.wait_for_function("() => Math.abs(document.querySelector('thead').getBoundingClientRect().top) < 1")
    assert page.evaluate("document.elementFromPoint(40, 15).closest('th').textContent") == "Method"
    assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
    assert "more" in page.locator("#scroller").get_attribute("class")
    expect(page.locator("#notes .command").first).to_be_hidden()
    page.get_by_label("Published results").press("Space")
    expect(page.locator(".published .printed").first).to_be_in_viewport(ratio=0.99)
    press(page.locator("#notes summary"))
    assert "--method holed" in page.locator("#notes .command").first.inner_text()


def test_a_newcomer_is_told_the_task_and_where_each_paper_is(page):
    about = page.inner_text("#about")
    assert "scored on a target domain that neither has seen" in about
    assert "the targets are art and photo" in about
    assert page.get_by_role("link", name="DiMAE").get_attribute("href") == "https://arxiv.org/abs/2205.04771"
    assert page.locator(".measured a").all_inner_texts() == RANKED[:5]
    assert "vit_w8" not in page.inner_text("#scroller")


def test_back_closes_an_open_cell_and_leaves_the_table(page):
    choose(page, labels="5% of labels")
    cell = page.get_by_title("MAE, photo").first
    for close in (page.go_back, lambda: page.keyboard.press("Escape")):
        press(cell)
        expect(page.locator("dialog")).to_be_visible()
        close()
        page.wait_for_function("() => !history.state && !document.querySelector('dialog').open")
        assert "5% of labels, linear" in page.inner_text("#table-title")
        expect(cell).to_be_focused()
    page.go_back()
    expect(page.locator("#table-title")).to_contain_text("mean of")


def test_dragging_over_a_command_keeps_the_cell_open_and_the_backdrop_closes_it(page):
    open_cell(page, "MAE, Mean")
    box = page.locator("dialog code").first.bounding_box()
    page.mouse.move(box["x"] + 200, box["y"] + 8)
    page.mouse.down()
    page.mouse.move(5, box["y"] + 8, steps=4)
    page.mouse.up()
    assert page.evaluate("document.querySelector('dialog').open")
    assert page.evaluate("getSelection().toString()")
    page.mouse.click(5, 5)
    page.wait_for_function("() => !history.state && !document.querySelector('dialog').open")


def test_back_after_copy_link_gives_the_previous_view(page):
    choose(page, labels="5% of labels")
    press(page.locator("#share"))
    expect(page.locator("#share")).to_have_text("Copied")
    page.go_back()
    expect(page.locator("#table-title")).to_contain_text("mean of")


def test_picking_two_methods_leaves_two_rows_and_the_search_finds_frozen_weights(page):
    pick(page, "DiMAE", "MAE")
    assert page.locator(".row").count() == 2
    page.fill("#search", "dinov2")
    page.get_by_label("DINOv2-S (16 px)").press("Space")
    page.fill("#search", "")
    assert (names(page), names(page, "frozen")) == (["MAE", "DiMAE"], ["DINOv2-S (16 px)"])


def test_unticking_and_ticking_a_method_hides_nothing_under_another_preset(page):
    choose(page, preset="laptop")
    pick(page)
    press(page.locator("#all"))
    page.get_by_label("MAE", exact=True).press("Space")
    assert names(page) == ["No pretraining", "DiMAE"]
    page.get_by_label("MAE", exact=True).press("Space")
    choose(page, preset="small")
    assert names(page) == RANKED


@pytest.mark.parametrize(("preset", "labels"), [("laptop", "1% of labels"), ("paper", "5% of labels")])
def test_the_preset_and_the_fraction_outlast_a_visit_to_another_dataset(page, preset, labels):
    choose(page, preset=preset, labels=labels)
    choose(page, data="ablation")
    choose(page, data="folder-cross")
    assert (page.input_value("#preset"), page.input_value("#labels")) == (preset, labels)


def test_other_budgets_are_behind_a_switch_and_headed_in_words(page):
    page.get_by_label("Other budgets and tuning").press("Space")
    assert names(page) == [*RANKED, "DINO", "BYOL"]
    assert "equal compute (0.5 TFLOP)" in page.locator(".measured .heading").last.inner_text()


def test_among_frozen_weights_the_leaders_are_highlighted_in_distinct_colors(page):
    choose(page, preset="paper")
    plot = page.get_by_label("Accuracy against labels", exact=True)
    strong = plot.locator(".series:not(.faint)")
    assert strong.evaluate_all("all => all.map(one => one.dataset.series)") == [
        "DINOv2-S (16 px)",
        "#0",
        "ResNet-18 (16 px)",
    ]
    colors = plot.locator(".legend .marker").evaluate_all("all => all.map(one => getComputedStyle(one).fill)")
    assert len(set(colors)) == len(colors) == 7


def test_one_duplicate_image_is_not_called_seeing_the_target(page):
    choose(page, data="pacs-in-domain")
    choose(page, preset="paper")
    text = page.inner_text("main")
    assert "its sources held copies of up to 1 test image." in text
    assert not re.search("(saw|seen|included) the target", text)


@pytest.mark.parametrize("size", [PHONE, DESKTOP])
def test_menus_have_distinct_names_that_are_shown_whole(page, size):
    page.set_viewport_size(size)
    titles = page.locator("#data option").all_text_contents()
    assert len(set(titles)) == len(titles) == 6
    assert {"PACS across domains", "PACS supervised", "PACS within domains"} < set(titles)
    spare_room = """menu => {
        const pen = document.createElement("canvas").getContext("2d");
        pen.font = getComputedStyle(menu).font;
        return menu.clientWidth - Math.max(...[...menu.options].map(option => pen.measureText(option.text).width));
    }"""
    assert all(menu.evaluate(spare_room) > 35 for menu in page.locator("select").all())  # for padding and the arrow
    assert page.evaluate("document.documentElement.scrollWidth") <= size["width"]


def test_a_bf16_cells_command_gives_that_cells_score(page, tiny):
    choose(page, data="folder-in-domain on tiny")
    cell = page.get_by_title("MAE, photo")
    open_cell(page, "MAE, photo")
    press(page.locator("dialog .command button"))
    expect(page.locator("dialog .command button")).to_have_text("Copied")
    command = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    (made,) = json.loads(invoke(*command[1:], f"--data={tiny}", "--device=cpu", "--json"))
    assert f"{made['accuracy']:.1f}" == cell.inner_text()
    assert f"{made['correct']} of {made['total']}" in page.inner_text("dialog")
    assert (made["seed"], made["variant"]) == (3, {"method.mask_ratio": 0.5})
    assert made["pretraining"]["precision"] == "bf16"
    assert made["id"][:12] in page.inner_text("dialog")


def test_a_cell_shows_what_stands_behind_it(page):
    open_cell(page, "MAE, Mean")
    endings = [command.partition("--fractions ")[2] for command in page.locator("dialog code").all_text_contents()]
    assert endings == [f"{percent} --targets art,photo --seeds 0,1,2" for percent in (1, 5)]
    page.go_back()
    open_cell(page, "#0, Mean")
    assert "no `run` command" in page.inner_text("dialog")
    assert not page.locator("dialog code").count()
    page.go_back()
    choose(page, labels="1% of labels")
    open_cell(page, "MAE, Source val.")
    assert "77.7" in page.inner_text("dialog table")
    assert "of 100" not in page.inner_text("dialog")
    page.go_back()
    open_cell(page, f"MAE, {DOMAINS[1]}")
    text = page.inner_text("dialog")
    assert all(part in text for part in ("60 of 100", "63 of 100", "55.5", "budget.batch_per_domain", "95% interval"))
    assert violations(page, "dialog") == []


def test_the_page_is_accessible_in_both_color_schemes(page):
    page.get_by_label("Published results").press("Space")
    pick(page, "MAE")
    assert violations(page, "html") == []
    page.emulate_media(color_scheme="dark")
    assert violations(page, "html", runOnly=["color-contrast"]) == []
