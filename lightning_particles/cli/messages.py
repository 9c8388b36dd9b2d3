"""Cut jsonargparse's errors, which list every member of every union that it tried, down to the likely cause."""

from __future__ import annotations

import difflib
import inspect
import pkgutil
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

# The parser falls back on these when a dict names no class, so their complaints are seldom the point.
_BASES = ("LightningModule", "LightningDataModule", "SwarmRule", "Distribution", "Callback", "Logger")
_NOISE = ("Does not validate", "Subtypes:", "Errors:", "Given value", "Subclass types", "a class path", "a dict with")
_TYPES = {"NoneType": "null", "Mapping": "a mapping", "int": "a whole number", "float": "a number", "str": "text"}


@dataclass
class _Complaint:
    text: str
    keys: list[str] = field(default_factory=list)
    owner: str = ""

    @property
    def weight(self) -> tuple[int, int]:
        if self.text.startswith(("Expected a path", "Not a valid subclass")):
            return -1, 0
        if self.owner.rpartition(".")[2] in _BASES:
            return 0, 0
        if self.text.startswith("Expected a <"):
            return (3 if self.owner else 1), len(self.keys)
        if "import path string" in self.text:
            return 2, len(self.keys)
        return 4, len(self.keys)


def condense(message: str, options: Sequence[str]) -> str:
    """One sentence that names the key. `options` are the parser's own, for suggestions."""
    if match := re.match(r"unrecognized arguments: --([^\s=]+)|Option '(.+)' is not accepted", message, re.I):
        return _unknown(match[1] or match[2], options)
    if match := re.match(r"Group '(.+)' does not accept option '(.+)'", message):
        return _unknown(f"{match[1]}.{match[2]}", options)
    complaints = list(_complaints(message))
    if not complaints:
        return message
    best = max(complaints, key=lambda each: each.weight)
    text = best.text
    if match := re.match(r"Option '(.+)' is not accepted", text):
        text = _unknown(match[1], _arguments(best.owner), best.owner.rpartition(".")[2])
        if best.weight == (0, 0):
            text = "write a class as 'class_path: ...', with its arguments under 'init_args:'."
    elif match := re.match(r"Expected a dot import path string: (.*)", text):
        text = f"{match[1]!r} is no known class; check its spelling, or give its full path, as in my_module.MyClass."
    elif text.startswith("Expected a <"):
        peers = (each.text for each in complaints if (each.keys, each.owner) == (best.keys, best.owner))
        kinds = [found[1] for peer in peers if (found := re.match(r"Expected a <class '(?:\w+\.)*(\w+)'>", peer))]
        given = re.search(r"(?:Got|Given) value: (.*)", message[message.index(best.text) :])
        wanted = " or ".join(dict.fromkeys(_TYPES.get(kind, kind) for kind in kinds))
        text = f"expected {wanted}{f', got {given[1]}' if given else ''}." if kinds else text
    elif match := re.match(r"Expected a typing.Literal\[(.*)\]. Got value: (.*)", text):
        text = f"expected one of {match[1]}, got {match[2]}."
    elif best.owner:
        text = f"{best.owner}: {text}"
    return f"{'.'.join(best.keys)}: {text}" if best.keys else text


def _complaints(message: str) -> Iterator[_Complaint]:
    """The leaves of the message, whose indentation is a tree."""
    context: list[tuple[int, _Complaint]] = [(-1, _Complaint(""))]
    for line in filter(str.strip, message.splitlines()):
        depth, text = len(line) - len(line.lstrip()), line.strip().removeprefix("- ")
        while context[-1][0] >= depth:
            context.pop()
        above = context[-1][1]
        if match := re.fullmatch(r'Parser key "(.+?)": ?(.*)', text):
            above, text = _Complaint("", [*above.keys, match[1]], above.owner), match[2]
            context.append((depth, above))
        if match := re.fullmatch(r"Problem with given class_path '(.+)':", text):
            context.append((depth, _Complaint("", above.keys, match[1])))
        elif text and not text.startswith(_NOISE):
            yield _Complaint(text, above.keys, above.owner)


def _unknown(key: str, known: Sequence[str], owner: str = "") -> str:
    near = difflib.get_close_matches(key, known, n=1)
    what = f"{owner} has no argument {key!r}" if owner else f"{key!r} is not a known key"
    return f"{what}; did you mean {near[0]!r}?" if near else f"{what}; remove it, or see --help."


def _arguments(class_path: str) -> list[str]:
    try:
        return list(inspect.signature(pkgutil.resolve_name(class_path)).parameters)
    except (ImportError, AttributeError, TypeError, ValueError):
        return []
