"""Draws a scenario from a seed, and compares each of its teams with a plain Lightning fit."""

import copy
import io
import logging
import random
import re
import tempfile
import traceback
import warnings
from collections import Counter
from contextlib import redirect_stdout
from dataclasses import dataclass, field, fields, replace
from types import SimpleNamespace

import lightning as L
import pytest
import torch
from torch import nn

from lightning_particles import Halving, SwarmModule
from lightning_particles.runtime.patches import without_process_group
from tests.generated import hooks, loaders, models
from tests.generated.callbacks import CALLBACKS
from tests.generated.edits import EDITS, GRADIENT_EDITS, Editable, reset_globals
from tests.generated.searches import RANGES, USES
from tests.support import basics, ranks
from tests.support.uncompiled import skip_inductor

EPOCHS, SEED, TOLERANCE = 3, 5, 5e-4
TRAINERS = {
    "accumulate": {"accumulate_grad_batches": 2},
    "clip": {"gradient_clip_val": 0.2},
    "validate_often": {"val_check_interval": 2},
    "validate_rarely": {"check_val_every_n_epoch": 3},
    "sanity_check": {"num_sanity_val_steps": 1},
    "stop_in_an_epoch": {"max_steps": 10, "max_epochs": EPOCHS},
}
PARTS = {
    "body": models.BODIES,
    "loss": models.LOSSES,
    "optimizer": models.OPTIMIZERS,
    "scheduler": models.SCHEDULERS,
    "use": USES,
}
X, Y = basics.tensors(20, 1)
_WITH_ATTRIBUTES, _UNCHECKED = "with attributes", "without a second sanity check"
_READ_THE_RATE = ("attribute_from_rate", "set_if_rate_is_high")
_USE_THE_RATE_ITSELF = {
    *("set_rate", "floor_rate", "restart_schedule", "OwnScheduler", "warm_up_by_hand", "new_optimizers"),
    *(*_READ_THE_RATE, "add_scheduler", "set_if_hyperparameter"),
}
# The arguments of a second species.
_OTHER = {"width": 5, "lr": 0.09}


@dataclass(frozen=True)
class Scenario:
    """Every default is the plainest choice.

    Attributes:
        edits: Each is the name of an edit, where it is made, and in which hook.
        start: "apart" gives each particle its own weights. With "alike" all are equal, and "halving" joins them too.
        species: Whether a second model, with other arguments, trains beside the first.
    """

    body: str | None = None
    loss: str | None = None
    optimizer: str | None = None
    scheduler: str | None = None
    edits: tuple[tuple[str, str, str], ...] = field(default=())
    callback: str | None = None
    search: tuple[str, ...] = field(default=())
    use: str | None = None
    loader: str = "plain"
    trainer: str | None = None
    team_size: int = 1
    start: str = "alike"
    execution: str = "auto"
    resume: bool = False
    species: bool = False

    def __repr__(self):
        chosen = [f"{each.name}={getattr(self, each.name)!r}" for each in self.chosen()]
        return f"Scenario({', '.join(chosen)})"

    def chosen(self):
        return [each for each in fields(self) if getattr(self, each.name) != each.default]

    def simpler(self):
        """The scenarios that lack one part of this one."""
        for each in self.chosen():
            value = getattr(self, each.name)
            if isinstance(value, tuple):
                yield from (replace(self, **{each.name: value[:at] + value[at + 1 :]}) for at in range(len(value)))
            else:
                yield replace(self, **{each.name: each.default})

    def model_class(self):
        mixins = [hooks.in_model(_edit(name), hook) for name, place, hook in self.edits if place == "model"]
        mixins += [parts[name] for kind, parts in reversed(PARTS.items()) if (name := getattr(self, kind))]
        return type("Model", (*mixins, Editable, models.Base), {})

    def callbacks(self):
        own = [hooks.PLACES[place](_edit(name), hook) for name, place, hook in self.edits if place != "model"]
        return own + ([CALLBACKS[self.callback]()] if self.callback else [])

    def names(self):
        """A refusal has to mention one of these."""
        edits = [word for name, _, hook in self.edits for word in (name, hook)]
        searched = [repr(name) for name in self.search]
        return [*edits, *searched, *filter(None, [self.callback]), *[f"execution={self.execution!r}"]]

    def has_a_plain_twin(self):
        model = self.model_class()
        follows_logs = model.follows_logs or getattr(CALLBACKS.get(self.callback), "follows_logs", False)
        # Under Halving, the leader may be a moving average.
        differ = self.start != "alike" or self.search or self.loader == "own" or self.species
        pools = self.loader == "own" and self.team_size > 1
        # Under accumulation, a team's `on_after_backward` runs once for each update.
        sees_each_gradient = any(hook == "on_after_backward" for *_, hook in self.edits)
        accumulates = self.trainer == "accumulate" or self.callback == "Accumulation"
        has_teams = self.team_size > 1 or self.start == "halving"
        return not (
            (differ and follows_logs)
            or (pools and not model.is_row_wise)
            or (has_teams and sees_each_gradient and accumulates)
            or (self.start == "halving" and (self.search or self.loader == "own"))
            or (self.resume and self.callback == "Finetuning" and self.edits)  # a plain resume freezes layers again
            # With `max_steps`, a plain resume skips the epoch after the checkpoint.
            or (self.resume and self.trainer == "stop_in_an_epoch" and (self.edits or self.callback))
            or ("value" in self.search and not self.use)
            or (self.species and (self.search or self.loader == "own"))
            or (self.loss == "ManualStep" and (has_teams or accumulates or self.trainer == "clip"))
        )


