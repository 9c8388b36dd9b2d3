"""Input that is too large, or that has two readings."""

import json
from pathlib import Path

import pytest
import yaml

from lightning_particles import SwarmModule
from lightning_particles.cli import main
from lightning_particles.cli.training import SwarmCLI
from lightning_particles.population import memory
from tests.cli.helpers import arguments, refusal
from tests.cli.my_model import Line


def doubling(first, level):
    return "{" + ", ".join([f"a0: &a0 {first}", *(level.format(n=n + 1, m=n) for n in range(80))]) + "}"


TOO_MUCH = {
    "deep": ("{a: " * 20_000 + "}" * 20_000, "64 levels"),
    "deep through aliases": (doubling("[]", "a{n}: &a{n} [*a{m}]"), "64 levels"),
    "many values": ("{a: [" + "1," * 100_000 + "]}", "100,000 values"),
    "aliases": (doubling("[1]", "a{n}: &a{n} [*a{m}, *a{m}]"), "100,000 values"),
    "merges": (doubling("{x: 1}", "a{n}: &a{n} {{<<: [*a{m}, *a{m}]}}"), "100,000 values"),
    "aliases of a text": ("{a: &a " + "x" * 10_000 + ", b: [" + "*a," * 200 + "]}", "1,000,000 characters"),
    "a loop": ("&a {a: *a}", "inside the value"),
    "many digits": ("{a: " + "1" * 5000 + "}", "cannot be read"),
    "a key twice": ("{a: 1, a: 2}", "merge the two"),
}


@pytest.mark.parametrize("kind", TOO_MUCH)
def test_the_limits_hold_for_configs_sections_and_values(kind, capsys):
    text, expected = TOO_MUCH[kind]
    Path("much.yaml").write_text(text)
    for option in ("--config", "--trainer", "--model.rule"):
        message = refusal(capsys, "fit", "--config=line.yaml", f"{option}=much.yaml")
        assert expected in message and "much.yaml" in message
    for option in ("--trainer", "--model.param_config"):
        assert expected in refusal(capsys, "fit", "--config=line.yaml", f"{option}={text}")


@pytest.mark.parametrize("option", ["--config=big.yaml", "--config=main.yaml", "--trainer.callbacks=[big.yaml]"])
def test_a_huge_file_is_not_read(option, capsys):
    Path("main.yaml").write_text("trainer: big.yaml")
    with Path("big.yaml").open("wb") as file:
        file.truncate(2**36)  # with no blocks on disk
    assert "big.yaml takes the config past 1,000,000 bytes" in refusal(capsys, "fit", "--config=line.yaml", option)


def test_files_that_name_files_come_to_an_end(capsys):
    Path("self.yaml").write_text("config: self.yaml")
    assert "self.yaml" in refusal(capsys, "fit", "--config=self.yaml")
    Path("part.yaml").write_text("trainer: {}")
    assert "200 files" in refusal(capsys, "fit", *["--config=part.yaml"] * 201)


def test_a_deep_key_and_a_long_value_get_short_messages(capsys):
    Path("deep.yaml").write_text(f"? trainer{'.a' * 2000}\n: 1")
    for option in ("--config=deep.yaml", f"--model.param_config{'.a' * 2000}=1"):
        assert "64 levels" in refusal(capsys, "fit", "--config=line.yaml", option)
    assert "model.mode" in refusal(capsys, "fit", "--config=line.yaml", f"--model.mode={'x' * 100_000}")


def test_particles_and_devices_have_limits(capsys, monkeypatch):
    SwarmModule(Line(), 1_000_000)
    with pytest.raises(ValueError, match="particles<=1000000"):
        SwarmModule({"a": Line()}, {"a": 1_000_001})
    assert "particles<=1000000" in refusal(capsys, "fit", "--config=line.yaml", f"--model.particles={10**9}")
    assert "at most 1024" in refusal(capsys, "fit", "--config=line.yaml", f"--trainer.devices={10**9}")
    monkeypatch.setattr(memory, "available_bytes", lambda device: 1000)
    assert "1 kB is free" in refusal(capsys, "fit", "--config=line.yaml")


@pytest.mark.parametrize("text", ["1e-3", "08", "1", "null", "true", "[1]", "a: b", "a:", "", "2024-01-01"])
def test_a_quoted_string_stays_one_and_is_saved_as_one(text, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())  # as the command does
    given = dict.fromkeys(["text", "optional", "either", "anything", "untyped"], text)
    given |= {"choice": "1", "items": [text, 1], "bag": {text: [text]}}
    model = {"class_path": "my_model.Labelled", "init_args": given, "dict_kwargs": {"extra": text}}
    Path("quoted.yaml").write_text(json.dumps({"model": {"model": model}}))
    cli = SwarmCLI("fit", ["--config=quoted.yaml"])
    Path("saved.yaml").write_text(cli.parser.dump(cli.config, skip_unset=False))
    SwarmCLI("fit", ["--config=saved.yaml"])
    assert repr(arguments()) == repr([given | {"extra": text}] * 2)


def test_a_number_without_quotes_is_a_number_and_a_float_takes_either(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    Path("numbers.yaml").write_text(
        "model: {model: {class_path: my_model.Labelled, init_args: {either: 1e-3, anything: 1e-3, bag: {a: [1E3]}}}}"
    )
    SwarmCLI("fit", ["--config=numbers.yaml", "--model.model.untyped=1e-3"])
    (given,) = arguments()
    assert [given[name] for name in ("either", "anything", "untyped", "bag")] == [0.001, 0.001, 0.001, {"a": [1000]}]
    quoted = "--model.model={class_path: my_model.Line, init_args: {lr: '1e-3', trouble: '1e-3'}}"
    model = SwarmCLI("fit", [quoted]).model.model
    assert (model.hparams.lr, model.hparams.trouble) == (0.001, "1e-3")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("model:\n  rule:\n  particles: 2", "empty.yaml, line 2: 'rule' has no value"),
        ("model: {model: {init_args: {lr: }}}", "line 1: 'lr' has no value"),
        ("model: part.yaml", "part.yaml, line 1: 'fitness_batches' has no value"),
        ("model: {rule: null, fitness_batches: ~}", None),
    ],
)
def test_an_empty_value_gets_one_warning(text, expected, capsys):
    Path("empty.yaml").write_text(text)
    Path("part.yaml").write_text("fitness_batches:\nparticles: 2")
    with pytest.raises(SystemExit):
        main(["fit", "--config=line.yaml", "--config=empty.yaml", "--print_config"])
    output, errors = capsys.readouterr()
    assert errors.count("warning") == bool(expected) and (expected or "") in errors
    assert output.startswith("# lightning.pytorch==") and yaml.safe_load(output)["seed_everything"] == 3


def test_a_section_file_may_be_utf_16():
    Path("part.yaml").write_text("# réglages\nmax_epochs: 7", encoding="utf-16")
    assert SwarmCLI("fit", ["--config=line.yaml", '--config={"trainer": "part.yaml"}']).trainer.max_epochs == 7
