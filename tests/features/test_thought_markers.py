"""Reasoning stays out of the answer, whichever markers a model puts around it."""

import pytest

from genq_engine import Progress
from genq_engine.frontend.chat.template import ChatTemplate
from genq_engine.frontend.replies.formats import find_format
from genq_engine.frontend.replies.reply import Reply
from genq_engine.interface import Update
from genq_protocol import Message, Sampling
from tests.support.chats import TOOLS, template
from tests.support.engines import Outcome, add, drain, generate, load, script, user
from tests.support.models import byte_tokenizer

PLAIN = template("", thought="")


def parse(chat_template, special, written, model_type="llama"):
    tokenizer = byte_tokenizer(chat_template)
    tokenizer.add_tokens(special, special_tokens=True)
    rendering = ChatTemplate(tokenizer, takes_parts=False)
    prompt = rendering.render([Message(role="user", content="Hi")])
    reply = Reply(find_format(tokenizer, rendering, ["<eot>"], model_type), prompt, [])
    pieces = [piece for character in written for piece in reply.push(character)] + reply.finish(True)
    outcome = Outcome([Update("job", pieces=pieces)])
    return outcome.reasoning, outcome.text


@pytest.mark.parametrize(
    "markers",
    [
        "[THINK] [/THINK]",
        "<seed:think> </seed:think>",
        "<|START_THINKING|> <|END_THINKING|>",
        "<|begin_of_thought|> <|end_of_thought|>",
        "<|startofreasoning|> <|endofreasoning|>",
        "<|inner_prefix|> <|inner_suffix|>",
        "<|think|> <|/think|>",
        "<|think|> <|think_end|>",
        "<|thought> <thought|>",
        "◁think▷ ◁/think▷",
    ],
)
def test_markers_are_known_by_their_names_in_the_vocabulary(markers):
    opener, closer = markers.split()
    assert parse(PLAIN, [opener, closer], f"{opener}41?{closer}42") == ("41?", "42")


@pytest.mark.parametrize(
    ("chat_template", "special", "written"),
    [
        (template("", thought="<x1>{{ m.reasoning }}<y2>"), ["<x1>", "<y2>"], "<x1>41?<y2>42"),
        (template("", thought="<x1>plan\n{{ m.thinking }}\n<y2>"), ["<x1>", "<y2>"], "<x1>plan\n41?\n<y2>42"),
        (template("", thought="<hm>{{ m.reasoning }}</hm>"), [], "<hm>41?</hm>42"),
        (template("", opening="<|hm|>", thought=""), ["<|hm|>", "<|/hm|>"], "41?<|/hm|>42"),
        (template("", opening="[THINK]", thought=""), ["[THINK]", "[/THINK]"], "41?[/THINK]42"),
        ("Plan between <thought> and </thought>." + PLAIN, [], "<thought>41?</thought>42"),
    ],
)
def test_markers_are_learnt_from_the_chat_template(chat_template, special, written):
    assert parse(chat_template, special, written) == ("41?", "42")


@pytest.mark.parametrize("model_type", ["gemma4", "gemma4_text"])
def test_gemma_4_is_known_by_its_model_type(model_type):
    assert parse(PLAIN, [], "<|channel>thought\n41?<channel|>42", model_type) == ("41?", "42")


def test_a_harmony_prompt_may_open_the_answer_itself():
    assert parse(template("", opening="<|channel|>final<|message|>", thought=""), [], "42<|end|>") == ("", "42")


@pytest.fixture(scope="module")
def engine(chat_models):
    return load(chat_models("unheard-of"))


@pytest.mark.parametrize(
    ("written", "sampling", "reasoning", "text"),
    [
        ("<|muse|>\n41?\n<|/muse|>\n\n42", {}, "41?", "42"),
        ("<extra_1>41?<extra_2>42", {}, "41?", "42"),
        ("<extra_1>41?<|START_RESPONSE|>42<|END_RESPONSE|>", {}, "41?", "42"),
        ("<|muse|>41?<|/muse|>42?!", {"stop": "?"}, "41?", "42"),
        ("<|muse|>41?<|/muse|>42", {"max_tokens": 3}, "41", ""),
        ("<|muse|>A<|/muse|>4<|muse|>B<|/muse|>2<|muse|>C", {}, "A\nB\nC", "42"),
        ("So <|muse|>41?<|/muse|>42", {}, "", "So <|muse|>41?<|/muse|>42"),
        ("<extra_1>42<extra_2>", {}, "", "42"),
        ("<extra_1>42", {}, "", "42"),
        ("4<extra_1>2<extra_2>!", {}, "", "42!"),
        ("<s>4<extra_1>2", {}, "", "42"),
        ("<|START_RESPONSE|>42<|END_RESPONSE|>", {"max_tokens": 2}, "", "4"),
    ],
)
@pytest.mark.parametrize("tools", [None, TOOLS], ids=["plain", "tools"])
def test_text_between_unknown_special_tokens_is_reasoning_if_an_answer_follows(
    engine, written, sampling, reasoning, text, tools
):
    outcome = generate(script(engine, written), user("Hi"), Sampling(**sampling), tools=tools)
    assert (outcome.reasoning, outcome.text) == (reasoning, text)


def test_an_unknown_thought_survives_a_resume_and_a_plain_prompt_has_none(engine):
    whole = generate(script(engine, "<|muse|>41?<|/muse|>42"), user("Hi"), Sampling())
    add(engine, "job", user("Hi"), Sampling(), Progress(whole.token_ids[:3]))
    rest = drain(engine)["job"]
    assert (rest.reasoning, rest.text) == ("41?", "42")
    assert generate(engine, "Hi", Sampling()).text == "41?42"


@pytest.mark.parametrize(
    ("style", "thought"), [("brackets", "[THINK]41?[/THINK]"), ("gemma4", "<|channel>thought\n41?<channel|>")]
)
def test_a_constraint_starts_after_such_a_thought(chat_models, style, thought):
    outcome = generate(script(load(chat_models(style)), thought + "No"), user("Hi"), Sampling(regex="42"), think=True)
    assert (outcome.reasoning, outcome.text) == ("41?", "42")
