"""What a draft is taken to cost follows from the steps' times."""

from random import Random

import pytest

from epd.engine.speculation.costs import StepCosts


def timed(plain_seconds):
    """One sequence with up to three drafts: the first adds 10% to a step, and each other 30%."""
    costs, random = StepCosts(1), Random(0)
    for plain in plain_seconds:
        drafts = 0 if costs.wants_plain_step else random.randint(1, 3)
        costs.count_step(plain * (1, 1.1, 1.4, 1.7)[drafts], [drafts], tokens=1)
    return costs


@pytest.mark.parametrize("later", [0.5, 3])
def test_a_change_in_the_machines_speed_is_not_taken_for_the_cost_of_drafts(later):
    steady, changed = timed([1] * 400), timed([1] * 360 + [later] * 40)
    for drafts in (0, 1):
        assert changed.least_chance(drafts) == pytest.approx(steady.least_chance(drafts))


def test_a_first_draft_and_further_ones_have_their_own_costs():
    costs = timed([1] * 400)
    assert costs.least_chance(1) / costs.least_chance(0) == pytest.approx(3)
