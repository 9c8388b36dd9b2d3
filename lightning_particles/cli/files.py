"""Read a config file as people and their editors save it."""

import codecs
from pathlib import Path

import yaml

from lightning_particles.cli.errors import UsageError


def read_config(path: str) -> str:
    """The file's text, once it is known to be YAML with one meaning."""
    try:
        data = Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"The config {path!r} cannot be read: {error.strerror}.") from error
    text = _decode(data, path)
    try:
        root = yaml.compose(text, Loader=yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = "; indent with spaces, not tabs" if "\\t" in str(error.problem) else ""
        raise UsageError(f"{path}{line} is not valid YAML: {error.problem}{hint}.") from error
    except yaml.YAMLError as error:
        raise UsageError(f"{path} is not a text file; pass a YAML config.") from error
    if not isinstance(root, yaml.MappingNode):
        raise UsageError(f"{path} holds no keys; a config has sections such as 'model:' and 'trainer:'.")
    _check_nodes(root, path, set())
    return text


def _decode(data: bytes, path: str) -> str:
    # Windows PowerShell writes UTF-16 for `--print_config > config.yaml`.
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line} is not UTF-8; save the file as UTF-8.") from error


def _check_nodes(node: yaml.Node, path: str, visited: set[int]) -> None:
    """YAML lets the later of two equal keys win, so a second `trainer:` would silently drop the first."""
    if id(node) in visited or isinstance(node, yaml.ScalarNode):
        return
    visited.add(id(node))
    lines: dict[str, int] = {}
    for child in node.value:
        if isinstance(node, yaml.MappingNode):
            key, child = child
            name, line = str(key.value), key.start_mark.line + 1
            if name in lines and name != "<<":
                raise UsageError(f"{path} has the key {name!r} on lines {lines[name]} and {line}; merge the two.")
            lines[name] = line
        _check_nodes(child, path, visited)
