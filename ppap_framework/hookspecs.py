"""The five plugin hooks, implemented by entry points or by an object passed to `ppap.register`.

An implementation declares only the arguments that it needs.
"""

from typing import Any

import pluggy

hookspec = pluggy.HookspecMarker("ppap")
hookimpl = pluggy.HookimplMarker("ppap")


@hookspec
def ppap_tasks(name: str) -> list[Any] | None:
    """Provide tasks.

    Args:
        name: The requested name. Classes with other names may be returned too.

    Returns:
        Subclasses of `GuidanceTask`, or None.
    """


@hookspec
def ppap_experts(name: str) -> list[Any] | None:
    """Provide values for `kind=`.

    Args:
        name: The requested name. Classes with other names may be returned too.

    Returns:
        Subclasses of `Expert`, or None.
    """


@hookspec
def ppap_rules(name: str) -> list[Any] | None:
    """Provide values for `guidance.rule`.

    Args:
        name: The requested name. Classes with other names may be returned too.

    Returns:
        Subclasses of `Rule`, or None.
    """


@hookspec(firstresult=True)
def ppap_backbone(reference: str) -> Any:
    """Load a backbone.

    Args:
        reference: A string such as `scheme:name`.

    Returns:
        The `Backbone`, or None if this plugin does not handle `reference`.
    """


@hookspec(firstresult=True)
def ppap_prior(reference: Any, dtype: Any) -> Any:
    """Load a prior.

    Args:
        reference: A string such as `scheme:name`, or a loaded object.
        dtype: The torch dtype in which the selected device computes efficiently.

    Returns:
        The `Prior`, or None if this plugin does not handle `reference`.
    """
