"""`watch`: measuring a model's layers now and then. The rules are in `_rules`."""

from .watcher import LayerWatcher, watch

__all__ = ["LayerWatcher", "watch"]
