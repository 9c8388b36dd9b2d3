"""The options of the lowerings that have several routes, against a loop."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import rnn

from lightning_particles.vmap.call import BatchedModule
from lightning_particles.vmap.reasons import Refused


def assert_like_a_loop(function, *shapes):
    torch.manual_seed(0)
    stacks = [torch.randn(3, *shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    expected = torch.stack([function(*own) for own in zip(*stacks, strict=True)])
    found = BatchedModule(nn.Module(), 3, list, torch.device("cpu")).call(lambda own: function(*own), stacks, {}, int)[
        0
    ]
    torch.testing.assert_close(found, expected)
    weights = torch.randn_like(expected)
    gradients = [torch.autograd.grad(each, stacks, weights, materialize_grads=True) for each in (found, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("options", [(1, 0, 1), (2, 2, 1), (3, (1,), 2), (1, "same", 1)])
@pytest.mark.parametrize("length", [11, 900])
def test_a_convolution_along_one_axis(options, length):
    assert_like_a_loop(lambda *own: F.conv1d(*own, *options), (8, 4, length), (5, 4, 3), (5,))


@pytest.mark.parametrize(
    "layer", [(F.linear, (6, 4), (5, 4)), (F.conv1d, (6, 4, 7), (5, 4, 3))], ids=["linear", "conv"]
)
def test_batch_norm_after_a_layer(layer):
    def normalised(x, weight, gain):
        mean, variance = gain.detach() * 0, gain.detach().exp()
        return F.batch_norm(layer[0](x, weight), mean, variance, gain, training=True) + (mean * variance).sum()

    assert_like_a_loop(normalised, *layer[1:], (5,))


PADDING = torch.tensor([[False, True, False, True], [True] * 4])
MASKS = {
    "none": lambda bias: {},
    "padding": lambda bias: {"key_padding_mask": PADDING},
    "causal": lambda bias: {"attn_mask": torch.ones(4, 4).triu(1).bool(), "is_causal": True},
    "both": lambda bias: {"attn_mask": torch.ones(4, 4).triu(1).bool(), "key_padding_mask": PADDING.flip(1)},
    "learned": lambda bias: {"attn_mask": bias, "key_padding_mask": bias[0, :2]},
    "with weights": lambda bias: {"need_weights": True},
}


@pytest.mark.parametrize("crosses", [False, True])
@pytest.mark.parametrize("masks", MASKS)
def test_attention(masks, crosses):
    def attend(x, other, inward, bias, outward, mask):
        key, value = (other, other.cos()) if crosses else (x, x)
        layer = 6, 3, inward, bias, None, None, False, 0.0, outward, bias[:6]
        return F.multi_head_attention_forward(x, key, value, *layer, **{"need_weights": False} | MASKS[masks](mask))[0]

    assert_like_a_loop(attend, (4, 2, 6), (4, 2, 6), (18, 6), (18,), (6, 6), (6, 4, 4))


DROPPING = nn.GRU(2, 2, 2, dropout=0.5)


def packed(x, order, longest=0):
    lengths = order.argmax(1) + 1
    return rnn.pack_padded_sequence(x, torch.cat([lengths[:1].clamp(min=longest), lengths[1:]]), enforce_sorted=False)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("total", [None, 4, 7])
def test_packed_sequences_of_other_lengths_for_each_row(kind, total):
    layer = kind(2, 3, 2, bidirectional=True).double()

    def run(x, order):
        outputs, last = layer(packed(x, order, longest=0 if total else 4))
        padded, lengths = rnn.pad_packed_sequence(outputs, True, -1.0, total)
        return torch.cat([padded.flatten(), lengths, (last[1] if kind is nn.LSTM else last).flatten()])

    assert_like_a_loop(run, (5, 6, 2), (6, 4))


@pytest.mark.parametrize(
    ("why", "use"),
    [
        ("inside of a PackedSequence", lambda sequence: sequence.data.mean()),
        ("inside of a PackedSequence", lambda sequence: torch.ones(len(sequence.batch_sizes))),
        ("inside of a PackedSequence", lambda sequence: sequence.double().data),
        ("inside of a PackedSequence", lambda sequence: sequence.data),
        ("longest differs", lambda sequence: rnn.pad_packed_sequence(sequence)[0]),
        ("drops units", lambda sequence: DROPPING(sequence)[1]),
    ],
)
def test_a_use_of_a_packed_sequence_that_padding_would_change_is_refused(why, use):
    rows = [torch.ones(3, 5, 1, 2), torch.eye(3).unsqueeze(1)]
    with pytest.raises(Refused, match=why):
        BatchedModule(nn.Module(), 3, list, torch.device("cpu")).call(lambda own: use(packed(*own)), rows, {}, int)


def test_frozen_statistics_on_a_device_are_compared_again_only_after_a_change(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    compared, equal = [], torch.Tensor.equal
    monkeypatch.setattr(torch.Tensor, "equal", lambda *pair: compared.append(1) or equal(*pair))
    norm, x = nn.BatchNorm1d(2, eps=1e-12, affine=False).eval(), torch.ones(4, 2)
    stacks = {name: torch.stack([each] * 3) for name, each in norm.named_buffers()}
    batched = BatchedModule(norm, 3, list, torch.device("cpu"))

    def call(function=lambda _: norm(x)[0, 0]):
        return batched.call(function, torch.arange(3.0), {name: each.detach() for name, each in stacks.items()}, int)[0]

    assert call().tolist() == call().tolist() == [1, 1, 1] and len(compared) == 2
    call(lambda own: norm.running_mean.data.add_(own))
    assert call().tolist() == [1, 0, -1]
    stacks["running_mean"].zero_()
    assert call().tolist() == [1, 1, 1]
    stacks["running_mean"][1] = 5
    assert call().tolist() == [1, -4, 1]


def test_a_profiler_that_records_shapes_is_refused_before_the_module_is_touched():
    layer = nn.Linear(2, 2)
    batched, stacks = BatchedModule(layer, 3, list, torch.device("cpu")), {"weight": torch.ones(3, 2, 2)}
    with torch.profiler.profile():
        assert batched.call(layer, torch.ones(3, 1, 2), stacks, int)[0].shape == (3, 1, 2)
    with torch.profiler.profile(record_shapes=True), pytest.raises(Refused, match="records shapes"):
        batched.call(layer, torch.ones(3, 1, 2), stacks, int)
    assert layer.weight.data_ptr()
