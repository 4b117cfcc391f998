"""Ask each replica how it is."""

import asyncio
from contextlib import suppress
from dataclasses import asdict
from typing import Any

from epd.cluster.supervisor import Post
from epd.errors import WorkerLost
from epd.router.workers import RankInfo
from epd.stages.messages import Counts, Load

_STATUS_SECONDS = 2
_UNPLACED = dict.fromkeys(RankInfo.__slots__) | {"rank": 0}


async def ranks_of(post: Post) -> list[dict[str, Any]]:
    """One entry a rank. Rank 0 decides for all, so they show what it holds."""
    head = {"id": post.id, "role": post.role}
    if (member := post.member) is None:
        return [{**head, "state": "starting", **_UNPLACED, **asdict(Load())}]
    state, load = "dead", Load()
    with suppress(WorkerLost, TimeoutError):
        load, state = await asyncio.wait_for(member.worker.load(), _STATUS_SECONDS), member.state
    info = member.worker.info
    facts = {"transport": info.reach.best, **asdict(load)}
    return [{**head, "state": state, **asdict(rank), **facts} for rank in info.ranks]


async def counts_of(post: Post) -> Counts | None:
    with suppress(WorkerLost, TimeoutError):
        if post.member:
            return await asyncio.wait_for(post.member.worker.counts(), _STATUS_SECONDS)
    return None
