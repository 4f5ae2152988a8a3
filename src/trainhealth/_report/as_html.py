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
from .._rules.layer_figures import CHART_GROUPS
from .._rules.wording import alert_text
from .._text import counted, printable, shortened
from .as_text import account, overview
from .chart import Chart, Mark, RunLoss, StepAxis, chart, overlay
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
    """Write the page. Only a page is replaced: `--html a.csv b.csv` must not destroy a log."""
    if os.path.isfile(path):
        with open(path, "rb") as file:
            if (start := file.read(64).lstrip()) and not start.startswith(b"<"):
                raise InputError(f"--html would overwrite {path}, which is not a web page")
    with replacing(path) as file:
        for piece in _page(diagnoses, problems):
            file.write(piece.encode())


def _page(diagnoses: Sequence[Diagnosis], problems: Sequence[Problem]) -> Iterator[str]:
    """The page, in pieces. The worst runs come first."""
    ordered = sorted(diagnoses, key=lambda run: HEALTHS.index(run.health))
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
        rows = [(_escaped(problem.path), _escaped(problem.message)) for problem in problems]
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
    rows = []
    losses: list[RunLoss] = []
    for number, run in enumerate(diagnoses):
        loss = run.curves[0].series if run.curves else None
        step, value = next(loss.backwards(loss.last_step)) if loss else (None, None)
        rollbacks = len(run.alerts_of("rollback"))
        cells = [run.ending, step, value and f"{value:.4g}", run.skipped, rollbacks or None]
        cells += [run.summary.onset if run.curves else None, run.summary.resume_before_step]
        link = f'<a href="#run-{number}">{_escaped(run.name)}</a>'
        if loss and len(losses) < _RUNS_OVERLAID:
            colour = f"hsl({(210 + 137 * len(losses)) % 360} 70% 48%)"  # each far from the last
            losses.append(RunLoss(loss, _title(run.name), colour, run.summary.onset))
            link = f'<i style="color: {colour}">●</i> {link}'
        rows.append([_badge(run), link, *("" if cell is None else cell for cell in cells)])
    head = "Verdict,Run,Ending,Last step,Last loss,Skips,Rollbacks,Trouble since,Resume before"
    drawing = overlay(losses, _LOSS_HEIGHT) if len(losses) > 1 else ""
    return f'<div class="index">{_table(head.split(","), rows, len(rows))}</div>\n{drawing}'


def _run(diagnosis: Diagnosis) -> str:
    steps = StepAxis.over([curve.series for curve in diagnosis.curves if curve.series])
    layers = _alerts(diagnosis.alerts_of("layer")) + _layer_charts(diagnosis, steps)
    others = (alert for alert in diagnosis.alerts if alert.kind not in ("layer", "finding"))
    return "".join(
        [
            _paragraphs(account(diagnosis)),
            _charts(diagnosis, steps),
            _section("Layers", layers),
            _section("Findings", _alerts(diagnosis.alerts_of("finding"))),
            _section("Alerts", _alerts(others)),
            _section("Non-finite values", _bad_tags(diagnosis)),
            _section("Notes", _paragraphs(diagnosis.notes)),
        ]
    )


def _alerts(alerts: Iterable[Detection]) -> str:
    rows = [(alert.step_for(alert.kind), alert.kind, _lines(alert_text(alert))) for alert in alerts]
    table = _table(("Step", "Kind", "Message"), rows)
    return table and f'<div class="alerts">{table}</div>'


def _bad_tags(diagnosis: Diagnosis) -> str:
    rows = [
        (_escaped(bad.tag), KINDS[bad.kind], bad.first_step, bad.last_step, f"{bad.values:,}")
        for bad in diagnosis.bad_tags
    ]
    return _table(("Tag", "Kind", "From", "To", "Count"), rows)


def _charts(diagnosis: Diagnosis, steps: StepAxis) -> str:
    """The loss that decides, the other watched tags in trouble, then what may explain it."""
    if not diagnosis.curves:
        return ""
    main, *rest = diagnosis.curves
    curves = [main, *(tag for tag in rest if tag.summary.health != "healthy")][:_CURVES_SHOWN]
    drawn: dict[str, Series] = {curve.summary.tag: curve.series for curve in curves if curve.series}
    drawn |= diagnosis.context
    charts: list[Chart] = []
    for tag, series in drawn.items():
        marks = _marks(diagnosis, tag, is_main=not charts)
        height = _SMALL_HEIGHT if charts else _LOSS_HEIGHT
        charts.append(chart(series, _title(tag), steps, marks, height, diagnosis.summary.onset))
    kinds = {kind for drawn_chart in charts for kind in drawn_chart.shown}
    keys = "".join(
        f'<li class="{kind}">{text}</li>' for kind, text in _LEGEND.items() if kind in kinds
    )
    legend = f'<ul class="legend">{keys}</ul>\n' if keys else ""
    return "\n".join(drawn_chart.svg for drawn_chart in charts) + legend


def _layer_charts(diagnosis: Diagnosis, steps: StepAxis) -> str:
    """Charts of the layers that alerts named first, or else of the whole model."""
    alerts = sorted(diagnosis.alerts_of("layer"), key=lambda alert: alert.onset)
    charts = []
    for name in list(dict.fromkeys(alert.tag for alert in alerts))[:_LAYERS_SHOWN] or ["all"]:
        marks = [_mark(alert) for alert in alerts if alert.tag == name]
        onset = marks[0].step if marks else diagnosis.summary.onset
        for tag, series in diagnosis.series.items():
            prefix, *parts = tag.split("/", 2)
            if prefix in CHART_GROUPS and parts[1:] == [name] and series:
                charts.append(chart(series, _title(tag), steps, marks, _SMALL_HEIGHT, onset).svg)
    return "\n".join(charts)


def _marks(diagnosis: Diagnosis, tag: str, *, is_main: bool) -> list[Mark]:
    """The marks on one tag's chart.

    Only the main chart has labels. A loss that is logged twice spikes under one tag only.
    """
    marks = []
    if (onset := diagnosis.summary.onset) is not None:
        marks.append(Mark("onset", onset, f"onset: step {onset}", printable(diagnosis.reason)))
    for alert in diagnosis.alerts:
        is_own = alert.tag == tag or (is_main and alert.role == "loss")
        if alert.kind in ("rollback", "layer") or (
            alert.kind in ("spike", "divergence") and is_own
        ):
            marks.append(_mark(alert))
    return marks if is_main else [mark._replace(label="") for mark in marks]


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


def _table(head: Sequence[str], rows: Sequence[Sequence[object]], limit: int = _ROWS_SHOWN) -> str:
    """An HTML table. The cells must already be escaped."""
    lines = ["".join(f"<th>{name}</th>" for name in head)]
    lines += ["".join(f"<td>{cell}</td>" for cell in row) for row in rows[:limit]]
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
