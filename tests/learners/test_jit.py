"""
Tests for the lazy import of Numba, and for the kernel cache in a minimal package with a copy of ``jit.py``.
Each run of that package is a new process, since only a new process reads the cache.
"""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numba
import numpy as np
import pytest
from helpers import make_small_model

from sb3_dueling import jit
from sb3_dueling.learners.numba.convolutions import STAGE, _group_norm_forward

KERNELS = """
from tiny import td
from tiny.jit import exact_kernel, kernel, subroutine

subroutine(td.equation)

@kernel
def fast(x):
    return td.equation(x)

@exact_kernel
def exact(x):
    return td.equation(x)
"""
SCRIPT = """
import os, numba
read = lambda: (dict(os.environ), dict(vars(numba.config)))
before = read()
from tiny.kernels import exact, fast
print(fast(1), exact(1), len(fast.stats.cache_hits) + len(exact.stats.cache_hits))
assert read() == before
"""


@pytest.fixture
def package(tmp_path):
    directory = tmp_path / "tiny"
    directory.mkdir()
    shutil.copy(jit.__file__, directory)
    (directory / "kernels.py").write_text(KERNELS)
    (directory / "td.py").write_text("def equation(x): return x + 1")
    return directory


def run_kernels(package):
    """Return the results of the two kernels and the number of cache hits."""
    home = str(package.parent / "home")
    environment = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA")}
    environment |= dict(HOME=home, XDG_CACHE_HOME=home)
    output = subprocess.check_output([sys.executable, "-B", "-c", SCRIPT], cwd=package.parent, env=environment)
    return list(map(int, output.split()))


def test_cache_is_invalidated_only_by_kernel_dependencies(package):
    assert run_kernels(package) == [2, 2, 0]
    (package / "plots.py").write_text("COLOR = 'red'")
    assert run_kernels(package) == [2, 2, 2]
    (package / "td.py").write_text("def equation(x): return x + 5")
    assert run_kernels(package) == [6, 6, 0]
    (package / "more_kernels.py").write_text("from tiny.jit import subroutine")
    assert run_kernels(package) == [6, 6, 0]


def test_kernels_compile_without_writable_cache_directory(package):
    for directory in (package / "__pycache__", package.parent / "home"):
        directory.touch()  # a file at this path makes mkdir fail, even for root
    assert run_kernels(package) == [2, 2, 0]
    assert not list(package.parent.rglob("*.nbi"))


@pytest.mark.parametrize("suffix", ["nbi", "nbc"], ids=["index", "data"])
def test_corrupt_cache_is_rebuilt(package, suffix):
    run_kernels(package)
    empty_file, truncated_file = package.rglob(f"*.{suffix}")
    empty_file.write_bytes(b"")
    truncated_file.write_bytes(truncated_file.read_bytes()[:100] + b"junk")
    assert run_kernels(package) == [2, 2, 0]
    assert run_kernels(package) == [2, 2, 2]


def test_large_subroutine_is_inlined():
    """Otherwise the process that compiles it rounds the group normalization differently from those that read the cache."""
    caller = numba.njit(lambda stages, vectors, address: _group_norm_forward(stages[0], vectors, address))
    signature = numba.typeof(np.zeros(1, STAGE)), numba.float32[:, ::1], numba.intp
    caller.compile(signature)
    llvm_ir = caller.inspect_llvm(signature)
    assert "sqrt" in llvm_ir  # the subroutine has not been optimized away
    assert not re.search(r"call .*_group_norm_forward", llvm_ir)


WITHOUT_NUMBA = """
import sys
import numpy as np
import sb3_dueling_hook
import rl_zoo3

rl_zoo3.ALGOS["ppo"]("MlpPolicy", "CartPole-v1", n_steps=4, batch_size=4, n_epochs=1, device="cpu").learn(4)
print("numba" in sys.modules)
model = rl_zoo3.ALGOS["dueling_dqn"].load("model", device="cpu")
model.exploration_rate, states = 0.5, np.zeros((8, 3), np.float32)
model.predict(states), model.predict(states[0], deterministic=True, action_masks=[1, 0, 1]), model.q_values(states)
print("numba" in sys.modules)
"""


@pytest.mark.skipif(find_spec("rl_zoo3") is None, reason="needs rl_zoo3")
def test_zoo_ppo_and_prediction_do_not_import_numba(tmp_path):
    make_small_model().learn(20).save(tmp_path / "model")
    root = Path(jit.__file__).parents[1]
    environment = os.environ | dict(SB3_DUELING_HOOK="1", PYTHONPATH=os.pathsep.join([str(root), str(root / "startup")]))
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_NUMBA], cwd=tmp_path, env=environment, text=True)
    assert output.split()[-2:] == ["False", "False"]
