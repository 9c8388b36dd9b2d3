"""Markdown for TensorBoard's Text tab, in which no name can become markup."""

import re
from collections.abc import Iterable, Sequence

# Everything but what is known to be harmless. An underscore inside a word starts no emphasis.
_MARKUP = re.compile(r"[^\w .,:=()'/-]|(?<![^\W_])_|_(?![^\W_])")


def escape(text: str) -> str:
    """Character references are the one escape that holds for HTML, table cells and inline markup alike."""
    visible = "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
    return _MARKUP.sub(lambda match: f"&#{ord(match[0])};", visible)


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *([escape(str(cell)) for cell in row] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
