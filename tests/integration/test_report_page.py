"""The report in a real browser. Every test also fails on a console error or a request."""

import shlex
import shutil

import pytest

import synthetic_results as synthetic
from choice_results import build_document, make_model
from gensweep.analysis.document import read_document
from gensweep.analysis.merge import merge_documents
from gensweep.report.html import render_html
from locations import ROOT
from report_examples import build_choice_document, set_winner
from requirements import skip_outside_ci

pytestmark = pytest.mark.slow

AWKWARD = "</script><!--<b>b</b><a href='x'>&amp; %{x} {{ 1 }} \"é😀"
LONG_NAME = "a_variant_name_of_32_characters_"
# The text of each visible element that is cut off, or lies outside its card.
LIST_CLIPPED = """() => [...document.querySelectorAll(".card *:not(option, select, input, :empty)")]
  .filter(node => node.checkVisibility({visibilityProperty: true}))
  .filter(node => {
    const [box, card] = [node, node.closest(".card")].map(one => one.getBoundingClientRect());
    const scrolls = node instanceof HTMLElement && getComputedStyle(node).overflow !== "visible"
      && (node.scrollHeight > node.clientHeight || node.scrollWidth > node.clientWidth);
    return scrolls || box.width > 0 && (box.left < card.left || box.right > card.right);
  }).map(node => node.textContent)"""
LIST_OVERLAPPING = """() => {
  const labels = [...document.querySelectorAll(".plot text")]
    .filter(node => node.checkVisibility({visibilityProperty: true}))
    .map(node => [node.textContent, node.getBoundingClientRect()]);
  return labels.filter(([, a], i) => labels.slice(0, i).some(([, b]) =>
    a.left < b.right && b.left < a.right && a.top < b.bottom && b.top < a.bottom)).map(([t]) => t);
}"""
# While the page is laid out for paper, stores the count of visible matches of each selector.
COUNT_PRINTED = """selectors => matchMedia("print").addEventListener("change", ({matches}) => {
  if (matches) window.printed = selectors.map(selector =>
    [...document.querySelectorAll(selector)].filter(node => node.checkVisibility()).length);
})"""


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    if not (chromium := shutil.which("chromium")):
        skip_outside_ci("chromium is not installed")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(
            executable_path=chromium, args=["--disable-background-networking"]
        )


@pytest.fixture
def open_report(browser, tmp_path):
    file = tmp_path / "report.html"
    errors, pages = [], []

    def open_page(document, width=1280, height=800, include_texts=True, **options):
        file.write_text(render_html(document, include_texts=include_texts), encoding="utf-8")
        page = browser.new_page(viewport={"width": width, "height": height}, **options)
        page.on("console", lambda m: m.type in ("error", "warning") and errors.append(m.text))
        page.on("pageerror", lambda error: errors.append(error.stack))
        page.on("request", lambda r: r.url != file.as_uri() and errors.append(r.url))
        page.goto(file.as_uri(), timeout=120_000)
        pages.append(page)
        return page

    yield open_page
    for page in pages:
        page.close()
    assert errors == []


def build_axes_document(variants=synthetic.VARIANTS):
    """A sweep that fills every chart of one model."""
    workloads = [synthetic.CHAT, *synthetic.make_grid(batch_size=(1, 4, 16))]
    return synthetic.build(variants=variants, workloads=workloads, threads=(1, 2))


def list_charts(page):
    return page.eval_on_selector_all("figure:not([hidden])", "all => all.map(f => f.id)")


def read_series(page, chart, axis):
    """Each series' values on `axis`, by its name."""
    script = """(all, axis) => Object.fromEntries(all.map(g => [
      g.dataset.series, [...g.querySelectorAll(".point")].map(p => Number(p.dataset[axis]))]))"""
    return page.eval_on_selector_all(f"#{chart} [data-series]", script, axis)


def read_column(page, title):
    index = page.locator("#cells th").all_text_contents().index(title) + 1
    return page.locator(f"#cells td:nth-child({index})").all_text_contents()


