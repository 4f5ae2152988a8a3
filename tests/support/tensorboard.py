"""The real TensorBoard server, on loopback."""

import contextlib
import json
import re
import subprocess
import sys
import urllib.error
import urllib.parse
import urllib.request

from support.processes import wait_for

#: `--load_fast` for each of TensorBoard's loaders.
LOADERS = {"rust": "true", "python": "false"}

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


class Server:
    def __init__(self, url):
        self.url = url

    def get(self, route, **query):
        with _direct.open(f"{self.url}data/{route}?{urllib.parse.urlencode(query)}") as response:
            return json.load(response)

    def plugin(self, route, **query):
        """None while the server does not know the run or the tag."""
        try:
            return self.get(f"plugin/{route}", **query)
        except urllib.error.HTTPError as error:
            if error.code not in (400, 404):
                raise
            return None

    def scalars(self, run, tag):
        points = self.plugin("scalars/scalars", run=run, tag=tag) or []
        return [(step, value) for _, step, value in points]


@contextlib.contextmanager
def tensorboard(logdir, loader):
    """Yields once every run has been read up to its scalar "end", which it must log last."""
    command = [sys.executable, "-m", "tensorboard.main", "--logdir", str(logdir)]
    command += ["--host", "127.0.0.1", "--port", "0", "--load_fast", LOADERS[loader]]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            urls = (re.search(r"http://127\.0\.0\.1:\d+/", line) for line in process.stderr)
            server = Server(next(filter(None, urls))[0])
            runs = [path.name for path in logdir.iterdir()]
            wait_for(lambda: all(server.scalars(run, "end") for run in runs))
            yield server
        finally:
            process.terminate()
