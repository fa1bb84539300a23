"""Reasoning and tool calls, with a scripted model so that each test chooses what is written."""

import functools
import json
import random

import pytest

from genq_engine import Progress, Update
from genq_engine.frontend.replies.reply import Reply
from genq_protocol import JobFailed, Request, Sampling, ToolCall
from tests.support.chats import CLOCK, TOOLS, WEATHER
from tests.support.engines import Outcome, add, drain, generate, load, prompts_of, script, user
from tests.support.models import EOS

OSLO = ("weather", {"city": "Oslo"})
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
BROKEN = '<tool_call>\n{"name": "weather", "arguments": {"city": }\n</tool_call>'
LLAMA_CALL = '{"name": "weather", "parameters": {"city": "Oslo"}}'
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


def hermes(body):
    return f"<tool_call>{body}</tool_call>"


# (what is written, its reasoning, its text, its calls, how many calls failed)
HERMES = [
    ("Plain.\n\n", "", "Plain.\n\n", [], 0),
    ("<think>\nHm 🎉.\n\nSo.\n</think>\n\n  Yes.", "Hm 🎉.\n\nSo.", "  Yes.", [], 0),
    ("<think>\nNever done </thi", "Never done </thi", "", [], 0),
    (f"<think>Maybe {CALL}</think>No.", f"Maybe {CALL}", "No.", [], 0),
    ("Write <think> and </think> or <tool", "", "Write <think> and </think> or <tool", [], 0),
    (f"<think>\nA\n</think>\n\nLooking.\n\n{CALL}\n{CALL}\n", "A", "Looking.", [OSLO, OSLO], 0),
    (hermes('{"name": "clock"}') + hermes('{"name": "clock", "arguments": {}}'), "", "", [("clock", {})] * 2, 0),
    (hermes('{"name": "weather", "arguments": "{\\"city\\": \\"Oslo\\"}"}'), "", "", [OSLO], 0),
    (CALL.removesuffix("</tool_call>"), "", "", [OSLO], 0),
    (f"One\n{BROKEN}\nTwo\n{CALL}", "", f"One\n{BROKEN}\nTwo", [OSLO], 1),
    *(
        (hermes(body), "", hermes(body), [], 1)
        for body in [
            "",
            "[1]",
            '{"name": "launch"}',
            '{"name": "clock", "arguments": [1]}',
            '{"name": "clock", "arguments": {"a": NaN}}',
            '{"name": "clock", "arguments": {"a": "\\ud800"}}',
        ]
    ),
]
QUOTING = '{"name": "clock", "arguments": {"a": "\\"</tool_call>\\\\", "<tool_call>": "</tool_call> </think>"}}'
LOST_QUOTE = hermes('{"name": "weather", "arguments": {"city": "Oslo}}')
HERMES += [
    (hermes(QUOTING) + CALL, "", "", [("clock", json.loads(QUOTING)["arguments"]), OSLO], 0),
    (f"{LOST_QUOTE}So.{CALL}", "", f"{LOST_QUOTE}So.", [OSLO], 1),
    (f"{LOST_QUOTE}So.", "", f"{LOST_QUOTE}So.", [], 1),
]
NEXT = "<|end|><|start|>assistant"
FINAL_HEADERS = [
    "<|channel|>final json",
    "<|channel|>final <|constrain|>json",
    "<|channel|>final<|constrain|>json",
    "<|channel|>final <|constrain|> JSON",
    " to=user<|channel|>final",
    "<|channel|>commentary <|constrain|>json",
    "",
]
CALL_HEADERS = [
    "<|channel|>commentary to=functions.weather",
    "<|channel|>commentary to=functions.weather json",
    "<|channel|>commentary to=functions.weather<|constrain|>json",
    "<|channel|>commentary to=functions.weather <|constrain|> json",
    "<|channel|>analysis to=functions.weather code",
    "<|channel|>commentary functions.weather",
    "<|channel|>commentary to=weather",
    " to=functions.weather<|channel|>commentary",
    " to=functions.weather<|channel|>commentary <|constrain|>json",
    " to=functions.weather<|channel|>analysis",
    " to=functions.weather",
]
PYTHON = "<|channel|>analysis to=python code<|message|>print(1)<|end|>"
HARMONY = [
    *((f"{ANALYSIS}{header}<|message|>[4]", "Hm.", "[4]", [], 0) for header in FINAL_HEADERS),
    *((f'{ANALYSIS}{header}<|message|>{{"city": "Oslo"}}', "Hm.", "", [OSLO], 0) for header in CALL_HEADERS),
    (f"{ANALYSIS}<|channel|>analysis json<|message|>So.{NEXT}<|channel|>final<|message|>A", "Hm.\nSo.", "A", [], 0),
    (
        f"{ANALYSIS}<|channel|>commentary<|message|>Looking.{NEXT} to=functions.clock<|message|>{{}}",
        *("Hm.", "Looking.", [("clock", {})], 0),
    ),
    (f"<|channel|>commentary<|message|>One.{NEXT}<|channel|>final<|message|>Two.", "", "One.\nTwo.", [], 0),
    ("<|channel|>final<|message|>Use to=functions.clock", "", "Use to=functions.clock", [], 0),
    (' to=functions.clock<|message|>{"a": "<|end|>"}<|end|>', "", "", [("clock", {"a": "<|end|>"})], 0),
    (ANALYSIS + PYTHON, "Hm.", PYTHON, [], 1),
    (f"{ANALYSIS}<|channel|>final Yes.", "Hm.", "Yes.", [], 0),
    ("Yes.", "", "Yes.", [], 0),
]
REPLIES = [
    *(("harmony", *reply) for reply in HARMONY),
    ("brackets", "[THINK]41?[/THINK]42", "41?", "42", [], 0),
    ("brackets", f"\n[THINK]A[/THINK]So[THINK]B[/THINK].{CALL}", "A\nB", "So.", [OSLO], 0),
    ("brackets", "[THINK]41?", "41?", "", [], 0),
    ("gemma4", "<|channel>thought\n41?\n<channel|>42", "41?", "42", [], 0),
    ("gemma4", '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>', "", "", [OSLO], 0),
    (
        "gemma4",
        '<|tool_call>call:clock{a:<|"|>"<tool_call|><|"|>}<tool_call|>',
        *("", "", [("clock", {"a": '"<tool_call|>'})], 0),
    ),
    ("channels", '<|call|>clock<|say|>{"a": "<|end|>"}<|end|>', "", "", [("clock", {"a": "<|end|>"})], 0),
    *((style, *reply) for style in ("qwen3", "spelt-out") for reply in HERMES),
    ("always-thinks", f"Hm.\n</think>\n\n{CALL}", "Hm.", "", [OSLO], 0),
    ("always-thinks", "Hm.", "Hm.", "", [], 0),
    ("llama3", LLAMA_CALL, "", "", [OSLO], 0),
    ("llama3", f'Sure.<|python_tag|>{LLAMA_CALL}; {{"name": "clock"}}', "", "Sure.", [OSLO, ("clock", {})], 0),
    ("llama3", '{"type": "function", ' + LLAMA_CALL[1:], "", "", [OSLO], 0),
    ("llama3", f"Say {LLAMA_CALL}", "", f"Say {LLAMA_CALL}", [], 0),
    ("llama3", '{"answer": 4}', "", '{"answer": 4}', [], 0),
    ("llama3", LLAMA_CALL[:-1], "", LLAMA_CALL[:-1], [], 1),
    ("channels", "<|muse|>Hm.<|end|>assistant<|final|>Yes.", "Hm.", "Yes.", [], 0),
    ("channels", '<|muse|>Hm.<|end|><|call|>weather<|say|>{"city": "Oslo"}<|end|>', "Hm.", "", [OSLO], 0),
    ("channels", "<|call|>clock<|say|>{<|end|><|final|>Oh.", "", "<|call|>clock<|say|>{<|end|>Oh.", [], 1),
    ("only-asks", f"So.\n{CALL}", "", "So.", [OSLO], 0),
    ("harmony", f"{ANALYSIS}<|channel|>final<|message|>Yes.", "Hm.", "Yes.", [], 0),
    (
        "harmony",
        ANALYSIS + "<|channel|>commentary to=functions.clock <|constrain|>json<|message|>{}",
        "Hm.",
        "",
        [("clock", {})],
        0,
    ),
    ("for-whole-replies", "<think>Hm, never done", "Hm, never done", "", [], 0),
    ("for-whole-replies", f"<think>Hm.</think>\n\n{LLAMA_CALL}", "Hm.", "", [OSLO], 0),
    ("for-whole-replies", LLAMA_CALL[:-3], "", LLAMA_CALL[:-3], [], 1),
    ("xml", "So.\n<use weather><days>3</></use>", "", "So.", [("weather", {"days": 3})], 0),
]


