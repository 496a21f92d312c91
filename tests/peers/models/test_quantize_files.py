"""What is read from a model's folder, what is written, and what is refused."""

import json
import math
import os
import pickle
import shutil
import signal
import threading
import time

import huggingface_hub
import pytest
import torch
import transformers as T
from quantd import Client, Unreachable
from quantd.transformers import _output, _quantize, _transfer, quantize
from safetensors.torch import load_file, save_file

DOWN = "model.layers.0.mlp.down_proj.weight"
OWN_CODE = """
import transformers

class OwnConfig(transformers.LlamaConfig):
    model_type = "own"

class OwnModel(transformers.LlamaForCausalLM):
    config_class = OwnConfig
"""


def change_tensors(folder, **changes):
    """A change of None takes the tensor out."""
    tensors = load_file(folder / "model.safetensors") | changes
    save_file({name: each for name, each in tensors.items() if each is not None}, folder / "model.safetensors")


def change_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def shard(subject):
    (subject.folder / "model.safetensors").unlink()
    subject.model.save_pretrained(subject.folder, max_shard_size="100KB")
    return sorted(subject.folder.glob("model-*"))


def files_in(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


def test_shards_are_found_by_their_index(llama, quantized, output):
    shard(llama)
    save_file({DOWN: torch.zeros(64, 128)}, llama.folder / "model-00009-of-00009.safetensors")
    quantized(llama)
    assert not list(output.glob("model-*"))


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle_gives_the_same_bytes_as_safetensors(saved, quantized, client, output, tmp_path, is_zip):
    subject = saved("llama", tie_word_embeddings=True)
    quantize(subject.folder, tmp_path / "expected", "W8A16", client=client, check=False)
    (subject.folder / "model.safetensors").unlink()
    tensors = subject.model.state_dict()
    tensors[DOWN] = tensors[DOWN].T.contiguous().T
    torch.save(tensors, subject.folder / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    quantized(subject)
    assert files_in(output) == files_in(tmp_path / "expected")
    assert (output / "model.safetensors").read_bytes() == (tmp_path / "expected" / "model.safetensors").read_bytes()


def test_a_pickle_that_would_run_code_is_not_run(llama, refused, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    (llama.folder / "model.safetensors").unlink()
    (llama.folder / "pytorch_model.bin").write_bytes(pickle.dumps(MakesFolder(), protocol=2))
    refused("holds more than tensors", llama.folder)
    assert not (tmp_path / "ran").exists()


def test_the_output_is_sharded_and_aligned(saved, quantized, output, monkeypatch):
    monkeypatch.setattr(_output, "SHARD_BYTES", 40_000)
    monkeypatch.setattr(_transfer, "_BATCH_BYTES", 40_000)
    subject = saved("llama", intermediate_size=101)
    quantized(subject, "W8A8")
    index = json.loads((output / "model.safetensors.index.json").read_text())
    places, total = {}, 0
    for file in output.glob("*.safetensors"):
        content = file.read_bytes()
        length = int.from_bytes(content[:8], "little")
        header = json.loads(content[8 : 8 + length])
        for name, tensor in load_file(file).items():
            assert (8 + length + header[name]["data_offsets"][0]) % tensor.element_size() == 0
            places[name] = file.name
            total += tensor.nbytes
    assert index == {"metadata": {"total_size": total}, "weight_map": places}
    assert len(set(places.values())) > 3


def test_other_files_come_along_and_copies_of_the_weights_do_not(llama, quantized, output, tmp_path):
    wanted = {"README.md", "own.tiktoken", "1_Pooling/config.json", "2_Dense/model.safetensors", "voice.pt"}
    unwanted = {"tf_model.h5", "pytorch_model.bin", "onnx/model.onnx", "onnx/config.json", ".git/HEAD"}
    for name in wanted | unwanted:
        (llama.folder / name).parent.mkdir(exist_ok=True)
        (llama.folder / name).write_text(name)
    llama.model.save_pretrained(llama.folder / "checkpoint-500")
    # The Hub's cache holds links to files that lie elsewhere.
    for name in ("README.md", "model.safetensors"):
        (llama.folder / name).symlink_to((llama.folder / name).rename(tmp_path / f"blob-{name}"))
    assert "left out" in quantized(llama)["notes"][-1]
    ours = {"config.json", "model.safetensors", "model.safetensors.index.json", "quantd_report.json"}
    assert files_in(output) == wanted | ours | {"generation_config.json"}
    assert all((output / name).read_text() == name and not (output / name).is_symlink() for name in wanted)


def test_only_the_files_that_are_needed_come_from_the_hub(llama, client, output, tmp_path, monkeypatch):
    shards = {file.name for file in shard(llama)}
    for name in ("pytorch_model.bin", "flax_model.msgpack", "model-00009-of-00009.safetensors", "vocab.json"):
        (llama.folder / name).write_text(name)
    cache = tmp_path / "cache"
    cache.mkdir()

    def download(_, allow_patterns):
        for file in (file for pattern in allow_patterns for file in llama.folder.glob(pattern)):
            shutil.copy(file, cache)
        return cache

    tree = [
        huggingface_hub.RepoFile(path=each.name, size=each.stat().st_size, oid="") for each in llama.folder.iterdir()
    ]
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_tree", lambda *_, recursive: tree)
    assert quantize("someone/llama", output, "W8A16", client=client)["model"] == "someone/llama"
    others = {"config.json", "generation_config.json", "model.safetensors.index.json", "vocab.json"}
    assert files_in(cache) == shards | others
    assert llama.fault(output, "W8A16") is None


def test_the_config_keeps_its_values_and_their_types(saved, quantized, output):
    subject = saved("t5", "Seq2SeqLM")
    quantized(subject)
    before, after = (json.loads((folder / "config.json").read_text()) for folder in (subject.folder, output))
    del after["quantization_config"]
    assert repr(after) == repr(before) and "'initializer_factor': 1.0" in repr(after)


def test_a_models_own_code_runs_only_if_it_is_trusted(llama, refused, client, output):
    (llama.folder / "own.py").write_text(OWN_CODE)
    auto_map = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    change_config(llama.folder, model_type="own", architectures=["OwnModel"], auto_map=auto_map)
    refused("trust_remote_code", llama.folder)
    report = quantize(llama.folder, output, client=client, trust_remote_code=True)
    assert report["architecture"] == "OwnModel" and report["check"]["forward"]
    assert type(T.AutoModelForCausalLM.from_pretrained(output, trust_remote_code=True)).__name__ == "OwnModel"


def test_a_nan_in_a_kept_tensor_is_named(llama, client, output):
    change_tensors(llama.folder, **{"model.norm.weight": torch.tensor([1.0] * 63 + [math.nan])})
    report = quantize(llama.folder, output, client=client)
    assert "NaN in model.norm.weight" in report["warnings"][0]
    assert not report["check"]["forward"]


@pytest.mark.parametrize("name", ["F16", "BF16", "F32", "F64"])
@pytest.mark.parametrize("sign", [1, -1])
def test_a_nan_of_either_sign_is_told_from_an_infinity(name, sign):
    dtype = T.modeling_utils.str_to_torch_dtype[name]
    for value in (math.nan, math.inf, torch.finfo(dtype).max):
        tensor = torch.tensor([-1, value, 1], dtype=dtype).copysign(torch.tensor([-1, sign, 1], dtype=dtype))
        piece = tensor.view(torch.uint8).numpy().tobytes()
        assert _transfer._has_nan(piece, _transfer.Entry(name, (3,), len(piece))) == math.isnan(value)


def test_a_missing_pooler_is_only_a_warning(saved, client, output):
    subject = saved(
        T.BertModel(T.BertConfig(vocab_size=9, hidden_size=96, num_hidden_layers=1), add_pooling_layer=False)
    )
    assert "missing pooler.dense.bias" in quantize(subject.folder, output, client=client)["warnings"][-2]


def test_a_tensor_of_a_newer_type_that_the_model_does_not_load_is_kept(llama, client, output):
    change_tensors(llama.folder, table=torch.arange(8, dtype=torch.uint8).view(torch.float8_e8m0fnu))
    quantize(llama.folder, output, client=client)
    assert load_file(output / "model.safetensors")["table"].view(torch.uint8).tolist() == list(range(8))


@pytest.mark.parametrize(
    ("cause", "tensor"),
    [
        (f"already partly quantized, as {DOWN} is float8", torch.ones(64, 128).to(torch.float8_e4m3fn)),
        (f"already partly quantized, as {DOWN} is I8", torch.ones(64, 128, dtype=torch.int8)),
        (rf"{DOWN} is \[64, 64\] in the checkpoint, and \[64, 128\]", torch.ones(64, 64)),
        (f"missing {DOWN}", None),
        (f"damaged.*{DOWN}", torch.full((64, 128), math.inf)),
    ],
)
def test_an_unfit_tensor_is_refused(llama, refused, cause, tensor):
    change_tensors(llama.folder, **{DOWN: tensor})
    refused(cause, llama.folder)


@pytest.mark.parametrize(
    ("cause", "damage"),
    [
        ("already quantized", lambda folder: change_config(folder, quantization_config={"quant_method": "fp8"})),
        ("no config.json", lambda folder: (folder / "config.json").unlink()),
        ("config.json cannot be read", lambda folder: (folder / "config.json").write_text("{")),
        ("BOM", lambda folder: (folder / "config.json").write_text("{}", encoding="utf-8-sig")),
        ("upgrade transformers", lambda folder: change_config(folder, model_type="unheard_of")),
        ("no model.safetensors", lambda folder: (folder / "model.safetensors").unlink()),
        ("safetensors cannot be read", lambda folder: os.truncate(folder / "model.safetensors", 100_000)),
        ("git lfs pull", lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs.github")),
        ("adapter", lambda folder: (folder / "adapter_config.json").write_text("{}")),
        ("no folder", lambda folder: folder.rename(folder.with_name("elsewhere"))),
    ],
)
def test_an_unfit_folder_is_refused(llama, refused, cause, damage):
    damage(llama.folder)
    refused(cause, llama.folder)


def test_a_missing_shard_is_named(llama, refused):
    lost = shard(llama)[1]
    lost.unlink()
    refused(f"missing the shard {lost.name}", llama.folder)


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("NVFP4 needs data, .*; give some with --data, or choose NVFP4A16", {"scheme": "NVFP4"}),
        ("int4 is unknown", {"scheme": "int4"}),
        ("no groups", {"scheme": "W8A8", "group_size": 64}),
        ("positive whole number", {"group_size": 0}),
        ("nothing to quantize.*exclude less", {"exclude": ["model"]}),
        ("device nowhere cannot be used", {"device": "nowhere"}),
        ("give data", {"samples": 8}),
        ("data is empty", {"data": []}),
    ],
)
def test_bad_options_are_refused_before_the_daemon_is_called(llama, refused, cause, options):
    refused(cause, llama.folder, client=object(), **options)


def test_a_glob_must_match_unless_it_is_one_of_the_daemons_defaults(llama, refused, quantized):
    refused(r"'\*visoin\*', which matches nothing", llama.folder, exclude=["*mlp*", "*visoin*"])
    quantized(llama, exclude=["*mlp*", "*wpe.weight"])


def test_a_model_of_convolutions_is_refused(saved, refused):
    config = T.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1])
    refused("nothing to quantize.*a convolution.*ONNX", saved(T.ResNetForImageClassification(config)).folder)


