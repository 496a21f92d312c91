"""What `quantize` sums when it is given data, against hooks on the float model, and what it makes of that."""

import json

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from quantd.transformers import quantize
from quantd.transformers._solving import _blocks, _pass
from safetensors.torch import load_file
from support.architectures import MOST_WEIGHT_ERROR, distance, inputs_for, run
from transformers.pytorch_utils import Conv1D


def sequences(*lengths):
    random = torch.Generator().manual_seed(0)
    return [{"input_ids": torch.randint(5, 90, (1, length), generator=random)} for length in lengths]


DATA = sequences(*range(60, 68))
TOKENS = sum(range(60, 68))


@pytest.fixture
def summed(client, session, output):
    """Quantizes a subject, and gives the report, and each layer's moments as the daemon has them."""

    def call(subject, data=DATA, **options):
        options |= {"client": client, "session": session, "check": False, "progress": False}
        report = quantize(subject.folder, output, data=data, **options)
        state = safetensors.numpy.load(client.session(session).export("state"))
        moments = {}
        for number, entry in enumerate(json.loads(state["manifest"].tobytes())):
            if inputs := entry.get("inputs"):
                lower = np.zeros((inputs, inputs))
                lower[np.tri(inputs, dtype=bool)] = state[f"moments.{number}"]
                moments |= dict.fromkeys(entry["name"].split("+"), torch.tensor(lower + np.tril(lower, -1).T))
        return report, moments

    return call


def inputs_of(model, data, kinds=(torch.nn.Linear, Conv1D)):
    """For each module of these kinds, the arguments of each call."""
    seen, hooks = {}, []
    for name, module in model.named_modules():
        if isinstance(module, kinds):
            hooks.append(module.register_forward_pre_hook(lambda _, a, name=name: seen.setdefault(name, []).append(a)))
    for sample in data:
        run(model, sample)
    for hook in hooks:
        hook.remove()
    return seen


def gram(calls, first_weight=1):
    rows = [x.flatten(0, -2).double() for x, *_ in calls]
    return sum(x.T @ x + (first_weight - 1) * x[0].outer(x[0]) for x in rows)


def assert_sums(moments, model, data, attention=()):
    seen = inputs_of(model, data)
    assert moments
    for name, got in moments.items():
        assert distance(got, gram(seen[name], 100 if name.endswith(attention) else 1)) < 1e-5, name


def weights_in(folder):
    return (folder / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("model_type", "attention", "layers"),
    [
        ("llama", ("q_proj", "k_proj", "v_proj"), 14),
        ("gemma3_text", ("q_proj", "k_proj", "v_proj"), 14),  # Its blocks take different masks and positions.
        ("phi3", ("qkv_proj",), 8),
        ("gpt2", ("c_attn",), 8),
        ("opt", ("q_proj", "k_proj", "v_proj"), 12),  # Its MLP gets the tokens without their batch.
    ],
)
def test_the_sums_are_those_of_hooks(saved, summed, model_type, attention, layers):
    subject = saved(model_type)
    report, moments = summed(subject)
    assert_sums(moments, subject.model, DATA, attention)
    assert [(each["method"], each["tokens"]) for each in report["layers"]] == [("gptq", TOKENS)] * layers
    assert not any("whole model" in note for note in report["notes"])


def test_layers_that_share_an_input_share_a_calibrator(llama, summed, client, session):
    summed(llama)
    assert sum(bool(each.rows) for each in client.session(session).calibrators().values()) == 2 * 4


def test_a_block_that_is_used_twice_sums_both_uses(saved, summed):
    subject = saved("albert", "MaskedLM")
    report, moments = summed(subject)
    assert_sums(moments, subject.model, DATA)
    assert {layer["tokens"] for layer in report["layers"]} == {TOKENS, 2 * TOKENS}


def test_a_large_embedding_is_read_by_its_rows(saved, summed, monkeypatch):
    monkeypatch.setattr(_blocks, "_LARGE_EMBEDDING", 100)
    subject = saved("gemma3_text")  # It scales what it looks up.
    report, moments = summed(subject)
    assert_sums(moments, subject.model, DATA, ("q_proj", "k_proj", "v_proj"))
    assert not any("whole model" in note for note in report["notes"])


def test_only_one_block_has_weights_at_a_time(saved, summed, monkeypatch):
    held = []

    def count_and_suspend(block, *arguments, suspend=_pass._suspend):
        suspend(block)
        held.append([name for name, each in models[0].named_parameters() if each.untyped_storage().nbytes() > 4])
        assert {name.removeprefix(block)[0] for name in held[-1] if ".layers." in name} == {"."}

    models, forward = [], _pass._forward
    monkeypatch.setattr(_pass, "_forward", lambda model, inputs: (models.append(model), forward(model, inputs)))
    monkeypatch.setattr(_pass, "_suspend", count_and_suspend)
    summed(saved("llama", num_hidden_layers=3))
    # The embedding, the last norm and a block's nine, for each block and sample, and for the trial before them.
    assert list(map(len, held)) == [2 + 9] * 3 * (len(DATA) + 1)


