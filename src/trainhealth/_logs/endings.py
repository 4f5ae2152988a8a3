"""How console output ends: by the first sign of a cause that no training has followed."""

import re
from collections import Counter
from typing import cast

from .._rules.journal import EndingKind
from .._text import shortened
from .series import Ending

#: The first that fits a line counts. Those with "?" may only be the effect of an earlier cause.
_PATTERNS = {
    "harmless": r"Exception (ignored|in thread)|- Logging error -|Error in atexit|_run_finalizers",
    "chained": r"During handling of the above|was the direct cause of",
    "killed": r"CANCELLED AT|DUE TO (TIME LIMIT|PREEMPTION)|job killed: walltime|TERM_(RUNLIMIT|OWNER)"
    r"|KeyboardInterrupt(:.*)?$|Detected KeyboardInterrupt|got signal: (1|2|15)\b|death signal"
    r"|^(\^C|Terminated$)|: line \d+: +\d+ Terminated",
    "hung": r"collective operation timeout|No training step for \d|Timed out (waiting|after)"
    r" \d+ ?\w+ (for|waiting)|DataLoader timed out|wait timeout after \d",
    "skip": r"(?i:warn|\bskip|retry|recover|\bif\b|\bprint\b|\braise\b)|^(\S+:)?W\d{4} ",
    "traceback": r"Traceback \(most recent call last\)|Error executing job",
    "crashed": r"(?i:(\bnan\b|\binf\b|infinite|non-?finite|invalid loss|explod)[^=:]{0,40}"
    r"\b(stop(ping|ped)?|abort(ing|ed)?|exit(ing)?|terminat(ing|ed)|quitting)\b"
    r"|\b(stopping|aborting|exiting|terminating)\b[^=:]{0,40}\b(nan|non-?finite)\b"
    r"|oom.kill event|exceeded (job )?memory limit|task \d+: out of memory|core dumped\)"
    r"|^(segmentation fault|bus error|aborted|killed)(: \d+)?$)|: line \d+: +\d+ Killed"
    r"|(CUDA|HIP) (out of memory|[Ee]rror:)|Fatal Python error|\] Check failed|NODE FAILURE",
    "crashed?": r"terminate called|^backtrace \(|ChildFailedError|failed \(exitcode: -?[1-9]"
    r"|(Exited with exit code|exits with return code =|non-zero exit status) -?[1-9]"
    r"|srun: error: .* (Killed|Aborted|Segmentation)|exited on signal|Job failed",
    "error": r"(^|[\]:)|] )([a-z_]\w*\.)*([A-Z]\w*)?(Error|Exception)(: |$)|^[a-z_][\w.]*\.[A-Z]\w+: ",
    "outlived": r"train_runtime|`Trainer.fit` stopped|\d epochs completed in",
    "finished?": r"(?i:training (is |has )?(complete|finished|done)|(finished|done) training)",
}
_SIGNS = {sign: re.compile(pattern) for sign, pattern in _PATTERNS.items()}
#: A step's line outweighs an error. A progress bar is drawn once more as a process dies, so it
#: takes this many of those. A scheduler's notice may precede the last step, and takes two steps.
STEP = 3
#: An exception that training has outlived this often is routine, as in an agent's sandbox.
_ROUTINE = 3


class EndingReader:
    """Is given the lines of a log, and word of the training steps among them."""

    def __init__(self) -> None:
        self._ending: Ending | None = None
        self._is_cause = self._is_harmless = self._was_harmless = False
        #: The first line of a traceback whose error has yet to come.
        self._traceback = self._error = ""
        self._weight = 0
        self._outlived: Counter[str] = Counter()

    @property
    def ending(self) -> Ending | None:
        is_cut_off = self._traceback and not (self._is_cause or self._is_harmless)
        return Ending("crashed", self._traceback) if is_cut_off else self._ending

    def note_progress(self, weight: int) -> None:
        self._weight -= weight
        if self._weight <= 0:
            self._outlived[self._error] += 1
            self._ending, self._traceback, self._error = None, "", ""
            self._is_cause = self._is_harmless = False

    def take(self, text: str) -> bool:
        """Returns whether lines like this one can matter."""
        text = text.strip(" \t│")
        signs = [sign for sign, pattern in _SIGNS.items() if pattern.search(text)]
        sign, text = signs[0] if signs else "skip", shortened(text, 300)
        if self._traceback and ("error" in signs or sign == "killed"):
            self._traceback, self._error = "", re.sub(r"\d|: .*", "", text.rpartition("]: ")[2])
            self._was_harmless = self._is_harmless or self._outlived[self._error] >= _ROUTINE
            self._is_harmless = False
            if self._was_harmless:
                return True
            sign = sign if sign in ("killed", "hung") else "crashed"
        if sign == "harmless":
            self._is_harmless = True
        elif sign == "chained":  # the last error of a chain is the one that nothing has caught
            self._is_harmless = self._was_harmless
            self._is_cause &= bool(self._ending and self._ending.kind != "crashed")
        elif sign == "traceback":
            self._traceback, self._weight = text, STEP
        elif sign == "outlived":
            self.note_progress(2 * STEP)
            self._ending = Ending("finished", text)
        elif sign not in ("skip", "error") and not (self._is_cause or self._is_harmless):
            if "?" not in sign or not self._ending or self._ending.kind == "finished":
                self._ending, self._is_cause = (
                    Ending(cast(EndingKind, sign.strip("?")), text),
                    "?" not in sign,
                )
                self._weight = 2 * STEP if "slurmstepd" in text else STEP
        return bool(signs)
