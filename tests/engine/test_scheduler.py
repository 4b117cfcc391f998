from operator import attrgetter

from hypothesis import given, settings
from hypothesis import strategies as st

from epd.engine.cache.manager import CacheManager
from epd.engine.request import Request, Status
from epd.engine.scheduler import Scheduler
from epd.layers.caches import PagedKv, group_caches
from epd.protocol.messages import Job
from epd.protocol.prompt import BLOCK_SIZE, MediaItem, Prompt, Span
from epd.protocol.sampling import Sampling


def cache_of(blocks):
    return CacheManager(group_caches([PagedKv(1, 1)]), {"kv": blocks})


def sequence(tokens, arrival=0, items=()):
    job = Job(Prompt(tuple(tokens), items), Sampling(max_tokens=40), (0, arrival))
    return Request(str(arrival), job).sequences[0]


def start(scheduler, *sequences):
    for each in sequences:
        scheduler.add(each)
    for each in scheduler.admit():
        each.request.status = Status.PREFILLING


def blocks_of(each):
    return each.tables["kv"].blocks


def original(chunk):
    return next((copy.source for copy in chunk.blocks.copies), None)


def step(scheduler):
    scheduled = scheduler.schedule()
    for chunk in scheduled.chunks:
        scheduler.finish(chunk)
        if chunk.samples:
            chunk.sequence.tokens.append(7)
    return scheduled


def shapes(scheduled):
    return [(chunk.sequence.request.id, chunk.start, chunk.length) for chunk in scheduled.chunks]


def test_decoding_goes_first_and_a_long_prompt_takes_the_rest_in_chunks():
    scheduler = Scheduler(cache_of(20), 8, max_step_tokens=32)
    start(scheduler, sequence([1] * 5, arrival=1))
    step(scheduler)
    start(scheduler, sequence([2] * 50, arrival=0))
    assert shapes(step(scheduler)) == [("1", 5, 1), ("0", 0, 31)]
    assert shapes(step(scheduler)) == [("1", 6, 1), ("0", 31, 19)]


def test_a_prefix_is_reused_up_to_the_first_block_whose_image_differs():
    def with_image(mm_hash):
        return sequence([1] * 70, items=(MediaItem(mm_hash, (1, 0, 0), (20,), (Span(20, 20),)),))

    scheduler = Scheduler(cache_of(20), 8, 100)
    start(scheduler, with_image("cat"))
    step(scheduler)
    start(scheduler, same := with_image("cat"), other := with_image("dog"))
    assert (same.cached, other.cached) == (64, 16)


def test_the_last_token_runs_even_if_the_whole_prompt_is_cached():
    scheduler = Scheduler(cache_of(20), 8, 100)
    start(scheduler, sequence([1] * 32))
    step(scheduler)
    start(scheduler, again := sequence([1] * 32))
    assert again.cached == 16


def test_prompts_admitted_together_compute_their_shared_prefix_once():
    scheduler = Scheduler(cache_of(20), 8, max_step_tokens=65)
    start(scheduler, sequence([1] * 64 + [2], 0), sequence([1] * 64 + [3], 1))
    step(scheduler)
    assert shapes(step(scheduler)) == [("0", 65, 1), ("1", 64, 1)]


def test_a_full_pool_preempts_the_latest_arrival():
    scheduler = Scheduler(cache_of(3), 8, 100)
    start(scheduler, late := sequence([2] * 16, 1), sequence([1] * 16, 0))
    step(scheduler)
    scheduled = step(scheduler)
    assert (scheduled.preempted, shapes(scheduled)) == ([late], [("0", 16, 1)])


def test_a_pinned_sequence_takes_its_blocks_at_once_and_is_never_preempted():
    scheduler = Scheduler(pool := cache_of(6), 8, 100)
    (pinned := sequence([2] * 16, 1)).pinned = True
    start(scheduler, early := sequence([1] * 16, 0), pinned)
    assert (len(blocks_of(pinned)), pool.pools["kv"].available) == (4, 1)
    assert [victim for _ in range(30) for victim in step(scheduler).preempted] == [early]
    assert pinned.generated == 30


def test_choices_share_full_blocks_and_copy_the_last():
    scheduler = Scheduler(pool := cache_of(6), 8, 100)
    (first := sequence([1] * 20)).choices = 0, 1, 2
    start(scheduler, first)
    step(scheduler)
    shared, tail = blocks_of(first)
    branches = scheduler.fork(first)
    chunks = step(scheduler).chunks
    assert [(chunk.blocks.tables["kv"][0], original(chunk)) for chunk in chunks] == [
        (shared, None),
        *[(shared, tail)] * 2,
    ]
    assert len({chunk.blocks.tables["kv"][1] for chunk in chunks}) == 3
    for branch in branches:
        scheduler.remove(branch)
    assert pool.held == 0


def test_a_choice_whose_step_failed_copies_the_last_block_again():
    scheduler = Scheduler(pool := cache_of(6), 8, 100)
    (first := sequence([1] * 20)).choices = 0, 1
    start(scheduler, first)
    step(scheduler)
    branches = scheduler.fork(first)
    failed = scheduler.schedule().chunks
    for chunk in failed:
        scheduler.finish(chunk, kept=0)
    fields = attrgetter("sequence", "start", "length", "samples", "blocks.tables", "blocks.copies")
    assert list(map(fields, step(scheduler).chunks)) == list(map(fields, failed))
    assert original(failed[1]) == blocks_of(first)[-1]
    for branch in branches:
        scheduler.remove(branch)
    assert pool.held == 0


def test_blocks_of_a_sequence_removed_in_mid_step_stay_held_until_the_step_ends():
    scheduler = Scheduler(pool := cache_of(4), 8, 100)
    start(scheduler, aborted := sequence([1] * 20))
    [chunk] = scheduler.schedule().chunks
    scheduler.remove(aborted)
    assert pool.held == 2
    scheduler.finish(chunk)
    assert pool.held == 0


@settings(max_examples=150)
@given(
    requests=st.lists(
        st.tuples(st.integers(0, 1), st.integers(1, 60), st.integers(1, 36)), min_size=1, max_size=8
    ),
    blocks=st.integers(6, 14),
    budget=st.integers(1, 50),
)
def test_every_request_finishes_and_reads_only_its_own_history(requests, blocks, budget):
    """Each slot of a pretend pool records the tokens up to it, as real KV depends on them."""
    scheduler, memory = Scheduler(pool := cache_of(blocks), 4, budget), {}
    lengths = {}
    for arrival, (token, prompt, output) in enumerate(requests):
        scheduler.add(sequence([token] * prompt, arrival))
        lengths[arrival] = prompt + output

    for _ in range(2000):
        start(scheduler)
        scheduled = step(scheduler)
        assert sum(chunk.length for chunk in scheduled.chunks) <= budget
        for victim in scheduled.preempted:
            scheduler.add(sequence(victim.tokens, victim.request.job.priority[1]))
        for chunk in scheduled.chunks:
            tokens = chunk.sequence.tokens
            for index in range(chunk.start + chunk.length):
                slot = chunk.blocks.tables["kv"][index // BLOCK_SIZE], index % BLOCK_SIZE
                if index >= chunk.start:
                    memory[slot] = tokens[: index + 1]
                assert memory[slot] == tokens[: index + 1]
            if len(tokens) == lengths[chunk.sequence.request.job.priority[1]]:
                scheduler.remove(chunk.sequence)
                del lengths[chunk.sequence.request.job.priority[1]]
        if not lengths:
            break
    assert (lengths, pool.held) == ({}, 0)
