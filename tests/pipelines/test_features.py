"""The features and gradients that readouts get from a pipeline's denoiser."""

import accelerate
import bitsandbytes
import diffusers
import gguf
import pytest
import torch
from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter
from torch import nn
from torchao import quantization

import families
import ppap_framework as ppap
import toys
from ppap_framework.guidance.step import DenoiserOutput
from ppap_framework.pipelines.denoiser_call import DenoiserCall
from ppap_framework.pipelines.image_tokens import ImageTokenSelector
from ppap_framework.priors.activations import ForwardRequirements
from ppap_framework.priors.gradient_support import check_gradient_support


class JointBlock(nn.TransformerEncoderLayer):
    def __init__(self):
        super().__init__(16, 2, 16, dropout=0.0, batch_first=True, norm_first=True)


class DualBlock(JointBlock):
    def forward(self, first, second):
        return super().forward(torch.cat([first, second], 1)).split([first.shape[1], second.shape[1]], 1)


class JointTransformer(nn.Module):
    """Inserts the image tokens into the text at an offset for each row."""

    def __init__(self, dual_stream_blocks):
        super().__init__()
        self.dual_blocks = nn.ModuleList(DualBlock() for _ in range(dual_stream_blocks))
        self.blocks = nn.ModuleList(JointBlock() for _ in range(10))

    def forward(self, image, text, offsets):
        for block in self.dual_blocks:
            text, image = block(text, image)
        tokens = torch.stack(
            [torch.cat([t[:k], i, t[k:]]) for i, t, k in zip(image, text, offsets, strict=True)]
        )
        for block in self.blocks:
            tokens = block(tokens)
        return tokens


def select_tokens(network, tap, *arguments):
    outputs = []
    with (
        torch.no_grad(),
        network.get_submodule(tap).register_forward_hook(lambda *args: outputs.append(args[2])),
    ):
        network(*arguments)
    call = DenoiserCall(network, arguments, {}, "image")
    return ImageTokenSelector(network, (4, 4)).select_tokens(tap, outputs[0], call).flatten(2).mT, outputs[0]


@pytest.mark.parametrize("text_length", [4, 16, 48])
@pytest.mark.parametrize("order", ["image first", "text first", "padded"])
@pytest.mark.parametrize("dual_stream_blocks", [0, 4])
def test_image_tokens_are_found_in_a_joint_sequence(text_length, order, dual_stream_blocks):
    offsets = {"image first": [0, 0], "text first": [text_length] * 2, "padded": [1, 3]}[order]
    network = JointTransformer(0 if order == "padded" else dual_stream_blocks)
    actual, output = select_tokens(
        network, "blocks.6", torch.randn(2, 16, 16), torch.randn(2, text_length, 16), offsets
    )
    assert torch.equal(actual, torch.stack([row[k : k + 16] for row, k in zip(output, offsets, strict=True)]))


@pytest.mark.parametrize("image_index", [0, 1])
def test_image_tokens_are_told_from_as_many_text_tokens(image_index):
    class DualTransformer(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList(DualBlock() for _ in range(8))

        def forward(self, image, text):
            streams = (text, image) if image_index else (image, text)
            for block in self.blocks:
                streams = block(*streams)

    actual, output = select_tokens(DualTransformer(), "blocks.3", *torch.randn(2, 2, 16, 16))
    assert torch.equal(actual, output[image_index])


def rebuild_transformer(pipe, **changes):
    config = {key: value for key, value in pipe.transformer.config.items() if key[0] != "_"}
    pipe.transformer = type(pipe.transformer)(**config | changes)


def find_taps(pipe, **arguments):
    with torch.no_grad():
        return ppap.Pipeline(pipe, **arguments).run_probe(None).taps


@pytest.mark.parametrize("text_length", [1, 4, 16, 64])
def test_flux_taps_do_not_depend_on_the_text_length(text_length):
    pipe, _ = families.build_pipeline("flux")
    rebuild_transformer(pipe, num_layers=10, num_single_layers=12)
    text = {"prompt_embeds": torch.randn(1, text_length, 8), "pooled_prompt_embeds": torch.randn(1, 8)}
    assert find_taps(pipe, **text, **families.SIZE) == ("transformer_blocks.4", "transformer_blocks.6")


@pytest.mark.parametrize("name, layer_count", [("lumina", "num_layers"), ("z_image", "n_layers")])
def test_single_stream_models_are_read_at_their_main_blocks(name, layer_count):
    pipe, arguments = families.build_pipeline(name)
    rebuild_transformer(pipe, **{layer_count: 10})
    for parameter in pipe.transformer.parameters():
        nn.init.normal_(parameter, std=0.2)
    assert find_taps(pipe, **arguments) == ("layers.4", "layers.6")


@pytest.fixture(scope="module")
def flux_experts():
    pipe, arguments = families.build_pipeline("flux")
    size = {"size": (16, 16)}
    backbone = toys.create_convnet(4, pooled=True)
    return toys.train_minimal(
        backbone=backbone,
        prior=ppap.Pipeline(pipe, **arguments),
        data=size,
        sampling=size,
        guidance={"scale": None},
    )


def generate_latents(pipe, arguments):
    generator = torch.Generator().manual_seed(0)
    return pipe("a", **arguments, num_inference_steps=4, generator=generator, output_type="latent").images


def use_block_cache(transformer):
    transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=2.0))


