"""Checking a batching declaration against the model, from its graph and by running it."""

import contextlib
import math
from collections.abc import Sequence
from time import monotonic

import attrs
import numpy as np

from .._backends.protocol import Instance, Traits
from .._errors import InferenceError, InputError, LoadError
from .._tensors.binding import Binder
from .._tensors.inputs import conform
from .._tensors.specs import STRING, Array, Signature, TensorSpec
from .._tensors.types import kind_of
from .declaration import Batching
from .merger import Extent, InputAxes, Merger, OutputAxes
from .samples import Sampler

# Trials that have grown to take this long have many frames, and longer ones could take minutes.
_LONG_ENOUGH_SECONDS = 0.05


def _refusal(reason: str) -> LoadError:
    return LoadError(f"it cannot be batched: {reason}")


@attrs.frozen
class _Trial:
    inputs: list[Array]
    extent: Extent
    outputs: list[Array]


def proven_mergers(
    batching: Batching, traits: Traits, instance: Instance, binders: Sequence[Binder]
) -> list[Merger]:
    """One for each signature, or a `LoadError` that says why batching would change answers."""
    if traits.hidden_state:
        raise _refusal("it keeps hidden state, which rows would share")
    if traits.mixes_rows:
        raise _refusal(traits.mixes_rows)
    signatures = [binder.signature for binder in binders]
    inputs = [name for signature in signatures for name in signature.inputs]
    outputs = [name for signature in signatures for name in signature.outputs]
    for option, names, known in (
        ("axes", batching.axes, inputs + outputs),
        ("pad", batching.pad, inputs),
    ):
        if unknown := [name for name in names if name not in known]:
            raise _refusal(f"`{option}` names {unknown}, which are not among {known}")
    return [
        _prove(batching, signature, traits, instance, binder)
        for signature, binder in zip(signatures, binders, strict=True)
    ]


def _prove(
    batching: Batching, signature: Signature, traits: Traits, instance: Instance, binder: Binder
) -> Merger:
    specs = list(signature.inputs.values())
    try:
        example = None
        if batching.example is not None:
            example = binder.arrays(binder.inputs(batching.example, []))
        input_axes = [_input_axes(spec, batching, traits) for spec in specs]
    except InputError as error:
        raise _refusal(f"its `example` or `pad` does not fit: {error}") from None
    if all(axes.batch is None for axes in input_axes):
        raise _refusal("no input has a batch axis")
    prover = _Prover(batching, signature, instance, Merger(batching.max_size, input_axes, []))
    sampler = Sampler(specs, input_axes, example)
    trials = prover.run_alone(sampler)
    merger = prover.verified(trials)
    # A floor below the loudest value, as in a log-mel front end, shows only in a very quiet row.
    if silence := prover.attempt(sampler.silence()):
        prover.run_together(merger, [trials[0], silence], trials, floor=math.inf)
    # A stride can put a whole short row in one frame, where padding does not show.
    seconds = math.inf
    for pair in sampler.longer_pairs(trials[0].extent[1]):
        start = monotonic()
        if len(longer := [*filter(None, map(prover.attempt, pair))]) < len(pair):
            break
        prover.verified(longer)
        before, seconds = seconds, monotonic() - start
        if seconds > max(_LONG_ENOUGH_SECONDS, 4 * before):
            break
    # Very short rows are apt to be special, and then only those of one length may merge.
    for length in (1, 2) if merger.shortest > 2 else ():
        if short := prover.attempt(sampler.of_length(length)):
            with contextlib.suppress(LoadError):
                return prover.verified([trials[0], trials[1], short])
    return merger


@attrs.define
class _Prover:
    batching: Batching
    signature: Signature
    instance: Instance
    unproven: Merger
    """It knows the inputs' axes only."""
    complaint: str = "its outputs were not finite"

    def attempt(self, inputs: list[Array]) -> _Trial | None:
        classified = self.unproven.classify([array.shape for array in inputs])
        if classified is None:
            raise _refusal("the padded inputs in `example` differ in length")
        try:
            outputs = self.instance.run(self.signature, inputs)
        except InferenceError as error:
            self.complaint = str(error)
            return None
        has_nan = any(kind_of(x.dtype) == "f" and np.isnan(x).any() for x in outputs)
        return None if has_nan else _Trial(inputs, classified[1], outputs)

    def run_alone(self, sampler: Sampler) -> list[_Trial]:
        requests = sampler.requests(lambda inputs: self.attempt(inputs) is not None)
        trials = [*filter(None, map(self.attempt, requests))]
        if trials and not any(x.size for trial in trials for x in trial.outputs):
            trials, self.complaint = [], "its outputs were empty"
        if len(trials) < 2:
            raise _refusal(
                f"it rejects the inputs made up for trial runs ({self.complaint}); "
                "give a valid one with Batching(..., example=...)"
            )
        by_input = zip(*(trial.inputs for trial in trials), strict=True)
        if all((x.ravel() == rows[0].flat[:1]).all() for rows in by_input for x in rows):
            raise _refusal("rows that are all alike prove nothing; give `example` several values")
        return trials

    def verified(self, trials: list[_Trial]) -> Merger:
        batching, specs = self.batching, enumerate(self.signature.outputs.values())
        merger = attrs.evolve(
            self.unproven,
            outputs=[_output_axes(spec, position, batching, trials) for position, spec in specs],
            shortest=min(trial.extent[1] for trial in trials),
        )
        # The longest with each of the rest, then the rest alone, for a second padded length.
        step = batching.max_size - 1
        batches = [[trials[0], *trials[i : i + step]] for i in range(1, len(trials), step)]
        for batch in filter(lambda batch: len(batch) > 1, [*batches, trials[1:3]]):
            self.run_together(merger, batch, trials)
        return merger

    def run_together(
        self, merger: Merger, batch: list[_Trial], typical: list[_Trial], floor: float = 0.01
    ) -> None:
        """A row that is nearly zero still has the rounding of the values that cancelled in it.

        So it is judged as if it were as large as `floor`, or as the largest `typical` one if less.
        """
        extents = [trial.extent for trial in batch]
        try:
            inputs = merger.merge([trial.inputs for trial in batch], extents)
            outputs = self.instance.run(self.signature, inputs)
        except InferenceError as error:
            raise _refusal(
                f"a run of {len(batch)} rows fails, as it does where an op such as RESHAPE has "
                f"the batch size fixed in it: {error}"
            ) from None
        try:
            parts = merger.split(outputs, extents)
        except InferenceError as error:
            raise _refusal(f"with {len(batch)} rows, {error}, so rows do not stay apart") from None
        for i, axes in enumerate(merger.outputs):
            least = min(max(_scale(_numbers(trial.outputs[i])) for trial in typical), floor)
            for trial, part in zip(batch, parts, strict=True):
                _compare(axes.name, trial.outputs[i], part[i], self.batching, least)


