import weakref

import pytest
from torch import nn

from lightning_particles.particles import Particle, Species, copy_module, share_table


class Layer(Particle, nn.Linear):
    pass


def make():
    model = nn.ModuleDict({"body": nn.Sequential(nn.Linear(2, 2), Layer(2, 2)), "body2": nn.Linear(2, 2)})
    model["body2"].weight = model["body"][0].weight
    return model


def snapshot(species):
    return [config.to_dict() for config in species.configs]


def test_tied_parameters_count_once():
    species = Species.from_module(make())
    assert species.names == ["body.0.weight", "body.0.bias", "body.1.weight", "body.1.bias", "body2.bias"]
    assert species.shapes == [(2, 2), (2,), (2, 2), (2,), (2,)]


@pytest.mark.parametrize(
    ("name", "ids"),
    [
        (None, [0, 1, 2, 3, 4]),
        ("body", [0, 1, 2, 3]),
        ("body.1.bias", [3]),
        ("body2", [0, 4]),
        ("*.bias", [1, 3, 4]),
        ("body.[1]", [2, 3]),
        ("body.*", [0, 1, 2, 3]),
    ],
)
def test_select(name, ids):
    assert Species.from_module(make()).select(name) == ids


def test_a_parametrized_weight_answers_to_its_own_name():
    layer = Layer(2, 2)
    layer.set_param_config(operational=False, name="weight")
    species = Species.from_module(nn.Sequential(nn.utils.parametrizations.weight_norm(layer)))
    assert species.select("0.weight") == [1, 2]
    assert [config.operational for config in species.configs] == [True, False, False]


@pytest.mark.parametrize(("name", "hint"), [("bdy", "'body'"), ("bias", "'body.0.bias'"), ("zzz*", "start with")])
def test_a_name_that_matches_nothing_gets_near_matches(name, hint):
    species = Species.from_module(make())
    before = snapshot(species)
    with pytest.raises(ValueError, match=f"matches no parameter.*{hint}"):
        species.set_param_config(operational=False, name=name)
    assert snapshot(species) == before


def test_edits_are_all_or_nothing():
    species = Species.from_module(make())
    before = snapshot(species)

    def fails_late(param_id, config):
        config.operational = False
        config.bounds = (param_id, 3)

    with pytest.raises(ValueError, match=r"body\.1\.bias"):
        species.apply_param_config(fails_late)
    with pytest.raises(ValueError, match="bounds"):
        species.set_param_config(operational=False, bounds=(1, 0))
    assert snapshot(species) == before


def test_from_module_copies_configs_and_holds_no_module():
    class Subclass(Species):
        pass

    model = make()
    model["body"][1].set_param_config(clone=False, name="bias", groups=["a"])
    species = Subclass.from_module(model)
    assert type(species) is Subclass
    assert [config.explicit for config in species.configs] == [set(), set(), set(), {"clone"}, set()]
    species.configs[3].groups.append("b")
    assert Species.from_module(model).configs[3].groups == ["a"]
    references = [weakref.ref(item) for item in (*model.modules(), *model.parameters())]
    del model
    assert not any(reference() is not None for reference in references)


def test_share_table_routes_a_submodules_edits_to_the_species():
    model = make()
    species = Species.from_module(model)
    first, second = copy_module(model), copy_module(model)
    for module in (first, second):
        share_table(module, species)
    layer = first["body"][1]
    layer.set_param_config(operational=False, name="bias")
    assert [config.operational for config in species.configs] == [True, True, True, False, True]
    assert layer.get_param_id(layer.bias) == 3
    assert (layer + second["body"][1]).bias.equal(layer.bias)
    assert Species.from_module(model).configs[3].operational


def test_share_table_refuses_another_structure():
    with pytest.raises(ValueError, match="'bias'"):
        share_table(Layer(2, 2, bias=False), Species.from_module(Layer(2, 2)))


def test_lazy_parameters_are_refused():
    with pytest.raises(ValueError, match=r"'weight'.*run one batch"):
        Species.from_module(nn.LazyLinear(2))
