"""Plugin discovery. Listing reads only metadata; a plugin is imported only when it is requested by name."""

import gc
import inspect
import sys
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib.metadata import EntryPoint, entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import pluggy

from . import hookspecs
from .errors import ModelError, PluginError, PPAPError, format_exception, format_suggestions
from .hookspecs import hookimpl

GROUPS = ("tasks", "backbones", "priors", "experts", "rules")
CLASS_GROUP_LABELS = {"tasks": "task", "experts": "kind of expert", "rules": "guidance rule"}
"""The groups whose plugins are classes with a `name`. The other groups contain a factory for each scheme."""
DISTRIBUTION = "ppap-framework"
DEFAULT_PRIOR_SCHEME = "diffusers"
"""Handles loaded objects, and references without a scheme."""


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Importing a model library creates about a million objects, which the collector would rescan."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@dataclass(frozen=True)
class Plugin:
    """An installed entry point. `error` describes a problem that its metadata shows, if any."""

    name: str
    distribution: str
    version: str
    error: str | None
    entry: EntryPoint

    def create_error(self, problem: str) -> PluginError:
        """Return a `PluginError` that names this plugin and ends with `problem`."""
        return PluginError(f"The plugin {self.name!r} of {self.distribution} {problem}.")

    @_pause_garbage_collection()
    def load(self) -> Any:
        """Import and return the class or factory of the entry point. Raise `PluginError` if it is invalid."""
        if self.error:
            raise self.create_error(self.error)
        try:
            loaded = self.entry.load()
        except (Exception, SystemExit) as error:
            raise self.create_error(f"failed to import ({format_exception(error)})") from error
        if not callable(loaded):
            raise self.create_error("is not callable")
        declared_name = getattr(loaded, "name", None)
        if self.entry.group.removeprefix("ppap.") in CLASS_GROUP_LABELS and declared_name != self.name:
            raise self.create_error(f"has the `name` {declared_name!r}, which differs from its entry point")
        return loaded

    @_pause_garbage_collection()
    def create_model(self, argument: Any, **optional_arguments: Any) -> Any:
        """Call the factory of a backbone or prior scheme.

        Args:
            argument: The reference without its scheme, or a loaded object.
            **optional_arguments: Passed only if the factory has a parameter of the same name.

        Returns:
            The factory's result.

        Raises:
            ModelError: The factory raised an exception other than a `PPAPError`.
        """
        factory = self.load()
        parameters = inspect.signature(factory).parameters
        keywords = {key: value for key, value in optional_arguments.items() if key in parameters}
        try:
            return factory(argument, **keywords)
        except PPAPError:
            raise
        except Exception as error:
            description = argument if isinstance(argument, str) else type(argument).__name__
            raise ModelError(
                f"The plugin {self.name!r} of {self.distribution} cannot load {description} "
                f"({format_exception(error)}).{self._format_load_advice(argument)}"
            ) from error

    def _format_load_advice(self, argument: Any) -> str:
        if not isinstance(argument, str):
            return ""
        if any(part and Path(part).expanduser().exists() for part in (argument, *argument.split(":"))):
            return " Check that the files are complete and contain this kind of model."
        return f" Check the name, or download the model and pass its path, as in {self.name}:PATH."


def list_plugins(group: str) -> list[Plugin]:
    """List the installed entry points of a group.

    Args:
        group: One of `GROUPS`.

    Returns:
        The plugins, sorted by name. In a name conflict, each third-party plugin has an `error`.
    """
    path_timestamps = []
    for directory in sys.path:
        with suppress(OSError):
            path_timestamps.append((directory, Path(directory).stat().st_mtime_ns))
    return list(_scan_entry_points(tuple(path_timestamps))[group])


@lru_cache(1)
def _scan_entry_points(path_timestamps: Hashable) -> dict[str, list[Plugin]]:
    """Read the metadata of all distributions, cached until a directory of `sys.path` is modified."""
    all_entries = entry_points()
    return {group: _create_plugins(all_entries.select(group=f"ppap.{group}")) for group in GROUPS}


def _create_plugins(group: Iterable[EntryPoint]) -> list[Plugin]:
    entries = [(entry, entry.dist) for entry in group if entry.dist]
    plugins = []
    for entry, dist in entries:
        conflicts = [
            owner.name for other, owner in entries if other.name == entry.name and other is not entry
        ]
        package = entry.value.partition(":")[0].partition(".")[0].strip()
        error = None
        if conflicts and dist.name != DISTRIBUTION:
            error = f"has the same name as a plugin of {', '.join(conflicts)}; uninstall one"
        elif not (package and find_spec(package)):
            error = f"points to {entry.value}, which is not installed"
        plugins.append(Plugin(entry.name, dist.name, dist.version, error, entry))
    return sorted(plugins, key=lambda plugin: (plugin.name, plugin.error is not None))


