"""A few dozen scenarios. `python -m tests.generated` runs any number."""

import pytest

from tests.generated import hooks
from tests.generated.scenario import Scenario, check, draw, passes


@pytest.mark.parametrize("seed", range(36))
def test_a_random_fit_is_equal_to_a_plain_one_or_refused_by_name(seed, without_inductor):
    verdict = check(scenario := draw(seed))
    assert passes(verdict), f"{scenario}: {verdict}"


def test_an_edit_that_only_the_swarm_gets_is_found(monkeypatch):
    def in_a_swarm_only(model, trainer, time):
        if hasattr(model, "best_module"):
            model.gain = 0.9

    scenario = Scenario(edits=(("set_attribute", "callback", "on_train_epoch_start"),))
    assert check(scenario) == "equal"
    monkeypatch.setitem(hooks.EDITS, "set_attribute", in_a_swarm_only)
    assert "from a plain fit's" in check(scenario)
