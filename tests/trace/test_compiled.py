"""A recorded step runs none of the model's Python, and must still give what the vectorized step gives."""

import csv

import pytest
import torch
import torch.nn.functional as F
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn

from lightning_particles import PSO, SwarmModule, Uniform
from lightning_particles.runtime import pytorch, tracing
from lightning_particles.steps.compiled import Compiled
from lightning_particles.trace import program
from tests.support import ranks, zoo
from tests.support.basics import Net, Noisy, assert_same, built, loader, particles, val_loader
from tests.support.changes import (
    FREQUENT_CHANGES,
    RARE_CHANGES,
    SEARCH,
    SETTINGS,
    SHORT,
    Counted,
    Weighted,
    changing,
    fitted,
    scaled,
    unrecorded,
)

INDUCTOR, TRACED = program.compiled, tracing.traced
CALLS = []


@pytest.fixture(autouse=True)
def replays(monkeypatch, without_inductor):
    """The `batch_idx` of each step that a program took."""
    found, replay = [], Compiled._replay

    def counted(self, step, batch, batch_idx, update):
        outcome = replay(self, step, batch, batch_idx, update)
        found.extend([batch_idx] if outcome else [])
        return outcome

    monkeypatch.setattr(Compiled, "_replay", counted)
    return found


def compare(make, tolerance=2e-4, **options):
    expected, found = (fitted(built(make), execution, **options) for execution in ("vectorized", "compiled"))
    assert_same(found, expected, exact=False, tolerance=tolerance)


def handovers(lines):
    return [line for line in lines if "not compiled" in line]


@pytest.mark.parametrize(
    "name",
    [
        *("MetricAsLoss", "BatchNormConv", "Tied", "RebindsBuffer", "MaskedTransformer", "GroupsAndSchedulers"),
        *("EditsGradients", "Variational", "Scatters", "CachesMask", "PhysicsInformed", "WatchesGradients"),
        *("Recurrent", "Normalised", "OlderWeightNorm"),
    ],
)
def test_modules_as_people_write_them_are_replayed(name, replays, lines, monkeypatch):
    if name in ("BatchNormConv", "RebindsBuffer", "Variational"):  # an operator of ours, a copy back, and checks
        monkeypatch.setattr(tracing, "traced", TRACED)
    compare(zoo.ZOO[name], max_steps=4)
    assert len(replays) >= 3 and not handovers(lines)


@pytest.mark.parametrize(
    "options",
    [
        {"size": 36, "swarm": {"search": SEARCH}},
        {
            "swarm": {"batches": "shared", "param_config": {"head.*": {"clone": False, "operational": False}}},
            "gradient_clip_val": 0.1,
        },
        {"accumulate_grad_batches": 3, "gradient_clip_val": 0.05, "gradient_clip_algorithm": "value"},
        {"callbacks": [GradientAccumulationScheduler({1: 2})]},
        {"precision": "64-true", "tolerance": 1e-6},
    ],
    ids=lambda options: "-".join(options),
)
def test_every_step_is_replayed_with_the_vectorized_draws_logs_and_outputs(options, replays, lines):
    compare(Counted if "size" in options or "accumulate_grad_batches" in options else Noisy, **options)
    assert replays == [*range(5)] * 2 and not handovers(lines)


def test_each_chunk_has_its_own_recording(replays):
    compare(Noisy, swarm={"chunk_size": 2, "search": {"body.3.p": Uniform(0.1, 0.5)}})
    assert len(replays) == 20


@pytest.mark.long
def test_inductor_gives_the_same(monkeypatch, replays):
    monkeypatch.setattr(program, "compiled", INDUCTOR)
    monkeypatch.setattr(tracing, "traced", TRACED)
    compare(Noisy, gradient_clip_val=0.5, swarm={"fitness_batches": 1})
    assert len(replays) == 10


@pytest.mark.parametrize("by_inductor", [False, pytest.param(True, marks=pytest.mark.long)])
def test_fused_attention_is_compiled(by_inductor, monkeypatch, replays, lines):
    class Attends(zoo.PlainSGD):
        def forward(self, x):
            tokens = self.body(x)[None, None]
            return self.head(F.scaled_dot_product_attention(tokens, tokens, tokens, is_causal=True)[0, 0])

    if by_inductor:
        monkeypatch.setattr(program, "compiled", INDUCTOR)
        monkeypatch.setattr(tracing, "traced", TRACED)
    compare(Attends, max_steps=4)
    assert len(replays) == 4 and not handovers(lines)


def test_a_cuda_graph_could_capture_the_program(monkeypatch, replays):
    """It neither draws nor waits, and what it edits stays in place through swarm steps and hooks."""

    class Model(Counted):
        def on_train_epoch_end(self):
            """Makes the path start anew."""

    def spy(graph, cuda):
        kernels = {node.target for node in graph.graph.nodes if hasattr(node.target, "tags")}
        barred = {torch.Tag.nondeterministic_seeded, torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
        assert len(kernels) > 30 and not [each for each in kernels if barred & {*each.tags}]

        def run(*inputs):
            before = [pytorch.version(each) for each in inputs]
            outputs = graph.forward(*inputs)
            edited = [each for each, version in zip(inputs, before, strict=True) if pytorch.version(each) != version]
            assert all(id(each) in fixed for each in edited)
            addresses.append([each.data_ptr() for each in inputs if id(each) in fixed])
            return outputs

        return run

    fixed, addresses = {}, []
    monkeypatch.setattr(program, "compiled", spy)
    monkeypatch.setattr(tracing, "traced", TRACED)
    monkeypatch.setattr(tracing, "keep_address", lambda tensor: fixed.setdefault(id(tensor), tensor))
    fitted(built(Model), "compiled", swarm={"search": SEARCH, "rule": PSO()}, gradient_clip_val=0.5)
    assert len(addresses) >= 10 and len(addresses[0]) > 20 and all(each == addresses[0] for each in addresses)


@pytest.mark.filterwarnings("ignore:The fitness.*depends directly")
def test_a_change_beside_a_searched_item_is_followed(replays):
    compare(Weighted, swarm={"search": {"weights.size": Uniform(0, 1)}})
    assert len(replays) == 10


@pytest.mark.parametrize("options", [{"amsgrad": True, "weight_decay": 0.3}, {"maximize": True, "betas": (0.5, 0.9)}])
def test_the_update_in_the_program_is_adams(options, replays):
    class Model(Net):
        def configure_optimizers(self):
            groups = [{"params": self.body.parameters()}, {"params": self.head.parameters(), "eps": 0.1}]
            optimizer = torch.optim.Adam(groups, **options)
            scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=11)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    compare(Model, tolerance=1e-5)
    assert len(replays) == 10