def _edit(name):
    return (EDITS | GRADIENT_EDITS)[name]


def draw(seed):
    rng = random.Random(seed)

    def maybe(chance, names, otherwise=None):
        return rng.choice(list(names)) if rng.random() < chance else otherwise

    def edit():
        if rng.random() < 0.1:
            return (
                rng.choice(list(GRADIENT_EDITS)),
                rng.choice(list(hooks.PLACES)),
                maybe(1, hooks.GRADIENT_HOOKS),
            )
        return rng.choice(list(EDITS)), rng.choice(list(hooks.PLACES)), rng.choice(hooks.HOOKS)

    while True:
        search = tuple(rng.sample([*RANGES], rng.choice([0, 0, 1, 1, 2])))
        search = tuple(dict.fromkeys([*search, *filter(None, [maybe(0.2, ["value"])])]))
        scenario = Scenario(
            **{kind: maybe(0.5, parts) for kind, parts in PARTS.items() if kind != "use"},
            edits=tuple({each[0]: each for each in (edit() for _ in range(rng.choice([0, 1, 1, 2])))}.values()),
            callback=maybe(0.25, CALLBACKS),
            search=search,
            use=maybe("value" in search, USES),
            loader=maybe(0.5, [*loaders.LOADERS, "own", "own", "own"], "plain"),
            trainer=maybe(0.4, TRAINERS),
            team_size=rng.choice([1, 1, 2]),
            start=rng.choice(["apart", "apart", "alike", "halving"]),
            execution=rng.choice(["auto", "auto", "auto", "loop", "compiled"]),
            resume=rng.random() < 0.15,
            species=rng.random() < 0.2,
        )
        if scenario.has_a_plain_twin():
            return scenario


def check(scenario):
    """Return a verdict that `passes`, or a sentence that says what is wrong. "invalid" fails in plain Lightning too."""
    with warnings.catch_warnings(record=True) as caught, redirect_stdout(io.StringIO()):
        warnings.simplefilter("always")
        try:
            swarm, logged = _swarm_fit(scenario)
            told = swarm.trainer.strategy.broadcast([str(each.message) for each in caught])
            verdict = _compare_resumed_or_not(scenario, swarm, logged)
        except Exception as error:
            return _judge_error(scenario, error)
    # The search scales a rate that a callback sets, as it does the rate that was written. A warning has to say so.
    named = {each.partition(".")[0] for each in told if "acts otherwise than on a model that is built" in each}
    if named - _USE_THE_RATE_ITSELF:
        return f"it warned of {min(named - _USE_THE_RATE_ITSELF)} without cause"
    return "warned" if named and verdict != "equal" else verdict