def get_centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_one_cell_has_an_answer_and_only_the_chart_that_it_can_fill(open_report):
    page = open_report(synthetic.build(variants=synthetic.VARIANTS[:1]))
    assert page.inner_text(".sentence") == "Use base fp32 for chat. It replies in 3.41 s."
    assert list_charts(page) == ["calls"]
    counts = {name: len(values) for name, values in read_series(page, "calls", "x").items()}
    assert counts == {"Warm-up": 2, "Timed": 12, "Disturbed, retaken": 1}


def test_results_of_the_first_release_open(open_report):
    page = open_report(read_document(ROOT / "tests/fixtures/results-format-1.json"))
    assert page.inner_text(".sentence") == "Use onnx int8 for chat and grid."
    assert {"quality", "speedups", "calls"} <= set(list_charts(page))
    assert page.locator("#texts .pair").count() == 4
    assert "_" not in "".join(page.locator("#setup .card:first-child dt").all_text_contents())


def test_the_first_screen_groups_points_and_links_to_their_evidence(open_report):
    document = build_axes_document()
    for answer in document["answers"][3::3]:
        set_winner(document, answer, "onnx fp32 threads=2")
    page = open_report(document)
    assert page.locator(".winner th b").all_text_contents() == [
        "onnx int8 threads=2",
        "onnx fp32 threads=2",
    ]
    link = page.locator(".winner").last.locator("a").first
    link.click()
    assert link.inner_text() in page.locator(".answer:visible h3").inner_text()
    assert document["cells"][document["answers"][3]["cell"]]["cell_id"] in page.inner_text("#ship")


def test_charts_draw_the_cells_along_each_axis(open_report):
    document = build_axes_document()
    page = open_report(document, color_scheme="dark")
    page.select_option("#workload", label="grid prompt_tokens=256 new_tokens=16 batch_size=4")
    variant = "onnx int8 threads=2"

    def list_measured(name, **axes):
        axes = {"prompt_tokens": 256, "new_tokens": 16, "batch_size": 4, "threads": 2} | axes
        return [
            cell[name]
            for cell in document["cells"]
            if cell["variant_label"].startswith("onnx int8") and cell["workload"] == "grid"
            if all(value in (None, cell[axis]) for axis, value in axes.items())
        ]

    assert read_series(page, "first-token", "x")[variant] == [64, 256]
    for chart, name, axis, expected in [
        ("first-token", variant, "y", list_measured("ttft_ms", prompt_tokens=None)),
        ("batching", variant, "x", list_measured("latency_ms", batch_size=None)),
        ("threading", "onnx int8", "y", list_measured("tokens_per_s", threads=None)),
    ]:
        assert read_series(page, chart, axis)[name] == expected
    shades = page.locator("#lengths tbody tr").first.locator("td").all_text_contents()
    expected = list_measured("tokens_per_s", prompt_tokens=None)
    assert list(map(float, shades)) == pytest.approx(expected, rel=0.005)
    assert page.inner_text("#lengths .colour-bar b") == "Tokens/s"


def test_a_point_is_drawn_where_the_axes_say(open_report):
    page = open_report(build_choice_document())
    ticks = {one.text_content(): get_centre(one) for one in page.locator("#trade-off text").all()}
    x, y = get_centre(page.locator("#trade-off .plot .ring"))
    assert x == pytest.approx((ticks["0"][0] + ticks["0.1"][0]) / 2, abs=1)
    assert y == pytest.approx(0.4 * ticks["80%"][1] + 0.6 * ticks["90%"][1], abs=2)


def test_every_series_has_its_own_name_and_style(open_report):
    workloads = [synthetic.CHAT | {"batch_size": size} for size in (1, 4, 16)]
    document = synthetic.build(variants=synthetic.VARIANTS[:3], workloads=workloads, threads=(1, 2))
    for detail in document["details"]:  # as under `objective: throughput`
        detail["group"] = document["answers"][0]["group"]
    del document["answers"][1:]
    page = open_report(document)
    script = """all => all.map(g => [g.dataset.series, getComputedStyle(g).color,
      g.querySelector(".marker").getAttribute("d")])"""
    legend_script = """all => all.map(li => [li.textContent, getComputedStyle(li.firstChild).color,
      li.querySelector(".marker").getAttribute("d")])"""
    for chart, expected_count in [("threading", 9), ("batching", 6), ("quality", 6)]:
        series = page.eval_on_selector_all(f"#{chart} [data-series]", script)
        assert len({name for name, _, _ in series}) == expected_count
        assert len({(colour, shape) for _, colour, shape in series}) == expected_count
        assert len({colour for _, colour, _ in series}) == min(7, expected_count)
        legend = page.eval_on_selector_all(f"#{chart} .legend li:has(.marker)", legend_script)
        assert legend == series


