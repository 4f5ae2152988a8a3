"""`watch`: measuring a model's layers now and then. The rules are in `_rules`."""

from .watcher import LayerWatcher, check_learning, watch

__all__ = ["LayerWatcher", "check_learning", "watch"]
