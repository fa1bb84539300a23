"""Loads a tokenizer that encodes and decodes exactly as the checkpoint's tokenizer.json says.

transformers' classes take only the vocabulary from that file, and build the rest as their family usually has it. That
gives other ids for a checkpoint that differs from its family, and nonsense for one that names the wrong class. So
transformers supplies the chat template and the names of the special tokens, and the file supplies the tokenizer itself.
"""

from pathlib import Path
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer, models, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.models.auto.tokenization_auto import get_tokenizer_config

from genq_engine.frontend.loading.files import ModelFiles
from genq_protocol import ModelError

# A chat template may spell these out. It has no use for padding or masks, whose text must stay ordinary text.
_MARKER_NAMES = ("bos_token", "eos_token")


class LoadedTokenizer(NamedTuple):
    tokenizer: Any
    identity: bytes  # The tokenizer's part of the model's fingerprint.


def load_tokenizer(files: ModelFiles, vocab_size: int) -> LoadedTokenizer:
    """`vocab_size` is the number of tokens that the model has embeddings for."""
    tokenizer_file = files.find("tokenizer.json")
    tokenizer = _load_beside_file(files) if tokenizer_file else _convert_older_files(files)
    # Stored jobs hold fingerprints of the vocabulary as transformers reads it, so this comes before any change.
    identity = repr((sorted(tokenizer.get_vocab().items()), tokenizer.chat_template)).encode()
    if tokenizer_file:
        _follow_file(tokenizer, tokenizer_file, get_tokenizer_config(files.name, **files.options), vocab_size)
    _turn_off_training_settings(tokenizer.backend_tokenizer)
    return LoadedTokenizer(tokenizer, identity)


def _load_beside_file(files: ModelFiles) -> Any:
    """The checkpoint's own class is tried first, because it knows the special tokens that the config leaves out."""
    try:
        tokenizer = AutoTokenizer.from_pretrained(files.name, **files.options)
    except OSError:  # Trouble with the hub or the disk must not decide which class is used.
        raise
    except Exception:  # The class may be the checkpoint's own code, or fail on another kind of vocabulary.
        tokenizer = None
    if isinstance(tokenizer, PreTrainedTokenizerFast):
        return tokenizer
    return PreTrainedTokenizerFast.from_pretrained(files.name, **files.options)


def _convert_older_files(files: ModelFiles) -> Any:
    missing = "it has no tokenizer.json, nor files that transformers can convert to one. Save its tokenizer beside it."
    try:
        tokenizer = AutoTokenizer.from_pretrained(files.name, **files.options)
    except (ValueError, ImportError) as error:
        raise ModelError(f"{missing} transformers says: {error}") from None
    # With no files at all, some classes give a tokenizer that has only their special tokens.
    if not isinstance(tokenizer, PreTrainedTokenizerFast) or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise ModelError(missing)
    return tokenizer


def _follow_file(tokenizer: Any, path: Path, config: dict[str, Any], vocab_size: int) -> None:
    """`config` is tokenizer_config.json. It may add to what the file says, but never overrules it."""
    backend = Tokenizer.from_file(str(path))
    in_file = backend.get_added_tokens_decoder()
    for token_id, token in sorted(_declared_tokens(tokenizer, backend, config).items()):
        if token_id < vocab_size and token_id not in in_file:
            _add_token(backend, token_id, token)
    for name, text in tokenizer.special_tokens_map.items():
        if backend.token_to_id(text) is None:  # Usually a default of the class, which this model never saw.
            setattr(tokenizer, name, None)
    if config.get("add_bos_token") and tokenizer.bos_token:
        _start_with_bos(backend, tokenizer.bos_token)
    tokenizer._tokenizer = backend  # `backend_tokenizer` has no setter.


def _declared_tokens(tokenizer: Any, backend: Tokenizer, config: dict[str, Any]) -> dict[int, AddedToken]:
    """The added tokens that the checkpoint's other files list, by id."""
    markers = {str(token) for token in tokenizer.extra_special_tokens}
    for name in _MARKER_NAMES:
        text = getattr(tokenizer, name)
        if text and (config.get(name) or backend.token_to_id(text) is not None):
            markers.add(text)
    numbered: dict[int, AddedToken] = tokenizer.init_kwargs.get("added_tokens_decoder", {})
    markers -= {token.content for token in numbered.values()}
    named = {token_id: token for token_id, token in tokenizer.added_tokens_decoder.items() if token.content in markers}
    return named | numbered


def _add_token(backend: Tokenizer, token_id: int, token: AddedToken) -> None:
    """Does nothing if tokenizer.json has another use for the token's text or its id."""
    known_id = backend.token_to_id(token.content)
    if known_id is None and backend.id_to_token(token_id) is None:
        # A new token always gets the next free id, so the ids before its own are filled first.
        gap = range(backend.get_vocab_size(), token_id)
        backend.add_special_tokens([f"<|unused {spare_id}|>" for spare_id in gap])
        backend.add_tokens([token])
    elif known_id == token_id:
        backend.add_tokens([token])


def _start_with_bos(backend: Tokenizer, bos: str) -> None:
    """Some checkpoints, such as DeepSeek's, ask for BOS only in their config."""
    if backend.num_special_tokens_to_add(is_pair=False) == 0:
        special_tokens = [(bos, backend.token_to_id(bos))]
        backend.post_processor = processors.TemplateProcessing(single=[bos, "$A"], special_tokens=special_tokens)


def _turn_off_training_settings(backend: Tokenizer) -> None:
    """A prompt is never cut or padded, and has the same ids on every worker."""
    backend.no_truncation()
    backend.no_padding()
    if isinstance(backend.model, models.BPE):
        backend.model.dropout = None