def test_the_table_filters_by_column_with_exact_values(open_report):
    document = build_axes_document(synthetic.VARIANTS[2:4])
    page = open_report(document)
    page.get_by_role("button", name="Tokens/s").click()
    for query, expected_count in [
        ("pass batch_size=1", 10),
        ("PASS batch_size = 1 workload=grid threads!=2", 4),
        ('variant_label="onnx int4 threads=1" batch_size>=4', 8),
        ("top1_agreement>95%", 26),
        ("int", 0),
    ]:
        page.fill("[type=search]", query)
        assert page.inner_text("#cells .tally").startswith(f"{expected_count} of 52 cells")
    page.fill("[type=search]", "batchsize=1")
    assert page.inner_text("#cells .tally").startswith("No column is named batchsize.")
    page.fill("[type=search]", "")
    page.select_option("[name=batch_size]", "1")
    page.select_option("[name=quality_gate]", "pass")
    assert read_column(page, "Batch") == ["1"] * 10
    rates = list(map(float, read_column(page, "Tokens/s")))
    assert rates == sorted(rates, reverse=True)


def test_blanks_sort_last_and_flagged_cells_are_marked(open_report):
    document = synthetic.build()
    synthetic.break_cell(document, 4, reason="Out of memory.")
    document["cells"][1].update(disturbed=True, peak_rss_mb=None)
    page = open_report(document)
    for expected in (["1,200", "505", "455", "", ""], ["455", "505", "1,200", "", ""]):
        page.get_by_role("button", name="Memory, MB").click()
        assert read_column(page, "Memory, MB") == expected
    page.fill("[type=search]", "ONNX disturbed")
    assert page.locator("#cells td > button").all_text_contents() == ["onnx fp32"]
    assert "Out of memory." in page.inner_text("#problems")
    assert page.locator("#quality g:has(.hollow)").get_attribute("data-series") == "onnx fp32"


def test_nothing_is_clipped_or_overlaps_at_any_width(open_report):
    document = build_axes_document([(LONG_NAME, *one[1:]) for one in synthetic.VARIANTS])
    for cell in document["cells"]:
        cell.update(task_score=0.5, cost_per_1k_requests=0.0123, peak_vram_mb=12345)
    page = open_report(document, width=390)
    page.locator("#cells td > button").first.click()
    assert len(list_charts(page)) == 7
    assert f"{LONG_NAME} int8 threads=2" in page.locator("#batching .legend li").all_inner_texts()
    for width in (390, 1280, 1024, 768):
        page.set_viewport_size({"width": width, "height": 800})
        page.evaluate("new Promise(requestAnimationFrame)")
        assert page.evaluate("document.documentElement.scrollWidth") == width
        assert page.evaluate(LIST_CLIPPED) == page.evaluate(LIST_OVERLAPPING) == []
        assert page.locator("#cells td[data-title='Tokens/s']").first.is_visible()
        assert width < 1280 or page.locator("#cells thead").is_visible()


def test_printing_straight_after_opening_gives_the_whole_report(open_report):
    document = build_axes_document()
    page = open_report(document, color_scheme="dark")
    page.evaluate(
        COUNT_PRINTED,
        ["figure:has(.point, .bar, .shaded)", ".answer", "#cells tbody tr", "#setup pre"],
    )
    page.pdf()
    assert page.evaluate("printed") == [7, 13, 130, 1]
    assert page.locator("#cells tbody tr").count() == 25
    assert page.locator(".answer:visible").count() == 1