def find_plugin(group: str, name: str) -> Plugin | None:
    """Return the installed plugin of `group` called `name`, or None."""
    return next((plugin for plugin in list_plugins(group) if plugin.name == name), None)


def get_plugin_version(group: str, name: str | None) -> str | None:
    """Return the version of the distribution that provides a name or a reference's scheme, or None."""
    plugin = find_plugin(group, (name or "").partition(":")[0])
    return plugin.version if plugin else None


def describe_plugin(group: str, name: str) -> str:
    """Return the name and distribution of a task, expert or rule plugin, for error messages."""
    plugin = find_plugin(group, name)
    return f"The {CLASS_GROUP_LABELS[group]} {name!r}" + (f" of {plugin.distribution}" if plugin else "")


def _load_classes(group: str, name: str) -> list[Any]:
    plugin = find_plugin(group, name)
    return [plugin.load()] if plugin else []


def _find_third_party_prior(loaded: Any) -> Any:
    """Return the first third-party prior that wraps `loaded` or one of its components, or None."""
    components = [loaded, *getattr(loaded, "components", {}).values()]
    for plugin in list_plugins("priors"):
        if plugin.distribution != DISTRIBUTION:
            with suppress(PPAPError):
                prior = plugin.create_model(loaded)
                wrapped = (getattr(prior, "pipeline", None), getattr(prior, "denoiser", None))
                if any(
                    component is model for component in components for model in wrapped if model is not None
                ):
                    return prior
    return None


class _EntryPointHooks:
    """Implements the hooks with installed entry points. It is registered first, so pluggy calls it last."""

    @hookimpl
    def ppap_tasks(self, name: str) -> list[Any]:
        return _load_classes("tasks", name)

    @hookimpl
    def ppap_experts(self, name: str) -> list[Any]:
        return _load_classes("experts", name)

    @hookimpl
    def ppap_rules(self, name: str) -> list[Any]:
        return _load_classes("rules", name)

    @hookimpl
    def ppap_backbone(self, reference: str) -> Any:
        scheme, _, argument = reference.partition(":")
        plugin = find_plugin("backbones", scheme)
        return plugin and plugin.create_model(argument)

    @hookimpl
    def ppap_prior(self, reference: Any, dtype: Any) -> Any:
        if not isinstance(reference, str):
            if prior := _find_third_party_prior(reference):
                return prior
        elif ":" in reference:
            scheme, _, argument = reference.partition(":")
            if plugin := find_plugin("priors", scheme):
                return plugin.create_model(argument, dtype=dtype)
            if len(scheme) > 1 and scheme.isidentifier():  # A single letter is a Windows drive.
                return None
        plugin = find_plugin("priors", DEFAULT_PRIOR_SCHEME)
        return plugin and plugin.create_model(reference, dtype=dtype)


manager = pluggy.PluginManager("ppap")
manager.add_hookspecs(hookspecs)
manager.register(_EntryPointHooks())


def register(plugin: object) -> None:
    """Register a plugin in this process, without installing it.

    Args:
        plugin: An object or module whose `@hookimpl` functions provide tasks, backbones, priors, kinds of
            expert or guidance rules.
    """
    manager.register(plugin)


def unregister(plugin: object) -> None:
    """Remove a plugin that was passed to `register`."""
    manager.unregister(plugin)


def _collect_classes(group: str, name: str) -> dict[Any, Any]:
    results = getattr(manager.hook, f"ppap_{group}")(name=name)
    return {getattr(cls, "name", None): cls for classes in reversed(results) for cls in classes}


def require_plugin(group: str, name: str) -> None:
    """Raise `PluginError` unless `group` has a class called `name`. Installed plugins are not imported."""
    if not find_plugin(group, name) and name not in (classes := _collect_classes(group, name)):
        known_names = [*(plugin.name for plugin in list_plugins(group)), *map(str, classes)]
        raise PluginError(
            f"No {CLASS_GROUP_LABELS[group]} is called {name!r}. {format_suggestions(name, known_names)}"
        )


def get_plugin_class(group: str, name: str) -> Any:
    """Return the class called `name` in the group "tasks", "experts" or "rules"."""
    require_plugin(group, name)
    return _collect_classes(group, name)[name]


def load_model(group: str, reference: Any, **optional_arguments: Any) -> Any:
    """Load a model through the first plugin that accepts its reference.

    Args:
        group: "backbones" or "priors".
        reference: A string such as `scheme:name`, or a loaded object for a prior.
        **optional_arguments: The hook's other arguments.

    Returns:
        The backbone or prior.

    Raises:
        ModelError: No plugin accepts `reference`, or loading fails.
    """
    hook = manager.hook.ppap_backbone if group == "backbones" else manager.hook.ppap_prior
    if (model := hook(reference=reference, **optional_arguments)) is None:
        schemes = ", ".join(f"{plugin.name}:" for plugin in list_plugins(group))
        raise ModelError(f"No plugin knows the {group[:-1]} {reference!r}. Start it with one of: {schemes}")
    return model
