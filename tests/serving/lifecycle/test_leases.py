import asyncio

from shapeserve.serving.lifecycle import other_versions
from tests.support.graphs import scale
from tests.support.server import folder_of
from tests.support.triton import manager_of


def test_an_older_version_stays_loaded_for_as_long_as_it_is_leased(tmp_path, monkeypatch):
    for version in (1, 2):
        folder_of(tmp_path / f"m/{version}", model=scale(version))
    monkeypatch.setattr(other_versions, "_IDLE_SECONDS", 0)

    async def main():
        async with manager_of(tmp_path, poll_seconds=3600) as manager:
            lease = await manager.acquire("m", "1")
            await manager.refresh()
            during = await manager.get("m", "1")
            lease.release()
            await manager.refresh()
            return lease.servable, during, await manager.get("m", "1")

    leased, during, after = asyncio.run(main())

    assert leased is during is not after