def test_the_ship_command_of_any_cell_can_be_copied(open_report):
    document = synthetic.build()
    document["name"] = "my sweep's; $(name)"
    page = open_report(document, permissions=["clipboard-read", "clipboard-write"])

    def copy_command(section):
        page.locator(section).get_by_role("button", name="Copy").click()
        page.locator(section).get_by_role("button", name="Copied").wait_for()
        return shlex.split(page.evaluate("navigator.clipboard.readText()"))[:6]

    def build_command(index):
        cell_id = document["cells"][index]["cell_id"]
        return ["gensweep", "ship", f"results/{document['name']}", "--cell", cell_id, "-o"]

    assert copy_command("#ship") == build_command(2)
    page.select_option("#ship select", label="onnx int4")
    assert copy_command("#ship") == build_command(3)
    assert "did not pass the quality gate" in page.inner_text("#ship")
    page.locator("#cells td > button").first.click()
    assert copy_command("#cells") == build_command(0)


def test_texts_open_on_the_variant_and_outputs_that_differ_most(open_report):
    document = synthetic.build()
    prompts, outputs = document["prompt_sets"]["prompts"], document["details"][4]["outputs"]
    prompts[2].update(text="<|user|>Hi<|end|>", user_text="Hi", source_output="😀 tail")
    prompts[1]["source_output"] = None
    outputs[2]["text"], outputs[0]["text"] = "😁 tail", outputs[0]["text"][:9] + "?"
    outputs[3]["text"] += " and on, past the source model's limit"
    page = open_report(document)
    first, _, third, fourth = page.locator("#texts .pair").all()
    assert first.locator(".text").first.inner_text() == "Hi"
    assert first.locator("mark").all_text_contents() == ["😁", "😀"]
    titles = ["ct2 int8", "Baseline: base fp32", "The dataset's reference"]
    assert third.locator(".sides h4").all_text_contents() == titles
    assert third.locator("mark").count() == 0
    assert "agree until the shorter one ends" in fourth.inner_text()
    assert page.inner_text("#texts .tally").startswith("2 of 4 compared outputs differ.")


def test_a_choice_shows_score_against_cost_and_the_disagreements(open_report):
    page = open_report(build_choice_document())
    assert page.inner_text(".sentence").startswith("Use small with onnx int8 for chat.")
    assert page.input_value("#model") == "small"
    assert "tiny is cheaper, but scores 55%." in page.inner_text("#answers")
    costs = read_series(page, "trade-off", "x")
    assert costs["large with onnx int8"] == [0.3] and len(costs) == 4
    steps = page.locator("#trade-off .plot .front").all()
    corners = {(step.get_attribute("x2"), step.get_attribute("y2")) for step in steps}
    for model, is_on_front in [("small", True), ("old", False), ("large", True)]:
        point = page.locator(f"#trade-off [data-series^={model}] .point")
        assert ((point.get_attribute("x"), point.get_attribute("y")) in corners) == is_on_front
    assert page.locator("#answers summary").count() == 0
    assert "31 records" in page.inner_text("#disagreements .tally")
    assert page.locator("#disagreements .lower .text").all_text_contents() == ["account"]


def test_every_faster_cell_has_its_reason(open_report):
    document = synthetic.build(threads=(1, 2))
    document["answers"][0]["rivals"] = [
        {"cell": index, "outcome": "ruled_out", "reason": f"ttft_ms is {index}00, above 50"}
        for index in (1, 2, 3, 6, 7, 8, 9)
    ]
    page = open_report(document)
    page.click("#answers summary")
    reasons = page.locator("#answers details li").all_inner_texts()
    assert (len(reasons), reasons[-1]) == (
        7,
        "ct2 int8 threads=2, batch size 1: ttft_ms is 900, above 50",
    )


def test_merged_results_open_on_the_chosen_run(open_report):
    runs = {}
    for run, seconds, price in [("small", 4, 1), ("large", 1, 2)]:
        model = make_model(seconds, [1, 1, 0], price_per_hour=price, hardware=f"{run} CPU")
        runs[run] = build_document({"m": model}, "cost") | {"name": f"{run}_sweep"}
    page = open_report(merge_documents(runs, "both"))
    assert page.inner_text(".sentence").startswith("Use v on large for ")
    assert page.locator("#model option").all_text_contents() == ["m on small", "m on large"]
    assert list(read_series(page, "trade-off", "x")) == ["v on large", "v on small"]
    cell_id = runs["large"]["cells"][0]["cell_id"]
    assert f"gensweep ship results/large_sweep --cell {cell_id} -o" in page.inner_text("#ship")
    assert "unpaired" in page.inner_text("#answers")


