"""How a job chooses its tokens and when it stops. docs/sampling.md explains every field."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, Field, ValidatorFunctionWrapHandler, field_validator, model_validator
from pydantic.functional_validators import WrapValidator
from pydantic.json_schema import GenerateJsonSchema

from genq_protocol import limits
from genq_protocol.prompts import AnyPrompt
from genq_protocol.schema import ENCODABLE, Input, JsonObject, TokenId
from genq_protocol.tools import small_enough

_CONSTRAINTS = ("json_schema", "regex", "grammar")
# What other servers call things.
_SAY_INSTEAD = {
    "max_tokens": ("max_new_tokens", "max_completion_tokens", "n_predict", "num_predict"),
    "logprobs=N": ("top_logprobs", "n_probs"),
    "json_schema": ("response_format", "guided_json", "structured_outputs"),
    "regex": ("guided_regex",),
    "grammar": ("guided_grammar",),
    "guidance_scale": ("cfg_scale",),
    "typical_p": ("typ_p",),
    "one job for each answer, through submit_many": ("n", "best_of"),
    "it as a keyword of submit, beside sampling": (
        "think",
        "reasoning_effort",
        "chat_template_kwargs",
        "tools",
        "tool_choice",
    ),
}
_OURS_FOR = {name: ours for ours, theirs in _SAY_INSTEAD.items() for name in theirs}


class _EveryField(GenerateJsonSchema):
    """Makes every field required. If it may, an LLM leaves out fields that have defaults, even a union's tag."""

    def field_is_required(self, field: Any, total: bool) -> bool:
        return field["type"] == "model-field" or super().field_is_required(field, total)


def _number_or_ban(bias: Any, as_number: ValidatorFunctionWrapHandler) -> object:
    bias = bias.item() if hasattr(bias, "item") else bias  # numpy's False is not Python's.
    if bias is False or bias == -math.inf:
        return False
    try:
        if bias is not True:
            return float(as_number(bias))
    except ValueError:
        pass
    raise ValueError("a bias is a finite number, or false to ban the token")


_Bias = Annotated[float | Literal[False], WrapValidator(_number_or_ban)]
_Share = Annotated[float, Field(ge=0, le=1)]
_NotNegative = Annotated[float, Field(ge=0)]
_Count = Annotated[int, Field(ge=0, lt=2**31)]
_Window = Annotated[int, Field(ge=-1, lt=2**31)]
_Phrase = Annotated[str, Field(min_length=1, max_length=limits.MAX_STOP_LENGTH), ENCODABLE]
_TokenIds = Annotated[list[TokenId], Field(max_length=limits.MAX_TOKEN_IDS, fail_fast=True)]
_TopN = Annotated[int, Field(ge=0, le=limits.MAX_TOP_LOGPROBS)]
_Grammar = Annotated[str, Field(min_length=1, max_length=limits.MAX_GRAMMAR_BYTES), ENCODABLE]


