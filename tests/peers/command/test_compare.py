"""compare's figures, against transformers' own losses and scipy's statistics."""

import json
import math
import shutil

import numpy as np
import psutil
import pytest
import safetensors.torch
import scipy.stats
import torch
import transformers as T
from quantd.transformers import compare

pytestmark = pytest.mark.filterwarnings("error:.*(much worse|made up|not quantized|fewer than)")


def loaded(auto, pair):
    return [auto.from_pretrained(folder).requires_grad_(False) for folder in pair]


def divergences(want, got):
    return scipy.stats.entropy(want.double().softmax(-1), got.double().softmax(-1), axis=-1)


def figure(value, standard_error):
    return pytest.approx({"value": value, "standard_error": standard_error}, rel=0.02)


def test_a_causal_model_on_windows_of_a_text(folders, tokenizer, texts, tmp_path):
    words = " ".join(texts).split()[:240]
    (tmp_path / "text").write_text(" ".join(words))
    result = compare(*folders("causal"), tmp_path / "text", samples=8, length=22)

    windows = tokenizer([" ".join(words[at : at + 20]) for at in range(0, 240, 30)], return_tensors="pt").input_ids
    models = loaded(T.AutoModelForCausalLM, folders("causal"))
    before, after = (np.array([model(ids[None], labels=ids[None]).loss for ids in windows]) for model in models)
    want, got = (model(windows).logits[:, :-1] for model in models)
    kl, same = divergences(want, got).mean(1), (want.argmax(-1) == got.argmax(-1)).double().mean(1).numpy()

    assert (result["task"], result["samples"], result["predictions"]) == ("causal_lm", 8, 8 * 21)
    for name, losses in (("float_perplexity", before), ("quantized_perplexity", after)):
        assert result[name]["value"] == pytest.approx(math.exp(losses.mean()), rel=1e-5)
        assert result[name]["standard_error"] == pytest.approx(math.exp(losses.mean()) * scipy.stats.sem(losses), 1e-3)
    assert result["perplexity_change"] == figure(math.expm1((after - before).mean()), scipy.stats.sem(after - before))
    assert result["kl_divergence"] == figure(kl.mean(), scipy.stats.sem(kl))
    assert result["top1_agreement"] == figure(same.mean(), scipy.stats.sem(same))
    assert result["relative_error"] is None


def test_a_short_text_is_used_once(folders, texts, tmp_path):
    (tmp_path / "text").write_text("\n".join(texts))
    result = compare(*folders("causal"), tmp_path / "text", samples=1000, length=16)
    assert result["predictions"] - result["samples"] == len(" ".join(texts).split())


def test_the_standard_error_of_unequal_samples_is_the_bootstraps(folders, tokenizer, texts):
    [model, _] = loaded(T.AutoModelForCausalLM, folders("causal"))
    rows = [tokenizer(text, return_tensors="pt").input_ids for text in texts]
    counts = np.array([ids.numel() - 1 for ids in rows])
    losses = np.array([model(ids, labels=ids).loss for ids in rows]) * counts
    draws = np.random.default_rng(0).integers(len(rows), size=(20000, len(rows)))
    spread = np.exp(losses[draws].sum(1) / counts[draws].sum(1)).std()

    perplexity = compare(*folders("causal"), texts)["float_perplexity"]
    assert perplexity["value"] == pytest.approx(math.exp(losses.sum() / counts.sum()), rel=1e-5)
    assert perplexity["standard_error"] == pytest.approx(spread, rel=0.1)


@pytest.mark.parametrize(("kind", "side"), [("causal", "left"), ("causal", "right"), ("encoder", "right")])
def test_padding_is_left_out(folders, tokenizer, texts, kind, side):
    batches = (tokenizer(texts[at : at + 4], padding=True, padding_side=side, return_tensors="pt") for at in (0, 4, 8))
    padded, alone = compare(*folders(kind), batches), compare(*folders(kind), texts)
    assert (padded["samples"], padded["predictions"]) == (12, alone["predictions"])
    name = "kl_divergence" if kind == "causal" else "relative_error"
    assert padded[name] == figure(**alone[name])


def test_a_masked_model_is_asked_for_tokens_that_it_cannot_see(folders, tokenizer, texts):
    seen = []

    def watch(module, inputs):
        if isinstance(module, torch.nn.Embedding) and module.num_embeddings == 100:
            seen.append(inputs[0].clone())

    with torch.nn.modules.module.register_module_forward_pre_hook(watch):
        result = compare(*folders("masked"), texts)

    [model, _] = loaded(T.AutoModelForMaskedLM, folders("masked"))
    loss = count = 0
    for text, masked in zip(texts, seen[::2], strict=True):
        is_masked = masked == tokenizer.mask_token_id
        labels = tokenizer(text, return_tensors="pt").input_ids.where(is_masked, -100)
        loss, count = loss + model(masked, labels=labels).loss * is_masked.sum(), count + is_masked.sum()
    assert result["predictions"] == count
    assert 0.13 < count / len(" ".join(texts).split()) < 0.17
    assert result["float_perplexity"]["value"] == pytest.approx(math.exp(loss / count), rel=1e-4)


