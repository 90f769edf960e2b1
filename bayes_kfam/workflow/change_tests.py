"""Change tests of the same windows by different methods, side by side."""

from typing import Any


def is_change_test(result: Any) -> bool:
    return hasattr(result, "log_ratio")


def compare_tests(tests: dict[str, Any]) -> Any:
    raise NotImplementedError
