"""Loads a draft model, and refuses one whose tokens are not those of the model that it would draft for."""

from typing import Any, NamedTuple

from genq_engine.executor.draft_executor import DraftModelExecutor
from genq_engine.executor.hardware import break_even_context
from genq_engine.frontend.loading.failures import explained
from genq_engine.kernels import Kernels
from genq_engine.kernels.batch import StepLimits
from genq_engine.models.checkpoint import Checkpoint, load_checkpoint
from genq_engine.models.decoder import Decoder, build_decoder
from genq_engine.settings import EngineSettings
from genq_protocol import ModelError


class LoadedDraft(NamedTuple):
    decoder: Decoder
    kernels: Kernels
    vocab_size: int
    target_vocab_size: int
    max_context: int
    break_even: int

    def new_executor(self, blocks: int) -> DraftModelExecutor:
        return DraftModelExecutor(self.decoder, self.kernels, blocks, self.vocab_size, self.target_vocab_size)


def load_draft(name: str, target: Checkpoint, kernels: Kernels, limits: StepLimits) -> LoadedDraft:
    """It takes the target's dtype, so that the blocks of the two caches hold the same number of tokens."""
    with explained(name, None):
        settings = EngineSettings.model_validate({"model": name, "dtype": str(kernels.dtype).removeprefix("torch.")})
        checkpoint, model = load_checkpoint(settings, kernels.device)
        _check_same_tokens(checkpoint.tokenizer.backend_tokenizer, target.tokenizer.backend_tokenizer)
        max_context = min(checkpoint.max_context, target.max_context)
        parameters = model.num_parameters(exclude_embeddings=True)
        decoder = build_decoder(model, kernels, max_context)
        kernels.prepare(decoder.layers, limits)
    break_even = break_even_context(parameters, decoder.layers)
    return LoadedDraft(decoder, kernels, checkpoint.vocabulary.size, target.vocabulary.size, max_context, break_even)


def _check_same_tokens(draft: Any, target: Any) -> None:
    """Within a family, one model may have added tokens that another lacks. Every other id must mean the same."""
    draft_tokens, target_tokens = (
        {token_id: text for text, token_id in tokenizer.get_vocab().items()} for tokenizer in (draft, target)
    )
    in_only_one = draft_tokens.keys() ^ target_tokens.keys()
    added = draft.get_added_tokens_decoder().keys() | target.get_added_tokens_decoder().keys()
    for token_id in sorted((draft_tokens.keys() | target_tokens.keys()) - (in_only_one & added)):
        in_draft, in_target = draft_tokens.get(token_id), target_tokens.get(token_id)
        if in_draft != in_target:
            raise ModelError(
                f"a draft model must have the main model's tokenizer, but token {token_id} is {_shown(in_draft)} in "
                f"this one and {_shown(in_target)} in the main one. Give --draft-model a model of the same family."
            )


def _shown(token: str | None) -> str:
    return "missing" if token is None else repr(token)
