"""Prompts and answers against the checkpoint's tokenizer.json, as the tokenizers library reads it."""

import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from PIL import Image
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, PreTrainedTokenizerFast

from genq_engine.frontend.loading.files import ModelFiles
from genq_engine.frontend.loading.tokenizer import load_tokenizer
from genq_engine.frontend.text.encoder import PromptEncoder
from genq_protocol import ModelError, Sampling
from tests.support.engines import add, generate, greedy, load, script
from tests.support.models import DISTILGPT2, SMOL, SMOLVLM, save_tiny
from tests.support.vision import save_tiny_vision

STEPS = "Steps:\n\n1. Boil"
TEXTS = [
    STEPS,
    " In 2024,  12345 cafe\u0301s sold 3.50 € tea .\n\n\t- don't",
    "日本語 🙂",
    "<s>a</s> b <unk> <pad> <mask> <|endoftext|>",
]
CLASSES = ["LlamaTokenizerFast", "GPT2Tokenizer", "Qwen2Tokenizer", "GemmaTokenizer", "GPTNeoXTokenizer", None]


def byte_level(bos=False):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(TEXTS[:2], trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), backend.pre_tokenizer])
    backend.decoder = decoders.ByteLevel()
    return with_markers(backend, bos)


def sentence_piece(bos=True):
    """Laid out as Llama 2's is."""
    backend = Tokenizer(models.BPE(byte_fallback=True))
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    trainer = trainers.BpeTrainer(special_tokens=[f"<0x{n:02X}>" for n in range(256)], show_progress=False)
    backend.train_from_iterator([word for text in TEXTS[:2] for word in text.split()], trainer)
    backend = Tokenizer.from_str(json.dumps(json.loads(backend.to_str()) | {"added_tokens": []}))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    backend.decoder = decoders.Sequence(steps)
    return with_markers(backend, bos)


def unigram():
    backend = Tokenizer(models.Unigram([("?", 0.0), *((piece, -1.0) for piece in ["▁", "Steps", "oil", "B", "1"])], 0))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    return with_markers(backend, bos=False)


def with_markers(backend, bos):
    backend.add_special_tokens(["<s>", "</s>"])
    if bos:
        special = [("<s>", backend.token_to_id("<s>"))]
        backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=special)
    return backend


def save(folder, backend, model_type="llama", **config):
    AutoConfig.for_model(model_type).save_pretrained(folder)
    return save_tokenizer(folder, backend, **config)


def save_tokenizer(folder, backend, **config):
    backend.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"bos_token": "<s>", "eos_token": "</s>"} | config))
    return str(folder)


def ours(model, vocab_size=10**5):
    return load_tokenizer(ModelFiles.locate(model), vocab_size).tokenizer


def encode(tokenizer, text):
    return PromptEncoder(tokenizer, 10**4).encode(text)


def test_a_numbered_list_has_the_ids_that_the_default_model_was_trained_on():
    assert encode(ours(SMOL), STEPS) == [21831, 42, 1116, 33, 30, 4499, 301]


@pytest.mark.parametrize("model", [SMOL, SMOLVLM, DISTILGPT2])
def test_real_checkpoints_encode_as_their_file_says(model):
    tokenizer, truth = ours(model), Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    assert [encode(tokenizer, text) for text in TEXTS] == [truth.encode(text).ids for text in TEXTS]
    assert tokenizer.eos_token_id is not None


@pytest.mark.parametrize("build", [byte_level, sentence_piece, unigram])
@pytest.mark.parametrize("declared", CLASSES)
@pytest.mark.parametrize("model_type", ["llama", "qwen2"])
def test_the_class_that_a_checkpoint_declares_changes_nothing(tmp_path, build, declared, model_type):
    truth = build()
    backend = ours(save(tmp_path, truth, model_type, tokenizer_class=declared)).backend_tokenizer
    for text in TEXTS:
        token_ids = truth.encode(text).ids
        assert backend.encode(text).ids == token_ids
        assert backend.decode(token_ids, False) == truth.decode(token_ids, False)


@pytest.mark.parametrize("build", [byte_level, sentence_piece])
def test_a_job_reads_and_writes_through_the_file_with_or_without_a_grammar(tmp_path, build):
    truth = build()
    save_tiny(tmp_path, tokenizer=PreTrainedTokenizerFast(tokenizer_object=truth), eos_token_id=None)
    engine = load(save_tokenizer(tmp_path, truth, tokenizer_class="LlamaTokenizerFast"))
    assert generate(engine, "a", Sampling(regex="Boil 12 €")).text == "Boil 12 €"
    script(engine, truth.encode(TEXTS[1], add_special_tokens=False).ids)
    assert generate(engine, "a", greedy(99)).text.strip() == TEXTS[1].strip()
    assert add(engine, "job", STEPS, greedy(1)).sequence.token_ids == truth.encode(STEPS).ids


