"""A checkpoint that cannot be served is refused with its true cause, and one that can has a steady fingerprint."""

import json
import shutil
import socket
import time
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from huggingface_hub import HfApi, constants, hf_api
from safetensors.torch import load_file, save_file
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

from genq_engine import EngineSettings
from genq_engine.models.checkpoint import load_checkpoint
from genq_protocol import ModelError
from tests.support.engines import load
from tests.support.hub import COMMIT, Repository, serve_hub
from tests.support.models import DISTILGPT2, FAMILIES, SMOL, byte_tokenizer, save_tiny

NAME = "org/model"


@pytest.fixture
def folder(tiny, tmp_path):
    return Path(shutil.copytree(tiny, tmp_path / "model"))


def use_hub(monkeypatch, url):
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(hf_api.api, "endpoint", url)
    monkeypatch.setattr("transformers.utils.hub._hf_api", HfApi(url))


@pytest.fixture
def repository(folder, tmp_path, monkeypatch):
    """`folder`, served as `NAME` to a user who has no token and an empty cache."""
    monkeypatch.delenv("HF_TOKEN", raising=False)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("huggingface_hub.utils._http.time", Mock(wraps=time, sleep=Mock()))  # No wait between retries.
    with serve_hub() as (url, repositories):
        use_hub(monkeypatch, url)
        repositories[NAME] = Repository(folder)
        yield repositories[NAME]


@pytest.fixture(params=["folder", "hub"])
def model(request, folder):
    """The name that `folder` is loaded by."""
    return NAME if request.param == "hub" and request.getfixturevalue("repository") else str(folder)


def refusal(model, **settings):
    with pytest.raises(ModelError) as error:
        load(str(model), **settings)
    assert "\n" not in str(error.value)
    return str(error.value)


def checkpoint(model, dtype=None):
    return load_checkpoint(EngineSettings(model=str(model), dtype=dtype), torch.device("cpu"))[0]


def keep_only(folder, *names):
    """Files that it does not have are made empty."""
    for path in folder.iterdir():
        if path.name not in names:
            path.unlink()
    for name in names:
        (folder / name).touch()


@pytest.mark.parametrize("has_base", [True, False])
def test_a_peft_adapter_is_refused_and_its_base_is_not_served(model, folder, has_base):
    if not has_base:
        keep_only(folder)
    (folder / "adapter_config.json").write_text(
        json.dumps({"peft_type": "LORA", "base_model_name_or_path": "org/base"})
    )
    assert "PEFT adapter" in (message := refusal(model))
    assert "merge_and_unload" in message


def test_an_adapter_is_noticed_without_its_config(folder):
    (folder / "adapter_model.bin").touch()
    assert "PEFT adapter" in refusal(folder)


def test_an_adapter_is_noticed_among_the_weights(folder):
    adapter = {"model.layers.0.mlp.up_proj.lora_A.default.weight": torch.ones(2, 48)}
    save_file(load_file(folder / "model.safetensors") | adapter, folder / "model.safetensors", {"format": "pt"})
    assert "LoRA adapter" in refusal(folder)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (["model-q4.gguf"], "GGUF"),
        (["config.json", "model-q4.gguf"], "GGUF"),
        (["config.json", "pytorch_model-00001-of-00002.bin"], "pickles"),
        (["config.json", "model.onnx"], "ONNX"),
        (["params.json", "consolidated.safetensors"], "Mistral's own format"),
        (["model_index.json"], "diffusers"),
        (["config.json", "tokenizer.json"], "no model.safetensors"),
        (["config.json", "model.safetensors"], "no tokenizer.json"),
        (["README.md"], "no config.json"),
    ],
)
def test_a_checkpoint_without_the_files_that_we_read_is_told_what_it_has(model, folder, files, cause):
    keep_only(folder, *files)
    assert cause in refusal(model)


def test_a_path_beside_the_checkpoint_is_pointed_to_it(folder):
    assert "subfolder model does" in refusal(folder.parent)
    assert "it is a file" in refusal(folder / "model.safetensors")


def test_weights_that_did_not_all_arrive_are_named(model, folder):
    stock = AutoModelForCausalLM.from_pretrained(folder)
    stock.save_pretrained(folder, max_shard_size="100KB")
    (folder / "model.safetensors").unlink(missing_ok=True)
    shard = max(folder.glob("model-*"))
    shard.unlink()
    assert f"lacks {shard.name}" in refusal(model)
    shard.write_text("version 1\noid sha256:0\nsize 99\n")
    assert f"{shard.name} is cut short, damaged, or only a Git LFS pointer" in refusal(model)


