"""A summary of the `assert_stable` calls, after the tests.

pytest loads this in every project where stablab is installed, so it imports nothing of weight.
"""

import sys
from collections.abc import Generator
from typing import Any

import pytest

_COLOURS = {"passed": "green", "failed": "red", "undecided": "yellow"}


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport() -> Generator[None, Any, None]:
    """Reports carry the summaries, so that they also come back from xdist's workers."""
    report = (yield).get_result()
    if summaries := getattr(sys.modules.get("stablab.testing"), "summaries", None):
        report.stablab = list(summaries)
        summaries.clear()


def pytest_terminal_summary(terminalreporter: Any) -> None:
    reports = (report for group in terminalreporter.stats.values() for report in group)
    found = [
        (report.nodeid, *entry) for report in reports for entry in getattr(report, "stablab", ())
    ]
    if found:
        terminalreporter.section("numerical stability")
    for test, status, line in sorted(found):
        terminalreporter.write(f"{status:10}", **{_COLOURS[status]: True})
        terminalreporter.write(f"{line}   {test}\n")
