"""
Register ``dueling_dqn`` when rl-zoo3 is imported, since the zoo has no plugin mechanism.

``sb3_dueling_hook.pth`` imports this module in every Python process of the environment, so it loads
nothing that Python has not loaded already. ``SB3_DUELING_HOOK=0`` disables it.
"""

import os
import sys

TYPE_CHECKING = False  # importing it from typing would cost more than the whole hook
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType


class ZooFinder:
    """Delegates to the later finders in ``sys.meta_path``, and registers the algorithm once ``rl_zoo3`` has loaded."""

    def find_spec(self, name: str, path: "Sequence[str] | None", target: "ModuleType | None" = None) -> "ModuleSpec | None":
        if name != "rl_zoo3":
            return None
        finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is None or spec.loader is None:
            return spec
        exec_module = spec.loader.exec_module

        def load_and_register(module: "ModuleType") -> None:
            exec_module(module)
            try:
                from sb3_dueling.zoo import register

                register()
            except Exception as error:  # the zoo's own algorithms must keep working
                print(f"sb3_dueling could not add dueling_dqn to rl_zoo3: {error!r}", file=sys.stderr)

        spec.loader.exec_module = load_and_register  # type: ignore[method-assign]
        return spec


if os.environ.get("SB3_DUELING_HOOK") != "0":
    sys.meta_path.insert(0, ZooFinder())
