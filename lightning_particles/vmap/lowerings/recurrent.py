"""LSTM, GRU and RNN layers and their cells, for which vmap has no rules.

States are `[particles, features, batch]`, so that a step is one batched product and each gate is a block of its result.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from lightning_particles.runtime.pytorch import is_batched, outside_vmap
from lightning_particles.runtime.trees import tensors_in
from lightning_particles.vmap.axis import Axis
from lightning_particles.vmap.lowerings import lowers
from lightning_particles.vmap.lowerings.packed import live_steps, sealed, unsealed
from lightning_particles.vmap.reasons import Refused

# Estimated from the counts of kernels, and not measured on a GPU.
_MOST_ROWS_FOR_CUDNN = 16
# From this many outputs of one particle on, the CPU's kernel is faster whatever the number of particles.
_MANY_OUTPUTS = 1 << 15
States = Sequence[Tensor]
# Takes the input's share of the gates, the states, and the hidden weight and bias.
Cell = Callable[[Tensor, States, Tensor, Tensor | None], States]


def _affine(weight: Tensor, columns: Tensor, bias: Tensor | None) -> Tensor:
    return torch.bmm(weight, columns) if bias is None else torch.baddbmm(bias, weight, columns)


def _lstm(given: Tensor, states: States, weight: Tensor, bias: Tensor | None) -> States:
    enter, keep, new, show = torch.baddbmm(given, weight, states[0]).chunk(4, 1)
    memory = torch.addcmul(keep.sigmoid() * states[1], enter.sigmoid(), _tanh(new))
    return show.sigmoid() * _tanh(memory), memory


def _gru(given: Tensor, states: States, weight: Tensor, bias: Tensor | None) -> States:
    sizes = [2 * states[0].shape[1], states[0].shape[1]]
    given_gates, given_new = given.split(sizes, 1)
    gates, new = _affine(weight, states[0], bias).split(sizes, 1)
    reset, keep = (given_gates + gates).sigmoid().chunk(2, 1)
    new = _tanh(torch.addcmul(given_new, reset, new))
    return (torch.addcmul(new, keep, states[0] - new),)


def _tanh(tensor: Tensor) -> Tensor:
    return tensor.contiguous().tanh()  # its CPU kernel is slow on a block of a larger tensor


def _plain(activation: Callable[[Tensor], Tensor]) -> Cell:
    return lambda given, states, weight, bias: (activation(torch.baddbmm(given, weight, states[0])),)


def _biases(cell: Cell, biases: Sequence[Tensor | None]) -> tuple[Tensor | None, Tensor | None]:
    """The input's and the hidden one, as columns. Only a GRU needs them apart."""
    first, second = (None if each is None else each.unsqueeze(2) for each in biases)
    if cell is _gru or second is None:
        return first, second
    return second if first is None else first + second, None


def _direction(
    cell: Cell,
    sequence: Tensor,
    states: States,
    weights: Sequence[Tensor],
    has_biases: bool,
    backwards: bool,
    live: Tensor | None,
) -> tuple[Tensor, States]:
    """`sequence`, the output and `live` are `[particles, features, time, batch]`. Elsewhere the states stand still."""
    projection = weights[-1] if len(weights) % 2 else None
    input_bias, hidden_bias = _biases(cell, weights[2:4] if has_biases else (None, None))
    outputs = []
    order = slice(None, None, -1 if backwards else 1)
    for time, columns in list(enumerate(sequence.unbind(2)))[order]:
        new = cell(_affine(weights[0], columns, input_bias), states, weights[1], hidden_bias)
        if projection is not None:
            new = torch.bmm(projection, new[0]), new[1]
        if live is not None:
            new = [torch.where(live[:, :, time], *each) for each in zip(new, states, strict=True)]
        states = new
        outputs.append(states[0])
    return torch.stack(outputs[order], 2), states


def _packed_layers(
    cell: Cell, native: Any, axis: Axis, data: Tensor, batch_sizes: Tensor, hx: Any, *options: Any
) -> Any:
    padded, lengths = unsealed(axis, data)
    output, *finals = _layers(cell, native, axis, padded, hx, *options, False, live=live_steps(padded, lengths))
    return sealed(axis, output, lengths), *finals


def _gains_from_own_kernel(cell: Cell, input: Tensor, steps: int, width: int, rows: int) -> bool:
    """One fused call for each particle, against some 35 kernels for each step of the sequence."""
    if input.is_cpu:  # oneDNN has a kernel for this cell alone
        is_large = steps >= 2 * rows or input.shape[:-1].numel() * width >= _MANY_OUTPUTS
        return cell is _lstm and input.dtype == torch.float32 and is_large
    return torch.backends.cudnn.is_acceptable(input) and rows <= min(steps, _MOST_ROWS_FOR_CUDNN)


def _for_each_row(native: Any, axis: Axis, input: Tensor, hx: Any, params: Sequence[Tensor], *options: Any) -> Any:
    stacks = axis.unwrap_all([input, *tensors_in(hx), *params])
    states = len(stacks) - 1 - len(params)
    with outside_vmap():
        results = [
            native(own, rest[0] if states == 1 else rest[:states], rest[states:], *options)
            for own, *rest in zip(*(each.contiguous().unbind() for each in stacks), strict=True)
        ]
        stacks = [torch.stack(column) for column in zip(*results, strict=True)]
    return tuple(map(axis.wrap, stacks))


