"""The check's verdict and causes on random ports, against plain runs. `--draws` says how many."""

import numpy as np
import pytest

from optx.parity import check
from parity_tests.support import drawn_ports

PARTS = 2
# The manual promises that differences below 1e-6 pass. The plain run has other gradients than
# the check, so near that limit either verdict is right.
CLEARLY_SAME, CLEARLY_DIFFERENT = 1e-7, 1e-5
# The same for 16-bit parameters, which may be a quarter of their way apart.
CLEARLY_TOGETHER, CLEARLY_APART = 0.1, 0.6
SETTINGS = ("learning_rate", "weight_decay", "betas", "epsilon", "clipping")


def judge(port):
    """The report, the causes of which it should name one, and what is false in it."""
    errors, twins = drawn_ports.plain_errors(port), port.twins
    make_optimizer, limit = drawn_ports.torch_side(port)
    report = check(
        twins.model(port.dtypes[0]),
        make_optimizer,
        twins.tree(port.dtypes[1]),
        drawn_ports.jax_side(port),
        total_steps=port.steps,
        torch_clip_norm=limit,
    )
    problems, agrees = list(invented_values(port, report)), errors.max() < CLEARLY_SAME
    in_16_bits = "bfloat16" in port.dtypes and agrees
    least, most = drawn_ports.plain_drift(port) if in_16_bits else (0, 0)
    if report.verdict == "same" and (errors.max() > CLEARLY_DIFFERENT or least > CLEARLY_APART):
        problems.append(f"a false same, with the error {errors.max():.2g} and drift {least:.2g}")
    elif report.verdict == "different" and agrees and most < CLEARLY_TOGETHER:
        problems.append(f"a false different, with the drift {most:.2g}")
    elif report.verdict == "different" and errors.max() > CLEARLY_DIFFERENT:
        plainly = int(np.argmax(errors > CLEARLY_DIFFERENT))
        if not port.change.first <= report.first_step <= plainly:
            problems.append(f"the wrong step, where the plain run differs from {plainly}")
    return report, {"precision"} if agrees or not port.change else port.right_causes, problems


def invented_values(port, report):
    for finding in (finding for finding in report.findings if finding.cause in SETTINGS):
        for side, value in ("torch", finding.torch_value), ("JAX", finding.jax_value):
            own = port.values_of(side, finding.cause)
            if isinstance(value, float) and not np.isclose(own, value, rtol=1e-4, atol=0).any():
                yield f"{side} never has the {finding.cause} {value}"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", range(PARTS))
def test_nothing_is_false_few_verdicts_are_open_and_most_causes_are_right(part, pytestconfig):
    counts, false, misnamed = dict.fromkeys(("same", "different", "inconclusive"), 0), [], []
    for port in map(drawn_ports.draw, range(part, pytestconfig.getoption("draws"), PARTS)):
        report, right_causes, problems = judge(port)
        counts[report.verdict] += 1
        false += [f"{problem}: {port}\n{report}" for problem in problems]
        causes = {finding.cause for finding in report.findings}
        if causes and causes not in [{cause} for cause in right_causes]:
            misnamed.append(f"{port}\n{report}")
    print(counts, f"{len(misnamed)} get another cause", *misnamed, sep="\n\n")
    assert not false, "\n\n".join(false)
    assert counts["different"]
    assert counts["inconclusive"] < 0.05 * sum(counts.values())
    assert len(misnamed) <= 0.05 * counts["different"]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", [24, 90, 181, 242])
def test_ports_in_which_another_cause_fits_nearly_as_well(seed):
    """A limit seen through signs, a late change in few signs, a short 16-bit run, a first step."""
    report, right_causes, problems = judge(drawn_ports.draw(seed))
    assert not problems
    assert {finding.cause for finding in report.findings} == right_causes
