"""Guide toward a prompt, through a model that embeds images and text in one space (CLIP, SigLIP).

Experts learn only the image embedding, so they serve any prompt.
"""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ppap_framework import Backbone, InputError, ModelError, Teacher
from ppap_framework.errors import format_exception
from ppap_framework.files.fingerprint import is_file
from ppap_framework.progress import emit_warning

from .embeddings import EmbeddingDirection, EmbeddingOptions
from .likeness import Likeness

TRIAL_SUBJECTS = (
    "an animal",
    "a vehicle",
    "something red",
    "something blue",
    "a dark scene",
    "a close-up",
    "grass",
)


class Text(Likeness):
    """Photos are targets too, as they are for `likeness`."""

    name = "text"
    Options = EmbeddingOptions

    def default_backbone(self) -> str:
        return "hf:google/siglip-base-patch16-224"

    def prepare(self, backbone: Backbone, example: Any) -> None:
        if not hasattr(backbone, "embed_text") and not hasattr(_get_model(backbone), "get_text_features"):
            raise ModelError(
                "The text task needs a backbone that embeds text too: a CLIP or SigLIP model through hf:, or "
                "a ppap.Backbone with a method embed_text(prompts)."
            )
        super().prepare(backbone, example)
        self._tower: TextTower | None = None

    def compute_direction(self, value: Any, teacher: Teacher) -> EmbeddingDirection:
        if not isinstance(value, str) or is_file(value):
            return super().compute_direction(value, teacher)
        if not value.strip():
            raise InputError("The text task's prompt is empty.")
        self._tower = self._tower or TextTower(teacher.backbone)
        direction = self._tower.embed([value])[0]
        if direction.shape != teacher.shape:
            raise ModelError(
                f"The backbone embeds text in {len(direction)} numbers, and images in {teacher.shape[0]}."
            )
        return EmbeddingDirection(direction, torch.inf, value)

    def trial_targets(self, n: int) -> list[Any]:
        return [f"a photo of {TRIAL_SUBJECTS[index % len(TRIAL_SUBJECTS)]}" for index in range(n)]


def _get_model(backbone: Backbone) -> Any:
    return getattr(backbone, "model", None)


class TextTower:
    """A backbone's own `embed_text`, or else the text half of its transformers model."""

    def __init__(self, backbone: Backbone) -> None:
        self.backbone = backbone

    @torch.no_grad()
    def embed(self, prompts: Sequence[str]) -> Tensor:
        """Return (len(prompts), D) unit embeddings on the CPU."""
        embed_text: Any = getattr(self.backbone, "embed_text", self._embed_with_transformers)
        return F.normalize(embed_text(list(prompts)).float().cpu(), dim=1)

    @cached_property
    def _tokenizer(self) -> Any:
        import transformers

        source = _get_model(self.backbone).config.name_or_path
        _, separator, revision = (self.backbone.reference or "").rpartition("@")
        options = {"revision": revision if separator and not Path(source).is_dir() else None}
        try:
            try:
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    source, trust_remote_code=False, **options
                )
            except (ImportError, ValueError):
                # SigLIP's tokenizer class needs sentencepiece, and its tokenizer.json does not.
                tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(source, **options)
        except Exception as error:
            raise _create_tokenizer_error(source, format_exception(error)) from error
        # Without tokenizer files, transformers returns a tokenizer with an empty vocabulary.
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise _create_tokenizer_error(source, "it has no words")
        return tokenizer

    def _embed_with_transformers(self, prompts: list[str]) -> Tensor:
        model, tokenizer = _get_model(self.backbone), self._tokenizer
        length = model.config.text_config.max_position_embeddings
        is_siglip = model.config.model_type.startswith("siglip")
        # SigLIP was trained on unmasked, fully padded lowercase text, and pools the last position.
        prompts = [prompt.lower() for prompt in prompts] if is_siglip else prompts
        if max(map(len, tokenizer(prompts, verbose=False)["input_ids"])) > length:
            emit_warning(f"The backbone reads only the first {length} tokens of a prompt.")
        tokens = tokenizer(
            prompts, padding="max_length", truncation=True, max_length=length, return_tensors="pt"
        ).to(model.device)
        mask = None if is_siglip else tokens.get("attention_mask")
        return model.get_text_features(input_ids=tokens["input_ids"], attention_mask=mask).pooler_output


def _create_tokenizer_error(source: str, reason: str) -> ModelError:
    return ModelError(f"Cannot load the tokenizer of {source} ({reason}). Save it with the model.")
