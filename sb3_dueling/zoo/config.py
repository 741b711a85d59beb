"""Reads an env's block of settings from the ``--conf`` source: a YAML file, a Python file or a module."""

import importlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml


def read_config_block(config: str, env_id: str, is_atari: bool) -> dict[str, Any]:
    """Return the block for ``env_id``. MinAtar games share ``minatar``, as Atari games share ``atari``."""
    blocks = _read_config_blocks(config)
    if not blocks or not isinstance(blocks, Mapping):
        raise ValueError(f"{config} holds no settings. It needs a block named {env_id} or default: see docs/zoo.md.")
    block_names = [env_id, "atari"] if is_atari else [env_id, *["minatar"] * env_id.startswith("MinAtar/"), "default"]
    name = next((name for name in block_names if name in blocks), None)
    if name is None:
        raise ValueError(f"{config} has no block named {' or '.join(block_names)}, only {', '.join(map(str, blocks))}.")
    if not isinstance(blocks[name], Mapping | None):
        raise ValueError(f"The block {name} in {config} must hold `name: value` pairs, not {blocks[name]!r}.")
    if name != env_id:
        print(f"Using '{name}' hyperparameters")
    return dict(blocks[name] or {})


def _read_config_blocks(config: str) -> object:
    path = Path(config)
    suffix = path.suffix.lower()
    if suffix in (".yml", ".yaml", ".py") and not path.is_file():
        raise FileNotFoundError(f"`--conf {config}`: there is no such file.")
    if suffix == ".py":
        namespace: dict[str, object] = {}
        exec(compile(path.read_bytes(), config, "exec"), namespace)
        return namespace.get("hyperparams")
    if suffix in (".yml", ".yaml"):
        try:
            return yaml.safe_load(path.read_bytes())
        except yaml.YAMLError as error:
            raise ValueError(f"{config} is not valid YAML: {error}") from None
    try:
        return getattr(importlib.import_module(config), "hyperparams", None)
    except (ModuleNotFoundError, TypeError) as error:  # a path such as ./settings is parsed as a relative import
        raise ValueError(f"`--conf {config}` is not a .yml, .yaml or .py file, and cannot be imported: {error}") from error