def _compare_resumed_or_not(scenario, swarm, logged):
    """A swarm's checkpoint holds attributes and frozen layers, which a plain resume loses or does again."""
    twins = [scenario, replace(scenario, resume=False), replace(scenario, resume=_WITH_ATTRIBUTES)]
    twins += [replace(scenario, resume=_UNCHECKED)] if scenario.trainer == "sanity_check" else []
    for twin in twins if scenario.resume else [scenario]:
        if (verdict := _compare(twin, swarm, logged)) == "equal":
            break
    return verdict


def passes(verdict):
    return verdict in ("equal", "warned", "refused", "invalid")


def shrink(scenario):
    """Drop parts for as long as it fails."""
    for simpler in scenario.simpler():
        if simpler.has_a_plain_twin() and not passes(check(simpler)):
            return shrink(simpler)
    return scenario


def run(seeds, shrinks):
    """Print the scenarios that fail, and count the verdicts."""
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    counts = Counter()
    with pytest.MonkeyPatch.context() as patches:
        skip_inductor(patches)
        for seed in seeds:
            verdict = check(drawn := draw(seed))
            counts[verdict if passes(verdict) else "failed"] += 1
            if not passes(verdict):
                small = shrink(drawn) if shrinks else drawn
                print(f"{seed}: {small}\n    {check(small) if shrinks else verdict}", flush=True)
    return counts


def _judge_error(scenario, error):
    last = traceback.extract_tb(error.__traceback__)[-1]
    is_deliberate = "lightning_particles" in last.filename and last.line.startswith("raise")
    if is_deliberate and any(name in str(error) for name in scenario.names()):
        return "refused"
    try:
        _plain_fit(scenario, 0, {}, _rows_of_team(0, 1))
    except Exception:
        return "invalid"
    message = re.sub(r"\s+", " ", str(error))[:300]
    return f"raised {type(error).__name__}: {message} ({last.filename.rpartition('/')[2]}:{last.lineno})"


def _set_weights(scenario, module, index):
    generator = torch.Generator().manual_seed(index if scenario.start == "apart" else 0)
    for name, parameter in module.named_parameters():
        if (scenario.body, name) != ("PartlyFrozenBody", "body.bias"):  # it is stored once for all particles
            parameter.copy_(0.5 * torch.randn(parameter.shape, generator=generator))


def _build(scenario, index, values):
    class Started(scenario.model_class()):
        @torch.no_grad()
        def on_fit_start(self):
            """This is when a swarm applies `init`."""
            if not self.trainer.ckpt_path:
                _set_weights(scenario, self, index)

    return basics.built(lambda: Started(**values))


def _fit(scenario, make_trainer, make_module, make_loader):
    """Return the module and its last logged values. A resumed fit has new objects, as in a new process."""
    reset_globals()
    options, path = {"max_epochs": EPOCHS} | TRAINERS.get(scenario.trainer, {}), None
    with tempfile.TemporaryDirectory() as folder:
        if scenario.resume:
            run = make_trainer(**options | {"max_epochs": 2}, callbacks=scenario.callbacks())
            run.fit(first := make_module(), make_loader(), basics.val_loader())
            run.save_checkpoint(path := run.strategy.broadcast(f"{folder}/half.ckpt"))
        if scenario.resume == _UNCHECKED:
            options["num_sanity_val_steps"] = 0
        run, module = make_trainer(**options, callbacks=scenario.callbacks()), make_module()
        if scenario.resume == _WITH_ATTRIBUTES:
            kept = (int, float, dict, torch.Tensor, SimpleNamespace)
            own = {key: each for key, each in vars(first).items() if key[0] != "_" or key == "_sharpness"}
            vars(module).update({key: each for key, each in own.items() if type(each) in kept})
            module.hparams.update(first.hparams)
            for own, earlier in zip(module.head.parameters(), first.head.parameters(), strict=True):
                own.requires_grad_(earlier.requires_grad)
        run.fit(module, make_loader(), basics.val_loader(), ckpt_path=path)
        run.strategy.barrier()
    return module, {
        name: float(run.callback_metrics[name]) for name in ("train_loss", "val_loss") if name in run.callback_metrics
    }


def _swarm_fit(scenario):
    def make_swarm():
        model = basics.built(kind := scenario.model_class())
        return SwarmModule(
            {"first": model, "second": basics.built(kind, **_OTHER)} if scenario.species else model,
            particles=2 * scenario.team_size,
            team_size=scenario.team_size,
            rule=Halving() if scenario.start == "halving" else None,
            every_n_steps=3,
            init=lambda module, index: _set_weights(scenario, module, index),
            search={name: RANGES[name] for name in scenario.search},
            execution=scenario.execution,
            seed=SEED,
        )

    return _fit(scenario, ranks.trainer, make_swarm, loaders.LOADERS.get(scenario.loader, loaders.shuffled))


