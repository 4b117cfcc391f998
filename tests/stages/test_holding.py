"""A model of who holds what, run against the KV pool, the encoder cache and the leases together."""

from collections import Counter

import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from epd.engine.cache.blocks import BlockPool
from epd.stages.encoder_cache import EncoderCache
from epd.transfer.leases import LeaseTable

BLOCKS = 8
ANY = st.integers(0, 99)


class Holding(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.pool, self.leases = BlockPool(BLOCKS), LeaseTable(4)
        self.cache = EncoderCache(BLOCKS * 16 * 4, 1, torch.float32, torch.device("cpu"), "model")
        self.written = {}  # what each KV block holds
        self.claims = []  # (blocks by content, entries by content, lease or None)
        self.ended = []

    @rule(contents=st.lists(st.integers(0, 9), min_size=1, max_size=4, unique=True))
    def take_blocks(self, contents):
        keys = [bytes([content]) for content in contents]
        hits = self.pool.match(keys)
        if len(keys) - len(hits) + self.pool.unheld(hits) <= self.pool.available:
            self.pool.hold(hits)
            fresh = self.pool.allocate(len(keys) - len(hits))
            for block, key in zip(fresh, keys[len(hits) :], strict=True):
                self.written[block] = key
                self.pool.publish(block, key)
            self.claims.append((dict(zip(keys, hits + fresh, strict=True)), {}, None))

    @rule(contents=st.sets(st.integers(1, 6), min_size=1, max_size=3), encoded=st.booleans())
    def take_entries(self, contents, encoded):
        entries = self.cache.acquire({(str(n), 0): 7 * n for n in contents})
        assert entries or self.cache.held_bytes  # nothing but holders can keep a request waiting
        if entries:
            for (name, _), entry in entries.items() if encoded else ():
                self.cache.write(entry, torch.full((entry.tokens, 1), float(name)))
                self.cache.mark_ready(entry)
            self.claims.append(({}, {int(key[0]): entry for key, entry in entries.items()}, None))

    @precondition(lambda self: self.claims and self.leases.room)
    @rule(index=ANY, holder=st.sampled_from("ab"))
    def lease(self, index, holder):
        blocks, entries, _ = self.claims[index % len(self.claims)]
        self.pool.hold(blocks.values())
        self.cache.hold(entries.values())
        lease = self.leases.grant(holder, lambda: self.free(blocks, entries))
        self.claims.append((blocks, entries, lease))

    @precondition(lambda self: self.claims)
    @rule(index=ANY)
    def let_go(self, index):
        blocks, entries, lease = self.claims.pop(index % len(self.claims))
        if lease:
            self.leases.end(lease.key)
            self.ended.append(lease)
        else:
            self.free(blocks, entries)

    @precondition(lambda self: self.ended)
    @rule(index=ANY)
    def a_late_notification(self, index):
        self.leases.end(self.ended[index % len(self.ended)].key)

    @rule(holder=st.sampled_from("ab"))
    def abort(self, holder):
        self.leases.end_all(holder)
        self.ended += [lease for *_, lease in self.claims if lease and lease.holder == holder]
        self.claims = [claim for claim in self.claims if claim[2] not in self.ended]

    def free(self, blocks, entries):
        self.pool.release(list(blocks.values()))
        self.cache.release(entries.values())

    @invariant()
    def what_is_held_keeps_its_content_and_nothing_else_is_held(self):
        blocks = [pair for own, _, _ in self.claims for pair in own.items()]
        entries = {entry: content for _, own, _ in self.claims for content, entry in own.items()}
        assert all(self.written[block] == key for key, block in blocks)
        assert all((self.cache.table[e.rows()] == n).all() for e, n in entries.items() if e.ready)
        assert self.pool.held == len({block for _, block in blocks})
        used = Counter(block for entry in entries for block in entry.blocks)
        assert (self.cache.held_bytes, max(used.values(), default=1)) == (len(used) * 16 * 4, 1)

    @invariant()
    def only_a_live_leases_key_can_be_read(self):
        live = [lease for *_, lease in self.claims if lease]
        assert len(self.leases) == len(live)
        assert all(self.leases.keys[lease.slot] == lease.key for lease in live)
        assert all(self.leases.keys[lease.slot] != lease.key for lease in self.ended)


TestHolding = Holding.TestCase