@pytest.mark.parametrize(
    ("auto_class", "model_type", "tied", "cause"),
    [
        (AutoModel, "bert", True, "encoder-only model (bert), for embeddings"),
        (AutoModel, "distilbert", True, "encoder-only"),
        (AutoModel, "llama", False, "no language-model head, so it is an embedding model"),
        (AutoModel, "t5", True, "encoder-decoder"),
        (AutoModelForSequenceClassification, "bert", True, "classifier"),
        (AutoModelForSequenceClassification, "llama", False, "reward model (LlamaForSequenceClassification)"),
        (AutoModelForSequenceClassification, "llama", True, "reward model"),
        (AutoModelForTokenClassification, "gpt2", True, "classifier"),
    ],
)
def test_a_model_that_does_not_write_text_is_told_what_it_is(tmp_path, auto_class, model_type, tied, cause):
    sizes = {"vocab_size": 259, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model(model_type, tie_word_embeddings=tied, **sizes)
    auto_class.from_config(config).save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)
    assert cause in (message := refusal(tmp_path))
    assert "generates text" in message


def test_an_embedding_model_is_refused_though_it_has_a_language_models_weights(model, folder):
    (folder / "modules.json").write_text(json.dumps([{"type": "sentence_transformers.models.Pooling"}]))
    assert "it is an embedding model" in refusal(model)


@pytest.mark.parametrize(("config", "cause"), [({"model_type": "new"}, "no model type new"), ({}, "no model_type")])
def test_an_unknown_type_of_model_is_named(folder, config, cause):
    (folder / "config.json").write_text(json.dumps(config))
    assert cause in refusal(folder)


@pytest.mark.parametrize("public", [(), ("config.json",)])
def test_a_gated_model_is_told_to_ask_for_access(repository, monkeypatch, public):
    repository.refusal, repository.public = (401, "GatedRepo"), public
    assert "it is gated. Ask for access" in (message := refusal(NAME))
    assert "set HF_TOKEN" in message
    monkeypatch.setenv("HF_TOKEN", "made-up")
    repository.refusal = 403, "GatedRepo"
    assert "it is gated. Ask for access" in (message := refusal(NAME))
    assert "your token" in message


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        ((401, "RepoNotFound"), "If it is private, set HF_TOKEN"),
        ((403, ""), "refused access to it (HTTP 403)"),
        ((429, ""), "limiting requests"),
        ((503, ""), "an error (HTTP 503)"),
    ],
)
def test_the_hubs_refusal_is_explained(repository, answer, cause):
    repository.refusal = answer
    assert cause in refusal(NAME)


@pytest.mark.usefixtures("repository")
def test_a_wrong_name_is_told_from_a_wrong_revision():
    assert "nor a model on the hub. Check the name" in refusal("org/misspelt")
    assert "no such branch, tag or commit" in refusal(NAME, revision="v9")
    assert "Check the path" in refusal("/no/such/folder")


@pytest.mark.usefixtures("repository")
def test_a_hub_out_of_reach_is_told_from_offline_mode(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # It does not listen, so connections are refused.
        use_hub(monkeypatch, f"http://127.0.0.1:{closed.getsockname()[1]}")
        assert "could not be reached" in refusal(NAME)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
        assert "offline mode is on" in refusal(NAME)


def test_weights_that_were_never_downloaded_are_not_said_to_be_missing(repository, monkeypatch):
    repository.refusal, repository.public = (503, ""), ("config.json",)
    assert "HTTP 503" in refusal(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "offline mode is on" in refusal(NAME)


@pytest.mark.parametrize("answer", [(401, "GatedRepo"), (503, ""), "offline"])
def test_a_downloaded_model_loads_though_the_hub_would_not_serve_it_now(repository, tmp_path, monkeypatch, answer):
    assert checkpoint(NAME).revision == COMMIT
    for name in ("adapter_config.json", "modules.json"):  # As in a cache that another program filled.
        (marker,) = (tmp_path / "cache").glob(f"*/.no_exist/*/{name}")
        marker.unlink()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", answer == "offline")
    repository.refusal = answer
    assert checkpoint(NAME).fingerprint == checkpoint(repository.folder).fingerprint


@pytest.mark.parametrize(
    ("name", "stored"), [(SMOL, "2956ce113b65148ca85cf662b2126c73"), (DISTILGPT2, "39b01b5652ee4d1b063581e2b42af5ad")]
)
def test_fingerprints_are_those_that_stored_jobs_hold(name, stored):
    assert checkpoint(name).fingerprint == stored


@pytest.mark.parametrize("family", ["llama", "mixtral"])
@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16])
def test_the_dtype_at_load_does_not_change_the_fingerprint(tmp_path, family, stored):
    model_type, config = FAMILIES[family]
    stock = AutoModelForCausalLM.from_pretrained(save_tiny(tmp_path / "first", model_type, **config), dtype=stored)
    stock.model.norm.weight.data[0] = 1e-7  # Too small for float16 to hold exactly.
    stock.save_pretrained(tmp_path, max_shard_size="100KB")
    byte_tokenizer().save_pretrained(tmp_path)
    assert len({checkpoint(tmp_path, dtype).fingerprint for dtype in (None, "float32", "bfloat16", "float16")}) == 1
