"""Reads a checkpoint's generation_config.json. Each field that changes the output is applied, or the model refused."""

from functools import cached_property
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, field_validator

from genq_engine.sampling.defaults import model_defaults
from genq_engine.sampling.restrictions import Bits, bits_of
from genq_protocol import ModelError, Sampling
from genq_protocol.errors import describe

# name: (what it asks for, the values that turn it off besides None)
UNSUPPORTED: dict[str, tuple[str, tuple[object, ...]]] = {
    "num_beams": ("beam search", (1,)),
    "force_words_ids": ("constrained beam search", ([],)),
    "constraints": ("constrained beam search", ([],)),
    "penalty_alpha": ("contrastive search", (0,)),
    "dola_layers": ("DoLa decoding", ()),
    "top_h": ("top-H sampling", ()),
    "exponential_decay_length_penalty": ("a growing bonus for ending", ()),
    "token_healing": ("token healing", (False,)),
    "watermarking_config": ("a watermark", ()),
}


def _in_vocabulary(token_id: int, info: ValidationInfo) -> int:
    vocab_size = info.data["vocab_size"]
    if not 0 <= token_id < vocab_size:
        raise ValueError(f"token id {token_id} is outside the model's vocabulary (0 to {vocab_size - 1})")
    return token_id


_TokenId = Annotated[int, AfterValidator(_in_vocabulary)]
_Sequence = Annotated[tuple[_TokenId, ...], Field(min_length=1)]
_Bias = Annotated[float, Field(lt=float("inf"))]
SequenceBiases = dict[int, dict[tuple[int, ...], dict[int, float]]]  # By prefix length, prefix, and next token.


class GenerationRules(BaseModel):
    """The fields that hold for every job, with transformers' names and meanings. `Sampling` has the others."""

    model_config = ConfigDict(frozen=True, extra="ignore")

    vocab_size: int
    eos_token_id: list[int] = []
    suppress_tokens: list[int] = []
    begin_suppress_tokens: list[int] = []
    bad_words_ids: list[_Sequence] = []
    sequence_bias: list[tuple[_Sequence, _Bias]] = []
    no_repeat_ngram_size: int = 0
    encoder_no_repeat_ngram_size: int = 0
    encoder_repetition_penalty: float = Field(default=1, gt=0)
    min_length: int = 0
    min_new_tokens: int | None = None
    forced_bos_token_id: list[_TokenId] = []
    forced_eos_token_id: list[_TokenId] = []
    epsilon_cutoff: float = 0
    eta_cutoff: float = 0

    @field_validator("eos_token_id", "forced_bos_token_id", "forced_eos_token_id", mode="before")
    @classmethod
    def _one_or_many(cls, given: object) -> object:
        return [given] if isinstance(given, int) else given

    @field_validator("suppress_tokens", "begin_suppress_tokens")
    @classmethod
    def _known_ids(cls, token_ids: list[int], info: ValidationInfo) -> list[int]:
        """transformers passes over an id that the model could never write."""
        return [token_id for token_id in token_ids if 0 <= token_id < info.data["vocab_size"]]

    @field_validator("epsilon_cutoff", "eta_cutoff")
    @classmethod
    def _off_unless_a_share(cls, cutoff: float) -> float:
        return cutoff if 0 < cutoff < 1 else 0

    @classmethod
    def read(cls, generation: dict[str, Any], vocab_size: int) -> Self:
        given = {name: value for name, value in generation.items() if value is not None}
        return cls.model_validate(given | {"vocab_size": vocab_size})

    @cached_property
    def unsuppressed(self) -> Bits | None:
        return ~bits_of(self.suppress_tokens, self.vocab_size) if self.suppress_tokens else None

    @cached_property
    def biases(self) -> SequenceBiases:
        """`sequence_bias`, and `bad_words_ids` as a bias of -inf. As in transformers, EOS alone is never a bad word."""
        ends = {(token_id,) for token_id in self.eos_token_id}
        bans = {sequence: -float("inf") for sequence in self.bad_words_ids if sequence not in ends}
        biases: SequenceBiases = {}
        for sequence, bias in (dict(self.sequence_bias) | bans).items():
            prefix = sequence[:-1]
            biases.setdefault(len(prefix), {}).setdefault(prefix, {})[sequence[-1]] = bias
        return biases

    @cached_property
    def affect_logits(self) -> bool:
        """Most checkpoints set none of these, and their jobs then do no work for them."""
        fields = type(self).model_fields.keys() - {"vocab_size", "eos_token_id", "encoder_repetition_penalty"}
        return self.encoder_repetition_penalty != 1 or any(getattr(self, name) for name in fields)


def read_generation_config(generation: dict[str, Any], vocab_size: int) -> tuple[Sampling, GenerationRules]:
    """Returns the defaults that a job may replace, and the rules."""
    if generation.get("do_sample") or generation.get("top_k") in (0, 1):  # transformers then ignores it too.
        generation = generation | {"penalty_alpha": None}
    for name, (meaning, off) in UNSUPPORTED.items():
        if generation.get(name) not in (None, *off):
            raise ModelError(
                f"its generation config sets {name}, which asks for {meaning}, and genq cannot do that. "
                f"To run the model without it, remove {name} from a copy of the checkpoint."
            )
    try:
        return model_defaults(generation), GenerationRules.read(generation, vocab_size)
    except ValidationError as error:
        raise ModelError(f"its generation config is wrong: {describe(error)}") from None
