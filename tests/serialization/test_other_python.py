"""Files that another version of Python has saved. Their bytecode would crash this one, so it must never run."""

import dataclasses
import enum
import json
import re
import sys
import zipfile
import zlib

import cloudpickle
import pytest
from helpers import RandomEnv, assert_same_weights, make_small_model
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_dueling import DuelingDoubleDQN, ResumableCheckpointCallback, resume
from sb3_dueling.serialization import bytecode, snapshots


def change_python_version(path, keep_system_info=True):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    members["system_info.txt"] = re.sub(rb"Python: \S+", b"Python: 3.11.7", members["system_info.txt"])
    if not keep_system_info:
        del members["system_info.txt"]
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def save_as_other_python(model, directory):
    model.save(directory / "model.zip")
    return change_python_version(directory / "model.zip")


def checkpoint_as_other_python(model, directory):
    model.learn(40, ResumableCheckpointCallback(20, directory, keep=1))
    (checkpoint,) = snapshots.list_checkpoints(directory)
    content = change_python_version(checkpoint / snapshots.MODEL_FILENAME).read_bytes()
    manifest = json.loads((checkpoint / snapshots.MANIFEST_FILENAME).read_text())
    manifest["sizes"][snapshots.MODEL_FILENAME] = len(content)
    manifest["checksums"][snapshots.MODEL_FILENAME] = zlib.crc32(content)
    (checkpoint / snapshots.MANIFEST_FILENAME).write_text(json.dumps(manifest))
    return model


def test_model_without_code_continues_training(tmp_path):
    path = save_as_other_python(make_small_model(learning_rate=0.003).learn(20), tmp_path)
    assert DuelingDoubleDQN.load(path, RandomEnv()).learn(40).policy.optimizer.param_groups[0]["lr"] == 0.003


def test_model_with_lambda_loads_and_trains_with_new_learning_rate(tmp_path):
    model = make_small_model(learning_rate=lambda progress: 0.003).learn(20)
    path = save_as_other_python(model, tmp_path)
    DuelingDoubleDQN.load(path).save(tmp_path / "resaved.zip")
    for loaded in (DuelingDoubleDQN.load(source, RandomEnv()) for source in (path, tmp_path / "resaved.zip")):
        with pytest.raises(ValueError, match=r"Another version of Python .*`learning_rate`"):
            loaded.learn(40)
        assert_same_weights(loaded, model)
    loaded.learning_rate = 0.004
    keyword_model = DuelingDoubleDQN.load(path, RandomEnv(), learning_rate=0.004)
    custom_objects_model = DuelingDoubleDQN.load(path, RandomEnv(), custom_objects=dict(learning_rate=0.004))
    for updated_model in (loaded, keyword_model, custom_objects_model):
        assert updated_model.learn(40).policy.optimizer.param_groups[0]["lr"] == 0.004


def define_script_class(monkeypatch, name, base, **methods):
    """Define a class at the top level of the script. Each call creates a new one, as each start of the script does."""
    script_class = type(name, (base,), methods | dict(__module__="__main__"))
    monkeypatch.setattr(sys.modules["__main__"], name, script_class, raising=False)
    return script_class


def fail_if_called(*_):
    raise AssertionError


def test_class_comes_from_script_and_other_policy_kwargs_from_file(tmp_path, monkeypatch):
    saved_class = define_script_class(
        monkeypatch, "Extractor", FlattenExtractor, forward=lambda self, inputs: fail_if_called()
    )
    model = make_small_model(policy_kwargs=dict(features_extractor_class=saved_class, activation_fn=nn.Tanh))
    path = save_as_other_python(model, tmp_path)
    monkeypatch.delattr(sys.modules["__main__"], "Extractor")
    with pytest.raises(ValueError, match=r"policy_kwargs=.*Tanh.*Define its classes"):
        DuelingDoubleDQN.load(path)
    script_class = define_script_class(monkeypatch, "Extractor", FlattenExtractor, forward=lambda self, inputs: 2 * inputs)
    loaded = DuelingDoubleDQN.load(path, RandomEnv())
    assert loaded.policy_kwargs == model.policy_kwargs | dict(features_extractor_class=script_class)
    assert_same_weights(loaded, model)
    loaded.learn(20)


def test_lambda_in_policy_kwargs_must_be_passed_again(tmp_path):
    model = make_small_model(policy_kwargs=dict(activation_fn=lambda: nn.LeakyReLU(0.1)))
    path = save_as_other_python(model, tmp_path)
    with pytest.raises(ValueError, match=re.escape("custom_objects=dict(policy_kwargs=...)")):
        DuelingDoubleDQN.load(path)
    assert_same_weights(DuelingDoubleDQN.load(path, custom_objects=dict(policy_kwargs=model.policy_kwargs)), model)


def test_checkpoint_takes_functions_from_script(tmp_path):
    def make_constant_schedule(rate):
        return lambda progress: rate

    model = checkpoint_as_other_python(make_small_model(learning_rate=make_constant_schedule(0.003)), tmp_path)
    with pytest.raises(ValueError, match="`resume=True`"):
        resume(tmp_path, RandomEnv())
    callback = ResumableCheckpointCallback(20, tmp_path, resume=True)
    for learning_rate in (None, 0.003):
        with pytest.raises(ValueError, match="another version of Python"):
            make_small_model(learning_rate=learning_rate).learn(40, callback)
    with pytest.raises(ValueError, match="Resume with the same settings"):
        make_small_model(learning_rate=make_constant_schedule(0.001)).learn(40, callback)
    resumed = make_small_model(learning_rate=(rate := make_constant_schedule(0.003))).learn(40, callback)
    assert resumed.learning_rate is rate
    assert_same_weights(resumed, model)


