"""
Compare speed with SB3's DQN, SBX's DQN and Tianshou. Missing peers are skipped: pip install --group peers

Each library runs in its own processes, with one thread and with all, and the higher median is used. Runs are interleaved.
"""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from importlib.util import find_spec

from benchmarks.harness import in_new_process, new_process, print_machine, print_table
from benchmarks.records import record_table

MODULES = dict(ours="sb3_dueling", SB3="stable_baselines3", SBX="sbx", Tianshou="tianshou")
N_PEER_WORKLOADS = 3  # the remaining workloads use SB3-specific features


def call_workload(function, *args):
    from benchmarks.speed import workloads  # in the worker, after its threads are set

    return getattr(workloads, function)(*args)


def measure_median_rates(jobs, repeats):
    """Return median rates by job and by library. ``jobs`` maps (library, threads) to (process, function name, *args)."""
    results = {key: [] for key in jobs}
    for _ in range(repeats):
        for key, (process, *arguments) in jobs.items():
            results[key].append(process.submit(call_workload, *arguments).result())
    rates = {key: statistics.median(samples) for key, samples in results.items()}
    return rates | {library: max(rate for key, rate in rates.items() if key[0] == library) for library, _ in jobs}


def compare_learning(processes, names, repeats):
    from benchmarks.speed.workloads import WORKLOADS, has_throughput_limit

    rows = []
    for name in names:
        with_peers = name in list(WORKLOADS)[:N_PEER_WORKLOADS]
        selected_processes = {key: process for key, process in processes.items() if with_peers or key[0] in ("ours", "SB3")}
        jobs = {key: (process, "measure_steps_per_second", key[0], name) for key, process in selected_processes.items()}
        if has_throughput_limit(name):
            jobs |= {
                ("limit", key[1]): (process, "measure_throughput_limit", name)
                for key, process in processes.items()
                if key[0] == "ours"
            }
        rates = measure_median_rates(jobs, repeats)
        fastest_peer = max(rates.get(library, 0) for library in MODULES if library != "ours")
        cells = [f"{rates[library]:,.0f}" if library in rates else "" for library in (*MODULES, "limit")]
        ratios = (f"{rates['ours'] / other:.1f}" for other in (rates["SB3"], fastest_peer))
        rows.append([name, f"{rates['ours', 1]:,.0f}", *cells, *ratios])
    header = ["`learn()`, steps/s", "ours, one thread", *MODULES, "Limit", "Speedup over SB3", "Over the fastest peer"]
    if len(names) == 1:
        header[0] = f"Median of {repeats} runs, steps/s"
    record_table(header, rows)


def compare_calls(processes, repeats):
    results = []
    for name, function in (
        ("`predict()`, one observation; SB3", "measure_predictions_per_second"),
        ("An update of `learn_offline()`; SB3's `train()`", "measure_offline_updates_per_second"),
    ):
        rates = measure_median_rates(
            {key: (process, function, key[0]) for key, process in processes.items() if key[0] in ("ours", "SB3")}, repeats
        )
        results.append((name, rates["ours"], rates["SB3"]))
    rows = [
        [name, f"{1e6 / own_rate:.1f}", f"{1e6 / peer_rate:.1f}", f"{own_rate / peer_rate:.2f}"]
        for name, own_rate, peer_rate in results
    ]
    record_table(["Call; peer", "Ours, µs", "Peer, µs", "Speedup"], rows)


def measure_core_contention(single_thread_process, names, repeats):
    rows = []
    with new_process() as first, new_process() as second:
        for name in names:
            speed_ratios = []
            for _ in range(repeats + 1):  # the first round warms up
                solo_rate = single_thread_process.submit(call_workload, "measure_steps_per_second", "ours", name, 2).result()
                futures = [
                    process.submit(call_workload, "measure_steps_per_second", "ours", name, 2) for process in (first, second)
                ]
                speed_ratios.append(min(future.result() for future in futures) / solo_rate)
            rows.append([name, f"{statistics.median(speed_ratios[1:]):.0%}"])
    record_table(["Two trainings at once, default threads", "Speed of the slower one, relative to running alone"], rows)


def compare_zoo(repeats):
    """Compare a script with the zoo, by the last `fps` that each prints. Both use the zoo's default logging."""
    script = (
        "import gymnasium as gym; from sb3_dueling import DuelingDoubleDQN; env = gym.make('CartPole-v1'); "
        "DuelingDoubleDQN('MlpPolicy', env, seed=0, verbose=1, device='cpu').learn(15000)"
    )
    with tempfile.TemporaryDirectory() as output_directory:
        config = os.path.join(output_directory, "config.yml")
        with open(config, "w") as file:
            file.write("default: {policy: MlpPolicy, n_timesteps: 15000}")
        zoo = [
            "-m",
            "rl_zoo3.train",
            "--algo",
            "dueling_dqn",
            "--env",
            "CartPole-v1",
            "--conf",
            config,
            "-f",
            output_directory,
        ]
        zoo += ["--seed", "0", "--eval-freq", "-1", "--device", "cpu"]

        def measure_fps(arguments):
            output = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True).stdout
            return int(re.findall(r"fps +\| (\d+)", output)[-1])

        python_rate, zoo_rate = map(
            statistics.median, zip(*[(measure_fps(["-c", script]), measure_fps(zoo)) for _ in range(repeats)], strict=True)
        )
    record_table(
        ["Python call, steps/s", "`rl_zoo3.train`, steps/s", "Ratio"],
        [[python_rate, zoo_rate, f"{zoo_rate / python_rate:.2f}"]],
    )


def compare_first_runs():
    with tempfile.TemporaryDirectory() as cache_directory:
        seconds = [in_new_process(call_workload, "measure_first_run", cache_directory) for _ in range(2)]
    record_table(["First `learn(256)`, empty cache, s", "With the cache, s"], [[f"{value:.1f}" for value in seconds]])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--quick", action="store_true", help="only the first workload, and only against SB3")
    args = parser.parse_args()
    print_machine()
    libraries = [library for library, module in MODULES.items() if find_spec(module)][: 2 if args.quick else None]
    in_new_process(call_workload, "measure_startup_memory", "ours")  # warms Numba's cache and the page cache

    with ExitStack() as stack:
        processes = {}
        rows = []
        for library in libraries:
            for n_threads in dict.fromkeys((os.cpu_count(), 1)):
                start = time.perf_counter()
                process = processes[library, n_threads] = stack.enter_context(new_process(n_threads))
                memory = process.submit(call_workload, "measure_startup_memory", library).result()
            rows.append([library, f"{time.perf_counter() - start:.1f}", f"{memory:,.0f}"])
        (print_table if args.quick else record_table)(["Import, build and 256 steps", "Seconds", "Peak memory, MB"], rows)

        from benchmarks.speed.workloads import WORKLOADS

        names = list(WORKLOADS)
        compare_learning(processes, names[:1] if args.quick else names, args.repeats)
        if not args.quick:
            compare_calls(processes, args.repeats)
            measure_core_contention(processes["ours", 1], [*names[:4], "Custom extractor"], args.repeats)
            compare_zoo(args.repeats)
            compare_first_runs()
