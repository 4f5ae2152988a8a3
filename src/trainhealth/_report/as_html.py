"""`report --html`: one page with no script and no outside file. Users' text passes `_escaped`."""

import os
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from pathlib import Path

from .._counts import KINDS
from .._fs import replacing
from .._logs.discover import Problem
from .._logs.files import InputError
from .._logs.series import Series
from .._rules.analyzer import HEALTHS
from .._rules.detection import Detection
from .._rules.wording import alert_text
from .._text import counted, printable, shortened
from .as_text import account, overview
from .chart import Chart, Mark, StepAxis, chart, overlay
from .diagnosis import Diagnosis

_LOSS_HEIGHT, _SMALL_HEIGHT = 280, 130
_CURVES_SHOWN = 4
_RUNS_OVERLAID = 12
_ROWS_SHOWN = 50
_LAYERS_SHOWN = 3
#: With more runs than this, the healthy ones start folded.
_FOLD_AFTER = 3
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_LEGEND = {
    "onset": "onset",
    "spike": "spike",
    "rollback": "rolled back",
    "layer": "layer alert",
    "bad": "NaN or Inf",
    "band": "compressed, on a log scale",
}


def save_html(diagnoses: Sequence[Diagnosis], problems: Sequence[Problem], path: str) -> None:
    """In `report --html a.csv b.csv` the name was forgotten, so only a page is ever replaced."""
    if os.path.isfile(path):
        with open(path, "rb") as file:
            if (start := file.read(64).lstrip()) and not start.startswith(b"<"):
                raise InputError(f"--html would overwrite {path}, which is not a web page")
    with replacing(path) as file:
        for piece in _page(diagnoses, problems):
            file.write(piece.encode())


def _page(diagnoses: Sequence[Diagnosis], problems: Sequence[Problem]) -> Iterator[str]:
    """The page, in pieces. The worst runs come first."""
    ordered = sorted(diagnoses, key=lambda it: HEALTHS.index(it.health))
    title = f"{ordered[0].name}: {ordered[0].health}" if len(ordered) == 1 else overview(ordered)
    yield (
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        f"<title>{_escaped(title)}</title>\n"
        f"<style>\n{Path(__file__).with_name('page.css').read_text('utf-8')}</style>\n"
        "</head>\n<body>\n<h1>Training health</h1>\n"
    )
    yield f"<p>{_escaped(overview(ordered))}</p>\n{_index(ordered)}"
    if problems:
        rows = [(_escaped(it.path), _escaped(it.message)) for it in problems]
        yield _section("Could not be read", _table(("Path", "Why"), rows))
    for number, diagnosis in enumerate(ordered):
        is_open = len(ordered) <= _FOLD_AFTER or diagnosis.health != "healthy"
        yield (
            f'<details class="run"{" open" * is_open}><summary><h2>{_badge(diagnosis)} '
            f'{_escaped(diagnosis.name)}</h2></summary>\n<div id="run-{number}">\n'
            f"{_run(diagnosis)}</div></details>\n"
        )
    yield "</body>\n</html>\n"


def _index(diagnoses: Sequence[Diagnosis]) -> str:
    """A row for each run, and their losses in one chart."""
    rows, losses = [], []
    for number, run in enumerate(diagnoses):
        loss = run.curves[0].series if run.curves else None
        step, value = next(loss.backwards(loss.last_step)) if loss else (None, None)
        rollbacks = sum(alert.kind == "rollback" for alert in run.alerts)
        cells = [run.ending, step, value and f"{value:.4g}", run.skipped, rollbacks or None]
        cells += [run.summary.onset, run.summary.resume_before_step]
        link = f'<a href="#run-{number}">{_escaped(run.name)}</a>'
        if loss and len(losses) < _RUNS_OVERLAID:
            colour = f"hsl({(210 + 137 * len(losses)) % 360} 70% 48%)"  # each far from the last
            losses.append((loss, _title(run.name), colour, run.summary.onset))
            link = f'<b style="color: {colour}">●</b> {link}'
        rows.append([_badge(run), link, *("" if cell is None else str(cell) for cell in cells)])
    head = "Verdict,Run,Ending,Last step,Last loss,Skips,Rollbacks,Trouble since,Resume before"
    drawing = overlay(losses, _LOSS_HEIGHT) if len(losses) > 1 else ""
    return f'<div class="index">{_table(head.split(","), rows, len(rows))}</div>\n{drawing}'


def _run(diagnosis: Diagnosis) -> str:
    def alerts(found: Iterable[Detection]) -> str:
        rows = [(str(it.step_for(it.kind)), it.kind, _lines(alert_text(it))) for it in found]
        table = _table(("Step", "Kind", "Message"), rows)
        return table and f'<div class="alerts">{table}</div>'

    def of_kind(kind: str) -> list[Detection]:
        return [it for it in diagnosis.alerts if it.kind == kind]

    bad_tags = [
        (_escaped(it.tag), KINDS[it.kind], str(it.first_step), str(it.last_step), f"{it.values:,}")
        for it in diagnosis.bad_tags
    ]
    steps = _steps(diagnosis)
    others = (it for it in diagnosis.alerts if it.kind not in ("layer", "finding"))
    return "".join(
        [
            _paragraphs(account(diagnosis)),
            _charts(diagnosis, steps),
            _section("Layers", alerts(of_kind("layer")) + _layer_charts(diagnosis, steps)),
            _section("Findings", alerts(of_kind("finding"))),
            _section("Alerts", alerts(others)),
            _section("Non-finite values", _table(("Tag", "Kind", "From", "To", "Count"), bad_tags)),
            _section("Notes", _paragraphs(diagnosis.notes)),
        ]
    )


