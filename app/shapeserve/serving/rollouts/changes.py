"""Move a model's traffic between the versions that it has."""

from collections.abc import Mapping

from shapeserve.errors import InvalidRequest
from shapeserve.serving.lifecycle.admin import Admin
from shapeserve.serving.state.schema import Traffic, new_report


async def set_traffic(
    admin: Admin, id: str, split: Mapping[str, float], shadow: str | None, *, force: bool
) -> None:
    async with admin.changing(id, "traffic") as change:
        entry, before = admin.manager.model_entry(id), change.record.traffic
        shares = {entry.number(version): share for version, share in split.items()}
        number = None if shadow is None else entry.number(shadow)
        if number is not None and not entry.plan.may_shadow(number, shares):
            raise InvalidRequest(f"version {number} answers callers, so it cannot be the shadow")
        if number is not None and entry.is_stateful:
            raise InvalidRequest(
                f"model {id!r} keeps state, which a shadow's copies would lack",
                hint="give the version a share of the new sequences, with a split",
            )
        await admin.default(id)
        for each in filter(None, (*shares, number)):
            # One that answers nobody, or that answers some already, has only to load.
            is_new = bool(shares.get(each)) and not before.split.get(each)
            served = await entry.version(str(each))
            if is_new and not force and each != entry.plan.default:
                await admin.require_compatible(id, served.loaded)
        report = before.report if number == before.shadow else new_report()
        traffic = Traffic(split=shares, shadow=number, report=report if number else None)
        change.update(traffic=traffic)


async def end_traffic(admin: Admin, id: str) -> None:
    async with admin.changing(id, "end of traffic") as change:
        admin.manager.entry(id)
        change.update(traffic=Traffic())


async def promote(admin: Admin, id: str, version: str, *, force: bool) -> None:
    """Newer versions become staged, so promoting an older one goes back and deletes nothing."""
    async with admin.changing(id, f"promotion of version {version}") as change:
        entry = admin.manager.model_entry(id)
        number, served = entry.number(version), await entry.version(version)
        if not force and number != entry.plan.default:
            await admin.require_compatible(id, served.loaded)
        newer = (other for other in entry.plan.versions if other > number)
        change.update(staged=sorted({*change.record.staged, *newer} - {number}))
        change.end_split()
        change.loaded = served.loaded