@pytest.fixture(scope="module")
def engines(chat_models):
    return functools.cache(lambda style: load(chat_models(style)))


def summary(outcome):
    return outcome.reasoning, outcome.text, outcome.calls, len(outcome.failed_calls)


@pytest.mark.parametrize("case", REPLIES, ids=lambda case: f"{case[0]} {case[1]!r}")
def test_a_reply_parses_the_same_token_by_token_and_however_it_is_split(engines, case):
    style, written, *expected = case
    engine = script(engines(style), written)
    outcome = generate(engine, user("Hi"), Sampling(), tools=TOOLS)
    assert list(summary(outcome)) == expected
    assert outcome.ending == ("tool_calls" if outcome.calls else "stop")

    rng, places = random.Random(0), range(len(written) + 1)
    prompt = engine.checkpoint.template.render(Request(messages=user("Hi")).messages, TOOLS)
    for cuts in [*([place] for place in places), *(sorted(rng.choices(places, k=6)) for _ in range(30))]:
        reply = Reply(engine.checkpoint.reply_format, prompt, TOOLS)
        pieces = [p for a, b in zip([0, *cuts], [*cuts, None], strict=True) for p in reply.push(written[a:b])]
        assert list(summary(Outcome([Update("job", pieces=pieces + reply.finish(True))]))) == expected, cuts


