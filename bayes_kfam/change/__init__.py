"""Tests of two windows, searches of a series, and a live monitor."""

from bayes_kfam.change.monitor.alarm import Alarm
from bayes_kfam.change.monitor.watch import Monitor
from bayes_kfam.change.search.changes import Changes
from bayes_kfam.change.search.detect import detect_changes, detect_each
from bayes_kfam.change.two_windows.outcome import ChangeTest
from bayes_kfam.change.two_windows.two_sample import change_test

__all__ = [
    "Alarm",
    "ChangeTest",
    "Changes",
    "Monitor",
    "change_test",
    "detect_changes",
    "detect_each",
]
