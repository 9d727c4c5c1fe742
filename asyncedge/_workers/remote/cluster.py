"""A program as replicas on the Ray cluster that the application has connected to."""

import contextlib
import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from ..._backends.protocol import Kind, import_runtime
from ..._errors import AsyncEdgeError, InferenceError, LoadError, StateLost, WorkerCrashed
from ..._tensors import memory
from ..._tensors.specs import Array
from ..opening import Interrupter, Opening
from .host import Host, Order
from .proxy import RemoteInstance, RemoteProgram

# Room for a run, for those that it has preempted, and for the calls that stop them.
_THREADS_PER_REPLICA = 32
_PLACEMENT_SECONDS = 120


class RayHost:
    """Ray builds this again, from the same arguments, wherever it restarts it."""

    def __init__(self, opening: Opening) -> None:
        self._host: Host | AsyncEdgeError
        try:
            self._host = Host(opening)
        except AsyncEdgeError as error:
            self._host = error

    def call(self, method: str, *arguments: Any) -> tuple[Any, AsyncEdgeError | None]:
        """Errors are returned, since Ray would wrap them in its own."""
        try:
            if isinstance(self._host, AsyncEdgeError):
                raise self._host
            if method == "run":  # Ray's arrays are read-only, and neither aligned nor padded.
                arguments = (*arguments[:-1], [memory.copy_as(x, x.dtype) for x in arguments[-1]])
            return getattr(self._host, method)(*arguments), None
        except AsyncEdgeError as error:
            return None, type(error)(*error.args)


@attrs.define(eq=False)
class _Replica:
    actor: Any
    load: int = 0
    picked_at: float = 0.0
    revival: Any = None
    """While it is down, a call that it will answer once it is back."""


class RayProgram(RemoteProgram):
    def __init__(self, opening: Opening, replicas: int | None, interrupter: Interrupter) -> None:
        self.ray: Any = import_runtime("ray", "ray")
        ray = self.ray
        if not ray.is_initialized():  # Any other call would start a cluster.
            raise LoadError(
                "worker='ray' needs a cluster; connect with ray.init(address=...) first"
            )
        count = replicas or sum(
            n["Alive"] and n["Resources"].get("CPU", 0) >= 1 for n in ray.nodes()
        )
        cores = ray.cluster_resources().get("CPU", 0)
        if not 1 <= count <= cores:
            raise LoadError(f"each replica needs a CPU, and the cluster has {cores:g} for {count}")
        remote = ray.remote(
            num_cpus=1,
            max_restarts=-1,
            max_concurrency=_THREADS_PER_REPLICA,
            scheduling_strategy="SPREAD",
        )(RayHost)
        self._opening = ray.put(opening)
        self.replicas = [_Replica(remote.remote(self._opening)) for _ in range(count)]
        self.own_slots = count
        self._lock = threading.Lock()
        try:
            with interrupter.killing_with(self.kill):
                calls = [replica.actor.call.remote("describe") for replica in self.replicas]
                answers = ray.get(calls, timeout=_PLACEMENT_SECONDS)
            for _, error in answers:
                if error:
                    raise error
        except BaseException as error:
            self.kill()
            if isinstance(error, ray.exceptions.RayError):
                raise LoadError(f"Ray could not start its {count} replicas: {error}") from None
            raise
        super().__init__(answers[0][0])
        self.resident_bytes = 0

    def take_least_loaded(self) -> _Replica | None:
        """`None` while every replica is down."""
        for replica in self.replicas:
            if (revival := replica.revival) and self.ray.wait([revival], timeout=0)[0]:
                try:
                    self.ray.get(revival)
                    replica.revival = None
                except self.ray.exceptions.RayError:
                    self.note_down(replica)
        with self._lock:
            up = [replica for replica in self.replicas if replica.revival is None]
            chosen = min(up, key=lambda replica: (replica.load, replica.picked_at), default=None)
            if chosen:
                self.count(chosen, +1)
            return chosen

    def count(self, replica: _Replica, change: int) -> None:
        replica.load += change
        replica.picked_at = time.monotonic()

    def note_down(self, replica: _Replica) -> None:
        replica.revival = replica.actor.call.options(max_task_retries=-1).remote("describe")

    def instantiate_as(self, kind: Kind) -> RemoteInstance:
        return _RayInstance(self, kind._replace(threads=1, niceness=0))

    def kill(self) -> None:
        for replica in self.replicas:
            if self.ray.is_initialized():
                self.ray.kill(replica.actor)

    def kill_hung(self, instance: object) -> None:
        if isinstance(instance, _RayInstance) and instance.replica:
            self.ray.kill(instance.replica.actor, no_restart=False)

    def close(self) -> None:
        self.kill()


class _RayInstance(RemoteInstance):
    def __init__(self, program: RayProgram, kind: Kind) -> None:
        super().__init__(program, kind)
        self._owner = program
        self.replica: _Replica | None = None
        self._visited: set[_Replica] = set()

    def _take_replica(self) -> _Replica:
        """The one that has this instance's hidden state or op timings, or else any."""
        if self.replica and (self.continues or self.kind.profiled):
            if self.replica.revival is None:
                self._owner.count(self.replica, +1)
                return self.replica
            if self.continues:
                raise StateLost("the replica that had its hidden state has died")
        while not (replica := self._owner.take_least_loaded()):
            if self.is_stopped:
                raise InferenceError("the run was stopped before it began")
            time.sleep(0.05)
        return replica

    def call(self, method: str, *arguments: object) -> Any:
        ray = self._owner.ray
        if not ray.is_initialized():
            raise WorkerCrashed("the application has disconnected from Ray")
        replica = self.replica = self._take_replica()
        self._visited.add(replica)
        try:
            if self.is_stopped and method == "run":  # `stop` may have gone to another replica.
                raise InferenceError("the run was stopped before it began")
            answer, error = ray.get(
                replica.actor.call.remote(method, self.number, self.kind, *arguments)
            )
        except ray.exceptions.RayTaskError as failure:
            raise InferenceError(str(failure.cause)) from None
        except ray.exceptions.RayError as failure:
            self._owner.note_down(replica)
            raise WorkerCrashed(f"its Ray replica died: {failure}") from None
        finally:
            self._owner.count(replica, -1)
        if error:
            raise error
        return answer

    def carry_out(
        self, order: Order, inputs: Sequence[Array], out: Mapping[str, Array]
    ) -> tuple[list[Array], bool]:
        outputs, asynchronous = self.call("run", order, list(inputs))
        return [array.copy() for array in outputs], asynchronous

    def _tell(self, replica: _Replica, *message: object) -> None:
        if self._owner.ray.is_initialized():
            with contextlib.suppress(self._owner.ray.exceptions.RayError):
                replica.actor.call.remote(*message)

    def send_stop(self, serial: int) -> None:
        if self.replica:
            self._tell(self.replica, "stop", self.number, serial)

    def close(self) -> None:
        for replica in self._visited:
            self._tell(replica, "close_instance", self.number)
