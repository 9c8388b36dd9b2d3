"""The table of one model structure: a name, a shape and a config for each parameter."""

import copy
import difflib
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any, Self

import torch
from torch import nn

from lightning_particles.particles.config import ParamConfig

# What a Particle keeps in its __dict__: a table of its own parameters, and their ids in the root.
# Nested tables share ParamConfig objects, so no submodule needs a reference to its parent.
TABLE = "_particle_table"
ROOT_IDS = "_particle_root_ids"
# Stands for the shape of a lazy parameter, which may be configured before it has one.
_LAZY = torch.Size([-1])


class TableHolder(nn.Module):
    """A module that keeps a table. The base of ``Particle``, which this file cannot import."""


class Species:
    """The parameter table that the particles of one structure share. It refers to no module or parameter.

    Attributes:
        names: One name per parameter id, in ``named_parameters()`` order. Tied parameters count once.
        shapes: The shape of each.
        configs: The config of each.
        aliases: The further names of tied parameters, each with its parameter id.
    """

    def __init__(
        self,
        names: Sequence[str],
        shapes: Sequence[torch.Size],
        configs: Sequence[ParamConfig],
        aliases: dict[str, int] | None = None,
    ) -> None:
        self.names = list(names)
        self.shapes = list(shapes)
        self.configs = list(configs)
        self.aliases = dict(aliases or {})

    @classmethod
    def from_module(cls, module: nn.Module) -> Self:
        """Build an independent table for any module, with copies of the configs set on the Particles in it."""
        if not isinstance(module, nn.Module):
            raise TypeError(f"module must be an nn.Module, got {type(module).__name__}.")
        table = describe(module)
        if _LAZY in table.shapes:
            name = table.names[table.shapes.index(_LAZY)]
            raise ValueError(f"The lazy parameter {name!r} has no shape yet; run one batch through the model first.")
        return cls(table.names, table.shapes, [_merged(found) for found in _configs_in(module)], table.aliases)

    def select(self, name: str | None = None) -> list[int]:
        """Return the ids under ``name``, in order: a dotted submodule or parameter name, a glob, or None for all."""
        if name is None:
            return list(range(len(self.names)))
        if not isinstance(name, str):
            raise TypeError(f"name must be a string such as 'encoder' or '*.bias', got {type(name).__name__}.")
        paths: dict[str, set[int]] = {}
        for full_name, param_id in self._ids_by_name().items():
            for spelling in (full_name, as_written(full_name)):
                parts = spelling.split(".")
                for end in range(1, len(parts) + 1):
                    paths.setdefault(".".join(parts[:end]), set()).add(param_id)
        # An exact name wins, because the keys of a ModuleDict may hold a glob's special characters.
        found = paths.get(name) or {i for path, ids in paths.items() if fnmatchcase(path, name) for i in ids}
        if not found:
            raise ValueError(f"name={name!r} matches no parameter. {_suggest(name, list(paths))}")
        return sorted(found)

    def set_param_config(
        self, /, operational: bool | None = None, clone: bool | None = None, name: str | None = None, **tags: Any
    ) -> None:
        """Set switches and tags on the parameters under ``name``. A switch left at None stays as it is."""
        changes = vars(ParamConfig(operational, clone, **tags))  # validated before anything is edited
        for param_id in self.select(name):
            vars(self.configs[param_id]).update(changes)

    def apply_param_config(self, fn: Callable[[int, ParamConfig], object], name: str | None = None) -> None:
        """Call ``fn(param_id, config)`` for the parameters under ``name``, in id order.

        If ``fn`` raises, every assignment that it made is undone.
        """
        if not callable(fn):
            raise TypeError(f"fn must be a function of (param_id, config), got {fn!r}.")
        with undone_on_error(self.configs):
            for param_id in self.select(name):
                try:
                    fn(param_id, self.configs[param_id])
                except BaseException as error:
                    error.add_note(f"Raised for the parameter {self.names[param_id]!r}; no config was changed.")
                    raise

    def _ids_by_name(self) -> dict[str, int]:
        return {name: param_id for param_id, name in enumerate(self.names)} | self.aliases

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self.names)} parameters)"


@contextmanager
def undone_on_error(configs: Sequence[ParamConfig]) -> Iterator[None]:
    """Put the configs back as they were if the block raises."""
    before = [dict(vars(config)) for config in configs]
    try:
        yield
    except BaseException:
        for config, state in zip(configs, before, strict=True):
            vars(config).clear()
            vars(config).update(state)
        raise


def share_table(module: nn.Module, species: Species) -> None:
    """Make every Particle in ``module`` use the configs and parameter ids of ``species``."""
    problem = difference(species, describe(module), "the species", "the module")
    if problem:
        raise ValueError(f"module does not fit the species: {problem}. Build one with Species.from_module(module).")
    _bind(module, species.configs, range(len(species.configs)))


