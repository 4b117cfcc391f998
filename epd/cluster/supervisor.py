"""Keep a topology's replicas running: start them, replace the dead, and change their number."""

import asyncio
import itertools
import logging
import time
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from epd.config import Role, parse_topology
from epd.errors import ConfigError, EpdError, Unavailable
from epd.router.members import Member
from epd.router.router import Router
from epd.router.workers import Worker

logger = logging.getLogger(__name__)

_LONGEST_BACKOFF_SECONDS = 30
_STABLE_SECONDS = 60  # a replica that has lived so long is replaced without delay


class Launcher(Protocol):
    def lack(self, replicas: Mapping[Role, int], instead: bool) -> str | None:
        """What keeps these from running beside, or `instead` of, those that run."""

    async def plan(self, replicas: Mapping[Role, int]) -> None:
        """Reserve places for them together, or raise ConfigError."""

    async def start(self, worker_id: str, role: Role) -> tuple[Worker, int | None]:
        """A loaded worker, and how many tokens its KV pool holds."""

    def stop(self, worker: Worker) -> None: ...


@dataclass(eq=False, slots=True)
class Post:
    """One replica of the topology, whichever worker fills it now."""

    id: str
    role: Role
    member: Member | None = None
    starting: asyncio.Task[None] | None = None
    since: float = 0.0
    failures: int = 0  # in quick succession
    closing: bool = False


class Supervisor:
    def __init__(self, router: Router, launcher: Launcher) -> None:
        self.topology = ""
        self.posts: list[Post] = []
        self._router = router
        self._fleet = router.fleet
        self._launcher = launcher
        self._scaling = asyncio.Lock()
        self._changes: set[asyncio.Task[None]] = set()
        self._fleet.on_death = self._replace

    async def scale(self, topology: str) -> None:
        self._changes.add(change := asyncio.create_task(self._change(topology)))
        try:
            await asyncio.wait([change])
        finally:
            change.cancel()
            self._changes.discard(change)
        if change.cancelled():
            raise Unavailable(f"The server shut down before {topology} ran.")
        change.result()

    async def _change(self, topology: str) -> None:
        """New replicas start before old ones drain, unless the cluster has no room for both."""
        async with self._scaling:
            wanted = Counter(parse_topology(topology))
            running = self._counts()
            missing = wanted - running
            if self.posts and missing and (lack := self._launcher.lack(wanted, instead=True)):
                raise ConfigError(f"The workers of {topology} do not fit: {lack}.")
            surplus = self._surplus(running - wanted)
            try:
                while surplus and missing and self._launcher.lack(missing, instead=False):
                    await self._close(surplus.pop(0))
                await self._open(missing)
                await asyncio.gather(*map(self._close, surplus))
            except EpdError:
                await self._restore(running)
                raise
            finally:
                counts = self._counts()
                order = sorted(counts, key=lambda role: ("EPD".index(role[0]), len(role)))
                self.topology = "".join(f"{counts[role]}{role}" for role in order)

    def close(self) -> None:
        for change in self._changes:
            change.cancel()
        for post in self.posts:
            post.closing = True
            if post.starting:
                post.starting.cancel()

    def _surplus(self, counts: Mapping[Role, int]) -> list[Post]:
        """Of each role, those without a worker that answers, and then the newest."""
        posts = sorted(self.posts, key=lambda p: (bool(p.member and not p.member.silent), -p.since))
        return [p for role, n in counts.items() for p in [p for p in posts if p.role == role][:n]]

    async def _restore(self, running: Counter[Role]) -> None:
        """Go back to what ran before a change that failed half way."""
        if running:
            await asyncio.gather(*map(self._close, self._surplus(self._counts() - running)))
            await self._open(running - self._counts())

    def _counts(self) -> Counter[Role]:
        return Counter(post.role for post in self.posts)

    async def _open(self, missing: Mapping[Role, int]) -> None:
        await self._launcher.plan(missing)
        posts = []
        for role in Counter(missing).elements():
            taken = {post.id for post in self.posts}
            name = next(f"{role}{n}" for n in itertools.count() if f"{role}{n}" not in taken)
            posts.append(Post(name, role))
            self.posts.append(posts[-1])
        starts = [asyncio.create_task(self._fill(post)) for post in posts]
        try:
            await asyncio.gather(*starts)
        finally:
            for start in starts:
                start.cancel()
            self.posts = [post for post in self.posts if post.since or post not in posts]

    async def _fill(self, post: Post) -> None:
        worker, kv_tokens = await self._launcher.start(post.id, post.role)
        post.member, post.since = self._fleet.add(worker), time.monotonic()
        if kv_tokens and kv_tokens < self._router.context:
            # Any request that is accepted must be able to finish with a pool to itself.
            logger.warning(
                "The context is lowered from %s to %s tokens, which is what %s's KV pool holds.",
                f"{self._router.context:,}",
                f"{kv_tokens:,}",
                post.id,
            )
            self._router.context = kv_tokens

    async def _close(self, post: Post) -> None:
        post.closing = True
        if post.starting:
            post.starting.cancel()
        if post.member:
            await self._fleet.drain(post.member)
        self._vacate(post)
        self.posts.remove(post)

    def _vacate(self, post: Post) -> None:
        if member := post.member:
            post.member = None
            self._fleet.remove(member)
            self._launcher.stop(member.worker)

    def _replace(self, member: Member) -> None:
        for post in self.posts:
            if post.member is member:
                self._vacate(post)  # if it is only frozen, this ends it before it can wake
                if not post.closing:
                    post.starting = asyncio.create_task(self._refill(post))

    async def _refill(self, post: Post) -> None:
        if time.monotonic() - post.since > _STABLE_SECONDS:
            post.failures = 0
        while post.member is None:
            await asyncio.sleep(min(2 ** min(post.failures, 10) - 1, _LONGEST_BACKOFF_SECONDS))
            post.failures += 1
            try:
                await self._fill(post)
            except Exception as error:
                logger.error("%s could not be replaced yet: %s", post.id, error)
