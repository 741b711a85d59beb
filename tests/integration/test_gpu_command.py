"""The command behind `make gpu`, on a CPU."""

import json
import pkgutil
import time

import psutil
import pytest

from benchmarks.atari import gpu
from benchmarks.atari.runner import Part
from benchmarks.records import is_current

CPU_ARGUMENTS = ["--device", "cpu", "--tiny"]
FAKE_PARTS = """
import subprocess
import sys

def fail(options):
    yield dict(value=1)
    raise ValueError("expected failure")

def hang(options):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
    yield dict(pid=child.pid)
    child.wait()

def succeed(options):
    yield dict(device=options.device)
"""


@pytest.mark.parametrize("part", gpu.list_parts(), ids=lambda part: part.name)
def test_each_part_yields_results_on_cpu(part, tmp_path):
    pytest.importorskip("ale_py")
    pytest.importorskip("rl_zoo3")
    options = gpu.parse_arguments(CPU_ARGUMENTS)
    options.directory = str(tmp_path)
    options.deadline = time.time() + part.timeout
    # In this process, which saves the imports of a subprocess
    results = list(pkgutil.resolve_name(part.function)(options))
    assert results
    assert json.loads(json.dumps(results)) == results
    if part.name in gpu.GROUPS["throughput"]:
        assert all(result["steps_per_second"] > 0 for result in results)
    if part.name == "scores":
        training, evaluation = results
        assert training["curve"]
        assert evaluation["unfinished_count"] == 0


def test_failure_and_timeout_are_recorded_and_later_parts_run(tmp_path, monkeypatch, capsys):
    (tmp_path / "fake_parts.py").write_text(FAKE_PARTS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    parts = [
        Part("fail", "fake_parts:fail", 60, is_concurrent=True),
        Part("hang", "fake_parts:hang", 6),
        Part("succeed", "fake_parts:succeed", 60),
    ]
    monkeypatch.setattr(gpu, "list_parts", lambda steps=0: parts)
    output_path = tmp_path / "gpu.jsonl"
    with pytest.raises(SystemExit, match="Failed parts: fail, hang"):
        gpu.main([*CPU_ARGUMENTS, "--output", str(output_path)])

    assert capsys.readouterr().out == output_path.read_text()
    records = [json.loads(line) for line in output_path.read_text().splitlines()]
    assert [record["status"] for record in records] == ["failed", "timeout", "passed"]
    failed, timed_out, passed = records
    assert failed["results"] == [dict(value=1)]
    assert "ValueError: expected failure" in failed["error"]
    child_pid = timed_out["results"][0]["pid"]
    assert not psutil.pid_exists(child_pid) or psutil.Process(child_pid).status() == psutil.STATUS_ZOMBIE
    assert passed["results"] == [dict(device="cpu")]
    assert {"gpu", "torch", "core_count"} <= passed.keys()
    assert is_current(passed)