def settle(module: TableHolder) -> Species:
    """Bring the tables of a Particle and the Particles in it up to date with its structure, and return its own."""
    old = vars(module).get(TABLE)
    now = describe(module)
    found = _configs_in(module)
    ids: Sequence[int] = range(len(found))
    if old is not None and difference(old, now):
        # A new structure founds a new species; its edits must not reach the particles left in the old one.
        configs = [_merged(candidates) for candidates in found]
    else:
        if old is not None:
            ids = vars(module)[ROOT_IDS]
        configs = []
        taken = set()
        for candidates in found:
            # Two submodules may be clones of each other, but here they are two positions.
            config = candidates[0] if candidates and id(candidates[0]) not in taken else _merged(candidates)
            for other in candidates[1:]:
                vars(config).update(vars(other))
            taken.add(id(config))
            configs.append(config)
    _bind(module, configs, ids)
    return vars(module)[TABLE]


def describe(module: nn.Module) -> Species:
    """Return the structure that a module has now, as a table without configs."""
    table = Species([], [], [])
    ids: dict[int, int] = {}
    for name, parameter in module.named_parameters(remove_duplicate=False):
        if id(parameter) in ids:
            table.aliases[name] = ids[id(parameter)]
        else:
            ids[id(parameter)] = len(table.names)
            table.names.append(name)
            table.shapes.append(_LAZY if nn.parameter.is_lazy(parameter) else parameter.shape)
    return table


def difference(a: Species, b: Species, a_label: str = "one", b_label: str = "the other") -> str | None:
    """Say how two structures differ, naming a parameter, or return None if they do not."""
    if (a.names, a.shapes, a.aliases) == (b.names, b.shapes, b.aliases):
        return None
    a_ids, b_ids = ({_uncompiled(name): i for name, i in table._ids_by_name().items()} for table in (a, b))
    for here, there, has, lacks in ((a_ids, b_ids, a_label, b_label), (b_ids, a_ids, b_label, a_label)):
        for name in here:
            if name not in there:
                near = difflib.get_close_matches(name, [other for other in there if other not in here])
                hint = f" (which has {', '.join(map(repr, near))})" if near else ""
                return f"the parameter {name!r} is in {has} but not in {lacks}{hint}"
    for name, i in a_ids.items():
        j = b_ids[name]
        if a.shapes[i] != b.shapes[j]:
            shapes = f"{tuple(a.shapes[i])} in {a_label} but {tuple(b.shapes[j])} in {b_label}"
            return f"the parameter {name!r} has the shape {shapes}"
        if i != j:
            return f"the parameter {name!r} is tied or ordered differently in {a_label} and in {b_label}"
    return None


def as_written(name: str) -> str:
    """Return a parameter's name without what ``torch.compile`` and parametrizations add to it."""
    return re.sub(r"(^|\.)parametrizations\.([^.]+)\.original\d*$", r"\1\2", _uncompiled(name))


def holders(module: nn.Module) -> Iterator[TableHolder]:
    """Yield the Particles in a module, outermost first."""
    return (submodule for submodule in module.modules() if isinstance(submodule, TableHolder))


def _uncompiled(name: str) -> str:
    return name.replace("_orig_mod.", "")


def _configs_in(module: nn.Module) -> list[list[ParamConfig]]:
    """For each parameter, the distinct configs that the module's Particles hold for it, outermost first."""
    found: dict[int, list[ParamConfig]] = {id(parameter): [] for parameter in module.parameters()}
    for holder in holders(module):
        table = vars(holder).get(TABLE)
        if table is None:
            continue
        ids = table._ids_by_name()
        for name, parameter in holder.named_parameters(remove_duplicate=False):
            # By name, because the table may be older than the structure.
            param_id = ids.get(name)
            if param_id is None:
                param_id = ids.get(as_written(name))
            if param_id is not None and table.configs[param_id] not in found[id(parameter)]:
                found[id(parameter)].append(table.configs[param_id])
    return list(found.values())


def _merged(configs: list[ParamConfig]) -> ParamConfig:
    """A new config with all that was set on any of these; the later one wins."""
    merged = ParamConfig()
    for config in configs:
        vars(merged).update(copy.deepcopy(vars(config)))
    return merged


def _bind(module: nn.Module, configs: Sequence[ParamConfig], root_ids: Sequence[int]) -> None:
    found = list(holders(module))
    if not found:
        return
    position = {id(parameter): i for i, parameter in enumerate(module.parameters())}
    for holder in found:
        own = [position[id(parameter)] for parameter in holder.parameters()]
        table = describe(holder)
        table.configs = [configs[i] for i in own]
        vars(holder)[TABLE] = table
        vars(holder)[ROOT_IDS] = tuple(root_ids[i] for i in own)


def _suggest(name: str, paths: list[str]) -> str:
    if not paths:
        return "The module has no parameters."
    near = [path for path in paths if path.endswith(f".{name}")][:3] or difflib.get_close_matches(name, paths)
    if near:
        return f"Did you mean {' or '.join(map(repr, near))}?"
    top = [path for path in paths if "." not in path]
    return f"Names start with {', '.join(map(repr, top[:8]))}{', ...' if len(top) > 8 else ''}."
