"""What to check in the first minutes on a GPU. `make bench-gpu` runs these; they skip without one."""

import re
import time
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader

from lightning_particles import LogUniform, SwarmModule
from lightning_particles.runtime import tracing
from tests.data.test_split import Stream
from tests.gpu import script
from tests.support import ranks, zoo
from tests.support.basics import Net, Noisy, assert_same, built, loader, particles, trainer, val_loader
from tests.swarm.test_launchers import is_running

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
on_two_cards = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
ONE_CARD = {"accelerator": "cuda", "devices": 1}


def test_the_shipped_config_runs_vectorized_on_every_card(start, capfd):
    config = Path(__file__).parents[2] / "configs/multi_gpu.yaml"
    assert start("-m", "lightning_particles", "fit", "--config", config, "--trainer.max_epochs=1").wait(280) == 0
    printed = "".join(capfd.readouterr())
    assert f"Starting with {torch.cuda.device_count()} processes" in printed
    assert not [line for line in printed.splitlines() if "because" in line and "Warning" not in line]


PLACES = []


class RateOnDevice(Net):
    def on_train_epoch_end(self):
        PLACES.append(self.optimizers().param_groups[0]["lr"].device.index)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), torch.tensor(0.1, device=self.device), foreach=False)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


def places():
    fit = ranks.trainer(accelerator="cuda")
    fit.fit(SwarmModule(built(RateOnDevice), 2, every_n_steps=3, seed=0), loader(shuffle=True), val_loader())
    return set(PLACES), torch.cuda.memory_reserved(1 - fit.global_rank)


@on_two_cards
def test_a_rank_touches_no_other_card():
    assert ranks.succeeding(2, places) == [({0}, 0), ({1}, 0)]


@on_two_cards
@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_raises_ends_the_job_within_a_minute(rank, start, capfd):
    assert start(script.__file__, "raise", rank).wait(200) != 0
    marks = list(Path().glob("pid_*"))
    deadline = max(mark.stat().st_mtime for mark in marks) + 60
    while any(is_running(mark.name.removeprefix("pid_")) for mark in marks) and time.time() < deadline:
        time.sleep(0.1)
    assert len(marks) == 2 and time.time() < deadline and "ZeroDivisionError" in capfd.readouterr().err


@pytest.mark.parametrize("execution", ["vectorized", "loop"])
def test_a_diverged_particle_trips_no_assert_on_the_device(execution):
    class Binary(Net):
        def loss(self, batch):
            return F.binary_cross_entropy(self(batch[0])[:, 0].sigmoid(), (batch[1] > 0).float())

    def diverge(module, index):
        if index == 1:
            module.head.weight.fill_(torch.nan)

    swarm = SwarmModule(built(Binary), 4, init=diverge, every_n_steps=4, execution=execution, seed=0)
    trainer(**ONE_CARD).fit(swarm, loader(shuffle=True), val_loader())
    torch.cuda.synchronize()
    assert all(each.isfinite().all() for each in swarm.particle(1).parameters())


def test_a_new_process_captures_a_step_with_dropout_as_one_graph(start, capfd):
    missing = tracing.missing_compiler(torch.device("cuda"))
    assert not missing, f"execution='compiled' cannot be checked without {missing}"
    assert start(script.__file__, "compile").wait(280) == 0
    printed = "".join(capfd.readouterr())
    assert not re.findall(r"skipping cudagraphs.*|cudagraph partition due to.*|.*but not compiled.*", printed)


def test_a_population_that_takes_two_thirds_of_the_free_memory_trains_on_large_batches(lines):
    def fit(count):
        swarm = SwarmModule(built(Net, 1 << 17), count, every_n_steps=2, fitness_batches=1, seed=0)
        trainer(max_steps=3, **ONE_CARD).fit(swarm, loader(256, batch_size=64, shuffle=True), val_loader())
        size, unit = re.search(r"about ([\d.]+) ([MG])B", [each for each in lines if "Population" in each][-1]).groups()
        return swarm.vectorized, float(size) * {"M": 1e6, "G": 1e9}[unit]

    free, (_, of_four) = 1 << 30, fit(4)
    torch.cuda.empty_cache()
    ballast = torch.empty(torch.cuda.mem_get_info()[0] - free, dtype=torch.uint8, device="cuda")
    vectorized, announced = fit(int(4 * (2 / 3 * free) / of_four))
    del ballast
    assert vectorized and announced > free / 3


