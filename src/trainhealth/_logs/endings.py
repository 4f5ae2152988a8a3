"""Reads how a job ended from its console output: by the first cause that no training followed."""

import math
import re
from collections import Counter

from .._rules.journal import EndingKind
from .._text import shortened
from .series import Ending

#: How a shell begins its line about a process that a signal has ended.
_SHELL = r"(: line \d+: \d+|^zsh:) "
_FAULTS = r"(killed|aborted|segmentation fault|bus error|illegal instruction)"
_NONFINITE = (
    r"(\bnan\b|\b(is|was|or|got) inf\b|\binf (loss|grad|value|detected)|infinite|non-?finite"
    r"|invalid loss|(loss|grad)[\w ]{0,16}explod|exploding (loss|grad))"
)
#: What a line can show. The first that matches counts.
_PATTERNS = {
    # The traceback that belongs to this line does not end the process.
    "harmless": r"Exception (?:ignored|in thread)|- Logging error -|Error in atexit"
    r"|in _run_finali|queues\.py.* in _feed$",
    "chained": r"During handling of the above|was the direct cause of",
    "helper": rf"{_SHELL}.*(tensorboard|nvidia-smi)",
    "kill": r"\*\*\* .*CANCELLED|job killed: walltime|TERM_(RUNLIMIT|OWNER|PREEMPT|ADMIN)"
    r"|^(\^C|Terminated$)|(^|: |Detected )KeyboardInterrupt\b|got signal: (1|2|15)\b|death signal"
    r"|by signal: (Terminated|Interrupt|Hangup)|: line \d+: \d+ Terminated",
    "timeout": r"collective operation timeout|No training step for \d|DataLoader timed out"
    r"|Timed out (waiting|after) \d+ ?\w+ (for|waiting)|wait timeout after \d|watchdog got stuck",
    "traceback": r"Traceback \(most recent call last\)",
    "remark": r"(?i:warn|\bskip|retry|recover|fall\w* back|\bno nan|\bif\b|\bprint\b|\braise\b)"
    r"|^(\S+:)?W\d{4} |call to cuInit",
    "abort": rf"(?i:{_NONFINITE}[^=:]{{0,40}}"
    r"\b(stop(ping|ped)?|abort(ing|ed)?|exit(ing)?|terminat(ing|ed)|quitting)\b"
    r"|\b(stopping|aborting|exiting|terminating)\b[^=:]{0,40}\b(nan|non-?finite)\b"
    r"|oom.kill event|exceeded (job )?memory limit|task \d+: out of memory|job killed: \w*mem"
    rf"|core dumped\)|^(\d\S+ )?{_FAULTS}(: \d+)?$|{_SHELL}{_FAULTS})"
    r"|(CUDA|HIP) (out of memory|[Ee]rror:)|Fatal Python error|\] Check failed|TERM_MEMLIMIT"
    r"|Reason: OOMKilled",
    "signal": r"failed \(exitcode: -(2|15)\)|srun: error: .* Terminated$|(?i:receiv\w+ SIGTERM)",
    "failure": r"terminate called|^backtrace \(|ChildFailedError|failed \(exitcode: -?[1-9]"
    r"|((Exited|terminated) with (exit )?code|with return code =|non-zero exit status) -?[1-9]"
    rf"|srun: error: (?i:.* {_FAULTS}|node failure)|exited on signal|Error executing job"
    r"|Exception during training|^(Syntax|Indentation)Error: ",
    "error": r"(^|[\]:)|] )([a-z_]\w*\.)*([A-Z]\w*)?(Error|Exception)(: |:?$)"
    r"|^[a-z_][\w.]*\.[A-Z]\w+: ",
    "resumed": r"Training continues at step \d",
    "summary": r"train_runtime|`Trainer.fit` stopped|\d epochs completed in"
    r"|^Successfully completed\.$",
    "done": r"(?i:training (is |has )?(complete|finished|done)|(finished|done) training)",
}
_SIGNS = {sign: re.compile(pattern) for sign, pattern in _PATTERNS.items()}
_CAUSES: dict[str, EndingKind] = {"kill": "killed", "timeout": "hung", "abort": "crashed"}
#: These stand only where no cause shows. A job script may echo "done" whatever has happened.
_EFFECTS: dict[str, EndingKind] = {"signal": "killed", "failure": "crashed", "done": "finished"}

