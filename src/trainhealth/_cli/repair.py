"""`trainhealth repair`: where each clean copy goes, and what must not be overwritten.

Everything that can be refused is refused before the first file is written, and each file appears
whole or not at all.
"""

import io
import os
import stat
from collections import Counter
from pathlib import Path

from .._fs import OWNER_ONLY, local_path, replacing
from .._logs.files import JSON_SUFFIXES, File, InputError, explain, files_at
from .._logs.json_logs import (
    document_text,
    is_json_lines,
    looks_like_json,
    make_strict,
    parse_document,
    parse_line,
)
from .._logs.lines import Line, why_not_text
from .._logs.series import Progress
from .._report.terminal import complain, progress_bar, show
from .._text import counted, printable

_CHANGES_SHOWN = 40


def repair(path: str, output: str, *, force: bool) -> int:
    """Write clean copies of the logs at a path, and return the exit status."""
    if (out := local_path(output)) is None:
        raise InputError("the output must be a path on this machine")
    failures: list[str] = []
    try:
        files = files_at(path, lambda error: failures.append(f"{error.filename}: {explain(error)}"))
    except (InputError, OSError) as error:
        raise InputError(f"cannot read {path}: {explain(error)}") from None
    logs = [file for file in files if file.named or file.holds_events() or _has_json_name(file)]
    if not logs:
        raise InputError(f"{path} holds no event files and no JSON")
    targets = [_target(file, path, out) for file in logs]
    _check_targets(path, out, files, targets, force)

    totals: dict[str, Counter[str]] = {}  # counters go on from one file of a run to the next
    for file, target in zip(logs, targets, strict=True):
        try:
            with progress_bar(file.size, "Repairing") as progress:
                run_totals = totals.setdefault(os.path.dirname(file.path), Counter())
                changes = _repair_file(file, target, _mode(file, path), run_totals, progress)
        except (InputError, OSError) as error:
            failures.append(f"{getattr(error, 'filename', None) or file.path}: {explain(error)}")
        else:
            _show_changes(file, target, changes)
    if others := len(files) - len(logs):
        show(f"Not copied: {counted(others, 'file')} other than event files and JSON.")
    for failure in failures:
        complain(f"cannot repair {failure}")
    return 2 if failures else 0


def _has_json_name(file: File) -> bool:
    return file.name.lower().endswith(JSON_SUFFIXES)


def _target(file: File, path: str, out: str) -> str:
    if not file.named:
        return os.path.join(out, os.path.relpath(file.path, local_path(path) or path))
    holds_events = file.holds_events()
    # TensorBoard would not read an event file by any other name, so that must be a directory's.
    is_directory = holds_events and "tfevents" not in os.path.basename(out)
    if (
        os.path.isdir(out)
        or not os.path.basename(out)
        or (is_directory and not os.path.exists(out))
    ):
        prefix = "events.out.tfevents." if holds_events and "tfevents" not in file.name else ""
        return os.path.join(out, prefix + file.name)
    return out


def _check_targets(path: str, out: str, files: list[File], targets: list[str], force: bool) -> None:
    source = local_path(path)
    if source and os.path.isdir(source):
        inside = os.path.join(os.path.realpath(source), "")
        if any(os.path.realpath(target).startswith(inside) for target in targets):
            raise InputError(f"{out} would put files into the input, which is never changed")
        if os.path.exists(out) and not os.path.isdir(out):
            raise InputError(f"{out} is a file, and the copy of a directory needs a directory")
    existing = [target for target in targets if os.path.lexists(target)]
    inputs = {_identity(file.path) for file in files} if source and existing else set()
    for target in existing:
        if os.path.exists(target) and _identity(target) in inputs:
            raise InputError(f"{target} is the input, which is never changed")
    if existing and not force:
        raise InputError(f"{existing[0]} exists: give --force to overwrite it")


def _identity(path: str) -> tuple[int, int]:
    status = os.stat(path)
    return status.st_dev, status.st_ino


def _mode(file: File, root: str) -> int:
    """The permissions of a copy: nobody may read it who could not read the file under `root`."""
    source, top = local_path(file.path), local_path(root)
    if not (source and top and os.path.isfile(source)):  # a remote file, or a pipe
        return OWNER_ONLY
    mode = os.stat(source).st_mode & 0o666 | OWNER_ONLY
    for folder in Path(source).parents:
        for may_enter, rights in ((stat.S_IXGRP, stat.S_IRWXG), (stat.S_IXOTH, stat.S_IRWXO)):
            if folder.is_relative_to(top) and not folder.stat().st_mode & may_enter:
                mode &= ~rights
    return mode


def _repair_file(
    file: File, target: str, mode: int, totals: Counter[str], progress: Progress
) -> list[str]:
    if file.holds_events():
        from .repair_events import repair_events  # imports numpy

        return repair_events(file, target, mode, totals, progress)
    data = file.read_whole()
    if reason := why_not_text(data):
        raise InputError(reason)
    if not (plain := document_text(data)).strip():
        raise InputError("it is empty")
    if not (looks_like_json(plain) or _has_json_name(file)):
        raise InputError("it is neither an event file nor JSON")
    strict, quoted = make_strict(plain)
    changes = [f'{counted(n, "bare " + name)} became "{name}"' for name, n in quoted.items()]
    texts = enumerate(io.StringIO(strict, newline=""), 1)
    lines = [Line(number, text, not text.endswith(("\n", "\r"))) for number, text in texts]
    if is_json_lines([line for line in lines if line.text.strip()], file.name.lower()):
        strict = "".join(line.text for line in lines if _is_whole(line, changes))
    else:
        parse_document(strict)
    if plain.encode() != data:
        changes.append("the text is now plain UTF-8, with nothing around the JSON")
    with replacing(target, mode) as copy:
        copy.write(strict.encode())
    return changes


def _is_whole(line: Line, changes: list[str]) -> bool:
    try:
        if line.text.strip():
            parse_line(line)
    except InputError:
        cause = "was cut off" if line.may_be_cut else "is torn or no JSON"
        changes.append(f"line {line.number} {cause}, and is left out")
        return False
    return True


def _show_changes(file: File, target: str, changes: list[str]) -> None:
    if len(changes) > _CHANGES_SHOWN + 1:
        changes = [*changes[:_CHANGES_SHOWN], f"and {len(changes) - _CHANGES_SHOWN:,} more changes"]
    lines = [
        f"{file.path} -> {target}",
        *(f"  {change}" for change in changes or ["nothing to change"]),
    ]
    show("\n".join(map(printable, lines)))