def test_an_encoder_decoder_with_labels(folders, tokenizer, texts):
    batch = tokenizer(texts, text_target=texts[::-1], padding=True, return_tensors="pt")
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    result = compare(*folders("seq2seq"), [batch])
    losses = [model(**batch).loss for model in loaded(T.AutoModelForSeq2SeqLM, folders("seq2seq"))]
    assert [result[name]["value"] for name in ("float_perplexity", "quantized_perplexity")] == pytest.approx(
        np.exp(losses), rel=1e-4
    )


def test_an_encoder_decoder_without_labels_decodes_the_float_models_answer(folders, tokenizer, texts):
    [model, _] = loaded(T.AutoModelForSeq2SeqLM, folders("seq2seq"))
    rows = [tokenizer(text, return_tensors="pt").input_ids for text in texts[:8]]
    labelled = [{"input_ids": ids, "labels": model.generate(ids, max_new_tokens=32)[:, 1:]} for ids in rows]
    result, expected = compare(*folders("seq2seq"), texts[:8]), compare(*folders("seq2seq"), labelled)
    assert result["predictions"] == expected["predictions"]
    assert result["float_perplexity"] == figure(**expected["float_perplexity"])


def test_a_classifier_takes_a_text_file_line_by_line(folders, tokenizer, texts, tmp_path):
    (tmp_path / "text").write_text("\n\n".join(texts))
    result = compare(*folders("classifier"), tmp_path / "text")
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    models = loaded(T.AutoModelForSequenceClassification, folders("classifier"))
    kl = divergences(*(model(**batch).logits for model in models))
    assert (result["task"], result["predictions"], result["float_perplexity"]) == ("classification", 12, None)
    assert result["kl_divergence"] == figure(kl.mean(), scipy.stats.sem(kl))


@pytest.mark.parametrize(("kind", "auto"), [("encoder", T.AutoModel), ("scorer", T.AutoModelForSequenceClassification)])
def test_a_model_without_a_distribution_gets_a_relative_error(folders, tokenizer, texts, kind, auto):
    result = compare(*folders(kind), texts)
    rows = [tokenizer(text, return_tensors="pt") for text in texts]
    want, got = (torch.cat([model(**row)[0].flatten() for row in rows]) for model in loaded(auto, folders(kind)))
    assert result["relative_error"]["value"] == pytest.approx(float((got - want).norm() / want.norm()), rel=1e-3)
    assert (result["task"], result["kl_divergence"]) == ("features", None)


def test_images_come_from_a_data_loader(folders):
    images = torch.randn(12, 3, 16, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(images, torch.zeros(12)), batch_size=4)
    result = compare(*folders("vision"), loader, samples=2)
    assert (result["task"], result["samples"]) == ("classification", 8)
    assert compare(*folders("vision"), [{"pixel_values": list(images)}])["samples"] == 12
    with pytest.raises(ValueError, match=r"does not read text.*pixel_values"):
        compare(*folders("vision"), ["a picture"])
    with pytest.raises(ValueError, match="float model fails on this data"):
        compare(*folders("vision"), [images[0]])


def damaged(folder, copy, change):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    shutil.copytree(folder, copy)
    safetensors.torch.save_file(change(tensors), copy / "model.safetensors", {"format": "pt"})
    return copy


@pytest.mark.parametrize("factor", [-3, math.nan])
@pytest.mark.parametrize("kind", ["causal", "masked", "seq2seq", "classifier", "encoder"])
def test_a_broken_model_is_never_passed_in_silence(folders, texts, tmp_path, kind, factor):
    source, sound = folders(kind)
    broken = damaged(
        sound, tmp_path / "out", lambda all: {k: v * factor if "scale" in k else v for k, v in all.items()}
    )
    with pytest.warns(UserWarning, match="much worse.*NaN" if math.isnan(factor) else "much worse"):
        result = compare(source, broken, texts[:8])
    assert "much worse" in json.dumps(result, allow_nan=False)


def test_missing_weights_are_named(folders, texts, tmp_path):
    source, sound = folders("causal")
    lacking = damaged(sound, tmp_path / "out", lambda all: {k: v for k, v in all.items() if k != "model.norm.weight"})
    with pytest.warns(UserWarning, match="lacks model.norm.weight"):
        compare(source, lacking, texts)


def test_one_sample_has_no_standard_error(folders, texts):
    with pytest.warns(UserWarning, match="fewer than 8 samples"):
        assert compare(*folders("causal"), texts[:1])["kl_divergence"]["standard_error"] is None


def test_a_wrong_pair_is_named(folders, texts):
    source, output = folders("causal")
    with pytest.raises(ValueError, match="name the float model first"):
        compare(output, source, texts)
    with pytest.raises(ValueError, match="made from"):
        compare(folders("classifier")[0], folders("scorer")[1], texts)
    with pytest.warns(UserWarning, match="is not quantized"):
        assert compare(source, source, texts)["kl_divergence"]["value"] == 0


def test_models_that_do_not_fit_are_refused(folders, texts, monkeypatch):
    with pytest.raises(ValueError, match="device gpu cannot be used"):
        compare(*folders("causal"), texts, device="gpu")
    scarce = psutil.virtual_memory()._replace(available=1000)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: scarce)
    with pytest.raises(ValueError, match="more memory"):
        compare(*folders("causal"), texts, device="cpu")
