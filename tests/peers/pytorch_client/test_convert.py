"""quantd.torch.convert: its arithmetic beside the daemon's, the copy that it returns, and its report."""

import copy
import io
import threading

import numpy as np
import pytest
import safetensors.torch
import samples
import torch
from quantd import Client
from quantd.torch import calibrate, convert
from torch import nn
from torch.nn.utils import parametrizations, prune
from transformers import AutoModel

INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in range(2, 17)]
FLOATS = ["float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"]
SCHEMES = {
    **{
        convention: [
            *({"dtype": dtype, "symmetric": symmetric} for dtype in INTEGERS for symmetric in (True, False)),
            *({"dtype": dtype} for dtype in FLOATS),
            *({"dtype": "int4", "narrow_range": True, "symmetric": symmetric} for symmetric in (True, False)),
            {"unsigned": True},
        ]
        for convention in ("onnx", "pytorch")
    },
    "pytorch_quantization": [*({"dtype": dtype} for dtype in INTEGERS), {"narrow_range": False}],
    **{convention: [{"dtype": "float8_e4m3fn"}] for convention in ("compressed_tensors", "modelopt", "torchao")},
}


def rounded(session, name, tensor):
    return torch.from_numpy(session.fake_quantize(tensor, name=name).copy())


def assert_same_bits(found, expected, *context):
    assert torch.equal(found.contiguous().view(torch.int32), expected.view(torch.int32)), context


def net():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.ConvTranspose2d(4, 6, 2), nn.AdaptiveAvgPool2d(1)
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(), nn.Linear(6, 8)).eval()


@pytest.mark.parametrize("axis", [None, -1, (2, 0)], ids=str)
@pytest.mark.parametrize("convention", SCHEMES)
def test_every_scheme_has_the_daemons_bits(calibrated, convention, axis):
    model = nn.Identity()
    for scheme in SCHEMES[convention]:
        is_unsigned = "unsigned" in scheme or (convention == "pytorch_quantization" and "uint" in str(scheme))
        seen = (torch.randn(2, 50, 4) + 0.5) * torch.tensor([3, 0.01, 1e-9, 0])
        seen = seen.abs() if is_unsigned else seen
        session = calibrated(model, seen, select=lambda *_: True, convention=convention, axis=axis, **scheme)

        # These multiples of the scale are ties of the integers, and of every binade of the floats.
        steps = torch.cat([torch.arange(300) / 2, (torch.arange(32) * 2.0 ** torch.arange(-12, 14)[:, None]).flatten()])
        scale = torch.tensor(session.calibrator("_input_quantizer").scale)
        ties = (
            torch.cat([steps, -steps])[:, None] * (scale[:, None] if scale.ndim == 2 else scale) * torch.ones(2, 1, 4)
        )
        x = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), seen, seen * 1e30], 1)
        x = x.abs() if is_unsigned else x
        assert_same_bits(convert(model, session)(x), rounded(session, "_input_quantizer", x), scheme)


@pytest.mark.parametrize("name", ["resnet18", "dinov2"])
def test_each_layer_of_a_real_model_has_the_daemons_bits(calibrated, name):
    model = samples.resnet18() if name == "resnet18" else AutoModel.from_pretrained("facebook/dinov2-small").eval()
    seen, new = (torch.from_numpy(batch) for batch in samples.image_batches(range(2)))
    session = calibrated(model, seen, symmetric=False)
    converted = convert(model, session)
    calibrators, inputs, outputs = session.calibrators(), {}, {}
    layers = {converted.get_submodule(layer): layer for layer in {x.rpartition(".")[0] for x in calibrators}}
    for module in layers:
        module.register_forward_pre_hook(lambda m, args: inputs.update({layers[m]: args[0].clone()}), prepend=True)
        module.register_forward_hook(lambda m, _, output: outputs.update({layers[m]: output.clone()}))

    with torch.no_grad():
        converted(new)
        assert len(outputs) == {"resnet18": 22, "dinov2": 73}[name]
        for layer, output in outputs.items():
            twin = copy.deepcopy(model.get_submodule(layer))
            if hasattr(twin, "weight"):
                twin.weight.copy_(rounded(session, f"{layer}._weight_quantizer", twin.weight))
            x = inputs[layer].copy_(
                rounded(session, f"{layer}._input_quantizer", inputs[layer])
            )  # It keeps its strides.
            assert torch.equal(output, twin(x)), layer