def _batch_axis(spec: TensorSpec, batching: Batching, role: str) -> int | None:
    axis = batching.axes.get(spec.name, 0)
    if axis is not None and spec.shape is not None and not 0 <= axis < len(spec.shape):
        raise _refusal(
            f"{role} {spec.name!r} of shape {spec.shape} has no axis {axis}; if all rows share "
            f"it, say so with Batching(..., axes={{{spec.name!r}: None}})"
        )
    return axis


def _input_axes(spec: TensorSpec, batching: Batching, traits: Traits) -> InputAxes:
    batch = _batch_axis(spec, batching, "input")
    if spec.shape is None and batching.example is None:
        raise _refusal(f"input {spec.name!r} declares no shape; give Batching an `example`")
    if batch is not None and spec.shape is not None:
        size = spec.shape[batch]
        if size is not None and not (size == 1 and traits.resizes_fixed_axes):
            remedy = f"; if its rows lie along another, name that in axes={{{spec.name!r}: ...}}"
            raise _refusal(
                f"axis {batch} of input {spec.name!r} is fixed at {size}"
                + remedy * (None in spec.shape)
            )
    if spec.name not in batching.pad:
        return InputAxes(batch)
    dynamic = [axis for axis, size in enumerate(spec.shape or ()) if size is None and axis != batch]
    if batch is None or len(dynamic) != 1:
        raise _refusal(
            f"a padded input needs a batch axis and one other dynamic axis, and {spec.name!r} "
            f"has shape {spec.shape}"
        )
    fill = conform(batching.pad[spec.name], attrs.evolve(spec, shape=()), float_io=False)
    return InputAxes(batch, dynamic[0], fill[()])


def _output_axes(
    spec: TensorSpec, position: int, batching: Batching, trials: list[_Trial]
) -> OutputAxes:
    batch = _batch_axis(spec, batching, "output")
    shapes = [trial.outputs[position].shape for trial in trials]
    lengths = tuple(trial.extent[1] for trial in trials)
    by_axis = list(zip(*shapes, strict=False))
    varying = tuple(axis for axis, sizes in enumerate(by_axis) if len(set(sizes)) > 1)
    if any(by_axis[axis] != lengths for axis in varying):
        raise _refusal(
            f"output {spec.name!r} had the shapes {shapes}, so one of its axes is neither "
            "constant nor the padded length"
        )
    constant = {
        axis: sizes[0] for axis, sizes in enumerate(by_axis) if axis not in (batch, *varying)
    }
    return OutputAxes(spec.name, batch, varying, constant)


def _numbers(output: Array) -> Array:
    """An array of objects may hold arrays, or mappings from a class to its score."""
    if output.dtype != STRING or not output.size or isinstance(output.flat[0], str | bytes):
        return output
    items = [[*x.values()] if isinstance(x, dict) else x for x in output.flat]
    return np.concatenate(items, axis=None)


def _scale(output: Array) -> float:
    values = np.zeros(0) if output.dtype == STRING else np.abs(output.astype(np.complex128))
    return float(values[np.isfinite(values)].max(initial=0.0))


def _compare(name: str, alone: Array, together: Array, batching: Batching, least: float) -> None:
    if alone.shape == together.shape:
        alone, together = _numbers(alone), _numbers(together)
    if alone.shape != together.shape:
        raise _refusal(
            f"output {name!r} has shape {alone.shape} alone and {together.shape} from a batch"
        )
    if np.array_equal(alone, together):
        return
    change = ""
    if alone.dtype != STRING:
        tolerance = batching.tolerance
        if tolerance is None:
            is_float = kind_of(alone.dtype) in "fc"
            tolerance = 0 if not is_float else 1e-2 if alone.dtype.itemsize == 2 else 1e-4
        alone, together = alone.astype(np.complex128), together.astype(np.complex128)
        scale = _scale(alone)
        differing = alone != together
        with np.errstate(invalid="ignore"):
            moved = np.abs(alone[differing] - together[differing]).max()
        if moved <= tolerance * max(scale, least):
            return
        change = f" by {moved:.3g} (on values up to {scale:.3g})"
    cause = "other rows or on the padding" if batching.pad else "other rows"
    raise _refusal(f"a row of output {name!r} changed{change} in a batch, so it depends on {cause}")
