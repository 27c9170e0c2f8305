"""The check's verdict and causes on random ports, against a plain run. `--draws` says how many."""

import numpy as np
import pytest

from optx.parity import check
from parity_tests.support import drawn_ports

PARTS = 2
# The manual promises that differences below 1e-6 pass. The plain run has other gradients than
# the check, so near that limit either verdict is right.
CLEARLY_SAME, CLEARLY_DIFFERENT = 1e-7, 1e-5


def judge(port):
    """The verdict, or a description of what is wrong with it; and the report."""
    errors, twins = drawn_ports.plain_errors(port), port.twins
    make_optimizer, limit = drawn_ports.torch_side(port)
    report = check(
        twins.model("float32"),
        make_optimizer,
        twins.tree("float32"),
        drawn_ports.jax_side(port),
        total_steps=port.steps,
        torch_clip_norm=limit,
    )
    problem = None
    if report.verdict == "same" and errors.max() > CLEARLY_DIFFERENT:
        problem = "a false same"
    elif report.verdict == "different" and errors.max() < CLEARLY_SAME:
        problem = "a false different"
    elif report.verdict == "different" and errors.max() > CLEARLY_DIFFERENT:
        plainly = int(np.argmax(errors > CLEARLY_DIFFERENT))
        if not port.change.first <= report.first_step <= plainly:
            problem = f"the wrong step, where the plain run differs from {plainly}"
    if problem:
        return f"{problem}: {port}, plain error {errors.max():.2g}\n{report}", report
    return report.verdict, report


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", range(PARTS))
def test_no_verdict_is_false_few_are_open_and_most_causes_are_right(part, pytestconfig):
    seeds = range(part, pytestconfig.getoption("draws"), PARTS)
    ports = list(map(drawn_ports.draw, seeds))
    verdicts, reports = zip(*map(judge, ports), strict=True)
    counts = {kind: verdicts.count(kind) for kind in ("same", "different", "inconclusive")}
    print(counts)
    assert not (wrong := [v for v in verdicts if v not in counts]), "\n\n".join(wrong)
    assert counts["same"] and counts["different"]
    assert counts["inconclusive"] < 0.05 * len(verdicts)

    misnamed = [
        f"{port}\n{report}"
        for port, report in zip(ports, reports, strict=True)
        if report.findings
        and {f.cause for f in report.findings} not in [{x} for x in port.right_causes]
    ]
    print(f"{len(misnamed)} of {counts['different']} get another cause", *misnamed, sep="\n\n")
    assert len(misnamed) <= 0.1 * counts["different"]
