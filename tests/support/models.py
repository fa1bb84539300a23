"""Tiny checkpoints with seeded random weights, and transformers' own answers to compare with."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
DISTILGPT2 = "distilbert/distilgpt2"

BOS, EOS, END_OF_TURN = 256, 257, 258
VOCAB_SIZE = 259
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "{% if m.role not in ['system', 'user', 'assistant'] %}{{ raise_exception('unknown role: ' + m.content) }}"
    "{% endif %}{{ m.role }}: {{ m.content }}<eot>{% endfor %}assistant:"
)

_SIZES = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "initializer_range": 0.2,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "pad_token_id": None,
}
_GROUPED = {"num_key_value_heads": 2}
_HALF_SLIDING = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1000.0, **parameters}}


# name: (model type, what differs from the sizes above)
FAMILIES = {
    "llama": ("llama", _GROUPED),
    "llama-biased": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 40}),
    "llama-gelu": ("llama", {"hidden_act": "gelu"}),
    "llama-stray-window": ("llama", {"sliding_window": 4}),
    "llama3-rope": (
        "llama",
        rope("llama3", factor=4.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=32),
    ),
    "yarn-rope": ("llama", rope("yarn", factor=4.0, original_max_position_embeddings=128)),
    "dynamic-rope": ("llama", rope("dynamic", factor=2.0)),
    "mistral": ("mistral", _GROUPED | {"sliding_window": 20}),
    "mixtral": ("mixtral", _GROUPED | {"num_local_experts": 4}),
    "qwen2": ("qwen2", _GROUPED | _HALF_SLIDING | {"use_sliding_window": True}),
    "qwen2_moe": (
        "qwen2_moe",
        _GROUPED | _HALF_SLIDING | _EXPERTS | {"use_sliding_window": True, "shared_expert_intermediate_size": 24},
    ),
    "qwen3": ("qwen3", _GROUPED | {"head_dim": 32}),
    "qwen3_moe": ("qwen3_moe", _GROUPED | _EXPERTS),
    "gemma2": ("gemma2", _GROUPED | _HALF_SLIDING | {"head_dim": 16, "attn_logit_softcapping": 0.5}),
    "gemma3_text": ("gemma3_text", _GROUPED | _HALF_SLIDING | {"head_dim": 16}),
    "phi3": ("phi3", _GROUPED),
    "olmoe-stray-window": ("olmoe", {"sliding_window": 8, "num_experts": 4, "num_experts_per_tok": 2}),
    "gpt2": ("gpt2", {}),
    "gpt_neox": ("gpt_neox", {}),
    "olmo2": ("olmo2", _GROUPED),
    "granite": ("granite", _GROUPED | {"logits_scaling": 2.0, "attention_multiplier": 0.2}),
    "gpt_oss": ("gpt_oss", _GROUPED | _HALF_SLIDING | {"head_dim": 16, "num_local_experts": 4}),
    "smollm3": ("smollm3", _GROUPED | {"no_rope_layer_interval": 2}),
}

# Each of these has experts or an activation of a kind that none above has.
_ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24, "first_k_dense_replace": 1}
_LATENT = {"qk_rope_head_dim": 6, "qk_nope_head_dim": 10, "v_head_dim": 16, "kv_lora_rank": 16, "q_lora_rank": 16}
RARER_FAMILIES = {
    "apertus": ("apertus", _GROUPED),
    "deepseek_v2": ("deepseek_v2", _ROUTED | _LATENT),
    "glm4_moe": ("glm4_moe", _GROUPED | _ROUTED | {"head_dim": 16}),
    "jetmoe": ("jetmoe", _GROUPED | {"kv_channels": 16, "num_local_experts": 4}),
    "modernbert-decoder": ("modernbert-decoder", {"pad_token_id": 0, "local_attention": 40}),
    "phimoe": ("phimoe", _GROUPED | {"num_local_experts": 4}),
}


def byte_tokenizer(chat_template=TEMPLATE):
    """Token n is byte n, so a test can spell any text in ids."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    vocab = {chr(byte): byte for byte in printable} | {chr(256 + n): byte for n, byte in enumerate(others)}
    tokenizer = Tokenizer(models.BPE(vocab, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<eot>"])
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=chat_template
    )


def save_tiny(folder, model_type="llama", *, seed=0, generation=None, chat_template=TEMPLATE, tokenizer=None, **config):
    torch.manual_seed(seed)
    tokenizer = tokenizer or byte_tokenizer(chat_template)
    config = _SIZES | {"vocab_size": len(tokenizer)} | config
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **config))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.dim() == 1:  # Norms start at one and biases at zero, which would hide a missing one.
                weight += 0.2 * torch.randn_like(weight)
    for name, value in (generation or {}).items():
        setattr(model.generation_config, name, value)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


class Truth:
    """The stock model, with eager attention, which is the one that honours soft-caps and sinks."""

    def __init__(self, name, dtype=torch.float32):
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, attn_implementation="eager")
        self._generated = {}

    @torch.inference_mode()
    def logits(self, token_ids):
        return self.model(torch.tensor([token_ids])).logits[0].float()

    def assert_greedy(self, prompt, token_ids):
        """`token_ids` is what `generate` writes, or parts from it where the two candidates all but tie."""
        key = (tuple(prompt), len(token_ids))
        if key not in self._generated:
            ids = torch.tensor([prompt])
            options = {"max_new_tokens": len(token_ids), "do_sample": False, "eos_token_id": -1, "pad_token_id": 0}
            output = self.model.generate(ids, attention_mask=torch.ones_like(ids), **options)
            self._generated[key] = output[0, len(prompt) :].tolist()
        for place, (ours, theirs) in enumerate(zip(token_ids, self._generated[key], strict=True)):
            if ours != theirs:
                logits = self.logits(prompt + token_ids[:place])[-1]
                assert logits[theirs] - logits[ours] < 1e-4, f"token {place} is {ours}, not {theirs}"
                return
