import asyncio

from shapeserve.cluster.tally import ReplicaMetrics, Tally


def counts(answered, waiting=0, version="1"):
    metrics = ReplicaMetrics()
    meter = metrics.meter("m", version)
    for _ in range(answered):
        meter.answered("ok", 0.01)
    meter.queued(waiting)
    return metrics.counts()


def shown(total):
    samples = [sample for family in total.families({"m": "ready"}) for sample in family.samples]
    values = {sample.name.removeprefix("shapeserve_"): sample.value for sample in samples}
    return values["requests_total"], values["queue_depth"], values["workers"]


def test_a_retired_replica_keeps_its_counts_and_a_late_report_does_not_double_them():
    async def story():
        tally = Tally()
        await tally.report("old", counts(3, waiting=2))
        assert shown(await tally.total("new", counts(1, waiting=1))) == (4, 3, 2)

        await tally.retire("old", counts(5, waiting=2))
        await tally.report("old", counts(4))
        assert shown(await tally.total("new", counts(1, waiting=1))) == (6, 1, 1)

    asyncio.run(story())


def test_versions_are_added_up_apart():
    async def story():
        tally = Tally()
        await tally.report("a", counts(3))
        await tally.report("b", counts(4, version="2"))
        return (await tally.total("c", counts(5))).statistics("m")

    by_version = {label: each.succeeded.times for label, each in asyncio.run(story()).items()}

    assert by_version == {("m", "1"): 8, ("m", "2"): 4}
