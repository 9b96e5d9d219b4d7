import hashlib
import shutil
from copy import deepcopy
from itertools import chain
from pathlib import Path
from types import ModuleType

import accelerate
import peft
import pytest
import torch
from diffusers.hooks import apply_group_offloading
from torch import nn

import ppap_framework as ppap
from ppap_framework.files import cache, fingerprint

CPU = torch.device("cpu")


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(64, 128), nn.BatchNorm1d(128), nn.Linear(128, 64)).eval()


def quantize_torchao(model):
    quantization = pytest.importorskip("torchao.quantization")
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())


def replace_linear_layers(model, create_layer):
    for index in (0, 2):
        layer = create_layer(model[index].in_features, model[index].out_features)
        layer.load_state_dict(model[index].state_dict())
        model[index] = layer.to("cpu").eval()


def quantize_nf4(model):
    layers = pytest.importorskip("bitsandbytes.nn")
    replace_linear_layers(model, lambda *shape: layers.Linear4bit(*shape, quant_type="nf4"))


def quantize_llm_int8(model):
    layers = pytest.importorskip("bitsandbytes.nn")
    replace_linear_layers(model, lambda *shape: layers.Linear8bitLt(*shape, has_fp16_weights=False))


def quantize_gguf(model):
    gguf = pytest.importorskip("gguf")
    from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter

    quant_type = gguf.GGMLQuantizationType.Q4_0
    for index in (0, 2):
        packed = torch.from_numpy(gguf.quantize(model[index].weight.detach().numpy(), quant_type))
        model[index] = GGUFLinear(model[index].in_features, model[index].out_features, False, torch.float32)
        model[index].weight = GGUFParameter(packed, quant_type=quant_type)


@pytest.mark.parametrize("quantize", [quantize_torchao, quantize_nf4, quantize_llm_int8, quantize_gguf])
def test_quantized_model_matches_its_base_model_only(model, quantize):
    expected, original_digest = (
        torch.tensor(fingerprint.sample_weights(model)),
        fingerprint.hash_weights(model),
    )
    other_model = deepcopy(model)
    other_model[0].reset_parameters()
    other_model[2].reset_parameters()
    quantize(model)
    quantize(other_model)
    for _ in range(2):  # A forward pass moves or repacks the state of bitsandbytes layers.
        actual = torch.tensor(fingerprint.sample_weights(model))
        assert torch.cosine_similarity(actual, expected, dim=0) > 0.99
        with torch.no_grad():
            model(torch.randn(2, 64))
    assert not fingerprint.is_same_base_model(expected.tolist(), fingerprint.sample_weights(other_model))
    digest = fingerprint.hash_weights(model)
    assert digest == fingerprint.hash_weights(model)
    assert digest not in (original_digest, fingerprint.hash_weights(other_model))


def test_torchao_format_without_dequantize_is_sampled_through_linear(model, monkeypatch):
    quantize_torchao(model)
    expected = fingerprint.sample_weights(model)
    monkeypatch.delattr(type(model[0].weight), "dequantize")
    assert fingerprint.sample_weights(model) == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("offload_type", ["leaf_level", "block_level", "accelerate"])
def test_disk_offload_preserves_fingerprints(model, tmp_path, offload_type):
    model = nn.Sequential(model, nn.Linear(64, 4))
    expected = fingerprint.sample_weights(model), fingerprint.hash_weights(model)
    if offload_type == "accelerate":
        accelerate.disk_offload(model, tmp_path, CPU)
    else:
        apply_group_offloading(
            model, CPU, CPU, offload_type, num_blocks_per_group=1, offload_to_disk_path=str(tmp_path)
        )
    for _ in range(2):
        assert (fingerprint.sample_weights(model), fingerprint.hash_weights(model)) == expected
        model(torch.randn(2, 64))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.parametrize(
    "edit",
    [
        lambda weight: weight.data[17, 5].add_(0.01),
        lambda weight: weight.data[-1, -1].add_(0.01),
        lambda weight: weight.data[:64].neg_(),
        lambda weight: weight.data[:2].copy_(weight.data[:2].flip(0)),
        lambda weight: setattr(weight, "data", weight.data * 2),
    ],
)
def test_edit_through_data_changes_both_digests(model, edit, dtype):
    model.to(dtype)
    checksum, digest = fingerprint.hash_weights(model), fingerprint.compute_weights_sha256(model)
    edit(model[0].weight)
    assert fingerprint.hash_weights(model) != checksum
    assert fingerprint.compute_weights_sha256(model) != digest


def test_stored_digest_is_the_sha256_of_all_tensors_and_is_computed_once(model, monkeypatch):
    expected = hashlib.sha256()
    for tensor in chain(model.parameters(), model.buffers()):
        expected.update(str(tuple(tensor.shape)).encode() + tensor.detach().numpy().tobytes())
    assert fingerprint.compute_weights_sha256(model) == expected.hexdigest()[:20]
    monkeypatch.delattr(fingerprint, "_compute_sha256")
    assert fingerprint.compute_weights_sha256(model) == expected.hexdigest()[:20]