def test_the_copy_needs_no_daemon_and_can_be_saved_and_moved(start_daemon):
    daemon, x = start_daemon(), torch.randn(2, 3, 8, 8)
    model = nn.Sequential(net(), nn.TransformerEncoderLayer(8, 2, 16)).eval()
    before, floats = copy.deepcopy(model.state_dict()), model(x)
    with Client(daemon.url) as client:
        sessions = client.create_session(), client.create_session()
        for session, batch in zip(sessions, (x, x * 5), strict=True):
            with calibrate(session, model):
                model(batch)
        converted, other = convert(model, sessions[0], [x]), convert(model, sessions[1])
    daemon.stop()

    expected = converted(x)
    assert not torch.equal(expected, floats)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(model(x), floats)

    file = io.BytesIO()
    torch.save(converted, file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert loaded.quantd_report == converted.quantd_report
    assert not torch.equal(other(x), expected)
    other.load_state_dict(safetensors.torch.load(safetensors.torch.save(converted.state_dict())))
    for twin in loaded, other, copy.deepcopy(converted):
        assert torch.equal(twin(x), expected)

    assert loaded.bfloat16()(x.bfloat16()).dtype == torch.bfloat16
    assert torch.equal(loaded[0][0]._input_quantizer.scale, converted[0][0]._input_quantizer.scale)
    assert other.to("meta")(x.to("meta")).shape == expected.shape
    assert all(tensor.is_meta for tensor in other.state_dict().values())
    assert torch.equal(converted(x), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_other_float_types_are_rounded_in_float32(calibrated, dtype):
    model, x = nn.Linear(16, 4).to(dtype), torch.randn(8, 16).to(dtype)
    session = calibrated(model, x)
    weight = rounded(session, "_weight_quantizer", model.weight).to(dtype)
    expected = nn.functional.linear(rounded(session, "_input_quantizer", x).to(dtype), weight, model.bias)
    assert torch.equal(convert(model, session, [x])(x), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("convention", ["onnx", "compressed_tensors", "modelopt", "torchao"])
def test_float8_of_a_16_bit_input_has_the_daemons_bits(calibrated, convention, dtype):
    model, x = nn.Identity(), torch.randn(2000, 4).to(dtype)
    seen = x * torch.tensor([1, 0.3, 1e-7, 0], dtype=dtype)
    session = calibrated(model, seen, select=lambda *_: True, dtype="float8_e4m3fn", convention=convention, axis=1)
    assert_same_bits(convert(model, session)(x).float(), rounded(session, "_input_quantizer", x).to(dtype).float())


def test_weights_take_settings_of_their_own(calibrated):
    model, x = nn.Linear(16, 4), torch.randn(8, 16)
    weight = model.weight.detach()
    converted = convert(model, calibrated(model, x, weights={"dtype": "int4", "convention": "pytorch"}))
    zeros = torch.zeros(4, dtype=torch.int32)
    expected = torch.fake_quantize_per_channel_affine(weight, weight.abs().amax(1) / 7.5, zeros, 0, -8, 7)
    assert torch.equal(converted.weight, expected)

    converted = convert(model, calibrated(model, x, weights={"dtype": "float8_e4m3fn", "axis": None}))
    scale = weight.abs().max() / 448
    assert torch.equal(converted.weight, (weight / scale).to(torch.float8_e4m3fn).float() * scale)
    assert torch.equal(convert(model, calibrated(model, x, weights=False)).weight, weight)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "wrap",
    [
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        lambda layer: prune.l1_unstructured(layer, "weight", 0.5),
    ],
)
def test_a_computed_weight_is_quantized_and_the_original_still_runs(calibrated, wrap):
    model, x = wrap(nn.Linear(16, 4)).eval(), torch.randn(8, 16)
    session = calibrated(model, x)
    floats = model(x)
    weight = rounded(session, "_weight_quantizer", model.weight)
    converted = convert(model, session)
    torch.save(converted, io.BytesIO())
    assert torch.equal(converted(x), nn.functional.linear(rounded(session, "_input_quantizer", x), weight, model.bias))
    assert torch.equal(model(x), floats)


def test_the_input_of_a_container_is_quantized_once(calibrated):
    model, x = nn.Sequential(nn.Sequential(nn.Tanh(), nn.Tanh())), torch.randn(8)
    session = calibrated(model, x, select=lambda name, _: name == "0")
    assert torch.equal(convert(model, session)(x), rounded(session, "0._input_quantizer", x).tanh().tanh())


def test_the_copy_of_a_compiled_model_does_not_run_the_float_models_code(calibrated):
    model, x = torch.compile(net(), backend="eager"), torch.randn(2, 3, 8, 8)
    with torch.no_grad():
        model(x)
        expected = convert(model._orig_mod, calibrated(model._orig_mod, x))(x)
        converted = convert(model, calibrated(model, x), [x])
        assert torch.equal(converted(x), expected)
        assert torch.equal(copy.deepcopy(converted)(x), expected)
        assert torch.equal(torch.compile(converted._orig_mod, backend="eager")(x), expected)


def test_histograms_are_read_again(calibrated):
    model, x = nn.Linear(100, 4), torch.randn(100, 100)
    session = calibrated(model, x, method="entropy")
    amax = convert(model, session, percentile=90)._input_quantizer.amax.item()
    assert amax == pytest.approx(np.percentile(x.abs(), 90), rel=0.002)
    assert convert(model, session, method="max")._input_quantizer.amax == x.abs().max()
    with pytest.raises(ValueError, match="has none; leave them out, or calibrate a new session"):
        convert(model, calibrated(model, x), method="mse")


def test_the_report_measures_outputs_and_layers(calibrated):
    model, batches = net(), [torch.randn(2, 3, 8, 8) for _ in range(3)]
    session = calibrated(model, torch.cat(batches))
    unmeasured = convert(model, session).quantd_report
    assert unmeasured == {"relative_error": None, "outputs": {}, "compared_batches": 0, "layers": [], "warnings": []}

    labels = torch.zeros(2)
    converted = convert(model.train(), session, iter([batches[0].numpy(), [batches[1], labels], {"input": batches[2]}]))
    assert model[1].training and converted[1].training and model[1].num_batches_tracked == 0
    report, x = converted.quantd_report, torch.cat(batches)

    def error(end):
        want, got = model.eval()[:end](x), converted.eval()[:end](x)
        return ((got - want).norm() / want.norm()).item()

    layers = {layer["name"]: layer for layer in report["layers"]}
    assert report["outputs"] == {"output": pytest.approx(error(8), rel=1e-3)}
    assert (report["compared_batches"], set(layers), layers["0"]["operator"]) == (3, {"0", "3", "4", "7"}, "Conv2d")
    assert layers["0"]["added_error"] == pytest.approx(error(1), rel=1e-3)
    assert layers["3"]["added_error"] == pytest.approx(max(error(4) - error(3), 0), abs=1e-5)
    assert layers["3"]["sqnr_db"] == pytest.approx(-20 * np.log10(error(4)), abs=0.01)


def test_a_poor_result_names_its_layer_and_the_way_out_works(calibrated):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Sequential(nn.Linear(8, 8)), nn.Linear(8, 8)), torch.randn(32, 8)
    with torch.no_grad():  # One huge channel, which the next layer ignores, takes up all of that layer's range.
        model[0].bias[0], model[1][0].weight[:, 0] = 1000, 0
    session = calibrated(model, x)
    with pytest.warns(UserWarning, match=r"add most are 1\.0\b.*exclude=") as caught:
        report = convert(model, session, [x]).quantd_report
    assert [(str(each.message), each.filename) for each in caught] == [(report["warnings"][0], __file__)]
    for exclude in ["1.0"], "1", "*.0":
        mended = convert(model, session, [x], exclude=exclude)
        assert 0 < mended.quantd_report["relative_error"] < 0.02
        assert torch.equal(mended[1](x), model[1](x))


def test_an_offset_in_the_logits_does_not_hide_a_poor_result(calibrated):
    model, x = nn.Sequential(nn.Linear(8, 8)), torch.randn(32, 8)
    model[0].bias.data -= 100
    session = calibrated(model, x, dtype="int2")
    with pytest.warns(UserWarning, match="as softmax does.*add most are 0;") as caught:
        converted = convert(model, session, [x])
    assert converted.quantd_report["relative_error"] < 0.01
    want, got = (logits - logits.mean(1, keepdim=True) for logits in (model(x), converted(x)))
    assert f"off by {(got - want).norm() / want.norm():.0%}" in str(caught[0].message)


def test_what_cannot_be_followed_is_named(calibrated):
    model, ids = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 4)), torch.arange(9)
    session = calibrated(model, ids, select=lambda name, _: name != "")
    session.calibrate({"1._k_quantizer": [1.0], "gone._input_quantizer": [1.0]})
    session.calibrate(model[0].weight, name="0._weight_quantizer")
    session.reset("1._input_quantizer")
    session.delete_calibrator("2._input_quantizer")
    model[3].weight.data *= 2
    with pytest.warns(UserWarning) as caught:
        converted = convert(model, session)
    assert [str(each.message) for each in caught] == converted.quantd_report["warnings"]
    assert [warning.partition(";")[0].rpartition(", as ")[2] for warning in converted.quantd_report["warnings"]] == [
        "they name no input or weight of a layer: 1._k_quantizer, gone._input_quantizer",
        "they have seen no value: 1._input_quantizer",
        "their inputs are indices: 0._input_quantizer",
        "only their weights are calibrated: 2",
        "those have changed since they were calibrated: 3._weight_quantizer",
    ]
    assert torch.equal(converted[0](ids), rounded(session, "0._weight_quantizer", model[0].weight))