def test_an_existing_output_is_left_alone(llama, client):
    before = files_in(llama.folder)
    with pytest.raises(ValueError, match="already exists"):
        quantize(llama.folder, llama.folder, client=client)
    assert files_in(llama.folder) == before


def test_a_session_is_kept_only_if_it_is_named(llama, quantized, refused, client, session, tmp_path):
    before = {each.id for each in client.sessions()}
    quantize(llama.folder, tmp_path / "temporary", client=client, check=False)
    assert {each.id for each in client.sessions()} == before
    quantize(llama.folder, tmp_path / "named", client=client, check=False, session=session)
    assert len(client.session(session).weights()) == 14
    refused("holds other weights", llama.folder, session=session, exclude="*.mlp")
    quantized(llama, "W8A8", session=session)


def test_the_temporary_session_would_expire(llama, quantized, monkeypatch):
    seen = []
    monkeypatch.setattr(_quantize, "upload", lambda *given: (seen.append(given[0].info()), _transfer.upload(*given)))
    quantized(llama)
    assert seen[0]["ttl_seconds"] == 6 * 60 * 60


@pytest.mark.parametrize("step", ["encode_header", "read_pieces"])
def test_ctrl_c_while_uploading_or_writing_leaves_nothing(llama, client, output, monkeypatch, step):
    real = getattr(_transfer, step)

    def interrupted(*arguments):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return real(*arguments)

    monkeypatch.setattr(_transfer, step, interrupted)
    before = {each.id for each in client.sessions()}
    with pytest.raises(KeyboardInterrupt):
        quantize(llama.folder, output, client=client)
    assert not any(output.parent.iterdir())
    assert {each.id for each in client.sessions()} == before


