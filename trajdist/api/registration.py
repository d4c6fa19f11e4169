"""The decorators with which a plugin adds components.

A plugin is a module that the config key `plugins` lists, or that the user passes with `--plugin`.
Each decorator raises `TrajdistError` if another module has already registered the name, or if
a class does not implement its base class.
"""

import pkgutil
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from trajdist.errors import TrajdistError
from trajdist.registry import ALIGNMENTS, CALLBACKS, ENCODERS, OBJECTIVES, TASKS, Registry

if TYPE_CHECKING:
    from torch import nn

    from trajdist.objectives.alignment import Alignment
    from trajdist.objectives.base import Objective
    from trajdist.tasks.base import Task
    from trajdist.training.callbacks import Callback


def register_encoder[Factory: Callable[..., nn.Module]](name: str) -> Callable[[Factory], Factory]:
    """Return a decorator that registers an image encoder's factory under `name`.

    `snapshot.backbone=NAME` or `temporal.backbone=NAME` selects it. The factory is called as
    `factory(image_size, **options)`, with that section's `options`. It returns a module that maps
    float images `[n, 3, image_size, image_size]` in [0, 1] to features `[n, width]`.
    """
    return ENCODERS.register(name)


def register_alignment[Class: type[Alignment]](name: str) -> Callable[[Class], Class]:
    """Return a decorator that registers an `Alignment` subclass, for `align.method=NAME`."""
    return _register_subclass(ALIGNMENTS, name, "objectives.alignment:Alignment")


def register_task[Class: type[Task]](name: str) -> Callable[[Class], Class]:
    """Return a decorator that registers a `Task` subclass, for `task=NAME`."""
    return _register_subclass(TASKS, name, "tasks.base:Task")


def register_objective[Class: type[Objective[Any, Any]]](name: str) -> Callable[[Class], Class]:
    """Return a decorator that registers an `Objective` subclass, for `objective=NAME`."""
    return _register_subclass(OBJECTIVES, name, "objectives.base:Objective")


def register_callback[Class: type[Callback]](name: str) -> Callable[[Class], Class]:
    """Return a decorator that registers a `Callback` subclass, for `callbacks=[NAME]`."""
    return _register_subclass(CALLBACKS, name, "training.callbacks:Callback")


def _register_subclass[Class](
    registry: Registry, name: str, base_class_path: str
) -> Callable[[Class], Class]:
    """Return a decorator that registers a class, after checking it against its base class.

    Args:
        registry: The registry to add the class to.
        name: The name to register.
        base_class_path: `MODULE:CLASS` within trajdist. It is imported late, as it needs PyTorch.
    """
    add_component: Callable[[Class], Class] = registry.register(name)

    def add_subclass(component: Class) -> Class:
        base_class = pkgutil.resolve_name(f"trajdist.{base_class_path}")
        if not (isinstance(component, type) and issubclass(component, base_class)):
            raise TrajdistError(
                f"the {registry.kind} {name!r} must be a subclass of trajdist.{base_class.__name__}"
            )
        if missing_methods := sorted(getattr(component, "__abstractmethods__", ())):
            raise TrajdistError(
                f"the {registry.kind} {name!r} must implement {', '.join(missing_methods)}"
            )
        return add_component(component)

    return add_subclass