def test_a_special_token_in_an_argument_is_kept(engines):
    written = hermes('<s>{"name": "clock", "arguments": {"a": "<s>"}}')
    assert generate(script(engines("qwen3"), written), user("Hi"), Sampling(), tools=TOOLS).calls == [
        ("clock", {"a": "<s>"})
    ]


@pytest.mark.parametrize("header", FINAL_HEADERS)
def test_a_constraint_holds_the_answer_under_any_header_and_a_preamble_stays_out_of_it(engines, header):
    engine = script(engines("harmony"), f"<|channel|>commentary<|message|>Well.{NEXT}{header}<|message|>Sure!")
    outcome = generate(engine, user("Hi"), Sampling(regex="[0-9]"))
    assert (outcome.reasoning, outcome.text.isdigit(), outcome.ending) == ("Well.", True, "stop")


def test_a_forced_harmony_call_may_start_a_message_of_its_own_after_a_thought(engines):
    written = ANALYSIS + " to=functions.clock<|channel|>commentary json<|message|>{}"
    engine = script(engines("harmony"), written)
    outcome = generate(engine, user("Hi"), Sampling(), tools=TOOLS, tool_choice="required")
    assert (engine.checkpoint.tokenizer.decode(outcome.token_ids), outcome.calls) == (written, [("clock", {})])


