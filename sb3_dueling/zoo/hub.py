"""The zoo's ``push_to_hub`` and ``load_from_hub`` were written for older Hugging Face packages than it installs."""

import importlib
import sys
from functools import wraps

import huggingface_hub.errors
import huggingface_sb3


def patch_hub_scripts() -> None:
    """Apply both patches, for every algorithm, but only where the script would fail without them."""
    push_module = importlib.import_module("huggingface_sb3.push_to_hub")  # the package's attribute is a function
    if not hasattr(push_module, "generate_metadata"):
        vars(push_module)["generate_metadata"] = lambda *args: push_module._generate_metadata(*args).to_dict()
    if hasattr(huggingface_hub.errors, "RemoteEntryNotFoundError"):
        _patch_missing_normalizer_error()


def _patch_missing_normalizer_error() -> None:
    """The zoo expects a ``requests`` error if an agent has no ``VecNormalize``, but the Hub now raises another class."""
    download = huggingface_sb3.load_from_hub

    @wraps(download)
    def load_from_hub(repo_id: str, filename: str) -> str:
        try:
            return download(repo_id, filename)
        except huggingface_hub.errors.RemoteEntryNotFoundError as error:
            if filename != "vec_normalize.pkl":
                raise
            base_classes = huggingface_hub.errors.EntryNotFoundError, importlib.import_module("requests").HTTPError
            raise type("NoNormalizerError", base_classes, {})(str(error)) from error

    for name in ("huggingface_sb3", "rl_zoo3.load_from_hub"):  # these import the function by name
        if name in sys.modules:
            vars(sys.modules[name])["load_from_hub"] = load_from_hub
