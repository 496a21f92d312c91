"""What the hooks see: Conv1D, attention, offloaded weights, nested tensors and padding."""

import copy

import accelerate
import modelopt.torch.quantization as mtq
import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from quantd.torch import calibrate, convert
from torch import nn
from transformers import BertConfig, BertModel, GPT2Config, GPT2LMHeadModel

PADDED = torch.tensor([[False] * 5, [False, False, True, True, True]])


def assert_saw(session, name, tensor):
    found = session.calibrator(name)
    assert found.count == tensor.numel()
    np.testing.assert_allclose([found.min, found.max], [tensor.min().item(), tensor.max().item()], rtol=1e-4, atol=1e-6)


def rounded(session, name, tensor):
    return torch.from_numpy(session.fake_quantize(tensor, name=name).copy())


def heads_of(attention, query, key, value):
    """The input of `out_proj`, from the paper's formula, for batch-first inputs."""
    separate = attention.q_proj_weight, attention.k_proj_weight, attention.v_proj_weight
    weights = separate if attention.in_proj_weight is None else attention.in_proj_weight.chunk(3)
    q, k, v = (
        (x @ weight.T + bias).unflatten(-1, (attention.num_heads, -1)).transpose(1, 2)
        for x, weight, bias in zip((query, key, value), weights, attention.in_proj_bias.chunk(3), strict=True)
    )
    return ((q @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v).transpose(1, 2).flatten(2)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 2).eval()


