"""Add "did you mean" to jsonargparse's complaint about a key. Its other messages only lose their padding."""

import difflib
import inspect
import pkgutil
import re
from collections.abc import Sequence

_PADDING = re.compile(
    r"[\s-]*($|Does not validate|Subtypes:|Errors:|Given value( type|: Namespace)|Expected a path but)"
)


def with_suggestion(message: str, options: Sequence[str]) -> str:
    """`options` are the parser's own keys."""
    if match := re.match(r"unrecognized arguments: --([^\s=]+)|Option '(.+)' is not accepted", message, re.I):
        return _unknown(match[1] or match[2], options)
    if match := re.match(r"Group '(.+)' does not accept option '(.+)'", message):
        return _unknown(f"{match[1]}.{match[2]}", options)
    for owner, key in re.findall(r"class_path '(.+)':\s+Option '(.+)' is not accepted", message):
        if near := difflib.get_close_matches(key, inspect.signature(pkgutil.resolve_name(owner)).parameters, n=1):
            return f"{owner} has no argument {key!r}; did you mean {near[0]!r}?"
    return "\n".join(dict.fromkeys(line for line in message.splitlines() if not _PADDING.match(line)))


def _unknown(key: str, known: Sequence[str]) -> str:
    near = difflib.get_close_matches(key, known, n=1)
    remedy = f"did you mean {near[0]!r}?" if near else "remove it, or see --help."
    return f"{key!r} is not a known key; {remedy}"
