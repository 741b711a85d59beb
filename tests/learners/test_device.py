"""Device selection for ``device="auto"``, with a mocked GPU."""

import subprocess
import sys

import pytest
import torch as th
from helpers import SPACES, RandomEnv, StochasticExtractor, make_small_model
from torch import nn

from sb3_dueling import DuelingDoubleDQN
from sb3_dueling.learners import supported_modules
from sb3_dueling.learners.numba.learner import NumbaLearner
from sb3_dueling.policies import DuelingDQNPolicy

ACTIVATIONS = sorted(
    (module_class for module_class in supported_modules.NUMBA_MLP_MODULES if module_class.__module__ == nn.ReLU.__module__),
    key=str,
)


@pytest.fixture(autouse=True)
def mock_gpu(monkeypatch):
    monkeypatch.setattr(th.cuda, "is_available", lambda: True)
    monkeypatch.setattr(DuelingDQNPolicy, "to", lambda policy, device: policy)
    monkeypatch.setattr(th.backends.cudnn, "deterministic", False)  # restores the flag, which SB3 sets when seeding


@pytest.mark.parametrize("space", ["box", "dict"])
@pytest.mark.parametrize("activation_fn", ACTIVATIONS)
def test_auto_selects_cpu_and_numba_for_small_mlp(space, activation_fn):
    model = make_small_model(RandomEnv(SPACES[space]), device="auto", policy_kwargs=dict(activation_fn=activation_fn))
    assert model.device.type == model.replay_buffer.device.type == "cpu"
    learner = model._learners.get_learner(model.policy)
    assert type(learner) is NumbaLearner and not learner.uses_torch


@pytest.mark.parametrize(
    ("space", "settings"),
    [
        ("box", dict(device="cuda")),
        ("box", dict(device=th.device("cuda"))),
        ("box", dict(accelerate=False)),
        ("box", dict(bfloat16=True)),
        ("box", dict(batch_size=256, policy_kwargs=dict(net_arch=[256, 256]))),
        ("box", dict(policy_kwargs=dict(activation_fn=nn.GELU))),
        ("box", dict(policy_kwargs=dict(features_extractor_class=StochasticExtractor))),
        ("box", dict(policy_kwargs=dict(optimizer_class=th.optim.RMSprop))),
        ("image", {}),
        ("dict_image", {}),
    ],
)
def test_other_configurations_select_gpu(space, settings, capsys):
    model = make_small_model(RandomEnv(SPACES[space]), **dict(device="auto", verbose=1) | settings)
    assert model.device.type == model.replay_buffer.device.type == "cuda"
    assert "Using cpu" not in capsys.readouterr().out


@pytest.mark.parametrize("verbose", [0, 1])
def test_load_reselects_and_prints_device(verbose, tmp_path, capsys):
    for name, device in dict(automatic="auto", explicit="cuda").items():
        make_small_model(device=device, verbose=verbose).save(tmp_path / name)
        assert DuelingDoubleDQN.load(tmp_path / name).device.type == "cpu"
        assert DuelingDoubleDQN.load(tmp_path / name, device="cuda").device.type == "cuda"
        assert DuelingDoubleDQN.load(tmp_path / name, accelerate=False).device.type == "cuda"
    assert capsys.readouterr().out.count("Using cpu device instead of cuda") == 3 * verbose


DEVICE_SELECTION_SCRIPT = """
import sys, torch
from sb3_dueling import DuelingDoubleDQN
torch.cuda.is_available = lambda: True
DuelingDoubleDQN("MlpPolicy", "CartPole-v1").save("model")
print(DuelingDoubleDQN.load("model").device, "numba" in sys.modules)
"""


def test_device_selection_does_not_import_numba(tmp_path):
    output = subprocess.check_output([sys.executable, "-c", DEVICE_SELECTION_SCRIPT], cwd=tmp_path, text=True)
    assert output.split() == ["cpu", "False"]
