"""What may happen to one parameter position."""

import copy
import numbers
from collections.abc import Mapping, MutableSequence, Sequence
from typing import TYPE_CHECKING, Any

import torch

_SWITCHES = ("operational", "clone")
# How many slips of the finger still count as a typo of each built-in name.
_TYPO_DISTANCE = {"operational": 2, "clone": 1, "bounds": 1}


class ParamConfig:
    """The settings of one parameter position, shared by every particle of a species.

    Args:
        operational: Whether arithmetic and swarm steps move the parameter. True unless given.
        clone: Whether each particle has its own copy of a non-operational parameter. True unless given.
        **tags: Further attributes, for rules and ``map_params`` to read. ``bounds=(low, high)`` is built in.

    >>> config = ParamConfig(clone=False)
    >>> config.is_weight = True
    >>> config
    ParamConfig(operational=True, clone=False, is_weight=True)
    >>> config.explicit
    frozenset({'clone'})
    """

    # The defaults live on the class, so the instance holds exactly what somebody set.
    operational: bool = True
    clone: bool = True
    bounds: tuple[float, float] | None = None

    def __init__(self, /, operational: bool | None = None, clone: bool | None = None, **tags: Any) -> None:
        for name, value in zip(_SWITCHES, (operational, clone), strict=True):
            if value is not None:
                setattr(self, name, value)
        for name, value in tags.items():
            setattr(self, name, value)

    @property
    def tags(self) -> dict[str, Any]:
        """The tags, in a new dict. It has ``bounds`` where that is set."""
        return {name: value for name, value in vars(self).items() if name not in _SWITCHES and not _unset(name, value)}

    @property
    def explicit(self) -> frozenset[str]:
        """Which of ``"operational"`` and ``"clone"`` somebody set, even if to the default value."""
        return frozenset(name for name in _SWITCHES if name in vars(self))

    def to_dict(self) -> dict[str, Any]:
        """Return a snapshot that ``torch.load(weights_only=True)`` accepts.

        A tag that is not plain data, such as a function, is listed under ``"opaque"`` with the name of its type.
        """
        tags, opaque = {}, {}
        for name, value in self.tags.items():
            try:
                tags[name] = _plain(value)
            except TypeError:
                opaque[name] = type(value).__name__
        data = {"operational": self.operational, "clone": self.clone, "explicit": sorted(self.explicit), "tags": tags}
        return {**data, "opaque": opaque} if opaque else data

    def load_dict(self, data: Mapping[str, Any]) -> None:
        """Become what :meth:`to_dict` described, in place. Opaque tags keep the values that they have now."""
        missing = [key for key in (*_SWITCHES, "explicit", "tags") if key not in data]
        if missing:
            raise ValueError(f"data lacks the keys {missing}; pass a dict that ParamConfig.to_dict() returned.")
        switches = {name: data[name] for name in _SWITCHES if name in data["explicit"] or data[name] is not True}
        kept = {name: value for name, value in self.tags.items() if name in data.get("opaque", ())}
        loaded = ParamConfig(**switches, **copy.deepcopy(dict(data["tags"])), **kept)
        vars(self).clear()
        vars(self).update(vars(loaded))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _SWITCHES:
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, got {value!r}.")
        elif name == "bounds":
            value = _checked_bounds(value)
        else:
            _check_tag_name(name)
        super().__setattr__(name, value)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __repr__(self) -> str:
        fields = {"operational": self.operational, "clone": self.clone, **self.tags}
        return f"ParamConfig({', '.join(f'{name}={value!r}' for name, value in fields.items())})"


def _unset(name: str, value: Any) -> bool:
    return name == "bounds" and value is None


def _checked_bounds(value: Any) -> tuple[float, float] | None:
    if value is None:
        return None
    is_pair = isinstance(value, Sequence) and len(value) == 2
    if not is_pair or not all(isinstance(end, numbers.Real) and not isinstance(end, bool) for end in value):
        raise TypeError(f"bounds must be None or a pair of numbers such as (-1.0, 1.0), got {value!r}.")
    low, high = float(value[0]), float(value[1])
    if not low < high:
        raise ValueError(f"bounds must be (low, high) with low < high, got {value!r}.")
    return low, high


def _check_tag_name(name: str) -> None:
    if name in ("requires_grad", "require_grad", "requires_grad_"):
        raise ValueError(
            f"{name} is not part of a ParamConfig; call requires_grad_(...) on the parameter or its module."
        )
    if hasattr(ParamConfig, name):
        raise ValueError(f"{name!r} cannot be a tag, because ParamConfig uses that name; choose another.")
    lowered = name.lower()
    for known, distance in _TYPO_DISTANCE.items():
        # Typos rarely hit the first letter, and other words often differ only there: "rounds", "alone".
        if lowered[:1] == known[0] and _within_edits(lowered, known, distance):
            raise ValueError(
                f"The tag {name!r} looks like a typo of {known!r}; write {known}=..., or give the tag another name."
            )


def _within_edits(a: str, b: str, edits: int) -> bool:
    """Whether that many insertions, deletions, substitutions or swaps of neighbours turn one word into the other."""
    while a and b and a[0] == b[0]:
        a, b = a[1:], b[1:]
    if not a or not b or not edits:
        return max(len(a), len(b)) <= edits
    rests = [(a[1:], b), (a, b[1:]), (a[1:], b[1:])]
    if a[:2] == b[:2][::-1]:
        rests.append((a[2:], b[2:]))
    return any(_within_edits(x, y, edits - 1) for x, y in rests)


def _plain(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (bool, int, float, str):
        return value
    if kind in (list, tuple, set):
        return kind(_plain(item) for item in value)
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, MutableSequence):
        return [_plain(item) for item in value]
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    if kind.__module__ == "numpy" and getattr(value, "ndim", None) == 0 and type(value.item()) is not kind:
        return _plain(value.item())
    raise TypeError(kind)
