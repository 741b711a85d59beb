"""Regenerate the docs' tables and figures from benchmarks/data/. Each table replaces the one with the same header."""

import io
import re
from collections import Counter
from contextlib import redirect_stdout

from benchmarks import records
from benchmarks.atari import cpu_recipe, gpu_report, long_recipe, quantile_head
from benchmarks.harness import ROOT, print_table
from benchmarks.learning import boards, classic_report, control, history, inventory, self_play, taxi_masks
from benchmarks.suite.ablation import print_ablation
from benchmarks.suite.report import PEERS, print_normalized_scores, print_scores_and_times
from benchmarks.suite.tasks import SPLITS
from benchmarks.theory import cliffwalk, dueling, overestimation

TABLE_PATTERN = re.compile(r"^(\|.*\n)(?:\|.*\n)+", re.MULTILINE)


def print_tables():
    results = records.load("suite")
    print_normalized_scores(results, ["ours", *PEERS], list(SPLITS["all"]))
    print_normalized_scores(results, ["ours"], [*SPLITS["magnitudes"], *SPLITS["unseen"]], every_seed=True)
    print_ablation(results)
    print_scores_and_times(results, SPLITS["pixels"])
    for module in (
        classic_report,
        inventory,
        control,
        boards,
        history,
        self_play,
        taxi_masks,
        cpu_recipe,
        long_recipe,
        gpu_report,
        quantile_head,
        cliffwalk,
        dueling,
        overestimation,
    ):
        module.print_tables()
    for table in records.load("timings"):
        print_table(table["header"], table["rows"])


def print_outdated_results():
    """Count the results that another version of the code has produced. The pages must say so next to their tables."""
    for path in sorted(records.DATA.glob("*.jsonl")):
        results = [result for result in records.load(path) if not records.is_current(result)]
        labels = (result.get("agent") or result.get("part") or result.get("header", ["runs"])[0] for result in results)
        for label, count in Counter(labels).items():
            print(f"{path.name}: {count} outdated {label}")


if __name__ == "__main__":
    print_outdated_results()
    records.accepts_outdated = True
    with redirect_stdout(io.StringIO()) as output:
        print_tables()
    tables = {match[1]: match[0] for match in TABLE_PATTERN.finditer(output.getvalue())}
    for page in (ROOT / "docs").glob("*.md"):
        page.write_text(TABLE_PATTERN.sub(lambda match: tables.pop(match[1], match[0]), page.read_text()))
    classic_report.draw_curves()
    classic_report.draw_time_to_score()
    for module in (cliffwalk, dueling, overestimation, history, self_play):
        module.draw()
    if tables:
        raise SystemExit("No page has a table with these headers:\n" + "".join(tables))
