"""A benchmark's recorded result is reused only for the code that measured it."""

from itertools import count

from benchmarks import records


def test_changed_fingerprint_repeats_and_replaces_a_run(monkeypatch, tmp_path):
    counter = count()

    def measure(seed):
        return records.measured(tmp_path / "runs.jsonl", lambda seed: dict(score=next(counter)), seed=seed)["score"]

    assert [measure(0), measure(1), measure(0)] == [0, 1, 0]
    monkeypatch.setattr(records, "compute_fingerprint", lambda *_: "changed")
    assert [measure(0), measure(0)] == [2, 2]
    assert [result["score"] for result in records.load(tmp_path / "runs.jsonl")] == [1, 2]