@pytest.mark.parametrize("name", RARE_CHANGES)
def test_a_rare_change_is_recorded_again(name, replays, lines):
    assert_same(fitted(changing(name), "compiled", SHORT), unrecorded(name), exact=False)
    assert len(replays) == 6 and not handovers(lines)


def test_a_change_between_two_steps_is_followed(replays):
    def change(trainer, module, batch, batch_idx):
        SETTINGS.scale = 1.0 + (batch_idx > 2)

    compare(scaled(lambda *_: SETTINGS.scale), callbacks=[LambdaCallback(on_train_batch_start=change)])
    assert len(replays) == 10


@pytest.mark.parametrize("why", FREQUENT_CHANGES)
def test_what_a_replay_cannot_follow_hands_over_in_one_line(why, lines):
    assert_same(fitted(changing(why), "compiled", SHORT), unrecorded(why), exact=False)
    assert [why in line for line in handovers(lines)] == [True]


def test_a_side_effect_happens_once_in_every_step():
    def note(self, _):
        if self.trainer.is_global_zero:
            CALLS.append(None)
        return 1

    CALLS.clear()
    fitted(built(scaled(note)), "compiled")
    assert len(CALLS) == 10


def test_a_direct_call_of_the_logger_is_not_dropped(tmp_path):
    def note(self, _):
        self.logger.log_metrics({"noted": 1.0}, step=0)
        return 1

    logger = CSVLogger(tmp_path)
    fitted(built(scaled(note)), "compiled", logger=logger)
    with open(logger.experiment.metrics_file_path) as file:
        assert sum(bool(row["noted"]) for row in csv.DictReader(file)) == 10


def test_a_branch_on_values_that_turns_leaves_no_trace_of_its_replay(replays):
    class Model(Noisy):
        def __init__(self):
            super().__init__()
            self.register_buffer("steps", torch.zeros(()))

        def training_step(self, batch, batch_idx):
            self.steps += 1
            return self.loss(batch) if self.steps < 7 else self.loss(batch) + self.head.weight.square().sum()

    compare(Model)
    assert len(replays) == 10


@pytest.mark.parametrize("kind", [Counted, scaled(FREQUENT_CHANGES["keeps changing"])], ids=["replayed", "handed over"])
def test_a_resume_is_exact(kind, tmp_path, replays):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=6, save_top_k=-1)
    whole = fitted(built(kind), "compiled", swarm={}, callbacks=[saver], enable_checkpointing=True)
    replays.clear()
    assert_same(fitted(built(kind), "compiled", swarm={}, ckpt_path=tmp_path / "step=6.ckpt")[0], whole[0])
    assert len(replays) == (4 if kind is Counted else 0), "Inductor would round the two paths differently"


def on_a_rank():
    program.compiled, tracing.traced = lambda graph, cuda: graph, lambda function, inputs: function
    swarm = SwarmModule(built(Counted), 3, execution="compiled", seed=0, every_n_steps=4)
    ranks.trainer(max_epochs=1).fit(swarm, loader(shuffle=True), val_loader())
    assert program._PROGRAMS
    return {index: dict(state) for index, state in particles(swarm).items()}


def test_two_ranks_draw_what_one_draws():
    first, second = ranks.succeeding(2, on_a_rank)
    assert_same(first | second, on_a_rank(), exact=False)


def test_a_model_that_must_loop_is_refused():
    with pytest.raises(RuntimeError, match=r"execution='compiled' cannot run .* reads a tensor's value"):
        fitted(built(zoo.Item), "compiled")


def test_a_missing_compiler_is_named_before_training(replays):
    from torch._inductor import config

    with config.patch({"cpp.cxx": ("no-such-compiler",)}), pytest.raises(RuntimeError, match=r"needs a C\+\+ compiler"):
        fitted(built(Net), "compiled")
    assert not replays and tracing.missing_compiler(torch.device("cpu")) is None


def test_the_private_names_behave_as_assumed():
    first, second = torch.zeros(2), torch.zeros(2)
    assert tracing.storage_id(first)[0] == tracing.storage_id(first[1:])[0] != tracing.storage_id(second)[0]
    assert [each is first for each in tracing.written_arguments(torch.ops.aten.add_.Tensor, (first, second), {})] == [1]
    assert TRACED(lambda x: x.add_(1), [first])(second).tolist() == [1, 1] and not first.any()
    assert tracing.is_operator(torch.relu) and tracing.is_operator(F.linear)
    assert not tracing.is_operator(torch.get_num_threads) and issubclass(torch.Tensor, tracing.TENSOR_BASE)
    assert tracing.READ_SCALAR(nn.Parameter(second)[0]) == 1 and callable(torch._dynamo.mark_static_address)