def _plain_fit(scenario, index, values, rows):
    make_loader = loaders.LOADERS.get(scenario.loader, lambda: loaders.in_order(rows))
    with without_process_group():  # or a metric would mix the fits of the ranks
        return _fit(scenario, basics.trainer, lambda: _build(scenario, index, values), make_loader)


def _compare(scenario, swarm, logged):
    size = scenario.team_size
    for index in sorted({each - each % size for each in swarm.local_particles}):
        row = next(each for each in swarm.results if each["particle"] == index)
        values = _OTHER if index >= 2 * size else {name: row[name] for name in scenario.search}
        rows = _rows_of_team(index, size) if scenario.loader == "own" else None
        plain, expected = _plain_fit(scenario, index, values, rows)
        if not all(each.isfinite().all() for each in plain.parameters()):
            return "invalid"
        member = swarm.particle(max(index, swarm.local_particles[0]))
        if member.state_dict().keys() != plain.state_dict().keys():
            return f"particle {index} has other weights than a plain fit"
        if (gap := _gap(member.state_dict(), plain.state_dict())) > TOLERANCE:
            return f"the weights of particle {index} are {gap:.2g} from a plain fit's"
        if (gap := _gap({"": member(X)}, {"": plain.eval()(X)})) > TOLERANCE:
            return f"the output of particle {index} is {gap:.2g} from a plain fit's"
        if abs(member.record - plain.record) > TOLERANCE:
            return f"particle {index} has the record {member.record:.4f}, and a plain fit {plain.record:.4f}"
        are_alike = scenario.start == "alike" and not (scenario.search or rows or scenario.species)
        if are_alike and _gap(logged, expected) > TOLERANCE:
            return f"it logged {logged}, and a plain fit {expected}"
    score = basics.val_loss(swarm.best_module())
    if abs(score - swarm.best_fitness) > TOLERANCE:  # the fitness includes what the validation hooks do
        if any(name in _READ_THE_RATE and "validation" in hook for name, _, hook in scenario.edits):
            return "equal"  # they would need the rate of the best's step
        scores = [_validated(swarm.best_module(), step) for step in (swarm.best_step, swarm.trainer.global_step)]
        score = min(scores, key=lambda each: abs(each - swarm.best_fitness))
    if abs(score - swarm.best_fitness) > TOLERANCE:
        return f"best_module() scores {score:.4f}, and best_fitness is {swarm.best_fitness:.4f}"
    return "equal"


def _validated(model, step):
    run = basics.trainer()
    run.strategy.optimizers = [model.make_optimizer()]
    run.fit_loop.epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
    return run.validate(model, basics.val_loader(), verbose=False)[0]["val_loss"]


def _gap(ours, theirs):
    gaps = [(torch.as_tensor(ours[name]) - each).abs() / (1 + abs(each)) for name, each in theirs.items()]
    return max(float(each.detach().nan_to_num(nan=1.0).max()) for each in gaps)


class _Listener(L.LightningModule):
    """Notes the rows that a particle gets."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(()))
        self.register_buffer("rows", torch.zeros(EPOCHS + 1, 4, loaders.BATCH_SIZE, dtype=torch.long))

    def training_step(self, batch, batch_idx):
        self.rows[self.current_epoch, batch_idx] = batch
        return self.weight * 0

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


_ROWS = []


def _rows_of_team(first, size):
    """A particle's shuffle depends only on the seed and its index. One model sees its team's rows in one batch."""
    if not _ROWS:
        swarm = SwarmModule(_Listener(), 4, rule=None, execution="loop", seed=SEED, fitness=lambda module, batch: 0.0)
        basics.trainer(max_epochs=EPOCHS + 1).fit(swarm, loaders.shuffled(loaders.Numbered()))
        _ROWS.extend(copy.deepcopy(swarm.particle(index).rows) for index in range(4))
    return torch.cat(_ROWS[first : first + size], dim=2).tolist()