def test_a_model_that_reaches_into_another_block_is_run_whole(llama, summed, monkeypatch):
    def forward(self, input_ids, original=transformers.LlamaForCausalLM.forward, **options):
        embedded = self.model.embed_tokens(input_ids) + self.model.layers[1].self_attn.o_proj.weight[0]
        return original(self, inputs_embeds=embedded, **options)

    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", forward)
    report, moments = summed(llama)
    assert_sums(moments, llama.model, DATA, ("q_proj", "k_proj", "v_proj"))
    assert any("whole model" in note and "outside that block" in note for note in report["notes"])


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen2_moe"])
def test_padding_changes_no_byte(saved, client, tmp_path, model_type):
    folder, ids = saved(model_type).folder, torch.zeros(len(DATA), 70, dtype=torch.long)
    for row, sample in enumerate(DATA):
        count = sample["input_ids"].numel()
        ids[row, slice(count) if row % 2 else slice(-count, None)] = sample["input_ids"]
    for name, data in {"plain": DATA, "padded": [{"input_ids": ids, "attention_mask": (ids > 0).long()}]}.items():
        report = quantize(folder, tmp_path / name, data=data, client=client, check=False, progress=False)
        assert report["solving"]["tokens"] == TOKENS
    assert weights_in(tmp_path / "plain") == weights_in(tmp_path / "padded")


def test_each_expert_sums_its_own_tokens(saved, summed):
    subject = saved("qwen3_moe")
    _, moments = summed(subject)
    for name, calls in inputs_of(subject.model, DATA, type(subject.model.model.layers[0].mlp.experts)).items():
        x, chosen = (torch.cat([call[number] for call in calls]) for number in (0, 1))
        for expert, matrix in enumerate(subject.model.get_submodule(name).gate_up_proj):
            own = x[(chosen == expert).any(1)]
            gate, up = (own @ matrix.T).chunk(2, 1)
            expected = {"gate_proj": own, "up_proj": own, "down_proj": torch.nn.functional.silu(gate) * up}
            for layer, rows in expected.items():
                assert distance(moments[f"{name}.{expert}.{layer}"], gram([[rows]])) < 1e-5


def test_experts_with_two_tokens_or_none_are_exported_and_named(saved, quantized):
    subject, data = saved("qwen3_moe", num_local_experts=8), sequences(2)
    report = quantized(subject, "W4A16", data=data)
    expected = {}
    for name, [call] in inputs_of(subject.model, data, type(subject.model.model.layers[0].mlp.experts)).items():
        for expert, count in enumerate(call[1].flatten().bincount(minlength=8).tolist()):
            expected |= {f"{name}.{expert}.{layer}_proj": count for layer in ("gate", "up", "down")}
    layers = {layer["name"]: layer for layer in report["layers"]}
    assert {0, 1, 2} <= set(expected.values())
    for name, count in expected.items():
        assert (layers[name]["tokens"], layers[name]["method"]) == (count, "gptq" if count > 1 else "mse")
        assert name in report["solving"]["few_tokens" if count else "no_tokens"]
    assert any("no token reached" in warning and ".experts." in warning for warning in report["warnings"])


def test_float16_activations_of_300_are_summed_in_float32(llama, saved, summed):
    model = llama.model.half()
    model.model.layers[0].post_attention_layernorm.weight.data.fill_(300)
    _, moments = summed(saved(model))
    assert moments["model.layers.0.mlp.up_proj"].max() > 100 * torch.finfo(torch.float16).max
    assert_sums(
        moments, type(model).from_pretrained(llama.folder, dtype=torch.float32), DATA, ("q_proj", "k_proj", "v_proj")
    )


@pytest.mark.parametrize("value", [torch.inf, 1e20])
def test_activations_that_cannot_be_squared_are_refused_by_layer(llama, saved, refused, value):
    llama.model.model.layers[1].post_attention_layernorm.weight.data[0] = value
    refused(r"input of model\.layers\.1\.mlp\.\w+.* too large", saved(llama.model).folder, data=DATA)


def test_an_input_that_is_always_zero_keeps_its_weights(llama, saved, quantized, client, session):
    llama.model.model.layers[0].post_attention_layernorm.weight.data[5] = 0
    quantized(saved(llama.model), "W4A16", data=DATA, session=session)
    name = "model.layers.0.mlp.up_proj.weight"
    assert client.session(session).weights()[name]["dead_inputs"] == 1
    column = torch.from_numpy(client.session(session).get_weights(name))[:, 5]
    assert distance(column, llama.model.get_parameter(name)[:, 5]) < 0.15


