"""Tiny chat models, one for each way of marking thoughts and tool calls. The templates are our own."""

from tests.support.models import END_OF_TURN, EOS, byte_tokenizer, save_tiny

WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Today's weather.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Oslo", "Köln"]}, "days": {"type": "integer", "minimum": 1, "maximum": 9}},
            "required": ["city"],
            "additionalProperties": False,
        },
    },
}
CLOCK = {"type": "function", "function": {"name": "clock"}}
TOOLS = [WEATHER, CLOCK]


def template(call, opening="", thought="<think>\n{{ m.reasoning_content }}\n</think>\n\n", answer="{{ m.content }}"):
    return (
        "{% if tools %}tools: {{ tools | tojson }}<eot>{% endif %}"
        "{% for m in messages %}{{ m.role + '\n' }}{% if m.role == 'tool' %}{{ m.name }} gave {% endif %}"
        f"{{% if m.reasoning_content %}}{thought}{{% endif %}}{{% if m.content %}}{answer}{{% endif %}}"
        f"{{% for c in m.tool_calls or [] %}}{call}{{% endfor %}}<eot>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{{{{ 'assistant\n' }}}}{opening}{{% endif %}}"
    )


def json_call(arguments):
    return '{"name": "{{ c.function.name }}", "' + arguments + '": {{ c.function.arguments | tojson }}}'


HERMES_CALL = "<tool_call>\n" + json_call("arguments") + "\n</tool_call>"
THINKS_UNLESS_TOLD = "{% if enable_thinking is false %}{{ '<think>\n\n</think>\n\n' }}{% endif %}"
HERMES_MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
NAMED_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% else %}{{ v | tojson }}{% endif %}{% endmacro %}'
)
EACH_ARGUMENT = "{% for k, v in c.function.arguments.items() %}"

