"""Registries of named components, and the import of the plugins that add to them.

A plugin is imported only when the user names it, in the `plugins` key of the config that they pass
or with `--plugin`. Names that are read from a run or a model are used only in error messages.
"""

import importlib
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from trajdist.errors import TrajdistError, find_closest_match

PACKAGE_NAME = "trajdist"

_modules_by_plugin = defaultdict[str, set[str]](set)  # the modules that each one first imported


class Registry:
    """A mapping from names to the components of one kind.

    Args:
        kind: The kind of component, such as "encoder".
        builtin_module: The module that registers the built-in components. It is imported at the
            first lookup, so that importing the registry does not import PyTorch.
    """

    def __init__(self, kind: str, builtin_module: str) -> None:
        self.kind = kind
        self._builtin_module = builtin_module
        self._components: dict[str, Any] = {}

    def register[Component](self, name: str) -> Callable[[Component], Component]:
        """Return a decorator that registers a class or factory under `name`.

        A module may register a name again, as happens when a notebook cell is rerun.

        Raises:
            TrajdistError: If `name` is not a string, or another module has registered it.
        """
        if not isinstance(name, str):
            raise TrajdistError(f'register_{self.kind} takes a name: @register_{self.kind}("name")')

        def add_component(component: Component) -> Component:
            module_name = _get_defining_module(component)
            if not _is_builtin_module(module_name):
                importlib.import_module(self._builtin_module)
            owner_name = _get_defining_module(self._components.get(name, component))
            if owner_name != module_name:
                raise TrajdistError(
                    f"{module_name} cannot register the {self.kind} {name!r}, because "
                    f"{owner_name} has registered it. Choose another name."
                )
            self._components[name] = component
            return component

        return add_component

    def list_names(self) -> list[str]:
        """Return the names of the built-in components and of those that plugins have added."""
        importlib.import_module(self._builtin_module)
        return list(self._components)

    def get_plugin_name(self, name: str) -> str | None:
        """Return the module that registered `name`, or None if it is built in or unregistered."""
        if name not in self:
            return None
        module_name = _get_defining_module(self[name])
        return None if _is_builtin_module(module_name) else module_name

    def __contains__(self, name: str) -> bool:
        return name in self._components or name in self.list_names()

    def __getitem__(self, name: str) -> Any:
        """Return the component `name`, or raise `TrajdistError` if it is not registered."""
        if name not in self:
            names = self.list_names()
            suggestion = f" Did you mean {find_closest_match(name, names)!r}?" if names else ""
            raise TrajdistError(
                f"the {self.kind} {name!r} is not registered.{suggestion} If a plugin defines it, "
                "list that module in the config's `plugins`."
            )
        return self._components[name]


ENCODERS = Registry("encoder", "trajdist.models.encoders.timm_encoder")
ALIGNMENTS = Registry("alignment", "trajdist.objectives.alignment")
TASKS = Registry("task", "trajdist.tasks")
OBJECTIVES = Registry("objective", "trajdist.objectives")
CALLBACKS = Registry("callback", "trajdist.training.callbacks")


def is_plugin_file(plugin: str) -> bool:
    """Return whether `plugin` is the path of a Python file, as opposed to a module name."""
    return plugin.endswith(".py")


def import_plugins(plugins: Iterable[str]) -> None:
    """Import each plugin, unless it has been imported already.

    Args:
        plugins: Module names, which are also looked up in the working directory, or paths of `.py`
            files. They must come from the user, never from a run or a model.

    Raises:
        TrajdistError: If a plugin does not exist. Exceptions from a plugin's own code propagate.
    """
    for plugin in plugins:
        earlier_modules = set(sys.modules)
        if is_plugin_file(plugin):
            _import_file(Path(plugin).expanduser().resolve())
        else:
            _import_module(plugin)
        _modules_by_plugin[plugin] |= sys.modules.keys() - earlier_modules


def is_imported_by_plugins(module_name: str, plugins: Iterable[str]) -> bool:
    """Return whether `import_plugins(plugins)` would import `module_name` in a new process."""
    for plugin in plugins:
        plugin_module = Path(plugin).stem if is_plugin_file(plugin) else plugin
        is_inside_plugin = f"{module_name}.".startswith(f"{plugin_module}.")
        if is_inside_plugin or module_name in _modules_by_plugin[plugin]:
            return True
    return False


def _import_module(module_name: str) -> None:
    """Import a module by name, with the working directory temporarily appended to `sys.path`.

    A console script's `sys.path` lacks the working directory.
    """
    if not all(part.isidentifier() for part in module_name.split(".")):
        raise TrajdistError(f"the plugin {module_name!r} is neither a module name nor a .py file")
    sys.path.append(working_directory := str(Path.cwd()))
    try:
        importlib.invalidate_caches()
        importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise TrajdistError(
            f"the plugin {module_name!r} is neither installed nor in {working_directory}"
        ) from None
    finally:
        sys.path.reverse()  # remove the appended entry, and not an equal one that was there before
        sys.path.remove(working_directory)
        sys.path.reverse()


def _import_file(path: Path) -> None:
    """Import a file as the module that is named by its stem, unless it is already imported.

    Raises:
        TrajdistError: If the file does not exist, or another imported module has that name.
    """
    if not path.is_file():
        raise TrajdistError(f"the plugin file {path} does not exist")
    if imported_module := sys.modules.get(path.stem):
        if Path(getattr(imported_module, "__file__", None) or "").resolve() == path:
            return
        raise TrajdistError(
            f"cannot import the plugin {path}: another module is named {path.stem!r}. "
            "Rename the file."
        )
    module_spec = importlib.util.spec_from_file_location(path.stem, path)
    assert module_spec and module_spec.loader
    module = sys.modules[path.stem] = importlib.util.module_from_spec(module_spec)
    try:
        module_spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[path.stem]
        raise


def _get_defining_module(component: Any) -> str:
    """Return the module of a class, a function, or the function inside a `functools.partial`."""
    return str(getattr(component, "func", component).__module__)


def _is_builtin_module(module_name: str) -> bool:
    return module_name.partition(".")[0] == PACKAGE_NAME