def test_checkpoint_rejects_changed_policy_kwargs(tmp_path):
    def build_model(dueling):
        return make_small_model(policy_kwargs=dict(activation_fn=lambda: nn.Tanh(), dueling=dueling))

    checkpoint_as_other_python(build_model("max"), tmp_path)
    with pytest.raises(ValueError, match=r"policy_kwargs=.*'max'"):
        build_model("mean").learn(40, ResumableCheckpointCallback(20, tmp_path, resume=True))


def test_checkpoint_keeps_state_of_script_objects(tmp_path, monkeypatch):
    def build_model(setstate):
        normalizer = define_script_class(monkeypatch, "Normalizer", VecNormalize, __setstate__=setstate)
        model = make_small_model(normalizer(make_vec_env(RandomEnv)))
        model.accumulator = define_script_class(monkeypatch, "Accumulator", object, __len__=lambda self: self.count)()
        return model

    model = build_model(lambda self, state: fail_if_called())
    model.accumulator.count = 7
    checkpoint_as_other_python(model, tmp_path)
    resumed = build_model(lambda self, state: vars(self).update(state))
    resumed.learn(40, ResumableCheckpointCallback(20, tmp_path, resume=True))
    assert len(resumed.accumulator) == 7
    assert resumed.env.obs_rms.count == model.env.obs_rms.count


class ConfigurableExtractor(FlattenExtractor):
    def __init__(self, observation_space, options):
        super().__init__(observation_space)
        self.options = options


def make_policy_kwargs(options):
    return dict(features_extractor_class=ConfigurableExtractor, features_extractor_kwargs=dict(options=options))


def define_removable_global(monkeypatch):
    """Add a class to the standard library, for the test to delete, as 3.15 deleted ``dataclasses._MISSING_TYPE``."""
    removable_class = type("_Removable", (), dict(__module__="dataclasses"))
    monkeypatch.setattr(dataclasses, "_Removable", removable_class, raising=False)
    return removable_class


def test_dataclass_loads_when_its_definition_refers_to_missing_global(tmp_path, monkeypatch):
    def define_dataclass(metadata):
        fields = [("width", int, dataclasses.field(default=1, metadata=metadata))]
        script_class = dataclasses.make_dataclass("Options", fields, module="__main__")
        monkeypatch.setattr(sys.modules["__main__"], "Options", script_class, raising=False)
        return script_class

    with monkeypatch.context() as patch:
        saved_class = define_dataclass(dict(sentinel=define_removable_global(patch)()))
        path = save_as_other_python(make_small_model(policy_kwargs=make_policy_kwargs(saved_class(7))), tmp_path)
    monkeypatch.delattr(sys.modules["__main__"], "Options")
    with pytest.raises(ValueError, match=r"policy_kwargs=.*Define its classes"):
        DuelingDoubleDQN.load(path)
    script_class = define_dataclass({})
    assert DuelingDoubleDQN.load(path).q_net.features_extractor.options == script_class(7)


def test_enum_comes_from_script(monkeypatch):
    def define_enum():
        script_class = enum.Enum("Mode", "FAST SLOW", module="__main__")
        script_class.describe = lambda self: self.name
        monkeypatch.setattr(sys.modules["__main__"], "Mode", script_class, raising=False)
        return script_class

    pickled = cloudpickle.dumps(define_enum().SLOW)
    script_class = define_enum()
    assert bytecode.loads(pickled) is script_class.SLOW


@pytest.mark.parametrize("is_also_in_definition", [False, True])
def test_missing_global_in_data_is_an_error(is_also_in_definition, monkeypatch):
    with monkeypatch.context() as patch:
        removable_class = define_removable_global(patch)
        default = removable_class() if is_also_in_definition else None
        pickled = cloudpickle.dumps([lambda value=default: value, removable_class()])
    with pytest.raises(AttributeError, match="_Removable"):
        bytecode.loads(pickled)


def test_unpickling_error_names_attribute_and_cause(tmp_path, monkeypatch):
    options = define_script_class(monkeypatch, "Options", object, __len__=lambda self: 1)()
    options.width = 7
    model = make_small_model(policy_kwargs=make_policy_kwargs(options))
    path = save_as_other_python(model, tmp_path)
    define_script_class(monkeypatch, "Options", object, __setstate__=lambda self, state: state["depth"])
    with pytest.raises(ValueError, match=r"`policy_kwargs` holds code .*KeyError\('depth'\).*custom_objects"):
        DuelingDoubleDQN.load(path)
    assert_same_weights(DuelingDoubleDQN.load(path, custom_objects=dict(policy_kwargs=model.policy_kwargs)), model)


def test_model_without_system_info_loads_and_runs_no_bytecode(tmp_path):
    model = make_small_model(learning_rate=lambda progress: 0.003)
    model.save(tmp_path / "model.zip")
    loaded = DuelingDoubleDQN.load(change_python_version(tmp_path / "model.zip", keep_system_info=False), RandomEnv())
    assert_same_weights(loaded, model)
    with pytest.raises(ValueError, match=r"Another version of Python .*`learning_rate`"):
        loaded.learn(40)