@pytest.mark.parametrize("declared", ["LlamaTokenizerFast", "PreTrainedTokenizerFast"])
@pytest.mark.parametrize("in_config", [True, False, None])
@pytest.mark.parametrize("in_file", [True, False])
def test_a_prompt_gets_one_bos_if_either_file_asks_and_no_eos_from_the_config(tmp_path, in_file, in_config, declared):
    truth = byte_level(bos=in_file)
    tokenizer = ours(save(tmp_path, truth, tokenizer_class=declared, add_bos_token=in_config, add_eos_token=True))
    bos, plain = [truth.token_to_id("<s>")], truth.encode(STEPS, add_special_tokens=False).ids
    assert encode(tokenizer, STEPS) == (bos if in_file or in_config else []) + plain
    assert encode(tokenizer, "<s>" + STEPS) == bos + plain


def test_a_tokenizer_with_code_of_its_own_is_read_from_its_file(tmp_path):
    (tmp_path / "own.py").write_text("raise SystemExit")
    own = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}
    assert encode(ours(save(tmp_path, truth := byte_level(), **own)), STEPS) == truth.encode(STEPS).ids


def test_tokens_that_only_the_config_adds_get_the_ids_that_it_gives(tmp_path):
    truth = byte_level()
    size = truth.get_vocab_size()
    added = {size: "<think>", size + 3: "<call>", size + 9: "<past the embeddings>", 5: "<id is taken>"}
    listed = {token_id: {"content": text, "special": text == "<call>"} for token_id, text in added.items()}
    tokenizer = ours(save(tmp_path, truth, added_tokens_decoder=listed), vocab_size=size + 8)
    assert encode(tokenizer, "<think><call>") == [size, size + 3]
    assert tokenizer.backend_tokenizer.decode([size, size + 1, size + 3]) == "<think>"
    for text in ("<past the embeddings>", "<id is taken>"):
        assert encode(tokenizer, text) == truth.encode(text).ids


def test_markers_that_the_config_only_names_are_single_tokens(tmp_path):
    truth = byte_level()
    tokenizer = ours(save(tmp_path, truth, eos_token="<end>", additional_special_tokens=["<turn>"]))
    assert encode(tokenizer, "<end><turn>") == [tokenizer.eos_token_id, truth.get_vocab_size() + 1]


def test_the_config_never_overrules_the_file(tmp_path):
    truth = byte_level()
    truth.add_tokens([AddedToken("<turn>", normalized=False)])
    listed = {truth.token_to_id("<turn>"): {"content": "<turn>", "rstrip": True, "special": True}}
    config = {"added_tokens_decoder": listed, "pad_token": "e", "add_prefix_space": True, "split_special_tokens": True}
    backend = ours(save(tmp_path, truth, tokenizer_class="GPT2Tokenizer", **config)).backend_tokenizer
    token_ids = truth.encode(text := "Steps<turn>\n tea</s>").ids
    assert backend.encode(text).ids == token_ids
    assert backend.decode(token_ids) == truth.decode(token_ids)


def test_a_prompt_is_never_cut_padded_or_split_at_random(tmp_path):
    truth, for_training = byte_level(), byte_level()
    for_training.enable_truncation(2)
    for_training.enable_padding(length=99)
    for_training.model.dropout = 0.9
    assert encode(ours(save(tmp_path, for_training)), TEXTS[1]) == truth.encode(TEXTS[1]).ids


@pytest.mark.parametrize("add_bos", [False, True])
def test_a_checkpoint_with_only_a_vocabulary_and_merges_is_converted(tmp_path, add_bos):
    truth = byte_level()
    model = save(tmp_path, truth, "gpt2", tokenizer_class="GPT2Tokenizer", add_bos_token=add_bos)
    truth.model.save(model)
    Path(model, "tokenizer.json").unlink()
    tokenizer = ours(model)
    assert encode(tokenizer, "Steps: Boil") == [tokenizer.bos_token_id] * add_bos + truth.encode("Steps: Boil").ids


@pytest.mark.parametrize("model_type", ["gpt2", "llama", "qwen2"])
def test_a_checkpoint_with_no_tokenizer_is_refused(tmp_path, model_type):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(ModelError, match=r"no tokenizer\.json"):
        ours(str(tmp_path))


def test_a_vision_model_and_its_processor_follow_the_file(tmp_path):
    model = save_tiny_vision(tmp_path)
    truth = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    config = json.loads((tmp_path / "tokenizer_config.json").read_text())
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": "GemmaTokenizer"}))
    checkpoint = load(model).checkpoint
    assert encode(checkpoint.tokenizer, STEPS) == truth.encode(STEPS).ids
    layout = checkpoint.images.tower.lay_out(Image.new("RGB", (64, 64)))
    assert "\n\n<fake_token_around_image><global-img><image>" in truth.decode(layout.token_ids, False)