def test_adapter_settings_change_the_digest(model):
    for name in ("first", "second"):
        peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["0"]), model, name)
    layer, digests = model[0], []
    for change in (
        lambda: layer.set_adapter("first"),
        lambda: layer.set_scale("first", 0.8),
        lambda: layer.set_adapter(["first", "second"]),
        lambda: layer.enable_adapters(False),
    ):
        change()
        digests.append(fingerprint.hash_code(*model.modules()))
    assert len(set(digests)) == 4
    layer.scale_layer(0.7)
    layer.unscale_layer(0.7)
    assert fingerprint.hash_code(*model.modules()) == digests[-1]


def define_function(source):
    module = ModuleType("notebook")
    exec(f"import functools, types, numpy, torch\n{source}", vars(module))
    return module.score


@pytest.mark.parametrize(
    "source",
    [
        *(
            f"SETTING = {constant}\ndef score(): return SETTING"
            for constant in (
                "VALUE",
                "[0, VALUE]",
                "(0, (VALUE,))",
                "{'a': [VALUE]}",
                "{VALUE, 'a'}",
                "None if VALUE == 1 else 0",
                "numpy.array([VALUE])",
                "types.SimpleNamespace(gain=VALUE)",
                "{'a': lambda: VALUE}",
                "torch.nn.PReLU(init=VALUE)",
            )
        ),
        "GAIN = torch.tensor(VALUE)\ndef score(x): return GAIN.add(x)",
        "def score(x, *, gain=VALUE): return gain",
        "score = (lambda gain: lambda: gain)(VALUE)",
        "score = functools.partial(max, VALUE)",
        "class score:\n sizes = [VALUE]",
        "class Config:\n def __init__(self): self.gain = GAIN\nGAIN = 0\nC = Config()\nC.gain = VALUE\n"
        "def score(): return C.gain",
        "config = types.ModuleType('config')\nconfig.GAIN = VALUE\ndef score(): return config.GAIN",
        "GAIN = VALUE\n@functools.cache\ndef get_gain(): return GAIN\ndef score(): return get_gain()",
        "GAIN = VALUE\n@torch.no_grad()\ndef score(): return [GAIN for _ in range(2)]",
        "GAIN, CALLS = VALUE, []\ndef score(): CALLS.append(GAIN)",
    ],
)
def test_changed_constant_changes_the_digest(source):
    first, same, changed = (
        fingerprint.hash_code(define_function(source.replace("VALUE", value))) for value in "112"
    )
    assert first == same != changed


@pytest.mark.parametrize(
    "source",
    [
        "CALLS = []\ndef score(): CALLS.append(1)",
        "COUNT = 0\ndef score():\n global COUNT\n COUNT += 1",
        "COUNTS = {'calls': 0}\ndef score(): COUNTS['calls'] += 1",
        "def score(calls=[]): calls.append(1)",
        "score = (lambda calls: lambda: calls.append(1))([])",
        "CALLS = []\ndef record(): CALLS.append(1)\ndef score(): return len(CALLS), record()",
        "class Counter:\n count = 0\ndef score(): Counter.count += 1",
        "STATE = types.SimpleNamespace(count=0)\ndef score(): STATE.count += 1",
        "MODEL = None\ndef score():\n global MODEL\n MODEL = MODEL or torch.nn.Linear(1, 1)",
    ],
)
def test_state_that_the_code_modifies_does_not_change_the_digest(source):
    function = define_function(source)
    expected = fingerprint.hash_code(function)
    function()
    assert fingerprint.hash_code(function) == expected


def test_code_versions_identify_the_source_files(tmp_path):
    import ppap_plugins

    framework, plugins = Path(ppap.__file__).parent, tmp_path / "plugins"
    shutil.copytree(Path(ppap_plugins.__file__).parent, plugins)
    assert cache.hash_source_files([framework, plugins]) == cache.get_code_versions()["source"]
    (plugins / "priors" / "adm.py").write_text("")
    assert cache.hash_source_files([framework, plugins]) != cache.get_code_versions()["source"]


@pytest.mark.parametrize("transfer_body, is_hashed", [("super().run()", False), ("self.guide()", True)])
def test_an_excluded_method_is_hashed_only_if_other_code_calls_it(transfer_body, is_hashed):
    def hash_class(guide_value, transfer_offset=0):
        scope = {"__name__": "user_module"}
        source = f"""
class Task:
    def transfer(self): return {transfer_body} + {transfer_offset}
    def guide(self): return {guide_value}
"""
        exec(source, scope)
        return fingerprint.hash_code(scope["Task"](), exclude={"guide"})

    assert (hash_class(1) != hash_class(2)) == is_hashed
    assert hash_class(1) != hash_class(1, transfer_offset=1)