def use_sage_attention(transformer):
    transformer.transformer_blocks[0].attn.processor._attention_backend = "sage"


def detach_attention(transformer):
    attention = transformer.transformer_blocks[0].attn
    attention.forward = torch.no_grad()(attention.forward)


@pytest.mark.parametrize(
    "change, message", [(use_block_cache, "disable_cache"), (detach_attention, "no backward pass")]
)
def test_a_wrong_gradient_is_rejected(flux_experts, change, message):
    pipe, arguments = families.build_pipeline("flux")
    change(pipe.transformer)
    with pytest.raises(ppap.ModelError, match=message), ppap.guided(pipe, ppap.Guide(flux_experts, 1)):
        generate_latents(pipe, arguments)


def test_a_forward_only_attention_backend_is_rejected_by_name():
    transformer = families.build_pipeline("flux")[0].transformer
    use_sage_attention(transformer)
    with (
        pytest.raises(ppap.ModelError, match="'sage'"),
        check_gradient_support(transformer, ForwardRequirements(gradient=True)),
    ):
        pass


def test_tiny_gradients_survive_a_float16_denoiser():
    x = torch.randn(2, 3, 4, 4, requires_grad=True)
    features = (x.half() * 0.01).float()
    gradient = torch.randn_like(x) * torch.tensor([1e-9, 1e6]).view(2, 1, 1, 1)
    actual = DenoiserOutput(0, ppap.Level(0), x, x, {}).backpropagate([features], [gradient], False)
    relative_errors = (actual - 0.01 * gradient).flatten(1).norm(dim=1) / (0.01 * gradient).flatten(1).norm(
        dim=1
    )
    assert relative_errors.max() < 0.01


def replace_linear_layers(transformer, convert_layer):
    for name, layer in list(transformer.named_modules()):
        if type(layer) is nn.Linear and layer.in_features % 32 == 0:
            transformer.set_submodule(name, convert_layer(layer))


def convert_to_nf4(layer):
    quantized = bitsandbytes.nn.Linear4bit(
        layer.in_features, layer.out_features, compute_dtype=torch.float32, quant_type="nf4"
    )
    quantized.load_state_dict(layer.state_dict())
    return quantized.to("cpu")


def convert_to_gguf(layer):
    quant_type = gguf.GGMLQuantizationType.Q8_0
    quantized = GGUFLinear(layer.in_features, layer.out_features, True, torch.float32)
    packed = torch.from_numpy(gguf.quantize(layer.weight.detach().numpy(), quant_type))
    quantized.weight, quantized.bias = GGUFParameter(packed, quant_type=quant_type), layer.bias
    return quantized


CPU = torch.device("cpu")
MEMORY_SAVING_MODES = {
    "torchao": lambda model, _: quantization.quantize_(model, quantization.Int8WeightOnlyConfig()),
    "nf4": lambda model, _: replace_linear_layers(model, convert_to_nf4),
    "gguf": lambda model, _: replace_linear_layers(model, convert_to_gguf),
    "group offload": lambda model, path: model.enable_group_offload(
        CPU, CPU, "leaf_level", offload_to_disk_path=path
    ),
    "disk offload": lambda model, path: accelerate.disk_offload(model, path, CPU),
}


@pytest.mark.parametrize("mode", MEMORY_SAVING_MODES)
def test_experts_guide_a_quantized_or_offloaded_copy_of_their_denoiser(flux_experts, mode, tmp_path):
    pipe, arguments = families.build_pipeline("flux")
    guide = ppap.Guide(flux_experts, 1)

    def measure_updates():
        with ppap.guided(pipe, guide):
            guided = generate_latents(pipe, arguments)
        prior = ppap.Pipeline(pipe, **arguments)
        images = [ppap.sample(guide, n=1, prior=prior, strength=strength).images for strength in (1, 0)]
        return guided - generate_latents(pipe, arguments), images[0] - images[1]

    expected_updates = measure_updates()
    MEMORY_SAVING_MODES[mode](pipe.transformer, str(tmp_path))
    for actual, expected in zip(measure_updates(), expected_updates, strict=True):
        assert torch.cosine_similarity(actual.flatten(), expected.flatten(), 0) > 0.9
