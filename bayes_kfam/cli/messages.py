"""The library's messages, with their remedies rewritten as options of the command."""

import re

from bayes_kfam.cli.target import FAMILIES

#: The library's arguments that the command has too, and the option for each.
OPTIONS = {
    name: f"--{name.replace('_', '-').removeprefix('random-')}"
    for name in (
        *(
            "alpha",
            "dependence",
            "draws",
            "exposure",
            "family",
            "fdr",
            "max_rank",
            "method",
            "min_size",
        ),
        *("missing", "random_seed", "relearn", "run_length", "statistic", "target", "trials"),
        *("censored", "offset"),
    )
}
_NAME, _FAMILY = "|".join(OPTIONS), "|".join(FAMILIES)
#: Patterns in the library's wording, and what the command says in their place.
_PHRASES = {
    r"convert it with astype\('category'\)": "list it in --categories",
    r"([Cc])onvert it with pandas\.to_numeric": r"\1onvert them to plain numbers",
    r"give it a one-hot encoding \(pandas\.get_dummies\)": "pick others with --columns",
    r"Pass other columns as the family's `covariates`": "Pick them with --columns",
    r"Make y an ordered categorical": "List them in --order, lowest first",
    r", as from `status == 'alive'`": "",
    r"mark it as missing": "name it with --missing-marker",
    r"make it the index": "pass it as --time",
    r"`columns\(\)` lists": "--json lists",
    r"(?<=[Ll]ower )the model's ": "",
    r"the family's `(\w+)`": r"the family's \1 (in Python)",
    rf"([Uu]se) (?:the ({_FAMILY}) family|`({_FAMILY})`)": r"\1 --family \2\3",
    r"^y\b": "The target",
    r"(?<=, but )y\b": "the target",
    r"^X\b": "The table",
    r"\b(of|but|and) X(?= |$|[.,])": r"\1 the table",
}
_ARGUMENT = re.compile(
    rf"""\b(?P<name>{_NAME})=(?P<values>(?:['"]\w+['"](?:,? or (?=['"]))?)+|[0-9])"""
    rf"|`(?P<cited>\w+)`|^(?P<subject>{_NAME})(?= must )"
    r"|(?<!\w)'[^']*'"  # a column's name or a cell, which stays as it is
)


def in_command_syntax(message: str) -> str:
    """The message with each Python argument written as an option, or marked as Python's.

    Examples
    --------
    >>> in_command_syntax("Raise `max_rank`, or use method='map' or 'mcmc'.")
    'Raise --max-rank, or use --method map or --method mcmc.'
    """
    for pattern, replacement in _PHRASES.items():
        message = re.sub(pattern, replacement, message)
    return _ARGUMENT.sub(_as_option, message)


def _as_option(found: re.Match[str]) -> str:
    """What stands in place of one match of `_ARGUMENT`."""
    if found["name"]:
        return re.sub(
            r"""['"](\w+)['"]|^([0-9])""", rf"{OPTIONS[found['name']]} \1\2", found["values"]
        )
    if name := found["cited"] or found["subject"]:
        return OPTIONS.get(name, f"{name} (in Python)")
    return found[0]
