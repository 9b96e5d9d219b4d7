"""The text task."""

from unittest.mock import Mock

import pytest
import torch
import transformers

import ppap_framework as ppap
import toys
from ppap_framework.files.images import to_pil
from ppap_plugins.tasks.text import TextTower

WORDS = ["ant", "bee", "cat", "dog", "eel", "fox"]


class KeywordBackbone(ppap.Backbone):
    """Embeds each of `WORDS` as one component of the mixture prior."""

    def __init__(self):
        super().__init__()
        self.model = toys.create_classifier()

    def forward(self, rgb):
        return self.model(rgb)

    def embed_text(self, prompts):
        return torch.tensor([[0.5 + (word in prompt) for word in WORDS] for prompt in prompts])


def test_the_same_experts_guide_toward_any_prompt():
    experts = toys.train("text", backbone=KeywordBackbone())
    result = ppap.sample(experts, ["a bee", "one eel", ppap.Not("ant", "bee", "cat")] * 12)
    bees, eels, others = toys.find_nearest_component(result.images).view(12, 3).T
    assert (bees == 1).sum() >= 10 and (eels == 4).sum() >= 10 and (others >= 3).sum() >= 11
    assert experts.task.draw(result.run.resolved[0].targets[2]) == "not ant, bee, cat"


@toys.with_fixed_seed
def create_dual_encoder(family):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
    tokens = {"vocab_size": 54, "bos_token_id": 0, "eos_token_id": 1, "max_position_embeddings": 16}
    config = getattr(transformers, f"{family}Config")(
        text_config=sizes | tokens, vision_config=sizes | {"image_size": 16, "patch_size": 8}
    )
    return getattr(transformers, f"{family}Model")(config).eval()


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_embeddings_match_the_transformers_model(family, tmp_path):
    model, image_size = create_dual_encoder(family), {"height": 16, "width": 16}
    settings = {
        "image_processor_type": f"{family}ImageProcessor",
        "size": image_size,
        "crop_size": image_size,
    }
    reference = toys.save_model(model, tmp_path, **settings)
    experts = toys.train_minimal("text", backbone=reference)
    with pytest.raises(ppap.ModelError, match="tokenizer"):
        ppap.sample(experts, "a cat")
    toys.create_tokenizer().save_pretrained(tmp_path)
    assert ppap.sample(experts, "a cat " * 20, n=1).images.isfinite().all()

    teacher, prompts = experts.teacher, ["a cat", "red car"]
    pixels = teacher.backbone.processor(
        [to_pil(rgb) for rgb in toys.get_component_images()], return_tensors="pt"
    )
    tokens = toys.create_tokenizer()(prompts, padding="max_length", max_length=16, return_tensors="pt")
    expected = model(input_ids=tokens["input_ids"], **pixels)
    torch.testing.assert_close(TextTower(teacher.backbone).embed(prompts), expected.text_embeds)
    torch.testing.assert_close(teacher.raw(toys.get_component_images()), expected.image_embeds)


@pytest.mark.parametrize("uses_fallback", [False, True])
@pytest.mark.parametrize("source", ["hub", "directory"])
def test_the_tokenizer_is_loaded_from_the_pinned_revision(source, uses_fallback, tmp_path, monkeypatch):
    backbone = Mock(spec=["model", "reference"], model=create_dual_encoder("CLIP"))
    if source == "hub":
        name, revision = "owner/model", "0123abcd" * 5
        backbone.reference = f"hf:{name}@{revision}"
    else:
        directory = tmp_path / "model@v2"  # The suffix is not a revision.
        directory.mkdir()
        name, revision = str(directory), None
        backbone.reference = f"hf:{name}"
    backbone.model.config.name_or_path = name
    load_tokenizer = Mock(return_value=toys.create_tokenizer())
    load_auto_tokenizer = Mock(side_effect=ImportError) if uses_fallback else load_tokenizer
    monkeypatch.setattr(transformers.AutoTokenizer, "from_pretrained", load_auto_tokenizer)
    monkeypatch.setattr(transformers.PreTrainedTokenizerFast, "from_pretrained", load_tokenizer)

    TextTower(backbone).embed(["a cat"])

    for loader in (load_auto_tokenizer, load_tokenizer):
        loader.assert_called_once()
        assert loader.call_args.args == (name,)
        assert loader.call_args.kwargs["revision"] == revision


def test_a_backbone_without_a_text_encoder_raises_model_error():
    with pytest.raises(ppap.ModelError, match="embeds text too"):
        toys.train_minimal("text")
