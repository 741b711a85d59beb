"""The tables of benchmarks/data/gpu.jsonl. A later result replaces an earlier one for the same row."""

from benchmarks import records
from benchmarks.atari.gpu import GROUPS
from benchmarks.atari.throughput import BATCH_SETTINGS
from benchmarks.harness import print_table

GPU_NAME = "NVIDIA H200"  # the model that the docs name
TRAINERS = dict(emulators="None: the emulators alone", limit="Minimal, bfloat16", recipe="`atari_fast`")


def load_records(parts):
    """Return the records of ``parts`` on ``GPU_NAME``, except those with ``--tiny`` or ``-params``."""
    return [
        record
        for record in records.load("gpu")
        if record["part"] in parts and record["gpu"] == GPU_NAME and not (record["tiny"] or record["params"])
    ]


def print_scores():
    rows = {}
    for record in load_records(["scores"]):
        if record["status"] == "passed":
            training, evaluation = record["results"]
            key = training["game"], training["seed"], f"{round(training['steps'], -3):,}"
            rows[key] = [*key, round(training["command_seconds"]), evaluation["mean_score"], evaluation["unfinished_count"]]
    print_table(["Game", "Seed", "Steps", "Seconds", "Mean score", "Unfinished games"], rows.values())


def print_throughput():
    rows = {}
    for record in load_records(GROUPS["throughput"]):
        for result in record["results"]:
            precision = "bfloat16" if result.get("bfloat16") else "float32"
            trainer = TRAINERS.get(record["part"]) or f"`{result['algorithm']}`, {precision}"
            key = result["n_envs"], trainer
            update_ms = f"{result['update_ms']:.1f}" if "update_ms" in result else ""
            rows[key] = [*key, result.get("batch_size", ""), f"{result['steps_per_second']:,}", update_ms]
    current_rows = [row for (n_envs, _), row in sorted(rows.items()) if n_envs <= BATCH_SETTINGS["n_envs"]]
    print_table(["Envs", "Trainer", "Batch", "Steps/s", "Update, ms"], current_rows)


def print_tables():
    print_scores()
    print_throughput()
