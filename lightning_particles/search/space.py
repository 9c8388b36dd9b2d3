"""Where in the model each searched name applies."""

import difflib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from lightning_particles.population.keys import derive
from lightning_particles.replica import attributes
from lightning_particles.replica.optimizers import Optimization
from lightning_particles.search.distributions import Distribution, is_number
from lightning_particles.search.tuning import Tuning


class SearchSpace:
    """The `search` argument, tied to one model. A name is a setting of its optimizer, else a numeric attribute."""

    def __init__(self, search: Mapping[str, Distribution], module: nn.Module, optimization: Optimization) -> None:
        self.search = dict(search)
        self.paths: dict[str, list[str]] = {}
        groups = optimization.groups
        settings = {key for group in groups for key, value in group.items() if is_number(value)}
        numeric = [path for path, value in attributes.values(module).items() if is_number(value)]
        for name in search.keys() - settings:
            self.paths[name] = [path for path in (name, f"hparams.{name}") if path in numeric]
            if not self.paths[name]:
                known = sorted(settings) + [path.removeprefix("hparams.") for path in numeric]
                near = difflib.get_close_matches(name, known) or known[:8]
                raise ValueError(
                    f"search has {name!r}, which is no setting of the optimizer and no numeric attribute of "
                    f"{type(module).__name__}; use one such as {', '.join(map(repr, near)) or 'none: it has none'}."
                )
        self._base_rate = 1.0
        if "lr" in search.keys() & settings:
            # The searched value stands for the rate that the user wrote, before a scheduler scaled it.
            self._base_rate = float(groups[0].get("max_lr", groups[0].get("initial_lr", groups[0]["lr"])))
            if not self._base_rate > 0:
                raise ValueError("search['lr'] scales the optimizer's own rate, which is 0; give it any positive one.")

    def starts(self, total: int, key: int) -> Tensor:
        """`[particles, names]` positions that cover each range evenly, as in a Latin hypercube."""
        columns = []
        for name in self.search:
            generator = torch.Generator().manual_seed(derive(key, name))
            strata = torch.randperm(total, generator=generator)
            columns.append((strata + torch.rand(total, generator=generator, dtype=torch.float32)) / total)
        return torch.stack(columns, dim=1)

    def tuning(self, positions: Tensor) -> Tuning:
        values = {name: [each.at(at) for at in column] for (name, each), column in self._columns(positions)}
        tuned = {path: values[name] for name, paths in self.paths.items() for path in paths}
        settings = {name: column for name, column in values.items() if name not in self.paths}
        rates = settings.pop("lr", None)
        return Tuning(rates and [rate / self._base_rate for rate in rates], settings, tuned)

    def values(self, position: Tensor) -> dict[str, float]:
        """One particle's values."""
        return {name: each.at(column[0]) for (name, each), column in self._columns(position[None])}

    def samples(self, name: str) -> tuple[float, float]:
        """Two values that are well apart."""
        return self.search[name].at(0.25), self.search[name].at(0.75)

    def _columns(self, positions: Tensor) -> Any:
        return zip(self.search.items(), positions.nan_to_num(0.5).clamp(0, 1).mT.tolist(), strict=True)
