"""`compare` on random twins, each once sound and once with a fault. `--draws` says how many."""

import pytest

from optx.parity import compare
from parity_tests.support import drawn_twins

PARTS = 2


def report_on(draw):
    model, shapes, loss = drawn_twins.make(draw)
    return compare(model, shapes, loss=loss)


@pytest.mark.slow
@pytest.mark.parametrize("part", range(PARTS))
def test_no_sound_twin_raises_an_alarm_and_most_faults_are_located(part, pytestconfig):
    seeds = range(part, pytestconfig.getoption("draws"), PARTS)
    alarms, missed, repeated = [], [], []
    for draw in map(drawn_twins.draw, seeds):
        if not (report := report_on(drawn_twins.sound(draw))) or report.layout.unpaired:
            alarms.append(f"{draw}\n{report}")
        findings = (report := report_on(draw)).findings
        if not findings or not drawn_twins.is_located(draw, findings[0]):
            missed.append(f"{draw}\n{report}")
        elif len(findings) > 1:
            repeated.append(f"{draw}\n{report}")
    counts = f"{len(alarms)} alarms, {len(missed)} not located, {len(repeated)} with more findings"
    print(f"{len(seeds)} draws: {counts}", *missed, *repeated, sep="\n\n")
    assert not alarms, "\n\n".join(alarms)
    assert len(missed) + len(repeated) <= 0.05 * len(seeds)
