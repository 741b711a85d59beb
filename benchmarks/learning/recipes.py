"""
Run the recipes and SB3's tuned DQN concurrently on two cores, so that host load affects both equally.

The recipe runs successive seeds until SB3's single run ends. Results are appended to benchmarks/data/learning.jsonl.
"""

from benchmarks import records
from benchmarks.harness import new_process
from benchmarks.learning.classic import BUDGETS, compile_kernels, run_job
from benchmarks.learning.training_run import read_config

FIRST_SEED = 300

if __name__ == "__main__":
    compile_kernels()
    completed = {
        result["task"] for result in records.load("learning") if result.get("side_by_side") and records.is_current(result)
    }
    for task in (task for task in BUDGETS if task not in completed):
        with new_process() as process:
            baseline = process.submit(run_job, ("sb3", task, read_config("dqn", task), FIRST_SEED))
            runs = []
            while not baseline.done():
                runs.append(run_job(("recipe", task, read_config("dueling_dqn", task), FIRST_SEED + len(runs))))
        for result in (*runs, baseline.result()):
            records.append("learning", result | dict(side_by_side=True), ("task", "side_by_side"))
        print(f"{task}: {len(runs)} recipe runs during one SB3 run", flush=True)
