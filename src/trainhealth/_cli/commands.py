"""The commands, their options and their exit status."""

import argparse
import contextlib
import math
import os
import re
import tempfile
import time
import traceback
import uuid
from collections.abc import Sequence
from typing import TYPE_CHECKING, NoReturn

from .. import __version__
from .._logs.files import InputError, ScratchError, explain
from .._report.terminal import complain
from .._text import printable

if TYPE_CHECKING:
    from .._alerts.webhook import Webhook

WEBHOOK_VARIABLE = "TRAINHEALTH_WEBHOOK"


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return {"report": _report, "run": _run, "repair": _repair}[options.command](options)
    except (InputError, OSError, ScratchError, MemoryError) as error:
        path = getattr(error, "filename", None)
        complain(f"{path}: {explain(error)}" if path else explain(error))
        return 2
    except KeyboardInterrupt:
        return 130
    except Exception:
        traceback.print_exc()  # Python's own status for this is 1, which would mean a dead run
        return 2


def _report(options: argparse.Namespace) -> int:
    from .._report.diagnosis import Overrides
    from .report import follow, present, reports_on

    if options.webhook and not options.follow:
        raise InputError("--webhook alerts on a live run, so it needs --follow")
    if options.max_silence and not options.follow:
        raise InputError("--max-silence alerts on a live run, so it needs --follow")
    webhook = _webhook(options.webhook) if options.follow else None
    overrides = Overrides(tuple(_patterns(options)), options.patience, options.sensitivity)
    reports = reports_on(options.paths, overrides, growing=options.follow, html=options.html)
    with contextlib.closing(reports):
        if options.follow:
            return follow(reports, webhook, as_json=options.json, max_silence=options.max_silence)
        report = next(reports)
        present(report, as_json=options.json)
        return report.status


def _run(options: argparse.Namespace) -> int:
    from .._attach.options import Options
    from .run import run

    _webhook(options.webhook)  # a wrong URL is an error now, and not at the first step
    settings = {
        "tags": _patterns(options),
        "patience": options.patience,
        "sensitivity": options.sensitivity,
        "max_silence": options.max_silence,
        "hang": "exit" if options.exit_on_hang else None,
    }
    name = f"{time.strftime('%Y-%m-%d_%H-%M-%S')}_{os.getpid()}"
    chosen = Options(
        watchdog={key: value for key, value in settings.items() if value},
        webhook=options.webhook or os.environ.get(WEBHOOK_VARIABLE),
        protect=options.protect or options.rollback,
        rollback=options.rollback,
        directory=os.path.abspath(os.path.join("trainhealth-runs", name)),
        marker=os.path.join(tempfile.gettempdir(), f"trainhealth-{uuid.uuid4().hex}"),
    )
    return run(options.program, chosen, is_module=options.is_module)


def _patterns(options: argparse.Namespace) -> list[str]:
    return [
        pattern for given in options.tags for pattern in dict.fromkeys([given, *given.split(",")])
    ]


def _webhook(given: str | None) -> "Webhook | None":
    if not (url := given or os.environ.get(WEBHOOK_VARIABLE)):
        return None
    from .._alerts.webhook import Webhook

    try:
        return Webhook(url)
    except ValueError as error:
        raise InputError(f"{'--webhook' if given else WEBHOOK_VARIABLE}: {error}") from None