class Classes(nn.Linear):
    def forward(self, x):
        return super().forward(x).argmax(-1)


def test_an_output_that_cannot_be_compared_is_reported(calibrated):
    model, x = Classes(4, 4), torch.randn(2, 4)
    with pytest.warns(UserWarning, match="holds no float tensor"):
        assert convert(model, calibrated(model, x), [x]).quantd_report["relative_error"] is None


def test_bad_input_is_refused(client, calibrated):
    model, x = nn.Sequential(nn.Linear(4, 4)), torch.randn(2, 4)
    session = calibrated(model, x)
    with pytest.raises(ValueError, match=r"nothing to quantize.*run this same model"):
        convert(model, client.create_session())
    with pytest.raises(ValueError, match=r"nothing to quantize"):
        convert(model[0], session)
    with pytest.raises(ValueError, match=r"0\._weight_quantizer was calibrated with the channels \[4\].*\[3, 4\]"):
        convert(nn.Sequential(nn.Linear(4, 3)), session)
    with pytest.raises(ValueError, match="'fc', which matches no layer"):
        convert(model, session, exclude=["fc"])
    with pytest.raises(TypeError, match="put it in a list"):
        convert(model, session, x)
    with pytest.raises(ValueError, match="`batches` is empty"):
        convert(model, session, iter([]))
    with pytest.raises(ValueError, match="converted already"):
        convert(convert(model, session), session)
    with pytest.raises(ValueError, match="after the `with` block"), calibrate(client.create_session(), model):
        convert(model, session)
    with pytest.raises(ValueError, match="too wide for a float32 scale"):
        convert(model, calibrated(model, torch.tensor([3e38, -3e38, 0, 0]), symmetric=False))
    model.lock = threading.Lock()
    with pytest.raises(TypeError, match=r"cannot be copied.*lock"):
        convert(model, session)