class Sampling(Input):
    """The fields are in the order that they apply. Where None is the default, the model may have one of its own."""

    guidance_scale: float | None = Field(default=None, description="Above 1, steers away from negative_prompt.")
    negative_prompt: AnyPrompt | None = Field(
        default=None, description="Text, ids or messages. Default: the prompt's last token."
    )

    allowed_token_ids: _TokenIds | None = Field(default=None, min_length=1, description="Write only these tokens.")
    min_tokens: _Count = Field(default=0, description="Do not stop before this many tokens.")
    json_schema: Annotated[JsonObject, AfterValidator(small_enough)] | None = Field(
        default=None, description="Answer with JSON that fits this schema or pydantic model."
    )
    regex: _Grammar | None = Field(default=None, description="Answer with text that matches this pattern.")
    grammar: _Grammar | None = Field(default=None, description="Answer within this Lark or GBNF grammar.")

    logit_bias: list[tuple[TokenId, _Bias]] = Field(
        default_factory=list,
        max_length=limits.MAX_TOKEN_IDS,
        fail_fast=True,
        description="Add to these tokens' logits; false bans one.",
    )

    repeat_last_n: _Window | None = Field(default=None, description="Tokens that the penalties look back; -1 is all.")
    repeat_penalty: float | None = Field(default=None, gt=0, description="Above 1, discourages tokens already seen.")
    repetition_penalty: float | None = Field(default=None, gt=0, description="repeat_penalty over the whole text.")
    frequency_penalty: float = Field(default=0, description="Subtracted for each time that a token was seen.")
    presence_penalty: float = Field(default=0, description="Subtracted once if a token was seen.")
    penalize_prompt: bool = Field(default=True, description="Whether the penalties see the prompt.")

    dry_multiplier: _NotNegative = Field(default=0, description="Above 0, discourages extending a repeat.")
    dry_base: float = Field(default=1.75, ge=1, description="How fast that penalty grows with the repeat's length.")
    dry_allowed_length: _Count = Field(default=2, description="Repeats may be this long for free.")
    dry_penalty_last_n: _Window = Field(default=-1, description="Tokens that DRY looks back; -1 is all.")
    dry_sequence_breakers: list[_Phrase] = Field(
        default_factory=lambda: ["\n", ":", '"', "*"],
        max_length=limits.MAX_BREAKERS,
        description="No repeat runs across these.",
    )

    top_n_sigma: float = Field(default=-1, description="Keep logits within this many deviations of the best.")
    top_k: int | None = Field(default=None, description="Keep the k likeliest tokens; 0 keeps all.")
    typical_p: _Share | None = Field(default=None, description="Keep the most typical tokens, to this probability.")
    top_p: _Share | None = Field(default=None, description="Keep the likeliest tokens, to this probability.")
    min_p: _Share | None = Field(default=None, description="Drop tokens less likely than this share of the best.")
    min_keep: _Count = Field(default=0, description="Tokens that typical_p, top_p, min_p and XTC must leave.")
    xtc_probability: _Share = Field(default=0, description="The chance, each token, of dropping the top choices.")
    xtc_threshold: _Share = Field(default=0.1, description="A token at least this likely is a top choice.")

    temperature: float | None = Field(default=None, description="Higher is more random; 0 is greedy.")
    dynatemp_range: _NotNegative = Field(default=0, description="How far temperature moves with the entropy.")
    dynatemp_exponent: _NotNegative = Field(default=1, description="The curve from entropy to temperature.")

    mirostat: int = Field(default=0, ge=0, le=2, description="1 or 2 replaces the penalties and filters.")
    mirostat_tau: _NotNegative = Field(default=5, description="The surprise, in bits, that mirostat aims for.")
    mirostat_eta: _NotNegative = Field(default=0.1, description="How fast mirostat adapts.")

    seed: int | None = Field(
        default=None, ge=-(2**63), lt=2**64, description="Makes the draws repeatable; -1 picks one at random."
    )

    max_tokens: int | None = Field(
        default=None, ge=0, description="Most tokens to write. Default: the room left in the context."
    )
    stop: list[_Phrase] = Field(
        default_factory=list, max_length=limits.MAX_STOPS, description="Stop before any of these."
    )
    stop_token_ids: _TokenIds = Field(default_factory=list, description="Stop at any of these token ids.")
    ignore_eos: bool = Field(default=False, description="Write on past the model's end-of-text tokens.")

    logprobs: _TopN | None = Field(default=None, description="Score each token written, and this many rivals.")
    prompt_logprobs: _TopN | None = Field(default=None, description="The same for each token of the prompt.")

    @property
    def constraint(self) -> str | None:
        """The name of the field that constrains the answer."""
        return next((name for name in _CONSTRAINTS if getattr(self, name) is not None), None)

    @field_validator("stop", "dry_sequence_breakers", mode="before")
    @classmethod
    def _one_or_many(cls, given: object) -> object:
        return [given] if isinstance(given, str) else given

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _mapping_or_pairs(cls, given: object) -> object:
        return list(given.items()) if isinstance(given, Mapping) else given

    @field_validator("json_schema", mode="before")
    @classmethod
    def _model_or_schema(cls, given: object) -> object:
        if isinstance(given, type) and issubclass(given, BaseModel):
            return given.model_json_schema(schema_generator=_EveryField)
        # Unwrap OpenAI's wrappers. Read as a schema, a wrapper would allow anything.
        for inner, beside in [("json_schema", {"type"}), ("schema", {"name", "description", "strict"})]:
            if isinstance(given, dict) and inner in given and given.keys() <= {inner, *beside}:
                given = given[inner]
        return given

    @field_validator("logprobs", "prompt_logprobs", mode="before")
    @classmethod
    def _switch_or_count(cls, given: object) -> object:
        if isinstance(given, bool):
            return 0 if given else None
        return given

    @model_validator(mode="before")
    @classmethod
    def _as_users_write_it(cls, given: object) -> object:
        """None means the default, for any field."""
        if not isinstance(given, dict):
            return given
        settings = {name: value for name, value in given.items() if value is not None}
        if foreign := settings.keys() & _OURS_FOR.keys():
            raise ValueError(f"Sampling has no {min(foreign)}: use {_OURS_FOR[min(foreign)]}")
        return settings

    @model_validator(mode="after")
    def _fields_agree(self) -> Self:
        if sum(getattr(self, name) is not None for name in _CONSTRAINTS) > 1:
            raise ValueError("give only one of json_schema, regex and grammar")
        if self.negative_prompt is not None and self.guidance_scale is None:
            raise ValueError("negative_prompt does nothing without guidance_scale")
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise ValueError("min_tokens is more than max_tokens")
        if self.repetition_penalty and self.repeat_penalty not in (None, 1, self.repetition_penalty):
            raise ValueError("repeat_penalty and repetition_penalty are one setting: give only one")
        return self


SETTING_NAMES = frozenset(Sampling.model_fields)
