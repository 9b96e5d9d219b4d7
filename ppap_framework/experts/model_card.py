"""The README.md that is saved with experts, in the format of the Hugging Face hub."""

import html
import re

from .manifest import Manifest

MODEL_CARD = """---
library_name: ppap-framework
tags: [ppap, diffusion-guidance]
{base_model}---

# PPAP experts

{warning}These experts guide a frozen diffusion model. They were trained on {label_source} images.

## Usage

{requirements}

```python
{imports}import ppap_framework as ppap

experts = ppap.load({source!r})
ppap.sample(experts, {target}n=8, out="samples")
```
{classes}
## Training

The scores are measured on held-out images.

<pre>
{summary}
</pre>

The licenses of the backbone and the prior apply.
"""


def format_model_card(manifest: Manifest, target: str | None, hub_id: str | None, needs_teacher: bool) -> str:
    """Format the model card.

    Args:
        manifest: The manifest that is saved beside it.
        target: The result of the task's `format_example_target`.
        hub_id: The repository that it is uploaded to, or None for a directory.
        needs_teacher: Whether sampling always loads the backbone.

    Returns:
        Markdown with a metadata header.
    """
    hub_prior = re.fullmatch(r"diffusers:([\w.-]+/[\w.-]+)(@\w+)?", manifest.prior.reference or "")
    warning = manifest.reliability_warning
    class_list = html.escape("\n".join(f"{index}: {name}" for index, name in enumerate(manifest.classes)))
    return MODEL_CARD.format(
        base_model=f"base_model: {hub_prior[1]}\n" if hub_prior else "",
        warning=f"> **Warning:** {html.escape(warning, quote=False)}\n\n" if warning else "",
        label_source="labelled" if manifest.recipe.data.labelled else "model-labelled",
        requirements=_format_requirements(manifest, hub_id, needs_teacher or target is None),
        imports="import numpy as np\n" if re.search(r"\bnp\.", target or "") else "",
        source=hub_id or ".",
        target="" if target is None else f"{target}, ",
        classes=f"\n## Classes\n\n<pre>\n{class_list}\n</pre>\n" if class_list else "",
        summary=html.escape(manifest.format_summary(), quote=False),
    )


def _format_requirements(manifest: Manifest, hub_id: str | None, needs_teacher: bool) -> str:
    sentences = ["Run this code." if hub_id else "Run this code in the directory of this file."]
    if manifest.prior.reference is None:
        sentences.append("The prior is a local model: pass it to `ppap.load` as `prior=`.")
    if manifest.backbone.reference is None and not manifest.default_backbone:
        purpose = "" if needs_teacher else "for photo targets, metrics and `best_of`, "
        sentences.append(f"The manifest does not name the teacher: {purpose}pass it as `backbone=`.")
    return "\n".join(sentences)
