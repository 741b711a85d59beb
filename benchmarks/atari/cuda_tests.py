"""Runs the tests that need a CUDA device."""

import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

from benchmarks.harness import ROOT


def run_cuda_tests(options):
    # Other test modules import optional packages, which a GPU host may lack.
    paths = [path for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.cuda" in path.read_text()]
    report_path = Path(options.directory, "report.xml")
    command = [sys.executable, "-m", "pytest", "-m", "cuda", "-q", "--tb=short", f"--junitxml={report_path}", *paths]
    process = subprocess.run(command, cwd=ROOT)
    suite = ElementTree.parse(report_path).find("testsuite")
    counts = {name: int(suite.get(name)) for name in ("tests", "failures", "errors", "skipped")}
    # The tail of the output holds only the last tracebacks.
    tracebacks = {
        case.get("name"): failure.text[-1000:]
        for case in suite.iter("testcase")
        for failure in case.findall("failure") + case.findall("error")
    }
    yield counts | dict(tracebacks=tracebacks)
    process.check_returncode()
    assert options.device == "cpu" or counts["skipped"] < counts["tests"], "Every cuda test was skipped."
