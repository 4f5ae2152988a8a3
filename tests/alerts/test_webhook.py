import copy
import os
import pickle
import socket
import threading
import time
from email.utils import formatdate

import pytest

from support.chat_server import SECRET, ChatServer
from support.processes import run_python, wait_for
from trainhealth import Alert, NonFiniteLossError, Watchdog, Webhook
from trainhealth._alerts import sender, webhook

SPIKE = Alert("spike", "loss", 7, "It spiked.", run="runs/a")
STOP = Alert("stopped", "loss", 9, "It died.")


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(sender, "_FIRST_BACKOFF", 0.001)


def send(url, *alerts, **options):
    hook = Webhook(url, **options)
    for alert in alerts:
        hook(alert)
    assert hook.flush()
    return hook


def kinds(server):
    return [body["kind"] for body in server.bodies]


def test_alerts_arrive_in_order_as_json_with_run_and_host():
    with ChatServer() as server:
        send(server.url + "\n", SPIKE, STOP)
    assert kinds(server) == ["spike", "stopped"]
    assert server.headers[0]["Content-Type"] == "application/json"
    assert server.bodies[0] == {
        "version": 1,
        "kind": "spike",
        "tag": "loss",
        "step": 7,
        "message": "It spiked.",
        "run": "runs/a",
        "host": socket.gethostname(),
        "skipped": 0,
        "text": f"[trainhealth] spike\nIt spiked.\nRun 'runs/a' on {socket.gethostname()}.",
    }


@pytest.mark.parametrize(("format", "key"), [("slack", "text"), ("discord", "content")])
def test_the_format_can_be_chosen(format, key):
    with ChatServer((204,)) as server:
        send(server.url, SPIKE, format=format)
    assert ["It spiked." in body[key] and "kind" not in body for body in server.bodies] == [True]


def test_a_call_returns_while_the_server_is_still_silent():
    with ChatServer() as server:
        server.open.clear()
        hook = Webhook(server.url, timeout=1000)
        hook(SPIKE)
        wait_for(lambda: server.bodies)
        hook(STOP)
        assert kinds(server) == ["spike"]
        server.open.set()
        assert hook.flush()
    assert kinds(server) == ["spike", "stopped"]


def test_no_thread_is_left_once_all_is_sent():
    with ChatServer() as server:
        send(server.url, SPIKE)
    wait_for(lambda: "trainhealth-webhook" not in [t.name for t in threading.enumerate()])


@pytest.mark.parametrize(
    "answer",
    [
        lambda: (429, {"Retry-After": "0.3"}),
        lambda: (429, {}, '{"retry_after": 0.3}'),
        lambda: (503, {"Retry-After": formatdate(time.time() + 1.6, usegmt=True)}),
    ],
    ids=["seconds", "body", "date"],
)
def test_a_request_to_wait_is_honoured(answer, logged):
    with ChatServer(answer()) as server:
        send(server.url, SPIKE)
    first, second = server.times
    assert second - first >= 0.3
    assert not logged()


@pytest.mark.parametrize("wait", ["soon", "nan", "inf", "-5", "1:2", ""])
def test_an_unreadable_request_to_wait_still_gives_a_retry(wait):
    with ChatServer((429, {"Retry-After": wait})) as server:
        send(server.url, SPIKE)
    assert len(server.bodies) == 2


def test_retries_are_bounded_and_the_next_alert_still_goes(logged):
    with ChatServer(*[(500,)] * 5) as server:
        send(server.url, SPIKE, STOP)
    assert kinds(server) == ["spike"] * 5 + ["stopped"]
    assert logged() == ["A webhook could not deliver a 'spike' alert: HTTP 500."]


@pytest.mark.parametrize("status", [302, 400, 404])
def test_a_refusal_or_redirect_is_reported_once_and_not_retried(status, logged):
    with ChatServer(*[(status, {"Location": "/moved"}, f"no such hook {SECRET}")] * 2) as server:
        send(server.url, SPIKE, SPIKE)
    assert len(server.bodies) == 2
    assert logged() == [f"A webhook could not deliver a 'spike' alert: HTTP {status}."]


def test_a_refused_connection_is_reported_without_the_url(logged):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        send(f"http://127.0.0.1:{closed.getsockname()[1]}/{SECRET}", SPIKE, timeout=0.5)
    [warning] = logged()
    assert "could not deliver" in warning
    assert SECRET not in warning


def test_a_silent_server_times_out(logged):
    with ChatServer() as server:
        server.open.clear()
        send(server.url, SPIKE, timeout=0.05)
    assert "TimeoutError" in logged()[0]