def _repair(options: argparse.Namespace) -> int:
    from .repair import repair

    return repair(options.path, options.output, force=options.force)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # After a misspelled --webhook, argparse would repeat the secret.
        super().error(printable(re.sub(r"https?://\S+", "<URL>", message)))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="trainhealth", description="Diagnose and repair training logs.")
    parser.add_argument("--version", action="version", version=f"trainhealth {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)

    report = commands.add_parser(
        "report",
        help="say whether runs are healthy, and where to resume from",
        description="Say whether runs are healthy, what went wrong, and where to resume from. "
        "The settings of a run's own watchdog take the place of the defaults.",
        epilog="Exit status: 0 healthy, 1 dead or diverged, 2 not read, or wrong usage.",
    )
    report.add_argument(
        "paths",
        nargs="+",
        metavar="PATH",
        help="a log (events, console output, CSV, JSON, W&B, MLflow), a directory of them, "
        "or - for standard input",
    )
    _add_rules(report)
    report.add_argument("--json", action="store_true", help="write JSON, for scripts")
    report.add_argument("--html", metavar="FILE", help="also write one web page, with charts")
    report.add_argument(
        "--follow", action="store_true", help="keep watching, until all runs are dead or Ctrl-C"
    )
    report.add_argument(
        "--max-silence",
        type=_duration,
        metavar="TIME",
        help="with --follow, alert when a run logs nothing for this long, such as 90s, 20m or 2h",
    )
    report.add_argument(
        "--webhook",
        metavar="URL",
        help=f"with --follow, post alerts here; ${WEBHOOK_VARIABLE} keeps the URL out of ps",
    )

    run = commands.add_parser(
        "run",
        allow_abbrev=False,
        usage="%(prog)s [options] (SCRIPT | -m MODULE) [ARGS ...]",
        help="watch or protect a training script, with no edit",
        description="Run a script, unchanged, and watch its training: a dead run is stopped, and "
        "divergence, hangs and crashes send an alert. SCRIPT may also be a command such as "
        "torchrun.",
        epilog="Exit status: the script's own. A stopped run ends with 1, and a hung one with 124.",
    )
    run.add_argument(
        "--protect", action="store_true", help="skip bad steps, and name the sample or the module"
    )
    run.add_argument(
        "--rollback",
        action="store_true",
        help="also go back to earlier weights if training still diverges",
    )
    run.add_argument(
        "--max-silence",
        type=_duration,
        metavar="TIME",
        help="no progress for this long, such as 90s or 20m, is a hang (default: learned)",
    )
    run.add_argument(
        "--exit-on-hang", action="store_true", help="end a hung job, so that it can be restarted"
    )
    _add_rules(run)
    run.add_argument(
        "--webhook",
        metavar="URL",
        help=f"post alerts here; ${WEBHOOK_VARIABLE} keeps the URL out of ps",
    )
    run.add_argument(
        "-m", dest="is_module", action="store_true", help="run a module, as python -m does"
    )
    run.add_argument("program", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)

    repair = commands.add_parser(
        "repair",
        help="write a clean copy of event files or JSON",
        description="Write a clean copy, and say what was changed. The input is never changed.",
        epilog="Exit status: 0 all was written, 2 something could not be read or written.",
    )
    repair.add_argument("path", metavar="PATH", help="an event file, JSON, or a directory of them")
    repair.add_argument(
        "-o", "--output", required=True, metavar="OUT", help="the file or directory to write"
    )
    repair.add_argument("-f", "--force", action="store_true", help="overwrite files at OUT")
    return parser


def _add_rules(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--tags",
        action="append",
        default=[],
        metavar="GLOB",
        help="the tags to judge, in any letter case; repeat for more (default: *loss*)",
    )
    command.add_argument(
        "--patience",
        type=_whole_number,
        metavar="N",
        help="this many non-finite values in a row make a run dead (default: 5)",
    )
    command.add_argument(
        "--sensitivity",
        type=_positive_number,
        metavar="X",
        help="2 sees a divergence in half the rise, 0.5 needs twice the rise (default: 1)",
    )


def _whole_number(text: str) -> int:
    if not re.fullmatch("[0-9]{1,18}", text) or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number above 0, not {text!r}")
    return int(text)


def _duration(text: str) -> float:
    """Parse a time such as 20m into seconds."""
    found = re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]+)?)([smh]?)", text)
    if not found or not float(found[1]):
        raise argparse.ArgumentTypeError(f"must be a time such as 90s, 20m or 2h, not {text!r}")
    return float(found[1]) * {"m": 60, "h": 3600}.get(found[2], 1)


def _positive_number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if not 0 < number < math.inf:
        raise argparse.ArgumentTypeError(f"must be a number above 0, not {text!r}")
    return number
