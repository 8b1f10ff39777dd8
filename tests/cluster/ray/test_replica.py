"""A replica by itself, with no cluster."""

import asyncio
from types import SimpleNamespace

import httpx
import pytest

from shapeserve import Settings, errors
from shapeserve.engine import Engine
from shapeserve.serving.state.store import Store
from tests.support.graphs import scale
from tests.support.server import folder_of, refusal

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # as Ray is imported


@pytest.fixture
def replica(tmp_path, monkeypatch):
    from shapeserve.cluster.ray.replica import Replica

    context = SimpleNamespace(replica_id=SimpleNamespace(unique_id="only"))
    monkeypatch.setattr("ray.serve.get_replica_context", lambda: context)
    silent = SimpleNamespace(remote=lambda id, counts: asyncio.sleep(0))
    aggregator = SimpleNamespace(report=silent, retire=silent)
    values = {"path": folder_of(tmp_path, m=scale(2))}
    identity = Store(Settings(**values).state_folder, stand_in=False).identity()
    return Replica(values, identity, aggregator, lambda level, format: None, replaces=False)


def test_a_lost_device_fails_the_health_check(replica, monkeypatch):
    def lose_device(*arguments):
        raise errors.DeviceLost("the device has stopped working")

    async def story():
        app, told, heard = replica.__serve_build_asgi_app__(), asyncio.Queue(), asyncio.Queue()
        living = asyncio.create_task(app({"type": "lifespan"}, told.get, heard.put))
        await told.put({"type": "lifespan.startup"})
        await heard.get()
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            await replica.check_health()
            monkeypatch.setattr(Engine, "run", lose_device)
            refusal(await client.post("/predict", json={"inputs": [[1]]}), 503, "device_lost")

        with pytest.raises(errors.EngineFailed, match="device of model 'm' has stopped"):
            await replica.check_health()
        await told.put({"type": "lifespan.shutdown"})
        await living

    asyncio.run(story())
