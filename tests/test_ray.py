"""Replicas on a real cluster. Run with `make test-ray`."""

import anyio
import numpy as np
import pytest

from asyncedge import LoadError, StateLost, WorkerCrashed

from .helpers import FOR_EVER, eventually
from .models import onnx, tflite

pytestmark = pytest.mark.ray


def nodes_of(model):
    import ray

    def where(_):
        return ray.get_runtime_context().get_node_id()

    replicas = model._actor.replicas.program.replicas
    return [ray.get(replica.actor.__ray_call__.remote(where)) for replica in replicas]


async def test_requests_go_to_the_least_loaded_replica(engine):
    model = await engine.load(onnx.count_to(), worker="ray")
    assert len(set(nodes_of(model))) == model.concurrency == 2
    endless = model.submit(FOR_EVER)
    replicas = model._actor.replicas.program.replicas
    await eventually(lambda: any(replica.load for replica in replicas))
    busy = max(replicas, key=lambda replica: replica.load)
    picked_at = busy.picked_at
    assert [(await model.run(n)).array for n in range(10)] == list(range(10))
    assert (busy.picked_at, endless.done()) == (picked_at, False)


async def test_a_node_is_killed_mid_load(engine, cluster):
    model = await engine.load(onnx.identity(()), worker="ray")
    counter = await engine.load(tflite.running_total(), worker="ray")
    sequences = [counter.open_sequence() for _ in range(2)]
    for sequence in sequences:
        await sequence.run([1])
    doomed = next(node for node in cluster.worker_nodes if node.node_id in nodes_of(model))
    crashed = []

    async def keep_asking():
        for n in range(10**9):
            try:
                assert (await model.run(n)).array == np.float32(n)
            except WorkerCrashed as error:
                crashed.append(error)

    async with anyio.create_task_group() as tasks:
        for _ in range(8):
            tasks.start_soon(keep_asking)
        await eventually(lambda: model.statistics().completed > 100)
        await anyio.to_thread.run_sync(lambda: cluster.remove_node(doomed, allow_graceful=False))
        replicas = model._actor.replicas.program.replicas
        await eventually(lambda: crashed)
        await eventually(lambda: not any(replica.revival for replica in replicas))
        completed = model.statistics().completed
        await eventually(lambda: model.statistics().completed > completed + 100)
        tasks.cancel_scope.cancel()
    cluster.add_node(num_cpus=8)
    assert len(crashed) == model.statistics().crashes <= 2
    assert doomed.node_id not in nodes_of(model)

    outcomes = []
    for sequence in sequences:
        try:
            outcomes.append((await sequence.run([1])).array.item())
        except (StateLost, WorkerCrashed):
            with pytest.raises(StateLost):
                await sequence.run([1])
            sequence.reset()
            outcomes.append((await sequence.run([1])).array.item())
    assert sorted(outcomes) == [1, 2]


async def test_requests_that_wait_for_a_replica_merge(engine):
    model = await engine.load(onnx.identity((None,)), worker="ray", replicas=1, batching=8)
    requests = [model.submit([n]) for n in range(200)]
    assert [(await request.result()).array.item() for request in requests] == list(range(200))
    assert model.statistics().runs < 200


async def test_more_replicas_than_cores_is_an_error(engine):
    with pytest.raises(LoadError, match="needs a CPU"):
        await engine.load(onnx.identity(()), worker="ray", replicas=1000)
