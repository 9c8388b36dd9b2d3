"""Why a name cannot be searched, and what to do instead."""

import difflib
import inspect
from collections.abc import Collection, Mapping
from typing import Any

from lightning_particles.population.storage import named_tensors
from lightning_particles.replica.items import dotted
from lightning_particles.runtime.lightning import Trainer
from lightning_particles.search.distributions import is_number, shown
from lightning_particles.search.factory import OTHER_FORM, ModelFactory, attribute_values

_SWEEP = "search it with a sweep, which runs one fit for each value (docs/sweeps.md)"
_OF_THE_LOADER = ("batch_size", "num_workers", "shuffle", "drop_last")
_SYNONYMS = {"learning_rate": "lr", "learningrate": "lr", "rate": "lr", "wd": "weight_decay", "decay": "weight_decay"}


def shared_by_all(name: str, owner: str) -> ValueError:
    return ValueError(
        f"search has {name!r}, which belongs to {owner}, and all particles of a fit share that; {_SWEEP}."
    )


def put_into_the_data(name: str) -> ValueError:
    return shared_by_all(name, "the data or the Trainer, where a hook of the model puts it")


def also_the_datas(name: str, data: Any) -> ValueError:
    return ValueError(
        f"search has {name!r}, which {type(data).__name__} takes too, and all particles of a fit share the data; "
        f"{_SWEEP}. If the model's {name} has nothing to do with the data's, search 'hparams.{name}'."
    )


def unknown(name: str, factory: ModelFactory, settings: Collection[str], data: Any) -> ValueError:
    """`settings` are those of the optimizer, and `data` is the data module."""
    if name in _OF_THE_LOADER or name in getattr(data, "__dict__", ()) or name in getattr(data, "hparams", ()):
        return shared_by_all(name, "the data")
    if name in inspect.signature(Trainer).parameters:
        return shared_by_all(name, "the Trainer")
    kind = type(factory.module).__name__
    if factory.obstacle and name.partition(".")[0] in inspect.signature(type(factory.module)).parameters:
        return not_rebuilt(name, factory)
    if name in dict(named_tensors(factory.module)):
        return ValueError(
            f"search has {name!r}, a tensor of {kind} that is no buffer with one real number; search an argument of "
            "the model from which its constructor fills that."
        )
    arguments = factory.constructor.values() if factory.constructor else {}
    numeric = [path for path, value in attribute_values(factory.module).items() if is_number(value)]
    known = list(dict.fromkeys(dotted(path).removeprefix("hparams.") for path in (*arguments, *settings, *numeric)))
    near = [each for each in known if each == _SYNONYMS.get(name) or each.endswith(f".{name}")][:3]
    near = near or difflib.get_close_matches(name, known) or known[:8]
    return ValueError(
        f"search has {name!r}, which is no argument or attribute of {kind} and no setting of its optimizer; "
        f"use one such as {', '.join(map(repr, near)) or 'none: it has none'}."
    )


def not_rebuilt(name: str, factory: ModelFactory) -> ValueError:
    return ValueError(
        f"search has {name!r}, for which {type(factory.module).__name__} must be built again, but "
        f"{factory.obstacle}. Call save_hyperparameters() in its __init__, or {OTHER_FORM}."
    )


def only_the_attribute(name: str, factory: ModelFactory) -> str:
    return (
        f"search sets only the attribute {name!r}, and nothing that the constructor made of it. "
        f"{type(factory.module).__name__} cannot be built again, since {factory.obstacle}. Call "
        f"save_hyperparameters() in its __init__, or {OTHER_FORM}."
    )


def dropped(values: Mapping[str, Any], why: str) -> str:
    return f"The architecture with {shown(values)} drops out of the search, because it {why}."


def made_no_difference(name: str) -> str:
    return (
        f"The searched {name!r} made no difference to training in a trial of a few steps. Unless it matters only in "
        "others, search what the step reads, such as 'criterion.label_smoothing'."
    )


def other_architectures(name: str) -> ValueError:
    return ValueError(
        f"search differs in {name!r}, which sets the architecture, from the search that built this swarm's particles; "
        "pass that search, or start a new SwarmModule."
    )


def build_failed(values: Mapping[str, Any], kind: str, error: Exception) -> ValueError:
    fractions = [repr(name) for name, value in values.items() if type(value) is float]
    remedy = "search only values, and combinations of them, that the model takes"
    if fractions and isinstance(error, TypeError):
        remedy = f"if {' or '.join(fractions)} must be a whole number, search it with IntUniform or Choice"
    return ValueError(
        f"search asks for {kind} with {shown(values)}, which raised {type(error).__name__}: {error}; {remedy}."
    )


def no_effect(name: str, module: Any) -> ValueError:
    return ValueError(
        f"search has {name!r}, which {type(module).__name__} keeps, but which changes nothing in its layers, its "
        "optimizer or its step; remove it, or search what training reads, such as 'lr' or 'criterion.label_smoothing'."
    )
