"""Choose a request's replica. It runs in Ray's proxies, so it imports nothing else of ours."""

import hashlib
import random

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica


class SequenceRouter(RequestRouter):
    """Requests with the same `X-Session-Id` go to one replica, and others to the less busy of two.

    Ray's own consistent-hash router would place those others without regard to load.
    """

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        if pending_request is not None:
            pending_request.routing_context.should_backoff = True  # or Ray retries with no pause
            if session := pending_request.metadata.session_id:
                # No second choice, since no other replica has the state.
                return [[max(candidate_replicas, key=lambda replica: _claim(replica, session))]]
        return [random.sample(candidate_replicas, min(2, len(candidate_replicas)))]

    @property
    def max_num_routing_tasks(self) -> int:
        """Always one more, or a few steps that wait for their replica would hold up everyone."""
        return self.curr_num_routing_tasks + 1


def _claim(replica: RunningReplica, session: str) -> bytes:
    """Rendezvous hashing: all proxies agree, and a change of replicas moves the fewest sessions."""
    key = f"{replica.replica_id.unique_id}/{session}"
    return hashlib.blake2b(key.encode(), digest_size=8).digest()