def test_a_report_without_texts_keeps_its_charts(open_report):
    page = open_report(build_choice_document(), include_texts=False)
    assert list_charts(page) == ["trade-off", "quality", "speedups", "calls"]
    assert page.locator(".pair").count() == 0


def test_names_and_texts_stay_text(open_report):
    variants = [(AWKWARD, *variant[1:]) for variant in synthetic.VARIANTS[:2]]
    document = synthetic.build(models=[AWKWARD], variants=variants)
    document["name"] = AWKWARD
    document["cells"][0]["variant_label"] = "<b>&amp;</b>"
    document["details"][1]["outputs"][0]["text"] = AWKWARD
    document["prompt_sets"]["prompts"][0].update(text=AWKWARD, reference=AWKWARD)
    page = open_report(document)
    assert AWKWARD in page.inner_text("h1") and AWKWARD in page.inner_text(".sentence")
    assert page.locator(".pair .text").all_text_contents().count(AWKWARD) == 3
    assert page.locator("#quality .legend li").first.text_content() == "<b>&amp;</b>"
    page.locator("#quality .plot .ring").hover()
    assert AWKWARD in page.inner_text("#tooltip")
    assert page.locator("a[href=x]").count() == 0


def test_a_sweep_in_which_nothing_ran(open_report):
    document = synthetic.build()
    for index in range(len(document["cells"])):
        synthetic.break_cell(document, index)
    document["answers"][0].update(cell=None, sentence="No variant could run.")
    document.update(samples={}, prompt_sets={}, machines=[])
    page = open_report(document)
    assert "No variant could run." in page.inner_text("#headline")
    assert list_charts(page) == []
    assert page.locator("#no-evidence").is_visible()
    assert page.locator(".problem").count() == 5
    assert "None" not in page.inner_text("main")


def test_20000_cells_on_a_phone(open_report):
    workloads = synthetic.make_grid((16, 32, 64, 128, 256), (8, 16, 32, 64, 128), (1, 2, 4, 8, 16))
    document = synthetic.build(models="abcdefgh", workloads=workloads, threads=(1, 2, 4, 8))
    page = open_report(document, width=360, height=640)
    assert page.inner_text("#cells .pager span") == "1 to 25 of 20,000"
    page.select_option("#workload", index=124)
    page.select_option("#model", label="h")
    expected = f"{document['answers'][-1]['workload']}: the best way to run h"
    assert page.inner_text(".answer.selected h3") == expected
    assert len(read_series(page, "batching", "x")) == 11
    page.fill("[type=search]", "model=h batch_size=1")
    assert page.inner_text("#cells .pager span") == "1 to 25 of 500"
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_the_load_chart_marks_the_limit_and_each_capacity(open_report):
    document = synthetic.build(variants=synthetic.VARIANTS[:2])
    for capacity, cell, detail in zip((2, 4), document["cells"], document["details"], strict=True):
        cell["concurrency"], detail["constraints"] = capacity, {"tpot_p95_ms": 50}
        detail["point"] |= {"concurrency": "search", "request_rate": None}
        detail["load_curve"] = [
            {"load": n, "requests": 60, "tokens_per_s": 10 * n, "tpot_p95_ms": 45 * n / capacity}
            for n in (2, 4, 8)
        ]
    page = open_report(document)
    assert "It holds 4 users" in page.inner_text(".sentence")
    assert list(read_series(page, "load", "y").values()) == [[45, 90, 180], [22.5, 45, 90]]
    rings = page.locator("#load .point:has(.ring)").all()
    assert [ring.get_attribute("data-x") for ring in rings] == ["20", "40"]
    assert page.get_attribute("#load .plot .limit", "y1") == "75.000%"  # 50 on an axis to 200