def test_conv1d_is_calibrated_by_output_channel_and_converted(calibrated):
    model = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)).eval()
    session = calibrated(model, torch.randint(50, (2, 6)))
    layers = [f"transformer.h.0.{x}" for x in ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")] + ["lm_head"]
    assert set(session.calibrators()) == {f"{x}._{kind}_quantizer" for x in layers for kind in ("input", "weight")}
    layer = model.get_submodule(layers[0])
    amax = session.calibrator(f"{layers[0]}._weight_quantizer").amax
    np.testing.assert_array_equal(amax, layer.weight.detach().abs().amax(0))

    converted, x = convert(model, session), torch.randn(3, 16)
    weight = rounded(session, f"{layers[0]}._weight_quantizer", layer.weight)
    expected = torch.addmm(layer.bias, rounded(session, f"{layers[0]}._input_quantizer", x), weight)
    assert torch.equal(converted.get_submodule(layers[0])(x), expected)
    assert torch.equal(converted.transformer.wte.weight, model.transformer.wte.weight)
    assert torch.equal(converted.lm_head.weight, rounded(session, "lm_head._weight_quantizer", model.lm_head.weight))


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("kind", ["self", "cross", "separate"])
def test_attention_has_its_projections_calibrated_and_converted(calibrated, kind, batch_first):
    sizes = {"kdim": 6, "vdim": 4} if kind == "separate" else {}
    attention = nn.MultiheadAttention(8, 2, batch_first=batch_first, **sizes).eval().requires_grad_(False)
    for bias in attention.in_proj_bias, attention.out_proj.bias:
        bias.normal_()
    query, memory = torch.randn(2, 5, 8), torch.randn(2, 3, 8) * 2
    inputs = {
        "self": {"_input_quantizer": query},
        "cross": {"_input_quantizer": query, "_k_input_quantizer": memory},
        "separate": {
            "_input_quantizer": query,
            "_k_input_quantizer": memory[..., :6],
            "_v_input_quantizer": memory[..., :4],
        },
    }[kind]
    weights = {f"_{x}_weight_quantizer": f"{x}_proj_weight" for x in "qkv"}
    weights = weights if sizes else {"_weight_quantizer": "in_proj_weight"}
    weights["out_proj._weight_quantizer"] = "out_proj.weight"

    def three(tensors):
        return (tensors + tensors[-1:] * 2)[:3]

    def laid_out(x):
        return x if batch_first else x.transpose(0, 1)

    q, k, v = three([laid_out(x) for x in inputs.values()])
    session = calibrated(attention, q, {"key": k, "value": v})
    assert set(session.calibrators()) == {*inputs, *weights, "out_proj._input_quantizer"}
    for name, tensor in inputs.items():
        assert_saw(session, name, tensor)
    assert_saw(session, "out_proj._input_quantizer", heads_of(attention, *three(list(inputs.values()))))
    assert "forward" not in vars(attention)

    twin = copy.deepcopy(attention)
    for name, attribute in weights.items():
        twin.get_parameter(attribute).copy_(rounded(session, name, twin.get_parameter(attribute)))
    heads = heads_of(twin, *three([rounded(session, name, x) for name, x in inputs.items()]))
    expected = twin.out_proj(rounded(session, "out_proj._input_quantizer", heads))
    torch.testing.assert_close(laid_out(convert(attention, session)(q, k, v)[0]), expected)


def test_a_replica_of_attention_runs_its_own_weights(client):
    """DataParallel makes replicas in this way, but only where there are several GPUs."""
    attention, other, x = nn.MultiheadAttention(8, 2), nn.MultiheadAttention(8, 2), torch.randn(5, 2, 8)
    with calibrate(client.create_session(), attention):
        replica = attention._replicate_for_data_parallel()
    replica._parameters, replica._modules = other._parameters, other._modules
    assert torch.equal(replica(x, x, x)[0], other(x, x, x)[0])


def test_the_encoders_fast_path_is_kept_and_leaves_padding_out(client):
    model, x, session = encoder(), torch.randn(2, 5, 8), client.create_session()
    x[PADDED] = 1000
    with torch.no_grad():
        expected = model(x, src_key_padding_mask=PADDED)
        with calibrate(session, model):
            torch.testing.assert_close(model(x, src_key_padding_mask=PADDED), expected)
    assert not expected[PADDED].any()  # Only the fast path, with its nested tensors, gives zeros there.
    counts = {name: found.count for name, found in session.calibrators().items() if "input" in name}
    widths = {"self_attn": 8, "self_attn.out_proj": 8, "linear1": 8, "linear2": 16}
    assert counts == {f"layers.{n}.{x}._input_quantizer": 7 * width for n in (0, 1) for x, width in widths.items()}
    assert_saw(session, "layers.0.self_attn._input_quantizer", x[~PADDED])

    converted = convert(model, session, [{"src": x, "src_key_padding_mask": PADDED}])
    slow = converted(x, src_key_padding_mask=PADDED)  # Gradients turn the fast path off.
    with torch.no_grad():
        fast = converted(x, src_key_padding_mask=PADDED)
    torch.testing.assert_close(fast[~PADDED], slow[~PADDED])
    error = ((fast - expected).norm() / expected.norm()).item()
    assert 0.001 < error == pytest.approx(converted.quantd_report["relative_error"], rel=1e-3)


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
@pytest.mark.parametrize("axis", [None, -1])
def test_nested_tensors(calibrated, layout, axis):
    parts = [torch.randn(2, 4), torch.randn(5, 4)]
    model, nested = nn.Linear(4, 4), torch.nested.nested_tensor(parts, layout=layout)
    session = calibrated(model, nested, axis=axis)
    largest = torch.cat(parts).abs().amax(0)
    np.testing.assert_array_equal(session.calibrator("_input_quantizer").amax, largest if axis else largest.max())

    converted = convert(model, session)
    with torch.no_grad():
        for part, found in zip(parts, (converted(nested) + nested).unbind(), strict=True):
            expected = F.linear(rounded(session, "_input_quantizer", part), converted.weight, model.bias)
            torch.testing.assert_close(found, expected + part)


OFFLOADS = {
    "cpu": lambda model, _: accelerate.cpu_offload(model, execution_device="cpu"),
    "disk": lambda model, path: accelerate.disk_offload(model, path, execution_device="cpu"),
    "dispatched": lambda model, path: accelerate.dispatch_model(
        model, {"transformer.h.0": "disk", **{x: "cpu" for x in GPT2_REST}}, main_device="cpu", offload_dir=path
    ),
    "preloaded": lambda model, _: accelerate.cpu_offload(model, "cpu", preload_module_classes=["GPT2Block"]),
}
GPT2_REST = ["transformer.wte", "transformer.wpe", "transformer.ln_f", "lm_head"]


@pytest.mark.parametrize("offload", OFFLOADS)
def test_an_offloaded_model_gives_what_a_whole_one_does(calibrated, offload, tmp_path):
    whole = GPT2LMHeadModel(GPT2Config(vocab_size=50, n_embd=16, n_layer=1, n_head=2)).eval()
    offloaded, ids = OFFLOADS[offload](copy.deepcopy(whole), tmp_path), torch.randint(50, (2, 6))
    session = calibrated(offloaded, ids)
    assert session.export("state") == calibrated(whole, ids).export("state")

    converted = convert(offloaded, session, [ids])
    assert offloaded.transformer.h[0].mlp.c_fc.weight.is_meta
    torch.save(converted, tmp_path / "model.pt")
    assert b"accelerate" not in (tmp_path / "model.pt").read_bytes()
    assert torch.equal(converted.to("cpu")(ids).logits, convert(whole, session)(ids).logits)


def test_offloaded_attention(calibrated):
    whole, x = encoder(), torch.randn(2, 5, 8)
    offloaded = accelerate.cpu_offload(copy.deepcopy(whole), "cpu", preload_module_classes=["MultiheadAttention"])
    session = calibrated(offloaded, x)
    assert session.export("state") == calibrated(whole, x).export("state")
    assert torch.equal(convert(offloaded, session, [x])(x), convert(whole, session)(x))


def test_weights_with_no_values_are_refused(calibrated):
    with pytest.raises(ValueError, match=r"0\.weight has no values.*load the model's weights"):
        calibrated(nn.Sequential(nn.Linear(2, 2, device="meta")), torch.ones(2))


def test_a_lazy_layers_weight_is_sent_once_it_exists(calibrated):
    model = nn.LazyLinear(3)
    found = calibrated(model, torch.randn(2, 4)).calibrator("_weight_quantizer")
    np.testing.assert_array_equal(found.amax, model.weight.detach().abs().amax(1))


@pytest.mark.parametrize("by_keyword", [True, False])
@pytest.mark.parametrize("settings", [{}, {"axis": 2}, {"method": "moments"}], ids=str)
def test_padding_is_left_out(client, calibrated, settings, by_keyword):
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = BertModel(BertConfig(vocab_size=50, **sizes), add_pooling_layer=False).eval()
    ids, mask = torch.randint(50, (2, 5)), (~PADDED).long()
    padded = calibrated(model, ids, {"attention_mask": mask} if by_keyword else mask, mask="attention_mask", **settings)
    alone = client.create_session()
    with calibrate(alone, model, **settings):
        model(ids[:1])
        model(ids[1:, :2])

    expected, found = alone.calibrators(), padded.calibrators()
    assert len(found) == 12
    for name, calibration in found.items():
        assert calibration.count == expected[name].count
        np.testing.assert_allclose(calibration.amax, expected[name].amax, rtol=1e-4)


class Layouts(nn.Module):
    def __init__(self):
        super().__init__()
        self.flat, self.turned, self.pooled = (nn.Linear(5, 5) for _ in range(3))

    def forward(self, x, padding=None):
        return self.flat(x.flatten(0, 1)), self.turned(x.transpose(0, 1)), self.pooled(x[:, 0])


def test_a_mask_from_a_function_fits_each_layout_of_tokens_and_no_other(calibrated):
    model, x = Layouts(), torch.randn(2, 5, 5)
    x[PADDED] = 1000
    session = calibrated(model, x, PADDED, mask=lambda x, padding: ~padding)
    for layer, seen in {"flat": x[~PADDED], "turned": x[~PADDED], "pooled": x[:, 0]}.items():
        assert_saw(session, f"{layer}._input_quantizer", seen)

    batches = [{"x": x, "padding": PADDED}]
    assert convert(model, session, batches, mask=lambda x, padding: ~padding).quantd_report["relative_error"] < 0.02
    with pytest.warns(UserWarning, match="far from the float one"):
        convert(model, session, batches)


def test_of_masks_with_one_shape_a_token_of_either_is_kept(calibrated):
    x = torch.randn(2, 5, 5)
    other = torch.tensor([[1, 0, 0, 0, 0], [1, 1, 1, 0, 0]])
    session = calibrated(Layouts(), x, mask=lambda x: (~PADDED, other))
    assert_saw(session, "flat._input_quantizer", torch.cat([x[0], x[1, :3]]))


def test_a_mask_that_cannot_work_is_reported(calibrated):
    x = torch.randn(2, 5, 5)
    with pytest.warns(UserWarning, match="no padding was left out: mask='attention_mask'"):
        calibrated(Layouts(), x, mask="attention_mask")
    with pytest.raises(TypeError, match="mask is a Tensor; give the name"):
        calibrated(Layouts(), x, mask=PADDED)
    with pytest.raises(ValueError, match="true at padding") as refusal:
        calibrated(encoder(), x, mask="src_key_padding_mask")

    model, x = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval(), torch.randn(2, 5, 8)
    advice = eval(str(refusal.value).partition("mask=")[2])
    session = calibrated(model, x, {"src_key_padding_mask": PADDED}, mask=advice)
    assert_saw(session, "self_attn._input_quantizer", x[~PADDED])


def test_the_export_loads_into_nvidias_quantizers(calibrated):
    """Model Optimizer names its quantizers without the leading underscore."""
    model, x = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Flatten(), nn.Linear(16, 2)), torch.randn(2, 3, 4, 4)
    exported = safetensors.torch.load(calibrated(model, x).export("pytorch_quantization"))
    theirs = mtq.quantize(copy.deepcopy(model), mtq.INT8_DEFAULT_CFG, lambda model: model(x))
    expected = theirs(x)
    assert len(exported) == 4
    for key, amax in exported.items():
        quantizer = theirs.get_submodule(key.removesuffix("._amax").replace("._", "."))
        quantizer.amax = torch.ones_like(quantizer.amax)
        quantizer.amax = amax
    assert torch.equal(theirs(x), expected)
