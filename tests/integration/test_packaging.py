import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder
from packaging.version import Version

ROOT = Path(__file__).parents[2]


def unpack_wheel(kind, directory):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(directory), versions=[kind])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(directory / "site")
    return directory / "site"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return unpack_wheel("standard", tmp_path_factory.mktemp("wheel"))


def run_python(site, code, cwd, **env):
    """Run ``code`` as if ``site`` were the only site-packages directory, and ``cwd`` came first on the path."""
    preamble = f"import os, site, sys; before = set(sys.modules); site.addsitedir({str(site)!r})\n"
    env = os.environ | {"SB3_DUELING_HOOK": "", "PYTHONPATH": ""} | env
    result = subprocess.run([sys.executable, "-S", "-c", preamble + code], cwd=cwd, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result


def write_fake_packages(directory, register):
    """Write an empty zoo, and a plugin whose ``register()`` has the body ``register``. Both import quickly."""
    for name, source in [("rl_zoo3", "ALGOS = ['dqn']"), ("sb3_dueling", "")]:
        (directory / name).mkdir()
        (directory / name / "__init__.py").write_text(source)
    (directory / "sb3_dueling" / "zoo.py").write_text(f"import rl_zoo3\ndef register(): {register}")
    return directory


def test_wheel_holds_the_package_the_hook_and_nothing_else(site):
    names = {path.name for path in site.iterdir() if path.suffix != ".dist-info"} - {"__pycache__"}
    assert names == {"sb3_dueling", "sb3_dueling_hook.pth", "sb3_dueling_hook.py"}
    assert (site / "sb3_dueling" / "py.typed").is_file()


def test_wheel_registers_algorithm_and_hyperparameters(site, tmp_path):
    libraries = [path for path in sys.path if path and Path(path) != ROOT]
    code = f"""
sys.path += {libraries!r}
import rl_zoo3.exp_manager
print(rl_zoo3.ALGOS["dueling_dqn"].__name__)
print(rl_zoo3.exp_manager.ExperimentManager(None, "dueling_dqn", "CartPole-v1", "logs").config)
"""
    algo_class, config = run_python(site, code, tmp_path).stdout.splitlines()[-2:]
    assert algo_class == "DuelingDoubleDQN"
    assert Path(config).is_relative_to(site)
    assert Path(config).read_text() == (ROOT / "hyperparams" / "dueling_dqn.yml").read_text()


def test_editable_install_has_the_hook_and_no_copy_of_the_package(tmp_path):
    site = unpack_wheel("editable", tmp_path)
    code = "from importlib.util import find_spec; print('sb3_dueling_hook' in sys.modules, find_spec('sb3_dueling').origin)"
    assert run_python(site, code, tmp_path).stdout.strip() == f"True {ROOT / 'sb3_dueling' / '__init__.py'}"
    assert not (site / "sb3_dueling").exists()


def test_hook_loads_nothing_but_itself(site, tmp_path):
    result = run_python(site, "print(*[name for name in set(sys.modules) - before if 'encodings' not in name])", tmp_path)
    assert result.stdout.split() == ["sb3_dueling_hook"]


@pytest.mark.parametrize("hook_variable, algos", [("", "dqn dueling_dqn"), ("1", "dqn dueling_dqn"), ("0", "dqn")])
def test_hook_registers_on_import_unless_disabled(site, tmp_path, hook_variable, algos):
    # The hook must still run after a find_spec() call that imports nothing.
    code = "import importlib.util; importlib.util.find_spec('rl_zoo3'); import rl_zoo3; print(*rl_zoo3.ALGOS)"
    result = run_python(
        site, code, write_fake_packages(tmp_path, "rl_zoo3.ALGOS.append('dueling_dqn')"), SB3_DUELING_HOOK=hook_variable
    )
    assert result.stdout.strip() == algos


def test_broken_plugin_leaves_the_zoo_working(site, tmp_path):
    result = run_python(site, "import rl_zoo3; print(*rl_zoo3.ALGOS)", write_fake_packages(tmp_path, "1 / 0"))
    assert result.stdout.strip() == "dqn"
    assert "could not add dueling_dqn" in result.stderr and "ZeroDivisionError" in result.stderr


def test_missing_zoo_is_an_ordinary_import_error(site, tmp_path):
    code = "try: import rl_zoo3\nexcept ModuleNotFoundError as error: print(error)"
    assert run_python(site, code, tmp_path).stdout.strip() == "No module named 'rl_zoo3'"


def test_oldest_constraints_match_declared_versions():
    declared = re.findall(r'"([\w-]+)>=([\d.]+)', (ROOT / "pyproject.toml").read_text())
    tested = re.findall(r"^([\w-]+)==([\d.]+)", (ROOT / "constraints-oldest.txt").read_text(), re.MULTILINE)
    assert {(name, Version(version)) for name, version in declared} == {(name, Version(version)) for name, version in tested}