#: How much a line shows that the job is alive. One `STEP` cancels an ending. A progress bar is
#: drawn once more as a process dies, and a dying job prints hundreds of other lines.
STEP, TICK, CHATTER = 300, 100, 1
#: The steps that a dying job may still print: until a scheduler's notice takes effect, and as
#: detectron2 flushes its metrics.
_LATE_STEPS = {"CANCELLED": 4, "Exception during training": 1}
#: LSF puts its report on a job above the job's output.
_REPORT_IS_ABOVE = "The output (if any) follows"
#: An exception that training has outlived this often is routine, as in an agent's sandbox.
_ROUTINE = 3


class EndingReader:
    """Finds the ending in the lines of a log. The caller says which of them show progress."""

    def __init__(self) -> None:
        self._outlived: Counter[str] = Counter()
        self._clear()

    def _clear(self) -> None:
        self._ending: Ending | None = None
        self._has_cause = self._was_harmless = False
        #: Tracebacks whose error is still to come, and how many are harmless. Ranks interleave.
        self._open = self._harmless = 0
        self._error_type = ""
        self._progress_needed = 0.0

    @property
    def ending(self) -> Ending | None:
        if self._open > self._harmless and not self._has_cause:
            return Ending("crashed", "Traceback (most recent call last):")
        return self._ending

    def note_progress(self, weight: int) -> None:
        if self._progress_needed > weight:
            self._progress_needed -= weight
        elif self._progress_needed:
            self._outlived[self._error_type] += 1
            self._clear()

    def take(self, line: str) -> bool:
        """Read a line. Returns False if lines like it say nothing about an ending."""
        line = " ".join(line.split()).strip("│ ")
        signs = [sign for sign, pattern in _SIGNS.items() if pattern.search(line)]
        if self._ending and self._ending.kind != "finished" and _REPORT_IS_ABOVE in line:
            self._progress_needed = math.inf
        if not signs or signs[0] == "helper" or (signs[0] == "remark" and "error" not in signs):
            return _REPORT_IS_ABOVE in line
        sign, text = signs[0], shortened(line, 300)
        if sign == "harmless" or "traceback" in signs:
            self._harmless += len(_SIGNS["harmless"].findall(line))
            self._open += len(_SIGNS["traceback"].findall(line))
        elif sign == "chained":  # the last error of a chain is the one that nothing has caught
            self._harmless += self._was_harmless
            self._has_cause &= bool(self._ending and self._ending.kind != "crashed")
        elif self._open and ("error" in signs or "KeyboardInterrupt" in line):
            self._end_traceback(sign, text)
        elif sign in ("resumed", "summary"):
            self._clear()
            self._ending = Ending("finished", text) if sign == "summary" else None
        else:
            self._note(sign, text)
        late = sum(steps for notice, steps in _LATE_STEPS.items() if notice in line)
        self._progress_needed = max(self._progress_needed, STEP * (1 + late))
        return True

    def _end_traceback(self, sign: str, text: str) -> None:
        # A RuntimeError may be anything, so its message is part of its type.
        self._error_type = re.sub(r"\d|(?<!RuntimeError): .*", "", text.rpartition("]: ")[2])
        is_routine = sign not in _CAUSES and self._outlived[self._error_type] >= _ROUTINE
        self._was_harmless = self._harmless > 0 or is_routine
        self._open, self._harmless = self._open - 1, max(self._harmless - 1, 0)
        if not self._was_harmless:
            self._note(sign if sign in (*_CAUSES, "failure") else "abort", text)

    def _note(self, sign: str, text: str) -> None:
        if sign in _CAUSES and not self._has_cause:
            self._ending, self._has_cause = Ending(_CAUSES[sign], text), True
        elif sign in _EFFECTS and (not self._ending or self._ending.kind == "finished"):
            self._ending = Ending(_EFFECTS[sign], text)
