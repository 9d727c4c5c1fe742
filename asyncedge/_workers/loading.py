"""From a source to a program that is proven to run as it was asked to."""

import contextlib
import math
from collections.abc import Callable, Mapping
from pathlib import Path

import attrs

from .. import _platform
from .._backends import source as sources
from .._backends.protocol import Instance, OpenShape, Program, Settings
from .._batching.declaration import Batching
from .._batching.trials import proven_mergers
from .._device import Device, Preference
from .._devices.choice import DeviceChoice
from .._errors import InferenceError, InputError, LoadError, WorkerCrashed
from .._monitor import monitor
from .._tensors.binding import Binder
from .._tensors.specs import Shape, Signature, TensorSpec, plausible_shapes
from .budget import Budget, Charge
from .opener import Opener, Worker
from .opening import Interrupter, Opening
from .route import Route


@attrs.frozen(kw_only=True)
class Recipe:
    """Everything about a load but its source."""

    device: DeviceChoice
    runtime: str | None
    batching: Batching | None
    float_io: bool
    settings: Settings
    worker: Worker
    replicas: int | None
    max_queue: int
    watchdog: float
    idle_timeout: float | None

    def without_weights(self) -> "Recipe":
        return attrs.evolve(self, settings=attrs.evolve(self.settings, weights={}))


@attrs.frozen
class Loaded:
    program: Program
    first: Instance
    device: Device
    routes: list[Route]
    opener: Opener
    charge: Charge
    close: Callable[[], None]
    """For one that no actor takes over."""


def load(
    source: sources.ModelSource,
    path: Path | None,
    recipe: Recipe,
    budget: Budget,
    charge: Charge,
    interrupter: Interrupter,
) -> Loaded:
    try:
        return _load(sources.read(source, path), recipe, budget, charge, interrupter)
    except (LoadError, InputError, InferenceError, WorkerCrashed, MemoryError, OSError) as error:
        message = f"cannot load {str(path)!r}" if path else "cannot load the model"
        raise LoadError(f"{message}: {error}") from error.__cause__
    finally:
        _platform.return_free_memory()


def _load(
    source: sources.Source, recipe: Recipe, budget: Budget, charge: Charge, interrupter: Interrupter
) -> Loaded:
    def release() -> None:
        with monitor:
            budget.release(charge)

    with contextlib.ExitStack() as undo:
        undo.callback(release)
        if recipe.worker != "ray":
            budget.make_room(charge, len(source.content), interrupter)
        opening = Opening(source, recipe.device, recipe.runtime, recipe.settings)
        opener = Opener(opening, recipe.worker, recipe.replicas)
        undo.callback(opener.close)
        program, first, device = opener.open(interrupter)
        undo.callback(program.close)
        undo.callback(first.close)
        budget.make_room(charge, program.resident_bytes, interrupter)
        with interrupter.killing_with(program.kill):
            routes = _routes(program, first, recipe, opener)
        may_leave = budget.limit != math.inf or recipe.idle_timeout is not None
        opener.settle(program, device, will_reopen=may_leave or recipe.worker == "process")
        return Loaded(program, first, device, routes, opener, charge, undo.pop_all().close)


def _routes(program: Program, instance: Instance, recipe: Recipe, opener: Opener) -> list[Route]:
    inputs = {name for signature in program.signatures for name in signature.inputs}
    weights = {n: x for n, x in recipe.settings.weights.items() if n not in program.used_weights}
    shapes = recipe.settings.shapes
    for option, names in ("shapes", shapes), ("weights", weights):
        if unknown := sorted(set(names) - inputs):
            raise LoadError(f"`{option}` names {unknown}, and its inputs are {sorted(inputs)}")
    signatures = [_reshaped(s, shapes, program, instance) for s in program.signatures]
    binders = [Binder(s, recipe.float_io, weights, program.space, opener.empty) for s in signatures]
    mergers = None
    if recipe.batching and recipe.batching.max_size > 1:
        if weights:
            raise LoadError("it cannot be batched: some of its inputs are bound to `weights`")
        mergers = proven_mergers(recipe.batching, program.traits, instance, binders)
    routes = [
        Route(binder, program, mergers[index] if mergers else None)
        for index, binder in enumerate(binders)
    ]
    for route in routes:
        route.costs.can_widen &= recipe.settings.preference == Preference.FAST_SINGLE_ANSWER
    return routes


def _reshaped(
    signature: Signature, shapes: Mapping[str, OpenShape], program: Program, instance: Instance
) -> Signature:
    """With the input shapes that the user gave, and the output shapes that follow from them."""
    if shapes.keys().isdisjoint(signature.inputs):
        return signature
    declared = list(signature.inputs.values())
    inputs = [attrs.evolve(spec, shape=shapes.get(spec.name, spec.shape)) for spec in declared]
    for before, after in zip(declared, inputs, strict=True):
        _check_reshape(before, after, program)
    trial = [
        tuple(
            new or old
            for new, old in zip(
                after.shape or (), before.smallest_shape or after.smallest_shape, strict=True
            )
        )
        for before, after in zip(declared, inputs, strict=True)
    ]
    is_open = any(None in (spec.shape or ()) for spec in inputs)
    others = plausible_shapes([spec.shape or () for spec in inputs]) if is_open else ()
    found = _output_shapes(instance, signature, [trial, *others])
    outputs = [
        attrs.evolve(spec, shape=shape and (None,) * len(shape) if is_open else shape)
        for spec, shape in zip(signature.outputs.values(), found, strict=True)
    ]
    return Signature(signature.key, signature.index, inputs, outputs)


def _output_shapes(
    instance: Instance, signature: Signature, trials: list[list[Shape]]
) -> list[OpenShape | None]:
    """For the first input shapes that it takes."""
    errors = []
    for shapes in trials:
        try:
            return instance.output_shapes(signature, shapes)
        except InferenceError as error:
            errors.append(str(error))
    raise LoadError(f"it cannot take inputs of the shapes {trials[0]}: {errors[0]}")


def _check_reshape(before: TensorSpec, after: TensorSpec, program: Program) -> None:
    shape = after.shape or ()
    if before.shape is not None and len(shape) != len(before.shape):
        raise LoadError(f"input {before.name!r} has {len(before.shape)} axes, got {shape}")
    changed = [
        old for old, new in zip(before.shape or (), shape, strict=False) if old not in (None, new)
    ]
    if changed and not program.traits.resizes_fixed_axes:
        raise LoadError(
            f"input {before.name!r} has shape {before.shape}, and {program.runtime} cannot resize "
            "a fixed axis; export the model with that axis dynamic"
        )
