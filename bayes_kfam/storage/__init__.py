"""Saving and loading. This layer knows no stored class: each registers itself."""

from bayes_kfam.storage.archive import load

__all__ = ["load"]