class Stopwatch(L.Callback):
    """Times the steps after the tenth."""

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == 10:
            torch.cuda.synchronize()
            self.start = time.perf_counter()

    def on_train_epoch_end(self, *_):
        torch.cuda.synchronize()
        self.seconds = time.perf_counter() - self.start


@pytest.mark.parametrize("name", ["BatchNormConv", "Recurrent", "MaskedTransformer"])
def test_auto_is_no_slower_than_the_loop(name, capsys):
    seconds = {}
    for execution in ("auto", "loop"):
        swarm = SwarmModule(built(zoo.ZOO[name]), 16, rule=None, execution=execution, seed=0)
        fit = trainer(max_epochs=1, limit_val_batches=0, callbacks=[watch := Stopwatch()], **ONE_CARD)
        fit.fit(swarm, loader(60 * 64, batch_size=64, shuffle=True))
        seconds[execution] = watch.seconds
    with capsys.disabled():
        print(f"\n50 steps of 16 x {name}: {seconds['auto']:.2f} s with auto, {seconds['loop']:.2f} s in the loop")
    assert seconds["auto"] < 1.2 * seconds["loop"]


def deterministic(precision, resume=None, **options):
    swarm = SwarmModule(built(Noisy), 4, every_n_steps=3, search={"lr": LogUniform(3e-3, 3e-2)}, seed=0)
    fit = trainer(deterministic=True, precision=precision, **ONE_CARD, **options)
    fit.fit(swarm, loader(shuffle=True), val_loader(), ckpt_path=resume)
    fit.save_checkpoint("last.ckpt")
    return particles(swarm)


def whole_and_resumed(precision):
    whole = deterministic(precision)
    deterministic(precision, callbacks=[StopsAtSeven()])
    return whole, deterministic(precision, "last.ckpt")


class StopsAtSeven(L.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == 7


@pytest.mark.parametrize("precision", ["32-true", "16-mixed"])
def test_a_deterministic_fit_resumes_bit_for_bit(precision):
    """In a new process, since cuBLAS must be told before its first call."""
    ((whole, resumed),) = ranks.succeeding(1, whole_and_resumed, precision)
    assert_same(resumed, whole)


@pytest.mark.parametrize("execution", ["vectorized", "loop"])
def test_16_mixed_ends_where_a_plain_fit_ends(execution):
    class Large(zoo.PlainSGD):
        """Its first steps overflow."""

        def training_step(self, batch, batch_idx):
            return 30 * self.loss(batch)

    swarm, plain = SwarmModule(built(Large), 2, rule=None, batches="shared", execution=execution), built(Large)
    for model in (swarm, plain):
        fit = trainer(precision="16-mixed", gradient_clip_val=1.0, max_epochs=3, **ONE_CARD)
        fit.fit(model, loader(), val_loader())
    assert fit.precision_plugin.scaler.get_scale() < 2.0**16 and not torch.equal(
        plain.head.bias, built(Large).head.bias
    )
    assert_same(particles(swarm)[0], plain.state_dict(), exact=False, tolerance=5e-3)


class Collects(Noisy):
    def __init__(self):
        super().__init__()
        self.outputs = []

    def validation_step(self, batch, batch_idx):
        super().validation_step(batch, batch_idx)
        self.outputs.append(self(batch[0]))

    def on_validation_epoch_end(self):
        self.log("median", (torch.cat(self.outputs) + self.head.bias).median())
        self.outputs.clear()


def split(count):
    swarm = SwarmModule(built(Collects), count, team_size=count, batches="split", seed=0)
    (fit := ranks.trainer(**ONE_CARD)).fit(swarm, DataLoader(Stream(range(44)), 8), val_loader())
    return particles(swarm)[swarm.local_particles[0]], float(fit.callback_metrics["median"])


@on_two_cards
@pytest.mark.parametrize("count", [pytest.param(2, id="buckets"), 4])
def test_two_cards_divide_a_stream_and_a_validation(count):
    assert_same(ranks.succeeding(2, split, count), [split(count)] * 2, exact=False, tolerance=2e-3)
