"""What an object holds, and the walk over it."""

import weakref
from collections import deque
from functools import partial

import pytest

from lightning_particles.runtime import graph

A, B, C = object(), object(), object()


class Plain:
    def __init__(self, **fields):
        vars(self).update(fields)

    def method(self):
        pass


class Slotted:
    __slots__ = ("first", "unset")

    def __getattr__(self, name):
        raise KeyError(name)


class MoreSlotted(Slotted):
    __slots__ = ("second",)


class Tagged(list):
    pass


def held(value, **options):
    return [child for _, _, child in graph.children(value, **options)]


def reached(*roots, **options):
    return [value for _, _, value in graph.walk(roots, **options)]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ([A, B], [A, B]),
        ((A, 1), [A, 1]),
        (deque([A]), [A]),
        ({A}, [A]),
        (frozenset({A}), [A]),
        ({A: B}, [B]),
        (Plain(x=A, y=B), [A, B]),
        (partial(max, A, key=B), [max, A, B]),
        (lambda x=A, *, y=B: C, [A, B]),
        (property(len), [len]),
        ("text", []),
        (Plain, []),
        (weakref.ref(Plain), []),
    ],
)
def test_children(value, expected):
    assert held(value) == expected


def test_a_method_holds_its_object():
    owner, numbers = Plain(), [1]
    assert held(owner.method) == [owner, Plain.method]
    assert held(numbers.append) == [numbers]


def test_a_generator_holds_its_locals():
    def stream(source):
        yield source

    assert graph.children(stream(A)) == [(None, "source", A)]


def test_slots_are_inherited_and_getattr_is_never_asked():
    value = MoreSlotted()
    value.first, value.second = A, B
    assert graph.children(value) == [(None, "second", B), (None, "first", A)]


def test_only_items_are_limited_and_a_holder_stores_the_child():
    value = Tagged([A, B])
    value.x, value.y = B, C
    assert graph.children(value, max_items=1) == [(value, 0, A), (vars(value), "x", B), (vars(value), "y", C)]
    assert graph.children(value)[-1][0] is vars(value)


def test_a_closure_leaves_out_what_is_not_assigned_yet():
    early = A

    def function():
        return early, late

    ((cell, key, child),) = graph.children(function)
    late = C
    assert child is A
    setattr(cell, key, B)
    assert function() == (B, C)


def test_a_proxy_stands_for_its_referent_while_that_lives():
    owner = Plain(x=A)
    proxy = weakref.proxy(owner)
    assert held(proxy) == [A]
    del owner
    assert held(proxy) == []


def test_globals_come_in_the_order_of_the_code():
    def function():
        return (lambda: A), C, B, len

    assert list(graph.named_globals(function).items()) == [("C", C), ("B", B), ("A", A)]


def test_the_walk_is_breadth_first_and_leaves_out_scalars():
    inner = [A, 1]
    outer = {"inner": inner, "name": "text", "b": B}
    assert list(graph.walk([outer, None, C])) == [
        (None, 0, outer),
        (None, 2, C),
        (outer, "inner", inner),
        (outer, "b", B),
        (inner, 0, A),
    ]


def test_each_edge_of_a_cycle_comes_once():
    one, other = Plain(), Plain()
    one.left = one.right = other
    other.back = one
    assert [key for _, key, _ in graph.walk([one])] == [0, "left", "right", "back"]


def test_depth_counts_along_the_shortest_path():
    near = Plain(x=A)
    detour = Plain(near=near)
    root = Plain(detour=detour, near=near)
    assert reached(root, max_depth=0) == [root]
    assert reached(root, max_depth=1) == [root, detour, near]
    assert reached(root, max_depth=2) == [root, detour, near, near, A]


def test_the_caller_says_where_to_stop():
    closed = Plain(x=A)
    root = [closed, B]
    assert reached(root, expand=lambda value: [] if value is closed else graph.children(value)) == [root, closed, B]


def test_a_long_chain_needs_no_recursion():
    chain = A
    for _ in range(5000):
        chain = [chain]
    assert reached(chain)[-1] is A
