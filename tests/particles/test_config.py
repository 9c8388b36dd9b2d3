import copy
import doctest
import io
import pickle

import numpy as np
import pytest
import torch

from lightning_particles.particles import ParamConfig, config, particle


@pytest.mark.parametrize("module", [config, particle])
def test_docstring_examples(module):
    result = doctest.testmod(module)
    assert result.attempted and not result.failed


def test_explicit_tells_a_default_from_a_choice():
    config = ParamConfig(kind="bias")
    assert (config.operational, config.clone, config.bounds, config.explicit) == (True, True, None, frozenset())
    config.operational = True
    assert config.explicit == {"operational"}
    assert ParamConfig(clone=True).explicit == {"clone"}


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))])
def test_copies_keep_tags_and_explicit(duplicate):
    original = ParamConfig(clone=True, bounds=[0, 1], kind="bias")
    other = duplicate(original)
    assert other.to_dict() == original.to_dict()
    other.operational = False
    assert original.explicit == {"clone"}


def test_dict_is_plain_data_and_loads_in_place():
    file = io.BytesIO()
    torch.save(ParamConfig(False, bounds=[0, 1], scale=np.float64(2), fn=len).to_dict(), file)
    file.seek(0)
    target = ParamConfig(clone=False, stale=1, fn=abs)
    target.load_dict(torch.load(file, weights_only=True))
    assert (target.operational, target.clone, target.explicit) == (False, True, {"operational"})
    assert target.tags == {"bounds": (0.0, 1.0), "scale": 2.0, "fn": abs}


def test_a_bad_dict_changes_nothing():
    target = ParamConfig(kind="bias")
    with pytest.raises(ValueError, match="low < high"):
        target.load_dict(ParamConfig(False).to_dict() | {"tags": {"bounds": (1, 0)}})
    with pytest.raises(ValueError, match="to_dict"):
        target.load_dict({})
    assert repr(target) == "ParamConfig(operational=True, clone=True, kind='bias')"


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("operational", 0, "True or False"),
        ("clone", "false", "True or False"),
        ("bounds", (1, 1), "low < high"),
        ("bounds", (0, float("nan")), "low < high"),
        ("bounds", ("0", "1"), "pair of numbers"),
        ("bounds", 1.0, "pair of numbers"),
        ("operatonal", False, "typo of 'operational'"),
        ("Clone", False, "typo of 'clone'"),
        ("cloen", False, "typo of 'clone'"),
        ("bound", (0, 1), "typo of 'bounds'"),
        ("requires_grad", False, r"requires_grad_\("),
        ("tags", 1, "choose another"),
    ],
)
def test_bad_values_are_refused(name, value, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ParamConfig(**{name: value})
    with pytest.raises((TypeError, ValueError), match=message):
        setattr(ParamConfig(), name, value)


@pytest.mark.parametrize("name", ["rounds", "alone", "optional", "bounded", "clip"])
def test_ordinary_words_are_tags(name):
    assert ParamConfig(**{name: 1}).tags == {name: 1}
