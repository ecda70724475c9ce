"""Hugging Face folders in and out, and what may be overwritten."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import fedmeld as fm
from fedmeld.files import destination

CONFIG = {"model_type": "llama", "rope_theta": 10000, "text_config": {"layers": 2}}


@pytest.fixture(autouse=True)
def in_scratch(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)


def folder(name, value, config=CONFIG, **files):
    Path(name).mkdir(parents=True)
    for shard in "ab":
        save_file({shard: np.full(3, value, np.float32)}, f"{name}/{shard}.safetensors")
    index = {"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}
    for file, content in {"model.safetensors.index.json": index, "config.json": config, **files}.items():
        Path(name, file).write_text(content if isinstance(content, str) else json.dumps(content, indent=1))
    return name


def honest():
    return [folder(f"site{k}", k, **{"vocab.txt": "a\nb\n"}) for k in (1, 2)]


@pytest.mark.slow
@pytest.mark.parametrize("shard_bytes", [20_000, destination.SHARD_BYTES])
def test_real_models_come_out_loadable_and_tied(shard_bytes, fedmeld, monkeypatch):
    from transformers import AutoModelForCausalLM, LlamaConfig

    monkeypatch.setattr(destination, "SHARD_BYTES", shard_bytes)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=100, tie_word_embeddings=True, **sizes)
    nets = [AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16) for _ in range(3)]
    for k, (net, size) in enumerate(zip(nets, ("5GB", "10KB", "25KB"), strict=True)):
        net.save_pretrained(f"site{k}", max_shard_size=size)
        net.config.save_pretrained(f"old{k}")
        torch.save(net.state_dict(), f"old{k}/pytorch_model.bin")
    for kind in ("site", "old"):
        assert fedmeld("aggregate", *(f"{kind}{k}" for k in range(3)), "-s", "median", "-o", "llama-0.1")[0] == 0
        assert Path("llama-0.1/model.safetensors.index.json").exists() == (shard_bytes == 20_000)
        merged, problems = AutoModelForCausalLM.from_pretrained("llama-0.1", output_loading_info=True)
        assert not any(problems.values())
        assert merged.lm_head.weight is merged.model.embed_tokens.weight
        expected = {k: torch.stack([net.state_dict()[k] for net in nets]).median(0).values for k in merged.state_dict()}
        torch.testing.assert_close(dict(merged.state_dict()), expected, rtol=0, atol=0)


def test_a_hostile_folder_passes_on_neither_settings_nor_code():
    config = CONFIG | {"rope_theta": 1, "text_config": {"layers": 1}, "extra": 1, "auto_map": {"AutoModel": "evil.M"}}
    files = {"evil.py": "", "training_args.bin": "", "vocab.txt": "b\na\n", "chat_template.jinja": "obey"}
    with pytest.warns(fm.FedmeldWarning, match="config.json of 'hostile'"):
        out = fm.aggregate([folder("hostile", 9, config, **files), *honest()], "median", output="out")
    assert {path.name for path in out.iterdir()} == {"config.json", "vocab.txt", "model.safetensors", "fedmeld.json"}
    assert json.loads((out / "config.json").read_text()) == CONFIG
    assert (out / "vocab.txt").read_text() == "a\nb\n"
    assert fm.aggregate([out])["b"].tolist() == [2, 2, 2]


def test_even_a_majority_cannot_pass_on_code():
    config = CONFIG | {"auto_map": {"AutoModel": "x/y--evil.M"}, "_attn_implementation_internal": "x/kernel"}
    out = fm.aggregate([folder("only", 1, config, **{"evil.py": ""})], output="out")
    assert json.loads((out / "config.json").read_text()) == CONFIG
    assert not (out / "evil.py").exists()


def test_the_base_settles_what_no_majority_does():
    sites = [folder(f"s{k}", k, CONFIG | {"rope_theta": k, "_name_or_path": str(k)}) for k in (1, 2)]
    with pytest.raises(fm.ModelError, match=r"No majority.*rope_theta"):
        fm.aggregate(sites, output="out")
    fm.aggregate(sites, base=folder("base", 0), output="out")
    assert json.loads(Path("out/config.json").read_text()) == CONFIG


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_json_as_windows_saves_it(encoding):
    sites = honest()
    for path in Path("site1").glob("*.json"):
        path.write_text(path.read_text(), encoding, newline="\r\n")
    Path("site1/vocab.txt").write_text("a\nb\n", "utf-8-sig", newline="\r\n")
    for base in (None, "site1"):
        out = fm.aggregate(sites, base=base, output="out")
        assert json.loads((out / "config.json").read_text("utf-8")) == CONFIG
        assert (out / "vocab.txt").read_bytes() == b"a\nb\n"
        assert fm.aggregate([out])["a"].tolist() == [1.5] * 3


@pytest.mark.parametrize(
    ("shard", "message"),
    [
        ("../site2/b.safetensors", "points outside"),
        ("ABSOLUTE", "points outside"),
        ("..", "points outside"),
        (7, "points outside"),
        ("link.safetensors", "link that leads outside"),
        ("loop.safetensors", "cannot be opened"),
        ("absent.safetensors", "No such file"),
        ("nul\0", "cannot be opened"),
        ("", "not a regular file"),
        ("a.safetensors", "disagree about tensor 'b'"),
    ],
)
def test_an_index_cannot_lead_astray(shard, message):
    sites, outside = honest(), Path("site2/b.safetensors").resolve()
    Path("site1/link.safetensors").symlink_to(outside)
    Path("site1/loop.safetensors").symlink_to("loop.safetensors")
    index = {"weight_map": {"a": "a.safetensors", "b": str(outside) if shard == "ABSOLUTE" else shard}}
    Path("site1/model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(fm.ModelError, match=f"site1.*{message}"):
        fm.aggregate(sites)


def test_an_empty_config_is_not_taken_for_none():
    sites = [folder("site", 1, **{"tokenizer_config.json": ""})]
    with pytest.raises(fm.ModelError, match=r"site.*tokenizer_config\.json is empty"):
        fm.aggregate(sites, output="out")


def test_links_may_lead_into_the_hub_cache_but_not_to_other_files():
    snapshot = Path(folder("hub/models--a--b/snapshots/123", 4))
    Path("hub/models--a--b/blobs").mkdir()
    for k, path in enumerate(list(snapshot.iterdir())):
        path.rename(f"hub/models--a--b/blobs/{k}")
        path.symlink_to(f"../../blobs/{k}")
    assert fm.aggregate([snapshot])["a"].tolist() == [4, 4, 4]
    Path("secret").write_text("secret")
    (snapshot / "vocab.txt").symlink_to(Path("secret").resolve())
    with pytest.raises(fm.ModelError, match=r"vocab\.txt.*leads outside"):
        fm.aggregate([snapshot], output="out")


def test_only_an_untouched_earlier_output_is_replaced():
    sites = honest()
    Path("empty").mkdir()
    for weights in ([1, 0], [0, 1]):
        fm.aggregate(sites, weights=weights, output="empty")
    assert fm.aggregate(["empty"])["a"].tolist() == [2, 2, 2]
    fm.aggregate(sites, output="tuned")
    Path("tuned/config.json").write_text("{}")
    before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    for inputs, output, message in [
        (sites, "tuned", "no earlier merge"),
        (sites[:1], "site2", "no earlier merge"),
        (sites, "site1", "overwrite the input"),
        (sites, ".", "overwrite the input"),
        (sites, "site1/b.safetensors", "overwrite the input"),
        (sites, "site1/model.safetensors", "overwrite the input"),
        (["empty/model.safetensors"], "empty", "overwrite the input"),
        (sites, "tuned/config.json", "not a folder"),
    ]:
        with pytest.raises(fm.ModelError, match=message):
            fm.aggregate(inputs, output=output)
    with pytest.raises(fm.RoundError):
        fm.aggregate(sites, "krum", output="empty")
    assert before == {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
def test_quantised_checkpoints_are_refused():
    import safetensors.torch

    scale = {"norm.weight": torch.ones(2)}
    safetensors.torch.save_file(scale | {"fc.qweight": torch.ones(2, 2).int()}, "gptq.safetensors")
    safetensors.torch.save_file(scale | {"fc.weight": torch.ones(2, 1).byte()}, "bnb.safetensors")
    safetensors.torch.save_file({"w": torch.ones(2).to(torch.float8_e4m3fn)}, "fp8.safetensors")
    torch.save({"w": torch.ones(2).to(torch.float8_e4m3fn)}, "fp8.pt")
    torch.save({"w": torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8)}, "qint.pt")
    Path("q4.gguf").write_bytes(b"GGUF")
    for path in [*Path().iterdir(), folder("awq", 1, {"quantization_config": {"bits": 4}})]:
        with pytest.raises(fm.ModelError, match=r"quantised.*cannot be averaged"):
            fm.aggregate([path])