def test_ctrl_c_while_a_thread_starts_leaves_nothing(llama, client, output, monkeypatch):
    real_start, real_send, started = threading.Thread.start, _transfer.send_weights, []

    def interrupted_start(thread):
        real_start(thread)
        if not thread.daemon:  # The progress bar's thread is a daemon thread, and a pool's threads are not.
            started.append(thread)
            time.sleep(0.1)
            raise KeyboardInterrupt

    def send_too_late_to_stop(session, weights, query, stop):
        time.sleep(0.5)
        return real_send(session, weights, query, threading.Event())

    def upload(*given):
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", interrupted_start)
            _transfer.upload(*given)

    monkeypatch.setattr(_quantize, "upload", upload)
    monkeypatch.setattr(_transfer, "send_weights", send_too_late_to_stop)
    before = {each.id for each in client.sessions()}
    with pytest.raises(KeyboardInterrupt):
        quantize(llama.folder, output, client=client)
    (thread,) = started
    thread.join(30)
    assert not thread.is_alive()
    assert {each.id for each in client.sessions()} == before


def test_a_daemon_that_dies_leaves_nothing(llama, start_daemon, output, monkeypatch):
    daemon = start_daemon()
    monkeypatch.setattr(_quantize, "upload", lambda *given: (_transfer.upload(*given), daemon.kill()))
    with pytest.raises(Unreachable):
        quantize(llama.folder, output, client=Client(daemon.url, retry_seconds=0))
    assert not any(output.parent.iterdir())


@pytest.mark.parametrize("progress", [True, False])
def test_progress_is_all_that_is_printed(llama, client, output, capfd, progress):
    capfd.readouterr()
    quantize(llama.folder, output, client=client, progress=progress)
    printed = capfd.readouterr()
    bars = {line.partition(":")[0] for line in printed.err.splitlines() if line}
    assert not printed.out and bars == ({"quantizing", "writing", "checking"} if progress else set())


def test_data_gives_a_comparison(llama, quantized, output):
    report = quantized(llama, data=({"input_ids": torch.arange(start, start + 9)[None]} for start in range(8)))
    assert report["comparison"]["samples"] == 8 and report["comparison"]["output"] == str(output)
    assert json.loads((output / "quantd_report.json").read_text()) == report
