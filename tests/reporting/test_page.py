"""`report.html` of a real search, whose names would be markup if they were let."""

import re
import shlex
import shutil

import pytest
from playwright.sync_api import sync_playwright

import evomerge
from evomerge import InputError
from experiments.browsing import open_browser, visit
from sleepy import sleepy

MODEL, DOMAIN, GROUP = "<img src=x.png>$a", "=1+1</svg><script>", "{{7*7}}&amp;\\b"
PARTS = "decision verdict tables progress changes trade-off recipe parameters utterances reproduce".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def searched(tmp_path_factory):
    """The run folder, its summary, and the pages that were asked for while it ran, by the number of trials."""
    folder, interim = tmp_path_factory.mktemp("page"), {}

    def watch(progress):
        if progress.trials in (0, 10) and progress.trials not in interim and (folder / "run" / "run.json").exists():
            try:
                interim[progress.trials] = evomerge.report(folder / "run").read_text()
            except InputError as error:
                interim[progress.trials] = str(error)

    with sleepy(folder) as study:
        d0, d1, d2, d3 = study.domains.values()
        file = study(
            "it's a $(study)",
            models={MODEL: "0.safetensors", "b": "1.safetensors", "c": "2.safetensors"},
            domains={DOMAIN: d0, "two": d1, "three": d2, "unseen": {"test": d3["test"], "language": "3"}},
            groups={GROUP: ["two", "three"]},
            baselines=["soup", MODEL],
            search={"objectives": [DOMAIN, GROUP], "trials": 36, "workers": 1},
        )
        return folder / "run", evomerge.search(file, folder / "run", on_progress=watch), interim


@pytest.fixture(scope="module")
def visited(searched):
    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield visit(open_browser(playwright), searched[0] / "report.html")


def test_it_asks_for_nothing_and_logs_no_error(visited):
    assert (visited.requests, visited.errors) == ([], [])


def test_it_shows_every_part_in_order(searched, visited):
    page, summary = visited.page, searched[1]
    assert page.eval_on_selector_all("section", "all => all.map(one => one.id)") == PARTS
    assert f"The winner is trial {summary.best.trial}, of 36 scored." in page.inner_text("#verdict")
    assert f"{100 * summary.best.test.mean:.1f}" in page.inner_text("#tables tr.winner").split()
    assert "unseen (out of domain)" in page.inner_text("#tables")
    for part in ("#progress svg", "#changes svg", "#trade-off svg", "#recipe .heat", "#parameters .bar", "del", "ins"):
        assert page.locator(part).first.is_visible(), part
    assert page.locator("#trade-off tbody tr").count() == len(summary.front)
    command = shlex.split(page.inner_text("#reproduce pre"))
    assert command[:3] == ["evomerge", "search", str(searched[0].parent / "it's a $(study).yaml")]


def test_names_stay_text(visited):
    page = visited.page
    assert page.locator("img, script").count() == 0
    assert {MODEL, DOMAIN, GROUP} <= {text.removesuffix(" (group)") for text in page.locator("th").all_inner_texts()}
    assert {DOMAIN, GROUP} <= set(page.locator("#changes svg text").all_text_contents())


@pytest.mark.parametrize(("media", "width"), [("screen", 1280), ("print", 718)])
def test_it_fits_a_laptop_and_a_sheet_of_a4(media, width, visited):
    visited.page.emulate_media(media=media)
    visited.page.set_viewport_size({"width": width, "height": 800})
    assert visited.page.evaluate("document.documentElement.scrollWidth") <= width


@pytest.mark.parametrize("width", [1280, 375])
def test_the_decision_is_the_first_thing_on_a_wide_and_on_a_narrow_screen(width, searched, visited):
    page = visited.page
    page.emulate_media(media="screen")
    page.set_viewport_size({"width": width, "height": 800})
    assert page.inner_text("body").startswith(f"Ship: {searched[1].decision.reason}")
    box = page.locator("#decision").bounding_box()
    assert box["x"] + box["width"] <= width and box["y"] + box["height"] <= 800


def test_a_running_search_is_reported_as_such(searched):
    interim = searched[2]
    assert "has no results yet" in interim[0]
    assert "with 10 trials scored" in interim[10]
    assert "Test sets are decoded only after the winner is fixed" in interim[10]


def test_the_command_needs_nothing_but_the_run_folder(searched, tmp_path, cli):
    run = shutil.copytree(searched[0], tmp_path / "run", ignore=shutil.ignore_patterns("report.html", "tables", "best"))
    status, out, _ = cli("report", run)
    assert (status, str(run / "report.html") in out) == (0, True)
    assert re.findall(r'<section id="(.*?)"', (run / "report.html").read_text()) == PARTS
    names = [f"{name}.{suffix}" for name in ("dev", "differences", "pareto", "test") for suffix in ("csv", "md", "tex")]
    assert sorted(file.name for file in (run / "tables").iterdir()) == names
    assert cli("report", tmp_path / "nothing")[0] == 2
