"""Every released name is still there, and takes every call that it took."""

import inspect
import json
import pkgutil

import pytest

from tests.released_interface import RECORD, flags, members_of

RELEASED = json.loads(RECORD.read_text())


def check_calls(function, released):
    signature = inspect.signature(function)
    named = [each for each in released if not each.startswith("*")]
    positional = [each.rstrip("=") for each in named if not each.startswith(".")]
    assert list(signature.parameters)[: len(positional)] == positional
    signature.bind(*positional, **{each.strip(".="): 0 for each in named if each.startswith(".")})
    signature.bind(**{each.strip("."): 0 for each in named if not each.endswith("=")})
    kinds = {each.kind.name for each in signature.parameters.values()}
    assert "VAR_KEYWORD" in kinds or not any(each.startswith("**") for each in released)


@pytest.mark.parametrize("owner", sorted({name.split(":")[0] for name in RELEASED["names"]}))
def test_released_calls_still_bind(owner):
    found = pkgutil.resolve_name(owner)
    for name, released in RELEASED["names"].items():
        path, _, member = name.partition(":")
        if path == owner:
            assert not member or member in members_of(found) | {"__call__"}, name
            if released is not None:
                check_calls(getattr(found, member) if member else found, released)


@pytest.mark.parametrize(
    "changed",
    [lambda y, x, *, seed=0: 0, lambda x, y: 0, lambda x, y, *, seed: 0, lambda x, y, z, seed=0: 0],
    ids=["reordered", "removed", "no default", "newly required"],
)
def test_a_breaking_change_is_caught(changed):
    with pytest.raises((AssertionError, TypeError)):
        check_calls(changed, ["x", "y", ".seed="])


def test_released_flags_and_their_choices_remain():
    now = flags()
    for flag, choices in RELEASED["flags"].items():
        assert set(choices) <= set(now[flag]), flag