# A static scheme has no rounded twin, since it needs data. A Conv1D is solved only by channels or in groups.
@pytest.mark.parametrize(
    ("model_type", "scheme"),
    [("llama", scheme) for scheme in MOST_WEIGHT_ERROR if scheme not in ("FP8", "NVFP4")]
    + [("gpt2", scheme) for scheme in ("W8A16", "W8A8", "FP8_DYNAMIC", "W4A16", "W4A16_ASYM")],
)
def test_every_scheme_loads_and_beats_rounding(saved, quantized, client, output, tmp_path, model_type, scheme):
    subject = saved(model_type)
    report = quantized(subject, scheme, data=DATA)
    quantize(subject.folder, tmp_path / "rounded", scheme, client=client, check=False, progress=False)
    name, errors = report["layers"][0]["name"], []
    x = torch.cat([call[0][0] for call in inputs_of(subject.model, DATA)[name]])
    for folder in (output, tmp_path / "rounded"):
        loaded = type(subject.model).from_pretrained(folder)
        run(loaded, inputs_for(loaded))  # The first pass turns the codes into floats.
        weights = [each.get_submodule(name).weight.float() for each in (loaded, subject.model)]
        errors.append(distance(*(x @ (weight if model_type == "gpt2" else weight.T) for weight in weights)))
    assert errors[0] < errors[1]
    scales = torch.cat(
        [each.float().flatten() for key, each in load_file(output / "model.safetensors").items() if "scale" in key]
    )
    assert bool((scales < 0).any()) == (scheme in ("W4A16", "W8A16"))


def test_a_spare_sample_that_the_float_model_cannot_take_costs_only_the_measuring(llama, client, output):
    data = [*DATA[:2], {"input_ids": torch.tensor([[5, 10**6]])}]
    report = quantize(llama.folder, output, data=data, samples=2, client=client)
    assert (report["check"]["status"], report["comparison"]) == ("passed", None)
    assert any("not measured: the float model fails" in warning for warning in report["warnings"])


def test_a_block_that_only_a_later_sample_comes_back_to_is_named(saved, summed, monkeypatch):
    def forward(self, input_ids, original=transformers.LlamaForCausalLM.forward, **options):
        if input_ids.shape[1] == 67:
            hidden = self.model.embed_tokens(input_ids)
            for block in self.model.layers[:2]:
                block(hidden, position_embeddings=self.model.rotary_emb(hidden, torch.arange(67)[None]))
        return original(self, input_ids, **options)

    subject = saved("llama", num_hidden_layers=3)
    monkeypatch.setattr(transformers.LlamaForCausalLM, "forward", forward)
    assert any("came back to model.layers.0" in warning for warning in summed(subject)[0]["warnings"])


def test_the_result_is_measured_on_other_samples_if_there_are_any(llama, client, tmp_path):
    spare, spent = (quantize(llama.folder, tmp_path / str(n), data=DATA, samples=n, client=client) for n in (6, 8))
    assert spare["solving"]["tokens"] == sum(range(60, 66))
    assert (spare["solving"]["compared_on"], spare["comparison"]["predictions"]) == ("other samples", 65 + 66)
    assert spent["solving"]["compared_on"] == "the same samples"
    assert [any("flatters" in each for each in report["warnings"]) for report in (spare, spent)] == [False, True]


@pytest.mark.parametrize(
    ("scheme", "data", "warns"),
    [("W4A16", None, True), ("W4A16_ASYM", None, True), ("W8A16", None, False), ("W4A16", DATA, False)],
)
def test_rounding_to_4_bits_warns(llama, client, output, scheme, data, warns):
    report = quantize(llama.folder, output, scheme, data=data, client=client, check=False, progress=False)
    assert any("with no data" in warning for warning in report["warnings"]) == warns


def test_data_that_the_model_fails_on_is_refused(llama, refused):
    refused("float model fails on this data", llama.folder, data=[*DATA, {"input_ids": torch.tensor([[9999]])}])
    refused("nothing but padding", llama.folder, data=[DATA[0] | {"attention_mask": torch.zeros(1, 60)}])


def test_a_caller_may_be_in_inference_mode(llama, summed):
    with torch.inference_mode():
        report, _ = summed(llama, sequences(30, 40))
    assert {layer["tokens"] for layer in report["layers"]} == {70}


def test_a_solved_layer_is_judged_by_its_output(llama, saved, client, output):
    # Inputs that are nearly always zero take up the others' errors, at almost no cost.
    llama.model.model.layers[0].input_layernorm.weight.data[:32] = 1e-3
    report = quantize(saved(llama.model).folder, output, data=sequences(*[120] * 3), client=client, check=False)
    worst = min(report["layers"], key=lambda layer: layer["sqnr_db"])
    assert worst["sqnr_db"] < 10 < worst["output_sqnr_db"]
    assert not any("little is left" in warning for warning in report["warnings"])


@pytest.mark.parametrize(("tokens", "damping"), [(4, 1000), (32, 2), (128 * 6, 0.1)])
def test_fewer_tokens_get_more_damping(llama, summed, client, session, tokens, damping):
    summed(llama, sequences(*[min(tokens, 128)] * -(-tokens // 128)))
    assert client.session(session).weights()["model.layers.0.mlp.up_proj.weight"]["damping"] == damping
