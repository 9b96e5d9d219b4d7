"""`hf:ID` or `hf:DIRECTORY`: a transformers classifier, depth model, segmenter, detector or encoder."""

import re
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from ppap_framework import ModelError, Placement
from ppap_framework.contracts.backbone import find_tensors, select_output

from ..references import ModelLocation, explain_load_errors, locate_model
from . import checkpoints
from .image_processors import ImageProcessorBackbone
from .placement import get_standard_placement
from .processing import compute_detector_size

MAP_HEADS = ("DepthEstimation", "SemanticSegmentation", "UniversalSegmentation")
HEADS = (*MAP_HEADS, "ImageClassification", "ObjectDetection")
QUERY_ARCHITECTURES = ("MaskFormerForInstanceSegmentation", "DetrForSegmentation")
"""These predict a class and a mask for each query, like the `UniversalSegmentation` heads."""
PRETRAINING_HEADS = ("PreTraining", "MaskedImageModeling")
"""These heads are discarded, and the model is used as an encoder."""
PROMPTED_MODEL_TYPES = ("oneformer", "videomt", "owlvit", "owlv2", "grounding-dino", "mm-grounding-dino")
"""These need text or video inputs."""
UNUSED_KEY_PREFIX = "neck.fusion_stage.layers.0.residual_layer1."
"""DPT's first fusion layer has no residual input. Exempting its weights saves a forward pass."""
DIRECTORY_ADVICE = (
    "A transformers directory holds config.json, preprocessor_config.json and matching weights: call "
    "save_pretrained on both the model and its image processor."
)


class TransformersBackbone(ImageProcessorBackbone):
    """A transformers vision model. A hub model's `reference` is pinned, as `hf:NAME@REVISION`."""

    half_precision = True

    def __init__(self, reference: str) -> None:
        super().__init__()
        with explain_load_errors("hf", reference, DIRECTORY_ADVICE):
            location = locate_model(reference, "config.json")
            self.reference = f"hf:{location}"
            options: dict[str, Any] = {"revision": location.revision, "trust_remote_code": False}
            config = transformers.AutoConfig.from_pretrained(location.name, **options)
            self.head = _get_head(config)
            self.aligned = self.head in MAP_HEADS
            self.read_config(config.to_dict(), [config.num_labels])
            if self.head in (None, "DepthEstimation"):
                self.labels = None  # id2label holds placeholders
            if config.model_type == "vit_mae":
                config.mask_ratio = 0.0
            settings, _ = transformers.ImageProcessingMixin.get_image_processor_dict(
                location.name, revision=location.revision
            )
            if config.model_type.startswith("eomt"):
                # Pad to one square input. The processor would split a non-square image into several.
                side = settings["size"]["shortest_edge"]
                size = {"shortest_edge": side, "longest_edge": side}
                options |= {"size": size, "do_split_image": False, "do_pad": True}
            self.set_processor(
                transformers.AutoImageProcessor.from_pretrained(location.name, **options), settings
            )
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(0)  # unused weights are part of the fingerprint too
                self.model, missing = _load_model(location, config, self.head)
        self.invalid_outputs: list[str] = []
        if missing := [key for key in missing if not key.startswith(UNUSED_KEY_PREFIX)]:
            self._check_missing_weights(missing)
        if self.head == "ObjectDetection" and self.resizable:
            self.size = None  # set by the recipe, or else from the image size

    def _check_missing_weights(self, missing: list[str]) -> None:
        """Allow missing poolers and unused layers. Filling them with NaN shows which outputs they affect."""
        state = self.model.state_dict()
        weights = [state[name] for name in missing if state[name].is_floating_point()]
        initial_values = [weight.clone() for weight in weights]
        for weight in weights:
            weight.fill_(torch.nan)
        with torch.no_grad():
            output = self._run_model(torch.zeros(1, 3, *self.probe_size))
        self.invalid_outputs = [name for name, value in find_tensors(output).items() if value.isnan().any()]
        if set(self.invalid_outputs) - {"pooler_output"}:
            raise ModelError(
                f"The weights of {self.reference} lack {checkpoints.format_names(missing)}, which would be "
                "random. Check that config.json describes the model that they were saved from."
            )
        for weight, values in zip(weights, initial_values, strict=True):
            weight.copy_(values)

    def identity(self) -> Any:
        return self.settings

    def _run_model(self, rgb: Tensor) -> Any:
        is_dual_encoder = self.head is None and hasattr(self.model, "get_text_features")
        run = self.model.get_image_features if is_dual_encoder else self.model
        inputs = {"pixel_values": self.preprocess(rgb)}
        if self.model.config.model_type == "vit_mae":
            # Tokens are sorted by `noise`, which is random by default even if none is masked.
            patch_indices = torch.arange(
                self.model.embeddings.patch_embeddings.num_patches, device=rgb.device
            )
            inputs["noise"] = patch_indices.float().expand(len(rgb), -1)
        return run(**inputs)

    def forward(self, rgb: Tensor) -> Any:
        if self.size is None and self.own_size:
            self.size = compute_detector_size(self.own_size, self.probe_size)
        output = self._run_model(rgb)
        if self.head == "ObjectDetection":
            output["pred_boxes"] = self.convert_boxes(
                output["pred_boxes"] - self._compute_box_offset(rgb), rgb
            )
        if self.head == "UniversalSegmentation":
            return self.remove_padding(self._combine_queries(output), rgb)
        if (field_of_view := getattr(output, "field_of_view", None)) is not None:
            # Depth Pro predicts inverse depth for a focal length of one image width. Convert it to 1 / m.
            width_per_focal_length = 2 * torch.tan(torch.deg2rad(field_of_view.float()) / 2).abs()
            output["predicted_depth"] = output["predicted_depth"] * width_per_focal_length.view(-1, 1, 1)
        if self.head in MAP_HEADS:
            return self.remove_padding(select_output(output, None), rgb)
        if self.head == "ImageClassification":
            return output["logits"]
        if self.invalid_outputs:
            return type(output)(
                **{name: part for name, part in output.items() if name not in self.invalid_outputs}
            )
        return output

    def _combine_queries(self, output: Any) -> Tensor:
        """Return (batch, classes, h, w) logits of the scores in `post_process_semantic_segmentation`."""
        model_type = self.model.config.model_type
        if self.part not in (None, "logits"):
            raise ModelError(
                f"output={self.part!r} does not apply to {model_type}: its queries are combined into one map "
                "of class logits. Remove that argument."
            )
        if model_type == "detr":
            class_logits, mask_logits = output.logits, output.pred_masks
        else:
            class_logits, mask_logits = output.class_queries_logits, output.masks_queries_logits
        with torch.autocast(mask_logits.device.type, enabled=False):
            class_probabilities = class_logits.float().softmax(-1)[..., :-1]  # the last class is "no object"
            scores = torch.einsum("bqc,bqhw->bchw", class_probabilities, mask_logits.float().sigmoid())
        if scores.shape[1] == 1:
            return scores.logit(eps=1e-6)
        return scores.clamp_min(1e-12).log().log_softmax(1)

    def _compute_box_offset(self, rgb: Tensor) -> Tensor:
        """Return DETR's cxcywh bias at an input size other than `own_size`."""
        # Its position encoding refers to each cell's bottom-right corner. The model compensates for half a
        # cell at `own_size`, but in a smaller input half a cell is a larger fraction of the image.
        config = self.model.config
        if config.model_type != "detr" or not self.own_size or not self.size:
            return rgb.new_zeros(4)
        height, width = self.preprocess(rgb[:1].detach()).shape[-2:]
        half_cell = (8 if config.dilation else 16) * (1 - self.size / self.own_size)
        return rgb.new_tensor([half_cell / width, half_cell / height, 0, 0])

    def placement(self) -> Placement:
        return get_standard_placement(self)