def _as_one_batch(native: Any, axis: Axis, input: Tensor, hx: Any, params: Sequence[Tensor], *options: Any) -> Any:
    """For rows that share their weights, as the members of one team do."""
    dims = [0 if options[-1] else 1, *[1] * len(tensors_in(hx))]
    stacks = axis.unwrap_all([input, *tensors_in(hx)])
    with outside_vmap():
        joined, *states = (
            x.movedim(0, dim).flatten(dim, dim + 1).contiguous() for x, dim in zip(stacks, dims, strict=True)
        )
        results = native(joined, states if len(states) > 1 else states[0], params, *options)
        stacks = [each.unflatten(dim, (axis.size, -1)) for each, dim in zip(results, dims, strict=True)]
    return tuple(map(axis.wrap, stacks, dims))


def _layers(
    cell: Cell, native: Any, axis: Axis, input: Tensor, hx: Any, *options: Any, live: Tensor | None = None
) -> Any:
    if not isinstance(options[1], bool):  # The overload for packed sequences has one more argument in front.
        return _packed_layers(cell, native, axis, input, hx, *options)
    params, has_biases, layers, dropout, train, bidirectional, batch_first = options
    drops = train and layers > 1 and (isinstance(dropout, Tensor) or dropout > 0)
    if live is not None:
        if drops:
            raise Refused("drops units between the layers of a packed sequence", "use one module for each layer")
        live = axis.unwrap(live).permute(0, 3, 1, 2)
    elif not drops and not any(map(is_batched, tensors_in((input, hx, params)))):
        return NotImplemented
    elif not drops and not axis.for_compiler:
        if not any(map(is_batched, params)):
            return _as_one_batch(native, axis, input, hx, *options)
        steps, width = input.shape[1 if batch_first else 0], params[1].shape[1]
        if _gains_from_own_kernel(cell, input, steps, width, axis.size):
            return _for_each_row(native, axis, input, hx, *options)
    sequence = axis.unwrap(input).permute((0, 3, 2, 1) if batch_first else (0, 3, 1, 2))
    starts = list(zip(*(axis.unwrap(each).mT.unbind(1) for each in tensors_in(hx)), strict=True))
    weights = [axis.unwrap(each) for each in params]
    directions = 2 if bidirectional else 1
    count = len(weights) // len(starts)
    rates = axis.numbers(dropout) if drops else []
    ends = []
    with outside_vmap():
        sequence = sequence.contiguous()
        for layer in range(layers):
            if layer and drops:
                sequence = sequence * _masks(axis, sequence, rates)
            outputs = []
            for place in range(layer * directions, (layer + 1) * directions):
                own = weights[place * count : (place + 1) * count]
                output, end = _direction(cell, sequence, starts[place], own, has_biases, place % directions == 1, live)
                outputs.append(output)
                ends.append(end)
            sequence = torch.cat(outputs, 1) if bidirectional else outputs[0]
        finals = [torch.stack(each, 1).mT for each in zip(*ends, strict=True)]
    sequence = sequence.permute((0, 3, 2, 1) if batch_first else (0, 2, 3, 1))
    return tuple(map(axis.wrap, (sequence, *finals)))


def _masks(axis: Axis, sequence: Tensor, rates: list[float]) -> Tensor:
    """In the loop these are drawn inside the layer's kernel, where no stand-in reaches."""
    ones = sequence.new_ones(*sequence.shape[2:], sequence.shape[1])
    return torch.stack(axis.draws.each(lambda row: torch.dropout(ones, rates[row], True))).permute(0, 3, 1, 2)


def _one_step(cell: Cell, axis: Axis, input: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, *biases: Any) -> Any:
    if not any(map(is_batched, tensors_in((input, hx, w_ih, w_hh, biases)))):
        return NotImplemented
    input_bias, hidden_bias = _biases(cell, [axis.unwrap_all(each) for each in (*biases, None, None)[:2]])
    given = _affine(axis.unwrap(w_ih), axis.unwrap(input).mT, input_bias)
    states = cell(given, [axis.unwrap(each).mT for each in tensors_in(hx)], axis.unwrap(w_hh), hidden_bias)
    results = tuple(axis.wrap(each.mT) for each in states)
    return results if cell is _lstm else results[0]


def _layer_sample(gates: int, op: Any, random: Any) -> Tensor:
    start, bias = random(2, 3, 2), torch.linspace(-1, 1, 2 * gates)
    weights = [random(2 * gates, 5), random(2 * gates, 2), bias, bias.flip(0)]
    hx = (start, start.cos()) if gates == 4 else start
    results = op(random(3, 4, 5), hx, [*weights, *(-each for each in weights)], True, 1, 0.0, True, True, True)
    return torch.cat([each.flatten() for each in results])


def _cell_sample(gates: int, op: Any, random: Any) -> Tensor:
    start, bias = random(3, 2), torch.linspace(-1, 1, 2 * gates)
    hx = (start, start.cos()) if gates == 4 else start
    result = op(random(3, 5), hx, random(2 * gates, 5), random(2 * gates, 2), bias, bias.flip(0))
    return torch.cat(list(tensors_in(result)))


for _cell, _gates, _layer, _step in (
    (_lstm, 4, torch.lstm, torch.lstm_cell),
    (_gru, 3, torch.gru, torch.gru_cell),
    (_plain(torch.tanh), 1, torch.rnn_tanh, torch.rnn_tanh_cell),
    (_plain(torch.relu), 1, torch.rnn_relu, torch.rnn_relu_cell),
):
    lowers(_layer, sample=partial(_layer_sample, _gates))(partial(_layers, _cell, _layer))
    lowers(_step, sample=partial(_cell_sample, _gates))(partial(_one_step, _cell))