def _steps(diagnosis: Diagnosis) -> StepAxis:
    drawn = [it.series for it in diagnosis.curves if it.series]
    first = min((next(iter(it))[0] for it in drawn), default=0)
    return StepAxis(first, max((it.last_step for it in drawn), default=0))


def _charts(diagnosis: Diagnosis, steps: StepAxis) -> str:
    """The loss that decides, the other watched tags in trouble, then what may explain it."""
    if not diagnosis.curves:
        return ""
    main, *rest = diagnosis.curves
    curves = [main, *(it for it in rest if it.summary.health != "healthy")][:_CURVES_SHOWN]
    drawn: dict[str, Series] = {it.summary.tag: it.series for it in curves if it.series}
    drawn |= diagnosis.context
    charts: list[Chart] = []
    for tag, series in drawn.items():
        marks = _marks(diagnosis, tag, is_main=not charts)
        height = _SMALL_HEIGHT if charts else _LOSS_HEIGHT
        charts.append(chart(series, _title(tag), steps, marks, height, diagnosis.summary.onset))
    kinds = {kind for it in charts for kind in it.shown}
    keys = "".join(f'<li class="{it}">{text}</li>' for it, text in _LEGEND.items() if it in kinds)
    return "\n".join(it.svg for it in charts) + f'<ul class="legend">{keys}</ul>\n' * bool(keys)


def _layer_charts(diagnosis: Diagnosis, steps: StepAxis) -> str:
    """The layers that were named first. If none was, the whole model."""
    alerts = sorted((it for it in diagnosis.alerts if it.kind == "layer"), key=lambda it: it.onset)
    charts = []
    for name in list(dict.fromkeys(it.tag for it in alerts))[:_LAYERS_SHOWN] or ["all"]:
        marks = [_mark(it) for it in alerts if it.tag == name]
        onset = marks[0].step if marks else diagnosis.summary.onset
        for tag, series in diagnosis.series.items():
            prefix, *parts = tag.split("/", 2)
            if prefix == "layers" and parts[1:] == [name] and series:
                charts.append(chart(series, _title(tag), steps, marks, _SMALL_HEIGHT, onset).svg)
    return "\n".join(charts)


def _marks(diagnosis: Diagnosis, tag: str, *, is_main: bool) -> list[Mark]:
    """Only the main chart has labels. A loss that is logged twice spikes under one tag only."""
    marks = []
    if (onset := diagnosis.summary.onset) is not None:
        marks.append(Mark("onset", onset, f"onset: step {onset}", printable(diagnosis.reason)))
    for alert in diagnosis.alerts:
        is_own = alert.tag == tag or (is_main and alert.role == "loss")
        if alert.kind in ("rollback", "layer") or (
            alert.kind in ("spike", "divergence") and is_own
        ):
            marks.append(_mark(alert))
    return marks if is_main else [it._replace(label="") for it in marks]


def _mark(alert: Detection) -> Mark:
    text = printable(alert.message.partition("\n")[0])
    match alert.kind:
        case "rollback":
            return Mark("rollback", alert.first_step, "rolled back", text, until=alert.step)
        case "layer":
            return Mark("layer", alert.first_step, printable(shortened(alert.tag, 30)), text)
        case "divergence":
            return Mark("onset", alert.first_step, "", text)
    return Mark("spike", alert.first_step, "", text)


def _title(tag: str) -> str:
    return printable(shortened(tag, 100))


def _badge(diagnosis: Diagnosis) -> str:
    return f'<span class="verdict {diagnosis.health}">{diagnosis.health}</span>'


def _section(heading: str, body: str) -> str:
    return f"<h3>{heading}</h3>\n{body}\n" if body else ""


def _table(head: Sequence[str], rows: Sequence[Sequence[str]], limit: int = _ROWS_SHOWN) -> str:
    """The cells are HTML."""
    lines = ["".join(f"<th>{it}</th>" for it in head)]
    lines += ["".join(f"<td>{it}</td>" for it in row) for row in rows[:limit]]
    if len(rows) > limit:
        more = counted(len(rows) - limit, "more row")
        lines.append(f'<td colspan="{len(head)}">And {more}, which --json lists.</td>')
    body = "".join(f"<tr>{line}</tr>\n" for line in lines)
    return f"<table>\n{body}</table>\n" if rows else ""


def _paragraphs(texts: Iterable[str]) -> str:
    return "".join(f"<p>{_lines(text)}</p>\n" for text in texts)


def _lines(text: str) -> str:
    return "<br>".join(map(_escaped, text.split("\n")))


def _escaped(text: str) -> str:
    return escape(printable(text))
