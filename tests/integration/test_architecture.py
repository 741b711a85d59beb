"""Imports point one way, and no module reads another's private members."""

import ast
from pathlib import Path

import pytest

import sb3_dueling

PACKAGE = Path(sb3_dueling.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_bytes())
    for path in sorted(PACKAGE.rglob("*.py"))
}
# A module may import from its own entry and from those before it. The longest matching prefix is a module's entry.
LAYERS = [
    *("type_aliases", "jit", "td", "quantiles", "validation", "spaces", "actions", "batch", "history", "nesting", "vec_envs"),
    *("masks", "envs"),
    *("serialization.files", "serialization.bytecode", "serialization.migrations"),
    *(
        "networks",
        "encoding",
        "policies",
        "replay",
        "config",
        "self_play",
        "schedules",
        "defaults",
        "learners",
        "reward_scaling",
        "normalization",
        "collection",
    ),
    *("offline", "data", "serialization.model_io", "algorithm", "dqn", "evaluation", "plots", "export", "callbacks"),
    *("serialization", "__init__", "zoo", "__main__"),
]
# Members of SB3, PyTorch and Numba, which the package overrides or happens to use as names too.
THIRD_PARTY_NAMES = {"_cache", "_observation_space", "_parameters", "_predict", "_wrap_env"}


def get_layer(module):
    return LAYERS.index(max((layer for layer in LAYERS if f"{module}.".startswith(f"{layer}.")), key=len))


def list_imports(tree):
    """Yield the package's modules that ``tree`` imports at the top level."""
    for node in tree.body:
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "sb3_dueling":
            parent = node.module.removeprefix("sb3_dueling").lstrip(".")
            for alias in node.names:
                child = f"{parent}.{alias.name}".lstrip(".")
                yield child if child in MODULES else parent or "__init__"


def list_private_definitions(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            yield node.attr


DEFINITIONS = {
    module: {name for name in list_private_definitions(tree) if name.startswith("_") and not name.endswith("__")}
    for module, tree in MODULES.items()
}


@pytest.mark.parametrize("module", MODULES)
def test_module_imports_only_from_lower_layers(module):
    assert [name for name in list_imports(MODULES[module]) if get_layer(name) > get_layer(module)] == []


@pytest.mark.parametrize("module", MODULES)
def test_module_reads_no_private_member_of_another(module):
    foreign_names = set().union(*DEFINITIONS.values()) - DEFINITIONS[module] - THIRD_PARTY_NAMES
    accesses = []
    for node in ast.walk(MODULES[module]):
        if isinstance(node, ast.Attribute) and not ast.unparse(node.value).startswith("super("):
            if node.attr in foreign_names and ast.unparse(node.value) != "self":
                accesses.append(ast.unparse(node))
        elif isinstance(node, ast.ImportFrom):
            accesses += [alias.name for alias in node.names if alias.name in foreign_names]
    assert accesses == []
