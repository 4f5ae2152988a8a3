"""Reading the error with which an integration stops a run."""

import json
import re
from pathlib import Path


def named_checkpoint(error):
    found = re.search("Resume from '(.+)', the last checkpoint", str(error))
    return found and Path(found[1])


def named_indices(error):
    return [json.loads(it) for it in re.findall(r"dataset indices (\[.*?\])", str(error))]


def names_in(folder, pattern="*"):
    return sorted(path.name for path in Path(folder).glob(pattern))
