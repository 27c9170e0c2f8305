"""The check's verdict on random ports, against a plain run. `--draws` says on how many."""

import numpy as np
import pytest

from optx.parity import check
from parity_tests import drawn_ports

PARTS = 2
# The manual promises that differences below 1e-6 pass. The plain run has other gradients than
# the check, so near that limit either verdict is right.
CLEARLY_SAME, CLEARLY_DIFFERENT = 1e-7, 1e-5


def judge(port):
    """The verdict, or a description of what is wrong with it."""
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
    return (
        f"{problem}: {port}, plain error {errors.max():.2g}\n{report}"
        if problem
        else report.verdict
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", range(PARTS))
def test_no_verdict_is_false_and_few_are_open(part, pytestconfig):
    seeds = range(part, pytestconfig.getoption("draws"), PARTS)
    verdicts = [judge(drawn_ports.draw(seed)) for seed in seeds]
    counts = {kind: verdicts.count(kind) for kind in ("same", "different", "inconclusive")}
    print(counts)
    assert not (wrong := [v for v in verdicts if v not in counts]), "\n\n".join(wrong)
    assert counts["same"] and counts["different"]
    assert counts["inconclusive"] < 0.05 * len(verdicts)
