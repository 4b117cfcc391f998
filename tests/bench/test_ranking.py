"""Profiles of round numbers, whose answers can be worked out on paper."""

import pytest

from epd.bench.plan.advice import verdict
from epd.bench.plan.profile import Budget, Costs, Profile, RequestCost
from epd.bench.plan.ranking import choose, rank
from epd.bench.summary import Limits
from epd.bench.workloads import Workload

TWO_CORES = Budget(cores=2)


def costs(share=1, slower=1):
    """A picture takes 1 s to encode and 0.2 s to prefill, and a step 10 ms at any batch size."""
    step = 0.01 * slower
    text = RequestCost(
        prompt_tokens=50, preprocess=0, encode=0, encode_step=0, prefill=0.02 * slower, step=step
    )
    media = {"encode": slower, "encode_step": 0.5 * slower, "prefill": 0.2 * slower}
    requests = {"text": text, "photo": text.model_copy(update=media | {"prompt_tokens": 400})}
    steps = dict.fromkeys([1, 4, 16], step)
    return Costs(share=share, requests=requests, batched_prefill=text.prefill, steps=steps)


def ranked(budget, name="photo", limits=None, **fields):
    usual = {"costs": [costs()], "ranks": 1, "gateway_request": 0, "gateway_token": 0}
    profile = Profile(
        settings={}, budget=budget, workload=Workload(name="mix"), step_tokens=512, **usual | fields
    )
    return rank(profile, budget, Workload(name=name, max_tokens=101), limits or Limits())


def by_name(predictions):
    return {prediction.topology: prediction for prediction in predictions}


@pytest.mark.parametrize(
    ("budget", "fields", "fitting"),
    [
        (Budget(gpus=1), {}, "1EPD 1E1PD 1EP1D 1E1P1D"),
        (TWO_CORES, {}, "1EPD 2EPD 1E1PD 2E1PD 1E2PD 1EP1D 2EP1D 1EP2D 1E1P1D"),
        (TWO_CORES, {"worker_bytes": 20 << 30, "memory_bytes": 32 << 30}, "1EPD 1E1PD"),
        (Budget(gpus=4), {"ranks": 2}, "1EPD 2EPD 1E1PD 2E1PD 1EP1D"),
        (Budget(gpus=1), {"ranks": 2}, ""),
    ],
)
def test_every_topology_that_fits_is_ranked(budget, fields, fitting):
    assert sorted(p.topology for p in ranked(budget, **fields)) == sorted(fitting.split())


def test_a_lone_request_takes_the_sum_of_its_stages_in_any_topology():
    alone = ranked(Budget(gpus=1), limits=Limits(first_token=1.201))
    assert [p.concurrency for p in alone] == [1] * 4
    assert [1 / p.throughput for p in alone] == pytest.approx([1 + 0.2 + 100 * 0.01] * 4)


def test_a_lone_pictures_two_parts_keep_no_more_than_two_encoders_busy():
    found = by_name(ranked(Budget(gpus=4), limits=Limits(first_token=0.1)))
    assert [found[f"{n}E1PD"].first_token for n in (1, 2, 3)] == pytest.approx([1.2, 0.7, 0.7])


def test_a_full_batch_shares_its_steps():
    unsplit = by_name(ranked(Budget(gpus=1), "text"))["1EPD"]
    assert (unsplit.concurrency, unsplit.bottleneck) == (16, "decode")
    assert unsplit.throughput == pytest.approx(16 / (16 * 0.02 + 100 * 0.01), rel=1e-3)


def test_a_pipeline_goes_at_the_pace_of_its_slowest_stage():
    found = by_name(ranked(Budget(gpus=9)))
    paces = {name: (found[name].throughput, found[name].bottleneck) for name in found}
    assert paces["3E1P1D"] == (pytest.approx(3, rel=0.03), "encode")
    assert paces["7E1P1D"] == (pytest.approx(5, rel=0.03), "prefill")


def test_workers_that_share_cores_do_no_more_than_the_cores_can():
    predictions = ranked(TWO_CORES, costs=[costs(2), costs(1, slower=2)])
    assert 0.9 / 1.2 < predictions[0].throughput <= 1 / 1.2
    assert by_name(predictions)["1EP1D"].throughput < 0.5  # decode keeps one of the two
    assert verdict(predictions, choose(predictions)).startswith("Splitting does not pay")


def test_replicas_win_where_a_second_thread_helps_little():
    winner = choose(ranked(TWO_CORES, costs=[costs(2), costs(1, slower=1.1)]))
    assert winner.topology == "2EPD"


def test_a_limit_on_gaps_keeps_decode_apart_from_pictures():
    predictions = ranked(Budget(gpus=8), "mix", Limits(gap=0.05))
    winner = choose(predictions)
    assert all(p.meets_limits == (p.topology[-2].isdigit()) for p in predictions)
    assert "nothing unsplit does" in verdict(predictions, winner)


def test_limits_that_nothing_meets_have_no_winner():
    assert choose(ranked(Budget(gpus=8), limits=Limits(first_token=0.1))) is None


def test_the_gateway_caps_a_cluster():
    best = ranked(Budget(gpus=16), "text", gateway_request=0.0099, gateway_token=0.0001)[0]
    assert (best.throughput, best.bottleneck) == (pytest.approx(50), "gateway")
    assert best.workers == 5  # each serves 12 a second