def _get_head(config: Any) -> str | None:
    """Return the entry of `HEADS` for the config's architecture, or None for an encoder."""
    architecture = (config.architectures or [""])[0]
    if architecture in QUERY_ARCHITECTURES:
        return "UniversalSegmentation"
    match = re.search(r"For([A-Z]\w+)", architecture)
    if match is None or match[1] in PRETRAINING_HEADS:
        return None
    head = next((head for head in HEADS if match[1].startswith(head)), None)
    if head is None or config.model_type in PROMPTED_MODEL_TYPES:
        raise ModelError(
            f"hf: cannot read the head of {architecture}. It supports encoders, and models that take only an "
            f"image and have one of these heads: {', '.join(HEADS)}. Wrap other models in a ppap.Backbone."
        )
    return head


def _load_model(location: ModelLocation, config: Any, head: str | None) -> tuple[Any, list[str]]:
    """Return the model and the keys that its checkpoint lacks."""
    auto_class = getattr(transformers, f"AutoModelFor{head}" if head else "AutoModel")
    options = {"config": config, "dtype": torch.float32, "output_loading_info": True}
    model, loading_info = auto_class.from_pretrained(
        location.name, revision=location.revision, trust_remote_code=False, **options
    )
    files = [Path(location.name, name) for name in ("model.safetensors", "pytorch_model.bin")]
    file = next((file for file in files if file.is_file()), None)
    if loading_info["missing_keys"] and file:
        for state in checkpoints.strip_prefixes(checkpoints.read_state_dict(file)):
            candidate, candidate_info = type(model).from_pretrained(None, state_dict=state, **options)
            if len(candidate_info["missing_keys"]) < len(loading_info["missing_keys"]):
                model, loading_info = candidate, candidate_info
            if not loading_info["missing_keys"]:
                break
    return model, sorted(loading_info["missing_keys"])
