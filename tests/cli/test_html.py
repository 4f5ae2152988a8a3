"""`report --html`: what the page holds, and what a browser makes of it."""

import math
import os
import re
import shutil
import subprocess
from html.parser import HTMLParser

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from support.cli import DEAD, FALLING, NAN, cli, saved, scalars, write_events
from support.rollback_toys import Loop, nan_weight
from trainhealth import SummaryWriter, Watchdog
from trainhealth._logs.series import Run
from trainhealth._report.chart import StepAxis, chart

BLOWN_UP = FALLING + [10.0**power for power in range(1, 18)] + [NAN] * 5
HOSTILE = '<img src=x onerror="alert(1)">&amp;</title></svg><script>loss'
BROWSER = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "chrome"])), None)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.elements, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))

    def handle_data(self, data):
        self.texts.append(data.strip())

    def of_class(self, name):
        return [it for tag, it in self.elements if it.get("class") == name and tag != "li"]

    @property
    def charts(self):
        return [it["aria-label"] for tag, it in self.elements if tag == "svg"]


def page_of(folder, *options):
    done = cli("report", folder, "--html", folder / "page.html", *options)
    return done.status, Page((folder / "page.html").read_text(encoding="utf-8"))


def heights(path):
    return [float(y) for y in re.findall(r"[\d.]+", path["d"].replace("h0", " "))[1::2]]


def test_the_worst_run_is_first_with_its_advice_and_the_status_is_as_without(tmp_path):
    write_events(tmp_path / "a-fine", scalars(FALLING))
    write_events(tmp_path / "b-dead", scalars(DEAD))
    status, page = page_of(tmp_path)
    assert status == 1
    verdicts = [it["class"] for tag, it in page.elements if tag == "span"]
    assert verdicts == ["verdict dead", "verdict healthy"] * 2  # the index, and the runs
    assert any("before step 19" in text for text in page.texts)
    assert "onset: step 20" in page.texts
    assert "6 non-finite values" in page.texts


def test_learning_rate_and_gradient_norm_are_drawn_beneath_the_loss(tmp_path):
    others = [scalars(FALLING, tag) for tag in ("accuracy", "grad_norm", "lr", "layers/norm/all")]
    write_events(tmp_path, [it for events in [*others, scalars(FALLING)] for it in events])
    titles = ["loss", "lr", "grad_norm", "layers/norm/all"]
    assert page_of(tmp_path)[1].charts == [f"Chart of {it}" for it in titles]


def test_the_healthy_part_fills_much_of_the_chart_after_a_blow_up(tmp_path):
    write_events(tmp_path, scalars(BLOWN_UP))
    page = page_of(tmp_path)[1]
    line = heights(page.of_class("line")[0])
    assert max(line[:100]) - min(line[:100]) > 0.5 * (max(line) - min(line))
    assert line[100:] == sorted(set(line[100:]), reverse=True), "each power of ten is higher"
    assert "1e+17" in page.texts


def test_thinning_keeps_a_lone_spike_and_a_lone_nan(tmp_path):
    values = [2 + math.sin(step) / 100 for step in range(30_000)]
    values[7_001], values[20_003] = 900.0, NAN
    write_events(tmp_path, scalars(values))
    page = page_of(tmp_path)[1]
    assert (tmp_path / "page.html").stat().st_size < 40_000
    assert {"900", "1 non-finite value"} <= set(page.texts)
    assert len(page.of_class("spike")) == 1


@given(st.lists(st.floats(), min_size=1, max_size=12), st.integers(0, 12))
def test_any_values_are_drawn_inside_the_chart(values, onset):
    series = Run("run").series_for("loss")
    for step, value in enumerate(values):
        series.add(step, value)
    page = Page(chart(series, "loss", StepAxis(0, len(values) - 1), [], 200, onset).svg)
    paths = [*page.of_class("line"), *page.of_class("range"), *page.of_class("grid")]
    assert not any(re.search("nan|inf|-", it["d"]) for it in paths)
    assert all(20 <= y <= 180 for it in page.of_class("line") for y in heights(it))


def test_a_file_that_could_not_be_read_is_on_the_page(tmp_path):
    page = tmp_path / "page.html"
    assert cli("report", tmp_path / "missing.csv", "--html", page).status == 2
    assert str(tmp_path / "missing.csv") in Page(page.read_text()).texts


def test_a_log_is_never_overwritten_but_an_old_page_is(tmp_path):
    write_events(tmp_path, scalars(FALLING))
    log = tmp_path / "a.csv"
    log.write_text("loss\n1\n")
    done = cli("report", "--html", log, tmp_path)
    assert (done.status, log.read_text()) == (2, "loss\n1\n")
    assert "not a web page" in done.err
    assert page_of(tmp_path)[0] == page_of(tmp_path)[0] == 0


def assert_only_text(page):
    tags = {tag for tag, _ in page.elements}
    assert tags.isdisjoint({"img", "script", "link", "b"})
    assert all(it["href"].startswith("#") for _, it in page.elements if "href" in it)
    assert HOSTILE in page.texts


@pytest.fixture
def hostile(tmp_path):
    write_events(tmp_path / "<b>run", scalars(BLOWN_UP, HOSTILE))
    return tmp_path


def test_users_text_stays_text(hostile):
    assert_only_text(page_of(hostile)[1])


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_a_browser_draws_the_curve_and_the_marks(hostile):
    page_of(hostile)
    options = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    options += ["--disable-quic", "--disable-component-update", "--disable-sync"]
    options += [f"--user-data-dir={hostile / 'profile'}", "--window-size=1000,800", "--dump-dom"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        options.append("--no-sandbox")
    picture, url = hostile / "page.png", (hostile / "page.html").as_uri()
    command = [BROWSER, *options, f"--screenshot={picture}", url]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True)
    assert_only_text(Page(shown.stdout))
    with Image.open(picture) as image:
        colours = image.convert("RGB").getcolors(1000 * 800)
    assert sum(count for count, (r, _, b) in colours if b > r + 100) > 500, "the curve"
    assert sum(count for count, (r, _, b) in colours if r > b + 100) > 500, "onset and NaNs"


def test_the_table_compares_the_runs_and_one_chart_overlays_their_losses(tmp_path):
    with SummaryWriter(tmp_path / "repaired", watchdog=Watchdog()) as writer:
        loop = Loop(writer=writer, watchdog=None).run(200, {160: nan_weight})
    lines = "".join(f"step {step} loss {loss:.4f}\n" for step, loss in enumerate(FALLING))
    saved(tmp_path, "job.out", f"{lines}Segmentation fault\n")
    _, page = page_of(tmp_path)
    cells = " ".join(filter(None, page.texts))
    assert "job.out crashed 99 1.098 " in cells
    assert re.search(rf"healthy ● \S+repaired finished 199 0\.\d+ {loop.guard.skipped} 1 ", cells)
    assert page.charts[0] == "Chart of the runs' losses"
    assert sum("--line" in attributes.get("style", "") for _, attributes in page.elements) == 2
