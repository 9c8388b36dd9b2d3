"""`model.rule`: arguments that come without a class, such as `--model.rule.social 0.5`, are PSO's."""

from typing import Any

from jsonargparse import ArgumentParser, Namespace

from lightning_particles.fit.settings import AUTO

RULE = "model.rule"
PSO_PATH = "lightning_particles.PSO"


def imply_pso(parser: ArgumentParser) -> None:
    """The parser takes a missing class from the key's previous value, and "auto" names none."""
    action: Any = next(each for each in parser._actions if each.dest == RULE)
    check = action._check_type

    def check_after_pso(value: Any, append: bool = False, cfg: Namespace | None = None, **options: Any) -> Any:
        if cfg and cfg.get(RULE) == AUTO:
            cfg = Namespace({RULE: Namespace(class_path=PSO_PATH)})
        return check(value, append=append, cfg=cfg, **options)

    action._check_type = check_after_pso
