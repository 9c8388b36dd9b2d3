"""Which of the user's methods name a searched value. It errs toward yes."""

import dis
from collections.abc import Callable, Iterable, Iterator
from types import CodeType

from lightning_particles.replica.items import dotted
from lightning_particles.runtime.code import own_methods


def key_of(path: str) -> str:
    """The word by which code reaches the path: `betas` for `hparams.betas[0]`."""
    return next((part for part in reversed(dotted(path).split(".")) if not part.isdecimal()), path)


def is_on_root(path: str) -> bool:
    """Whether only the model's own code would read it, as opposed to that of a layer."""
    return "." not in path.partition("[")[0].removeprefix("hparams.")


def methods_naming(owner: object, paths: Iterable[str], which: Callable[[str], bool]) -> list[str]:
    keys = set(map(key_of, paths))
    return [name for name, each in own_methods(type(owner)) if which(name) and keys & set(_words(each.__code__))]


def named_by_a_schedule(owner: object, paths: Iterable[str]) -> bool:
    """Whether a function that `configure_optimizers` defines or refers to names one."""
    methods = list(own_methods(type(owner)))
    codes = [each.__code__ for name, each in methods if name == "configure_optimizers"]
    inner = [each for code in codes for each in code.co_consts if isinstance(each, CodeType)]
    words = {word for code in codes for word in _words(code)} - {"configure_optimizers"}
    inner += [each.__code__ for name, each in methods if name in words]
    functions = [each for each in inner if not each.co_name.endswith(("comp>", "<genexpr>"))]
    return any(set(map(key_of, paths)) & set(_words(each)) for each in functions)


def kept_at_the_start(owner: object, paths: Iterable[str]) -> bool:
    """Whether a hook that runs once names one, and seems to do more than report it."""
    keys = set(map(key_of, paths))
    for name, method in own_methods(type(owner)):
        if name not in ("on_fit_start", "on_train_start"):
            continue
        code = method.__code__
        stores = any(each.opname in ("STORE_ATTR", "STORE_SUBSCR") for each in dis.get_instructions(code))
        reports = any(word.startswith(("print", "log", "info")) for word in code.co_names)
        if keys & set(_words(code)) and (stores or not reports):
            return True
    return False


def runs_in_training(method: str) -> bool:
    return not method.endswith(("__init__", "setup", "configure_model", "configure_optimizers", "prepare_data"))


def uses_in_constructor(owner: object, key: str) -> bool:
    """Whether `__init__` does more with the value than keep it under its own name."""
    codes = [each.__code__ for name, each in own_methods(type(owner)) if name == "__init__"]
    uses = [each.opname for code in codes for each in dis.get_instructions(code) if key in _as_tuple(each.argval)]
    loads = sum(name.startswith(("LOAD_FAST", "LOAD_DEREF", "LOAD_ATTR")) for name in uses)
    passed_up = sum(key in code.co_varnames for code in codes[1:])
    return loads > uses.count("STORE_ATTR") + passed_up


def _as_tuple(value: object) -> tuple[object, ...]:
    return value if isinstance(value, tuple) else (value,)


def _words(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _words(constant)
        elif isinstance(constant, str):
            yield constant