# style: (chat template, ordinary added tokens, special tokens, response template)
STYLES = {
    "qwen3": (template(HERMES_CALL, THINKS_UNLESS_TOLD), HERMES_MARKERS, [], None),
    "spelt-out": (template(HERMES_CALL, THINKS_UNLESS_TOLD), [], [], None),
    "always-thinks": (template(HERMES_CALL, "{{ '<think>\n' }}"), [], HERMES_MARKERS, None),
    "llama3": (template(json_call("parameters"), thought=""), [], ["<|python_tag|>"], None),
    "only-asks": (  # Its template never writes a call itself.
        '{% if tools %}Use <tool_call>{"name": ..., "arguments": ...}</tool_call>{% endif %}' + template(""),
        HERMES_MARKERS,
        [],
        None,
    ),
    "harmony": (
        template(
            " to=functions.{{ c.function.name }}<|channel|>commentary json<|message|>"
            "{{ c.function.arguments | tojson }}",
            thought="",
            answer="<|channel|>final<|message|>{{ m.content }}",
        ),
        [],
        ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>"],
        None,
    ),
    "for-whole-replies": (  # Its markers look ahead, run on over spaces, and include EOS.
        template(json_call("parameters"), THINKS_UNLESS_TOLD),
        HERMES_MARKERS,
        [],
        {
            "start_anchor": "assistant\n",
            "fields": {
                "reasoning_content": {"open_pattern": r"(?:<think>)?(?=.*?</think>)", "close_pattern": r"</think>\s*"},
                "content": {"close_pattern": r"\s*<eot>"},
                "tool_calls": {
                    "open_pattern": r'\{"name": "(?P<name>\w+)", "parameters": ',
                    "close_pattern": r"\}<eot>\s*",
                    "content": "json",
                    "transform": NAMED_CALL,
                },
            },
        },
    ),
    "channels": (
        template(
            "<|call|>{{ c.function.name }}<|say|>{{ c.function.arguments | tojson }}<|end|>",
            thought="<|muse|>{{ m.thinking }}<|end|>",
            answer="<|final|>{{ m.content }}",
        ),
        [],
        ["<|muse|>", "<|final|>", "<|call|>", "<|say|>", "<|end|>"],
        {
            "start_anchor": "assistant\n",
            "fields": {
                "thinking": {"open": "<|muse|>", "close": "<|end|>"},
                "content": {"open": "<|final|>", "close": "<eot>", "optional": False},
                "tool_calls": {
                    "open_pattern": r"<\|call\|>(?P<name>\w+)<\|say\|>",
                    "close": "<|end|>",
                    "repeats": True,
                    "content": "json",
                    "transform": NAMED_CALL,
                },
            },
        },
    ),
    "xml": (
        template(
            "<use {{ c.function.name }}>"
            "{% for k, v in c.function.arguments.items() %}<{{ k }}>{{ v }}</>{% endfor %}</use>",
            thought="",
        ),
        [],
        [],
        {
            "start_anchor": "assistant\n",
            "fields": {
                "content": {},
                "tool_calls": {
                    "open_pattern": r"<use (?P<name>\w+)>",
                    "close": "</use>",
                    "repeats": True,
                    "content": "xml-inline",
                    "content_args": {"tag_pattern": r"<(?P<key>\w+)>(?P<value>.*?)</>"},
                    "transform": NAMED_CALL,
                },
            },
        },
    ),
    "gemma4": (
        GEMMA_VALUE
        + template(
            "<|tool_call>call:{{ c.function.name }}{{ '{' }}"
            + EACH_ARGUMENT
            + "{{ k }}:{{ value(v) }}{{ ',' if not loop.last }}{% endfor %}}<tool_call|>",
            opening="{% if enable_thinking is false %}{{ '<|channel>thought\n<channel|>' }}{% endif %}",
            thought="",
        ),
        [],
        ["<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>', "<|think|>"],
        None,
    ),
    "brackets": (template(HERMES_CALL, thought=""), [], ["[THINK]", "[/THINK]"], None),
    "unheard-of": (  # Its template has nothing to say about its special tokens.
        template(HERMES_CALL, thought=""),
        [],
        ["<|muse|>", "<|/muse|>", "<extra_1>", "<extra_2>", "<|START_RESPONSE|>", "<|END_RESPONSE|>"],
        None,
    ),
    "parameter-tags": (
        template(
            "<tool_call>\n<function={{ c.function.name }}>\n"
            + EACH_ARGUMENT
            + "<parameter={{ k }}>\n{{ v }}\n</parameter>\n{% endfor %}</function>\n</tool_call>",
            THINKS_UNLESS_TOLD,
        ),
        HERMES_MARKERS,
        [],
        {
            "start_anchor": "assistant\n",
            "fields": {
                "content": {},
                "tool_calls": {
                    "open_pattern": r"\s*<tool_call>\s*<function=(?P<name>[^>]+)>",
                    "close_pattern": r"</function>\s*</tool_call>",
                    "content": "xml-inline",
                    "content_args": {
                        "tag_pattern": r"<parameter=(?P<key>[^>]+)>\s*(?P<value>.*?)\s*</parameter>",
                        "value_parser": {"name": "json", "args": {"allow_non_json": True}},
                    },
                    "transform": NAMED_CALL,
                },
            },
        },
    ),
    "json-list": (
        template("{{ '[CALLS][' if loop.first else ', ' }}" + json_call("arguments") + "{{ ']' if loop.last }}", ""),
        [],
        ["[CALLS]"],
        {
            "start_anchor": "assistant\n",
            "fields": {"content": {}, "tool_calls": {"open": "[CALLS]", "content": "json"}},
        },
    ),
    "python": (
        template(
            "{{ '<|calls|>[' if loop.first else ', ' }}{{ c.function.name }}("
            + EACH_ARGUMENT
            + "{{ k }}={{ v | tojson }}{{ ', ' if not loop.last }}{% endfor %}){{ ']<|/calls|>' if loop.last }}",
            thought="",
        ),
        [],
        ["<|calls|>", "<|/calls|>"],
        {
            "start_anchor": "assistant\n",
            "fields": {
                "content": {},
                "tool_calls": {"open": "<|calls|>", "close": "<|/calls|>", "content": "python-call-list"},
            },
        },
    ),
    "prose": (  # Its calls can be read, but a value comes before its key.
        template("<do {{ c.function.name }}>" + EACH_ARGUMENT + "{{ v }} as {{ k }} {% endfor %}</do>", thought=""),
        [],
        [],
        {
            "start_anchor": "assistant\n",
            "fields": {
                "content": {},
                "tool_calls": {
                    "open_pattern": r"<do (?P<name>\w+)>",
                    "close": "</do>",
                    "content": "xml-inline",
                    "content_args": {"tag_pattern": r"(?P<value>\S+) as (?P<key>\w+)"},
                    "transform": NAMED_CALL,
                },
            },
        },
    ),
}


def save_chat_model(folder, style):
    chat_template, ordinary, special, response_template = STYLES[style]
    tokenizer = byte_tokenizer(chat_template)
    tokenizer.add_tokens(ordinary)
    tokenizer.add_tokens(special, special_tokens=True)
    tokenizer.response_template = response_template
    sizes = {"num_key_value_heads": 2, "head_dim": 16, "max_position_embeddings": 4096}
    generation = {"eos_token_id": [EOS, END_OF_TURN]}
    return save_tiny(folder, "qwen3", tokenizer=tokenizer, generation=generation, **sizes)
