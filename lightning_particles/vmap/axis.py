"""The particle axis: a vmap level in which a module's tensors stand for all particles at once."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from lightning_particles.runtime import patches, pytorch
from lightning_particles.runtime.trees import map_tensors, tensors_in
from lightning_particles.vmap.draws import KeyedDraws
from lightning_particles.vmap.edits import Edits
from lightning_particles.vmap.reasons import NotVectorizable, Refused, reason_for

__all__ = ["Axis", "NotVectorizable", "particle_axis", "reason_for"]


@dataclass
class Axis:
    """Converts between a tensor as the step sees it and the real one with a particle axis.

    Attributes:
        made: The tensors that the step was given, none of which may outlive the axis.
        calls: The functions of torch that it called.
        marks: Those of `diverged.call_finite`.
        for_compiler: Whether the kernels go to a compiler, which does best with elementary ones.
        after_backward: Whether the stacked parameters hold this step's gradients.
        agreed: What `agrees` has found for the module's buffers, here or in an earlier call, and at which version.
        packed: The stand-ins for the parts of packed sequences, by id, each with the sequences' lengths.
    """

    number: int
    size: int
    draws: KeyedDraws
    edits: Edits
    made: list[weakref.ref[Tensor]] = field(default_factory=list)
    calls: set[Any] = field(default_factory=set)
    marks: list[Tensor] = field(default_factory=list)
    for_compiler: bool = False
    after_backward: bool = False
    agreed: dict[str, tuple[int, bool]] = field(default_factory=dict)
    packed: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def wrap(self, stacked: Tensor, dim: int = 0) -> Tensor:
        tensor = pytorch.add_batch_dim(stacked, dim, self.number)
        self.made.append(weakref.ref(tensor))
        return tensor

    def unwrap(self, tensor: Tensor) -> Tensor:
        """A tensor that is the same for all particles is expanded."""
        return pytorch.remove_batch_dim(tensor, self.number, self.size, 0)

    def numbers(self, value: Any) -> list[float]:
        """Each row's value of an argument that may be searched."""
        return self.unwrap(value).tolist() if isinstance(value, Tensor) else [value] * self.size

    def agrees(self, tensor: Tensor) -> bool:
        """Whether all rows hold the same values. A GPU is asked about a buffer once, until something may change it."""
        rows = self.unwrap(tensor)
        name = ""
        if not (rows.is_cpu or pytorch.is_traced() or self.edits.reached(tensor)):
            name = self.edits.buffer_name(tensor)
        version = pytorch.version(pytorch.physical(tensor))
        if name in self.agreed and self.agreed[name][0] == version:
            return self.agreed[name][1]
        agrees = rows[1:].equal(rows[:-1])
        if name:
            self.agreed[name] = version, agrees
        return agrees

    def separate(self, tensor: Tensor) -> None:
        """Give each row its own copy of a tensor that was the same for all, as before writing rows' values into it."""
        if pytorch.is_batched(tensor):
            return
        self.edits.before(tensor)
        other = pytorch.add_batch_dim(self.unwrap(tensor).clone(), 0, self.number)
        pytorch.swap_tensors(tensor, other)
        self.edits.separated(tensor, other)
        self.made.append(weakref.ref(tensor))

    def check_unpacked(self, tree: Any) -> None:
        if self.packed and any(id(each) in self.packed for each in tensors_in(tree)):
            raise Refused("reads the inside of a PackedSequence", "use pad_packed_sequence first")

    def wrap_all(self, tree: Any) -> Any:
        return map_tensors(self.wrap, tree)

    def unwrap_all(self, tree: Any) -> Any:
        return map_tensors(self.unwrap, tree)


@contextmanager
def particle_axis(size: int, draws: KeyedDraws, edits: Edits) -> Iterator[Axis]:
    # Compiled code is built for one particle; its eager form is what gets batched.
    with patches.uncompiled(), pytorch.vmap_level(size) as number:
        yield Axis(number, size, draws, edits)
