"""What an `LLM`'s or an encoder's workers hold."""

from tests.support.endpoint import wait_until


def held(owner):
    session = owner._session
    loads = [session.wait(replica.worker.load()) for replica in session.router.registry.replicas]
    return sum(
        load.running + load.leases + load.kv_blocks_held + load.encoder_cache_bytes_held
        for load in loads
    )


def assert_nothing_held(*owners, seconds=10):
    wait_until(lambda: not any(map(held, owners)), seconds)
