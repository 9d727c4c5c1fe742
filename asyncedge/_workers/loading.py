"""From a source to a program that is proven to run as it was asked to."""

from pathlib import Path

import attrs

from .. import _platform
from .._backends import source as sources
from .._backends.choice import open_program
from .._backends.protocol import Instance, Program, Settings
from .._batching.declaration import Batching
from .._batching.trials import proven_mergers
from .._errors import LoadError
from .._tensors.binding import Binder
from .route import Route


@attrs.frozen(kw_only=True)
class Recipe:
    """Everything about a load but its source."""

    runtime: str | None
    batching: Batching | None
    float_io: bool
    settings: Settings


@attrs.frozen
class Loaded:
    program: Program
    first: Instance
    routes: list[Route]

    def close(self) -> None:
        self.first.close()
        self.program.close()


def load(source: sources.ModelSource, path: Path | None, recipe: Recipe) -> Loaded:
    try:
        return _load(sources.read(source, path), recipe)
    except LoadError as error:
        message = f"cannot load {str(path)!r}" if path else "cannot load the model"
        raise LoadError(f"{message}: {error}") from error.__cause__
    finally:
        _platform.return_free_memory()


def _load(source: sources.Source, recipe: Recipe) -> Loaded:
    program, first = open_program(source, recipe.runtime, recipe.settings)
    loaded = Loaded(program, first, [])
    try:
        binders = [Binder(signature, recipe.float_io) for signature in program.signatures]
        mergers = None
        if recipe.batching and recipe.batching.max_size > 1:
            mergers = proven_mergers(recipe.batching, program, first, binders)
        for index, signature in enumerate(program.signatures):
            merger = mergers[index] if mergers else None
            loaded.routes.append(Route(signature, program.traits, binders[index], merger))
    except BaseException:
        loaded.close()
        raise
    return loaded