def test_a_login_in_the_url_becomes_basic_authentication():
    with ChatServer() as server:
        send(server.url.replace("//", "//me:p%40ss@"), SPIKE)
    assert server.headers[0]["Authorization"] == "Basic bWU6cEBzcw=="


def test_a_flood_is_throttled_and_the_last_alert_counts_the_rest():
    with ChatServer() as server:
        send(server.url, *[SPIKE] * 500, STOP)
    assert len(server.bodies) <= 12
    assert kinds(server)[-1] == "stopped"
    assert sum(1 + body["skipped"] for body in server.bodies) == 501


def test_a_slow_server_gets_the_last_alert_instead_of_the_backlog(monkeypatch):
    monkeypatch.setattr(sender, "_GRACE", -1)
    with ChatServer() as server:
        server.open.clear()
        hook = Webhook(server.url)
        hook(SPIKE)
        wait_for(lambda: server.bodies)
        for alert in (SPIKE, STOP, SPIKE):
            hook(alert)
        server.open.set()
        hook.flush()
    assert kinds(server) == ["spike", "stopped"]


def test_a_watchdog_raises_only_after_delivery_even_through_a_filter():
    with ChatServer((429, {"Retry-After": "0.2"})) as server:
        hook = Webhook(server.url)
        with pytest.raises(NonFiniteLossError):
            Watchdog(1, alerts=[lambda alert: hook(alert)]).update(float("nan"))
        assert kinds(server) == ["stopped", "stopped"]


def test_a_watchdog_does_not_wait_for_a_hung_server_for_ever(monkeypatch, logged):
    monkeypatch.setattr(webhook, "_SPARE_SECONDS", -999.9)
    with ChatServer() as server:
        server.open.clear()
        with pytest.raises(NonFiniteLossError):
            Watchdog(1, alerts=[Webhook(server.url, timeout=1000)]).update(float("nan"))
        assert "Stopped waiting for a webhook" in logged()[-1]


def test_the_url_is_in_no_repr_state_or_pickle_and_copies_still_work():
    with ChatServer() as server:
        hook = send(server.url, SPIKE)
        watchdog = Watchdog(alerts=[hook])
        shown = [hook, vars(hook), watchdog.state_dict(), pickle.dumps(watchdog)]
        assert SECRET not in repr(shown)
        for duplicate in (copy.deepcopy(hook), pickle.loads(pickle.dumps(hook))):
            duplicate(STOP)
            duplicate.flush()
    assert kinds(server) == ["spike", "stopped", "stopped"]


def test_a_pickle_opened_in_another_process_says_why_it_cannot_send(monkeypatch, logged):
    with ChatServer() as server:
        saved = pickle.dumps(Webhook(server.url))
        monkeypatch.setattr(webhook, "_urls", {})
        hook = pickle.loads(saved)
        hook(SPIKE)
        hook.flush()
    assert "create a new Webhook" in logged()[0]


@pytest.mark.parametrize(
    "url", ["{}", "file:///{}", "https:///{}", "http://127.0.0.1:{}", "http://127.0.0.1/a {}"]
)
def test_a_bad_url_is_refused_without_being_shown(url):
    with pytest.raises(ValueError, match="must start with https://") as caught:
        Webhook(url.format(SECRET))
    assert SECRET not in str(caught.value)
    assert caught.value.__context__ is None


def test_a_url_given_as_a_sink_is_refused_without_being_shown():
    with pytest.raises(TypeError, match=r"Webhook\(url\)") as caught:
        Watchdog(alerts=[f"http://127.0.0.1/{SECRET}"])
    assert SECRET not in str(caught.value)


DYING = """
import atexit, multiprocessing, sys

def work(hook, tag):
    from trainhealth import Alert
    hook(Alert("finding", tag, 0, "last words"))

if __name__ == "__main__":
    atexit.register(lambda: work(hook, "atexit"))  # runs after the webhook's own handler
    from trainhealth import Webhook
    hook = Webhook(sys.argv[1])
    work(hook, "first")
    for method in set(multiprocessing.get_all_start_methods()) - {"forkserver"}:
        worker = multiprocessing.get_context(method).Process(target=work, args=(hook, method))
        worker.start()
        worker.join()
    work(hook, "crash")
    assert "torch" not in sys.modules
    raise SystemExit(3)
"""


def test_the_last_alerts_of_a_process_and_its_workers_arrive_once(tmp_path):
    (tmp_path / "dying.py").write_text(DYING)
    with ChatServer() as server:
        done = run_python(tmp_path / "dying.py", server.url, check=False)
    assert done.returncode == 3, done.stderr
    tags = sorted(body["tag"] for body in server.bodies if body["tag"] != "fork")
    assert tags == ["atexit", "crash", "first", "spawn"]
    assert len(server.bodies) == len(tags) + hasattr(os, "fork")
