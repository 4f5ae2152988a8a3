"""Curves to judge, and the outcome of judging them."""

import math
import random
from typing import NamedTuple


def noisy(values, noise=0.01, seed=0):
    rng = random.Random(seed)
    return [value + rng.gauss(0, noise) for value in values]


def falling(count=600, start=5.0, end=2.0, noise=0.01):
    return noisy([end + (start - end) * math.exp(-i / 40) for i in range(count)], noise)


def then(values, later, noise=0.01):
    return [*values, *noisy(later, noise, seed=1)]


def exploding(values, count=80, sign=1):
    return [*values, *(sign * (abs(values[-1]) + 0.1) * 1.3**i for i in range(count))]


def cosine(period, count):
    return [1e-3 * (1 + math.cos(math.pi * (i % period) / period)) / 2 for i in range(count)]


class Outcome(NamedTuple):
    alerts: list
    error: Exception | None
    report: dict

    @property
    def kinds(self):
        return [alert.kind for alert in self.alerts if alert.kind != "spike"]

    @property
    def verdict(self):
        return self.report["verdict"], self.report["cause"]