@pytest.mark.parametrize("style", ["qwen3", "llama3", "harmony"])
@pytest.mark.parametrize("mode", ["auto", "required"])
def test_a_tool_that_is_shown_but_not_allowed_is_never_called(engines, style, mode):
    written = {"qwen3": CALL, "llama3": LLAMA_CALL, "harmony": " to=functions.weather<|message|>{}"}[style]
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [CLOCK]}}
    sampling = Sampling(logit_bias={EOS: 10})
    outcome = generate(script(engines(style), written), user("Hi"), sampling, tools=TOOLS, tool_choice=choice)
    assert (outcome.calls, len(outcome.failed_calls)) == (([], 1) if mode == "auto" else ([("clock", {})], 0))


def test_a_job_resumed_after_any_token_gives_only_the_rest(engines):
    engine = script(engines("spelt-out"), f"<think>\né\n</think>\n\nA\n{BROKEN}{CALL}\nB")
    whole = generate(engine, user("Hi"), Sampling(), tools=TOOLS)
    steps = [update for update in whole.updates if update.token_ids]
    for count in range(1, len(steps), 3):
        add(engine, "job", user("Hi"), Sampling(), Progress(whole.token_ids[:count]), tools=TOOLS)
        joined = Outcome(steps[:count] + drain(engine)["job"].updates)
        assert (summary(joined), joined.ending) == (summary(whole), "tool_calls")


@pytest.mark.parametrize(
    ("sampling", "reasoning", "text", "ending"),
    [
        ({"stop": "END"}, "The END of it", "The ", "stop"),
        ({"max_tokens": 5}, "The", "", "length"),
        ({"stop_token_ids": [ord("N")]}, "The E", "", "stop"),
    ],
)
def test_stop_strings_skip_the_thought_and_an_unfinished_one_stays_reasoning(
    engines, sampling, reasoning, text, ending
):
    engine = script(engines("qwen3"), "<think>\nThe END of it\n</think>\n\nThe END.")
    outcome = generate(engine, user("Hi"), Sampling(**sampling))
    assert (outcome.reasoning, outcome.text, outcome.ending) == (reasoning, text, ending)


def test_a_cancel_mid_thought_keeps_it_as_reasoning(engines):
    engine = script(engines("spelt-out"), "<think>Hm </think>")
    add(engine, "job", user("Hi"), Sampling())
    for _ in range(13):
        engine.step()
    engine.cancel("job")
    assert summary(drain(engine)["job"]) == ("Hm </t", "", [], 0)


def test_a_call_that_is_cut_short_is_never_given_as_a_call(engines):
    written = "<use weather><city>Oslo</>"
    outcome = generate(script(engines("xml"), written), user("Hi"), Sampling(max_tokens=len(written)), tools=TOOLS)
    assert (summary(outcome), outcome.ending) == (("", written, [], 1), "length")
    assert "ended before" in outcome.failed_calls[0].reason


def test_calls_are_text_without_tools_and_a_plain_prompt_is_never_parsed(engines):
    engine = script(engines("qwen3"), f"<think>A</think>{CALL}")
    assert summary(generate(engine, user("Hi"), Sampling())) == ("A", CALL, [], 0)
    assert summary(generate(engine, user("Hi"), Sampling(), tools=TOOLS, tool_choice="none")) == ("A", CALL, [], 0)
    assert generate(engine, "Hi", Sampling()).text == f"<think>A</think>{CALL}"


def prompt_text(engine, **fields):
    return engine.checkpoint.tokenizer.decode(prompts_of(engine, Request(**fields))[0])


def test_think_goes_through_the_template(engines):
    engine = script(engines("qwen3"), "\nYes.")
    assert prompt_text(engine, messages=user("Hi"), think=False).endswith("assistant\n<think>\n\n</think>\n\n")
    for think in (True, None):
        assert prompt_text(engine, messages=user("Hi"), think=think).endswith("assistant\n")
    for style in ("qwen3", "for-whole-replies"):
        assert generate(script(engines(style), "\nYes."), user("Hi"), Sampling(), think=False).text == "Yes."
    assert generate(engine, user("<think>"), Sampling()).text == "\nYes."


