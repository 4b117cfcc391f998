from epd.router.answer_reuse import PullCosts


def costs_after(*pulls, token_seconds=0.001):
    costs = PullCosts()
    costs.token_seconds = token_seconds
    for tokens, seconds in pulls:
        costs.note(tokens, seconds)
    return costs


def test_a_short_answer_is_computed_and_a_long_one_is_pulled():
    costs = costs_after(*[(500, 0.02)] * 4)
    assert [costs.should_pull(tokens) for tokens in (16, 32, 50_000)] == [False, True, True]


def test_a_slow_first_pull_or_one_slow_pull_among_fast_ones_decides_nothing():
    assert costs_after((100, 5.0)).should_pull(100)
    assert costs_after(*[(100, 0.01)] * 3, (100, 5.0)).should_pull(100)


def test_a_link_that_is_slower_than_prefill_is_only_tried_now_and_then():
    costs = costs_after(*[(100, 0.2)] * 4)
    assert sum(costs.should_pull(1000) for _ in range(64)) == 4
    costs.note(1000, 0.1)
    assert costs.should_pull(1000)
