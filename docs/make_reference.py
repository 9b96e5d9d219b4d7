"""Generate reference.md from the code. A test fails when the file is out of date."""

import inspect
import json
import re
import textwrap
from pathlib import Path
from typing import Any

import ppap_framework as ppap
from ppap_framework import cli, config, registry

PUBLIC_NAMES = [
    "run",
    "train",
    "load",
    "sample",
    "guided",
    "GuidedDenoiser",
    "evaluate",
    "generate",
    "repeat",
    "check",
    "Guide",
    "Photo",
    "Map",
    "Not",
    "Denoiser",
    "Pipeline",
    "PPAPWarning",
]
DOCSTRING_SECTION = re.compile(r"^(Args|Attributes|Returns|Yields|Raises|Examples?):((?:\n+ +.*)+)", re.M)
INTRODUCTION = """# Reference

<!-- Written by docs/make_reference.py. -->

## Python

Invalid input raises a subclass of `ppap.PPAPError`. `settings` are the keys of a [recipe](#recipes).
"""
OBJECTS = """| Object | Members |
|---|---|
| `Result` | `images` (n, 3, H, W; RGB in [0, 1]), `seconds`, `losses`, `metadata`, `record`, `recipe` |
| Its methods | `pil()`, `chunks()`, `metrics(unguided=True)`, `grid(unguided=True)`, `save(out)` |
| `Experts` | `scores`, `recipe`, `task`, `prior`, `save(folder)`, `push_to_hub(repo_id)` |
| `Report` | `guided`, `unguided`, `targets`, `data`, `grids`, `result`, `save(out)` |
| What `check` returns | `passed`, `machine`, `findings`; it prints as the report |

A `Result` or `Report` displays its images in a notebook.

## Command

Invalid input prints a short error and exits with status 2. Without `--out`, results go to a new numbered
directory, and `ppap check` only prints its report. It exits with status 1 if a check fails.
"""
RECIPES = """## Recipes

A recipe is a preset, then its tables for the prior, task and kind, then your keyword arguments or `--set`
flags. Unknown keys are errors. The default preset, which a file without `extends` builds on, is `general`;
`quick` is another name for it. `data.folder` and `data.prompts` in it are relative to the file.

```toml
extends = "stable-diffusion"

[data]
prompts = "rooms.txt"

[tasks.depth.kinds.lora]
training = { steps = 5000 }
```

The defaults below apply where a [preset](../ppap_framework/presets) does not set the key. Where
a description names another default, such as [`max_minutes`](how-it-works.md#the-time-budget), that applies.
"""


def format_settings_table(model: Any, exclude: Any = ()) -> str:
    """Return a Markdown table of the documented fields of a pydantic model."""
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    for name, field in model.model_fields.items():
        if field.description and name not in exclude:
            default = field.get_default(call_default_factory=True)
            default_text = "" if default is None else f"`{json.dumps(default)}`"
            description = " ".join(field.description.split()).replace("|", "\\|")
            rows.append(f"| `{name}` | {default_text} | {description} |")
    return "\n".join(rows) + "\n"


def format_docstring(docstring: str) -> str:
    """Convert the sections of a Google-style docstring to Markdown."""

    def format_section(match: re.Match[str]) -> str:
        title, body = match[1], textwrap.dedent(match[2]).strip()
        if title.startswith("Example"):
            return body if "```" in body else f"```text\n{body}\n```"
        if title in ("Returns", "Yields"):
            return f"{title}: {' '.join(body.split())}"
        entries = [" ".join(entry.split()) for entry in re.split(r"\n(?=\S)", body)]
        items = [re.sub(r"^([*\w, ]+):", r"`\1`:", entry) for entry in entries]
        if title == "Raises":
            return f"Raises {' '.join(items)}"
        return "\n".join(f"- {item}" for item in items)

    return DOCSTRING_SECTION.sub(format_section, docstring)


def format_public_name(name: str) -> str:
    """Return the section of a function or class: its signature without annotations, and its docstring."""
    member = getattr(ppap, name)
    is_warning = inspect.isclass(member) and issubclass(member, Warning)
    signature = "" if is_warning else format_signature(member)
    text = f"### {name}\n\n`ppap.{name}{signature}`\n\n{format_docstring(inspect.getdoc(member) or '')}\n"
    if inspect.isclass(member) and (call := vars(member).get("__call__")) and call.__doc__:
        call_signature = format_signature(call).replace("self, ", "", 1)
        text += f"\n`__call__{call_signature}`\n\n{format_docstring(inspect.getdoc(call) or '')}\n"
    return text


def format_signature(function: Any) -> str:
    """Return the parameter list without annotations."""
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def format_command_tables() -> str:
    """Return the tables of the commands and of their flags."""
    rows = ["| Command | Purpose | Flags |", "|---|---|---|"]
    for name, (summary, positional, flags) in cli.COMMANDS.items():
        usage = f"{name} {positional.upper()}" if positional else name
        rows.append(f"| `ppap {usage}` | {summary} | `{flags}` |")
    rows += ["", "| Flag | Meaning |", "|---|---|"]
    rows += [f"| `{flag}` | {options['help']} |" for flag, options in cli.FLAGS.items()]
    return "\n".join(rows) + "\n"


def list_builtin_plugins(group: str) -> list[Any]:
    """Return the classes of this distribution's plugins in an entry point group."""
    plugins = registry.list_plugins(group)
    return [plugin.load() for plugin in plugins if plugin.distribution == registry.DISTRIBUTION]


def reference() -> str:
    """Return the text of reference.md."""
    parts = [INTRODUCTION, *(format_public_name(name) for name in PUBLIC_NAMES if hasattr(ppap, name))]
    parts += [OBJECTS, format_command_tables(), RECIPES]
    presets = ", ".join(f"`{name}`" for name in config.list_presets())
    parts += [f"Presets: {presets}.\n", format_settings_table(config.Recipe)]
    parts += ["### Solver keys, in `data` and `sampling`\n", format_settings_table(config.Solver)]
    parts += ["### data\n", format_settings_table(config.Data, exclude=config.Solver.model_fields)]
    parts += ["### training\n", format_settings_table(config.Training)]
    parts += ["### search\n", format_settings_table(config.Search)]
    for kind in list_builtin_plugins("experts"):
        if hasattr(kind, "Settings"):
            parts += [f"### {kind.name}\n", format_settings_table(kind.Settings)]
    parts += ["### sampling\n", format_settings_table(config.Sampling, exclude=config.Solver.model_fields)]
    parts += ["### guidance\n", format_settings_table(config.Guidance)]
    for rule in list_builtin_plugins("rules"):
        if hasattr(rule, "Settings"):
            parts += [f"The `{rule.name}` rule adds these keys:\n", format_settings_table(rule.Settings)]
    parts.append("## Task options\n")
    for task in list_builtin_plugins("tasks"):
        parts += [f"### {task.name}\n", format_settings_table(task.Options)]
    return "\n".join(parts)


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(reference(), "utf-8")