def test_a_call_and_its_result_go_back_into_the_next_turn(engines):
    call = {"id": "abc", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Köln"}'}}
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}, {"type": "text", "text": "there"}]},
        {
            "role": "assistant",
            "content": None,
            "refusal": None,
            "annotations": [],
            "reasoning": "Hm.",
            "tool_calls": [call],
        },
        {"role": "tool", "tool_call_id": "abc", "content": "Rain"},
    ]
    assert prompt_text(engines("qwen3"), messages=messages, tools=[WEATHER]) == (
        f"tools: {json.dumps([WEATHER], ensure_ascii=False)}<eot>user\nHi\nthere<eot>"
        f"assistant\n<think>\nHm.\n</think>\n\n{CALL.replace('Oslo', 'Köln')}<eot>"
        "tool\nweather gave Rain<eot>assistant\n"
    )


def test_earlier_calls_are_fitted_to_a_template_that_takes_one_a_turn_or_none(engines, tiny):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "ab"]
    results = [{"role": "tool", "tool_call_id": name, "content": "1"} for name in "ab"]
    messages = [{"role": "assistant", "tool_calls": calls}, *results]
    assert prompt_text(engines("llama3"), messages=messages).startswith(
        "".join(f'assistant\n{{"name": "{n}", "parameters": {{}}}}<eot>tool\n{n} gave 1<eot>' for n in "ab")
    )
    assert prompt_text(engines("only-asks"), messages=messages).startswith(
        "assistant\n" + "\n".join(hermes(f'\n{{"name": "{n}", "arguments": {{}}}}\n') for n in "ab")
    )
    with pytest.raises(JobFailed, match="would drop"):
        prompt_text(load(tiny), messages=messages[:1])


def test_every_call_has_an_id_of_its_own(engines):
    engine = script(engines("qwen3"), CALL * 3)
    pieces = [piece for _ in "ab" for piece in generate(engine, user("Hi"), Sampling(seed=1), tools=TOOLS).pieces]
    assert len({piece.id for piece in pieces if isinstance(piece, ToolCall)}) == 6


@pytest.mark.parametrize(
    ("style", "fields", "cause"),
    [
        (None, {"tools": TOOLS}, "tools"),
        (None, {"think": True}, "does not think"),
        ("always-thinks", {"think": False}, "cannot turn thinking off"),
        ("prose", {"tools": TOOLS, "tool_choice": "required"}, "cannot be forced"),
        ("prose", {"tools": [{"type": "function", "function": {"name": "clock", "strict": True}}]}, "made strict"),
    ],
)
def test_what_a_model_cannot_do_fails_the_job_and_is_not_ignored(engines, tiny, style, fields, cause):
    with pytest.raises(JobFailed, match=cause) as raised:
        (engines(style) if style else load(tiny)).prepare("job", Request(messages=user("Hi"), **fields))
    assert raised.value.code == "unsupported"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"messages": None, "prompt": "Hi", "think": True}, "need messages"),
        ({"tools": [{"name": "clock"}]}, "a tool is"),
        ({"tools": [CLOCK, CLOCK]}, "same name"),
        ({"tool_choice": "required"}, "not in tools"),
        ({"tools": [CLOCK], "tool_choice": {"function": {"name": "other"}}}, "not in tools"),
        ({"tools": [CLOCK], "tool_choice": "required", "sampling": {"regex": "a"}}, "regex"),
        ({"messages": [{"role": "user"}]}, "content or tool_calls"),
    ],
)
def test_a_wrong_chat_is_refused_at_submit(fields, cause):
    with pytest.raises(ValueError, match=cause):
        Request(**{"messages": user("Hi")} | fields)
