"""A few dozen scenarios. `python -m tests.generated` runs any number."""

import pytest

from tests.generated.edits import EDITS
from tests.generated.scenario import Scenario, check, draw, passes
from tests.support import ranks


@pytest.mark.parametrize("seed", range(36))
def test_a_random_fit_is_equal_to_a_plain_one_or_refused_by_name(seed, without_inductor):
    verdict = check(scenario := draw(seed))
    assert passes(verdict), f"{scenario}: {verdict}"


def edits(*each, **parts):
    return Scenario(edits=tuple(tuple(edit.split()) for edit in each), **parts)


RESUMED_ARCHITECTURES = {"search": ("value",), "use": "InScheduler", "trainer": "sanity_check", "resume": True}
RESUMED_SLOTS = {"search": ("value",), "use": "InSlots", "start": "apart", "resume": True}
RESUMED_APART = {"trainer": "sanity_check", "start": "apart", "resume": True}
FOUND = [
    (edits("attribute_from_weights model on_validation_epoch_end", start="apart"), "equal"),
    (edits("attribute_from_weights model on_validation_epoch_end", callback="MovingAverage", team_size=2), "equal"),
    (edits("attribute_from_weights callback on_validation_epoch_start", callback="MovingAverage"), "equal"),
    (edits("attribute_from_weights callback on_validation_epoch_end", callback="MovingAverage", resume=True), "equal"),
    (edits("wrap_method model on_validation_start", trainer="sanity_check", resume=True), "equal"),
    (edits("set_rate model on_validation_end", "scale_rate callback on_validation_end"), "equal"),
    (edits(callback="StochasticAverage", search=("width",), resume=True), "equal"),
    (edits("set_rate callback on_train_epoch_end", search=("lr", "width")), "warned"),
    (edits("scale_rate callback on_train_epoch_end", search=("lr",), scheduler="FixedPeak"), "refused"),
    (edits("scale_rate keeping on_validation_start", "forward_hook keeping on_validation_epoch_end"), "equal"),
    (edits("wrap_method callback on_train_start", optimizer="TwoGroups", resume=True), "equal"),
    (edits("wrap_method keeping on_validation_epoch_end", **RESUMED_ARCHITECTURES), "equal"),
    (
        edits("clamp_weights model on_validation_epoch_end", body="PartlyFrozenBody", team_size=2, start="apart"),
        "equal",
    ),
    (edits("set_rate keeping on_validation_end", search=("lr",), start="apart"), "warned"),
    (
        edits("clamp_weights model on_validation_epoch_end", body="LayerNormBody", search=("width",), start="apart"),
        "equal",
    ),
    (edits("reset_bias model on_validation_start", callback="MovingAverage"), "refused"),
    (edits("decay_attribute callback on_validation_start", search=("value",), use="InValidationHook"), "equal"),
    (edits("new_optimizers keeping on_train_batch_end", scheduler="CosineWithFloor", search=("lr",)), "refused"),
    (edits("new_optimizers model on_train_epoch_start", scheduler="CosineWithFloor", search=("lr",)), "equal"),
    (edits(search=("value",), use="Annealed", loader="stream", trainer="stop_in_an_epoch"), "equal"),
    (edits("set_rate model on_validation_start", "scale_rate callback on_validation_end"), "equal"),
    (edits("reset_bias callback on_validation_start", callback="MovingAverage"), "refused"),
    (edits(**RESUMED_SLOTS, body="GruBody", optimizer="TwoGroups", scheduler="EpochSteps"), "equal"),
    (edits("attribute_from_weights model on_train_batch_end", search=("value",), use="InValidationHook"), "equal"),
    (
        edits("update_hparams callback on_validation_start", "prune_listed model on_validation_end", search=("lr",)),
        "equal",
    ),
    (edits("decay_attribute callback on_validation_epoch_end", search=("value",), use="InValidationHook"), "equal"),
    (edits("set_if_sign_is keeping on_train_batch_start", body="WeightNormBody", start="apart", resume=True), "equal"),
    (edits("warm_up_by_hand model on_train_epoch_end", scheduler="FixedPeak", search=("lr",)), "equal"),
    (edits("edit_scheduler callback on_validation_start", scheduler="CosineWithFloor", search=("lr",)), "equal"),
    (edits("edit_global_dict model on_train_epoch_start", "edit_class model on_before_zero_grad"), "equal"),
    (edits("rebind_global model on_train_batch_end", "set_clipping model on_train_epoch_start", team_size=2), "equal"),
    (edits("set_clipping callback on_before_zero_grad", "edit_class callback on_before_zero_grad"), "equal"),
    (edits("optimizer_hook callback on_train_epoch_start", "wrap_step model on_before_zero_grad"), "equal"),
    (edits("optimizer_hook model on_validation_epoch_end"), "equal"),
    (edits("replace_head model on_before_zero_grad", team_size=2), "equal"),
    (edits("keep_teacher model on_train_epoch_start", start="apart"), "equal"),
    (edits("keep_anchor callback on_train_epoch_end", start="apart"), "equal"),
    (edits("next_phase_if_chosen model on_train_epoch_start", start="apart"), "equal"),
    (edits("swap_if_chosen model on_train_epoch_start", start="apart"), "equal"),
    (edits("partial_from_weights model on_train_epoch_start", start="apart"), "equal"),
    (edits("set_if_chosen model on_validation_epoch_end", start="apart"), "equal"),
    (edits("prune_listed callback on_train_epoch_start", start="apart"), "equal"),
    (edits("set_if_hyperparameter callback on_train_epoch_start", search=("width",)), "equal"),
    (edits("decay_attribute model on_validation_epoch_end", species=True), "equal"),
    (edits("set_if_rate_is_high callback on_train_epoch_start", search=("lr",)), "warned"),
    (edits(loss="SteeredInValidationStep", start="apart"), "equal"),
    (edits(loss="SteeredInValidationStep", start="apart", trainer="sanity_check"), "equal"),
    (
        edits("plateau_by_hand model on_validation_batch_end", scheduler="Chained", callback="StochasticAverage"),
        "equal",
    ),
    (edits(callback="KeepsNotedNorm", start="apart"), "equal"),
    (edits(callback="WarmUpFromNotedRate", search=("lr",)), "equal"),
    (edits(callback="StochasticAverage", search=("lr",)), "equal"),
    (edits("floor_rate model on_train_epoch_end", "scale_rate keeping on_train_epoch_start", search=("lr",)), "equal"),
    (edits("swap_layer keeping on_validation_start", trainer="sanity_check", resume=True), "equal"),
    (edits("replace_parameter model on_validation_end", "edit_through_optimizer callback on_train_end"), "equal"),
    (edits("set_decay callback on_train_epoch_end", optimizer="DecayFromRate", search=("decay",)), "refused"),
    (edits("replace_parameter callback on_train_batch_end", use="InClipping"), "equal"),
    (
        edits("halve_moments model on_validation_start", "set_momentum model on_train_start", optimizer="OwnOptimizer"),
        "equal",
    ),
    (edits(callback="KeepsAGroup", start="apart"), "equal"),
    (edits(callback="KeepsALayer", start="apart"), "equal"),
    (edits("set_clipping keeping on_train_batch_end", search=("decay",)), "equal"),
    (edits("clear_moments keeping on_validation_epoch_end", "scale_rate model on_validation_epoch_start"), "equal"),
    (edits("replace_head model on_before_zero_grad", "wrap_step model on_validation_batch_end"), "equal"),
    (edits("set_optimizer_attribute callback on_train_epoch_end", optimizer="OwnOptimizer"), "equal"),
    (edits("partial_from_weights model on_validation_start", **RESUMED_APART), "equal"),
    (edits("partial_from_weights callback on_validation_start", **RESUMED_APART), "equal"),
]


@pytest.mark.parametrize(("scenario", "verdict"), FOUND, ids=repr)
def test_what_a_long_run_has_found(scenario, verdict):
    assert check(scenario) == verdict


def test_a_callback_that_adds_a_scheduler_comes_back_on_a_rank_without_the_winners_particles():
    scenario = edits(
        "only_read callback on_train_batch_start", callback="StochasticAverage", scheduler="Chained", search=("width",)
    )
    assert ranks.succeeding(2, check, scenario) == ["equal", "equal"]


def test_a_validation_step_that_edits_on_one_rank_alone_is_repeated():
    scenario = Scenario(loss="SteeredInValidationStep", callback="MovingAverage", start="apart")
    assert ranks.succeeding(2, check, scenario) == ["equal", "equal"]


def test_an_edit_that_only_the_swarm_gets_is_found(monkeypatch):
    def in_a_swarm_only(model, trainer, time):
        if hasattr(model, "best_module"):
            model.gain = 0.9

    scenario = Scenario(edits=(("set_attribute", "callback", "on_train_epoch_start"),))
    assert check(scenario) == "equal"
    monkeypatch.setitem(EDITS, "set_attribute", in_a_swarm_only)
    assert "from a plain fit's" in check(scenario)
