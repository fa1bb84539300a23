"""A template is given all of a chat in a form that it takes, with the caller's variables and the job's own time."""

import time
from datetime import datetime, timedelta, timezone

import pytest

from genq_protocol import JobFailed, Request, Sampling
from tests.support.chats import CLOCK, HERMES_CALL, STYLES, TOOLS
from tests.support.engines import load, user
from tests.support.models import byte_tokenizer, save_tiny
from tests.support.prompting import Prompts, call, say, tool


def each(body, messages="messages"):
    return f"{{% for m in {messages} %}}{body}{{% endfor %}}"


def prompts_for(template, **options):
    return Prompts(byte_tokenizer(template), **options)


def raises_if(condition):
    return f"{{% if {condition} %}}{{{{ raise_exception('No.') }}}}{{% endif %}}"


def with_calls(written, before=""):
    calls = "{% for c in m.tool_calls or [] %}" + written + "{% endfor %}"
    return each(before + "{{ m.reasoning_content }}{{ m.content }}" + calls + ";")


TURN = "{{ m.role }}:{{ m.content }};"
CONVERSATION = each(TURN, "messages if m.role in ['user', 'assistant']")
SYSTEMS = "messages | selectattr('role', 'eq', 'system') | list"
FIRST_ONLY = each(TURN, "messages[:1] if m.role == 'system'") + CONVERSATION
LAST_ONLY = each(TURN, f"({SYSTEMS})[-1:]") + CONVERSATION
ONE_OR_RAISES = each(raises_if("m.role == 'developer' or m.role == 'system' and not loop.first") + TURN)
INSTRUCTIONS = [say("system", "A"), say("developer", "B"), say("system", ""), say("system", "A")]


@pytest.mark.parametrize("template", [FIRST_ONLY, LAST_ONLY, ONE_OR_RAISES])
def test_leading_instructions_are_merged_for_a_template_that_takes_one(template):
    prompts = prompts_for(template)
    assert prompts.text([*INSTRUCTIONS, *user("Hi")]) == "system:A\n\nB\n\nA;user:Hi;"
    assert prompts.text([say("developer", "B"), *user("Hi")]) == "system:B;user:Hi;"
    assert prompts.text([say("system", "Hi"), say("system", "Hi"), *user("Hi")]) == "system:Hi\n\nHi;user:Hi;"


def test_instructions_are_left_apart_for_a_template_that_shows_them_all():
    assert prompts_for(each(TURN)).text(INSTRUCTIONS) == "system:A;developer:B;system:;system:A;"


def test_the_parts_of_a_system_message_are_joined_for_a_template_that_reads_only_the_first():
    prompts = prompts_for(each("{{ m.content[0].text }};"), takes_parts=True)
    parts = [{"type": "text", "text": text} for text in "AB"]
    assert prompts.text([say("system", parts), *user("Hi")]) == "A\nB;Hi;"
    with pytest.raises(JobFailed, match=r"would drop messages\[0\]"):
        prompts.text(user(parts))


@pytest.mark.parametrize(
    ("template", "messages", "lost"),
    [
        (FIRST_ONLY, [*INSTRUCTIONS, *user("Hi"), say("system", "Hi")], 5),
        (LAST_ONLY, [say("system", "A"), *user("Hi"), say("system", "B")], 0),
        (CONVERSATION, [say("system", "user"), *user("Hi")], 0),
        (CONVERSATION, [*user("Hi"), say("tool", "Rain")], 1),
        (CONVERSATION, [say("User", "Hi")], 0),
        (CONVERSATION, [*user("Hi"), say("assistant", "Hm", tool_calls=[call({})])], 1),
        (each(TURN, "messages[-2:]"), user("Hi") * 3, 0),
    ],
)
def test_a_chat_that_would_lose_a_message_is_refused(template, messages, lost):
    with pytest.raises(JobFailed, match=rf"would drop messages\[{lost}\]") as failure:
        prompts_for(template).text(messages)
    assert failure.value.code == "unsupported"


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        (" | trim", 'a"b;<think>c</think>d;;'),
        (" | tojson", r'" a\"b\n";"<think>c</think>d";"";'),
        (" | upper", ' A"B\n;<THINK>C</THINK>D;;'),
        (".split('</think>')[-1]", ' a"b\n;d;;'),
    ],
)
def test_a_template_may_trim_escape_and_drop_old_reasoning(change, expected):
    messages = [*user(' a"b\n'), say("assistant", "<think>c</think>d", reasoning_content="e"), *user("")]
    assert prompts_for(each("{{ m.content" + change + " }};")).text(messages) == expected


def test_a_chat_is_judged_by_its_own_shape_and_not_by_an_earlier_one():
    prompts = prompts_for("{% if not brief %}" + FIRST_ONLY + "{% endif %}")
    assert prompts.text([*user("Hi"), say("system", " ")]) == "user:Hi;"
    assert prompts.text(user("Hi")) == "user:Hi;"
    with pytest.raises(JobFailed, match="would drop"):
        prompts.text([*user("Hi"), say("system", "A")])
    with pytest.raises(JobFailed, match="would drop"):
        prompts.text(user("Hi"), chat_template_kwargs={"brief": True})


@pytest.mark.parametrize(
    ("written", "function", "expected"),
    [
        ("{{ f | tojson }}", {}, '{"name": "clock"}'),
        ("{{ '// ' + f.description }}", {}, "// "),
        ("{{ '// ' + f.description }}", {"description": None}, "// "),
        ("{{ f.parameters.properties | tojson }}", {"parameters": None}, "{}"),
        ("{{ f.parameters.required | tojson }}", {"parameters": {"type": "object"}}, "[]"),
        (
            "{{ f.parameters.properties.a.type + f.parameters.properties.a.description }}",
            {"parameters": {"properties": {"a": {"anyOf": [{"type": "null"}, {"type": "integer"}]}}}},
            "integer",
        ),
        (
            "{{ '= ' + f.parameters.properties.a.default }}",
            {"parameters": {"properties": {"a": {"enum": [1, 2], "default": 1}}}},
            "= 1",
        ),
    ],
)
def test_a_tool_is_completed_only_for_a_template_that_needs_it(written, function, expected):
    shown = (
        "{% for f in (tools or []) | map(attribute='function') if f.name == 'clock' %}clock "
        + written
        + "|{% endfor %}"
    )
    prompts = prompts_for(shown + with_calls(HERMES_CALL))
    assert prompts.text(user("Hi"), tools=[tool(**function)]) == f"clock {expected}|Hi;"


def test_text_joins_the_reasoning_before_a_call_only_for_a_template_that_cannot_take_both():
    messages = [say("assistant", "Wait.", reasoning_content="Hm.", tool_calls=[call({"a": 1})])]
    arguments = "{{ c.function.arguments | tojson }}"
    strict = with_calls(arguments, before=raises_if("m.content and m.thinking"))
    assert prompts_for(strict).text(messages) == 'Hm.\n\nWait.{"a": 1};'
    assert prompts_for(with_calls(arguments)).text(messages) == 'Hm.Wait.{"a": 1};'


@pytest.mark.parametrize("arguments", ['{"city": "Os', "[1]", "null", '{"a": NaN}', "[" * 5000], ids=range(5))
@pytest.mark.parametrize(
    ("written", "prefix"),
    [
        ("{{ c.function.arguments }}", ""),
        ("{% for k, v in c.function.arguments.items() %}{{ k }}={{ v }}{% endfor %}", "arguments="),
        ("{% if c.function.arguments is mapping %}{{ c.function.arguments.values() | join }}{% endif %}", ""),
    ],
)
def test_an_earlier_call_with_broken_arguments_is_shown_as_it_was_written(arguments, written, prefix):
    stored = Request(messages=[say("assistant", tool_calls=[call(arguments)])]).model_dump(mode="json")
    assert prompts_for(with_calls(written)).text(stored["messages"]) == f"{prefix}{arguments};"


def test_calls_are_split_and_their_ids_shortened_for_a_template_that_needs_it():
    first_call = "{% if loop.first %}{{ c.function.arguments.values() | join }}={{ c.id }}{% endif %}"
    template = with_calls(first_call, before=raises_if("m.tool_call_id | length > 9") + "{{ m.tool_call_id }}")
    calls = [call({"n": n}, call_id=f"call_0123456789{n}") for n in (1, 2)]
    results = [say("tool", "!", tool_call_id=each["id"]) for each in calls]
    turns = prompts_for(template).text([say("assistant", tool_calls=calls), *results]).split(";")
    one, two = turns[1][:9], turns[3][:9]
    assert turns == [f"1={one}", f"{one}!", f"2={two}", f"{two}!", ""]
    assert one != two


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, ",,"),
        ({"reasoning_effort": "high"}, "high,True,"),
        ({"reasoning_effort": "none"}, "none,False,"),
        ({"reasoning_effort": "low", "think": False}, "low,False,"),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}}, "low,False,"),
        ({"reasoning_effort": "low", "chat_template_kwargs": {"reasoning_effort": "high"}}, "low,True,"),
        ({"think": False, "chat_template_kwargs": {"enable_thinking": True}}, ",False,"),
        ({"chat_template_kwargs": {"reasoning_effort": "max", "padding": [1]}}, "max,,[1]"),
        ({"chat_template_kwargs": {"enable_thinking": None}}, ",,"),
        ({"chat_template_kwargs": {"enable_thinking": "false"}}, ",False,"),
    ],
)
def test_the_effort_and_other_variables_reach_the_template(fields, expected):
    prompts = prompts_for("{{ reasoning_effort }},{{ enable_thinking }},{{ padding }}" + each(TURN))
    assert prompts.text(user("Hi"), **fields) == f"{expected}user:Hi;"


@pytest.mark.parametrize("switch", ["maybe", 2, []])
def test_enable_thinking_is_true_or_false(switch):
    with pytest.raises(ValueError, match="enable_thinking must be true or false"):
        Request(messages=user("Hi"), chat_template_kwargs={"enable_thinking": switch})


@pytest.mark.parametrize("effort", ["none", "minimal"])
def test_a_template_that_refuses_a_low_effort_is_only_told_not_to_think(effort):
    takes_only_high = raises_if("reasoning_effort | default('high') != 'high'") + each(TURN)
    with_switch = prompts_for("{{ enable_thinking }};" + takes_only_high)
    assert with_switch.text(user("Hi"), reasoning_effort=effort) == "False;user:Hi;"
    with pytest.raises(JobFailed, match="refused"):
        with_switch.text(user("Hi"), reasoning_effort="low")
    with pytest.raises(JobFailed, match="refused"):
        prompts_for(takes_only_high).text(user("Hi"), reasoning_effort=effort)


@pytest.mark.parametrize(
    "name", ["messages", "tools", "chat_template", "add_generation_prompt", "bos_token", "strftime_now", "namespace"]
)
def test_a_variable_cannot_replace_what_genq_gives_the_template(name):
    with pytest.raises(ValueError, match=f"{name} is set by genq"):
        Request(messages=user("Hi"), chat_template_kwargs={name: "x"})


@pytest.mark.parametrize("fields", [{"reasoning_effort": "low"}, {"chat_template_kwargs": {"a": 1}}])
def test_a_raw_prompt_takes_no_variables(fields):
    with pytest.raises(ValueError, match="need messages"):
        Request(prompt="Hi", **fields)


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_narrows_what_may_be_called_and_not_what_is_shown(mode):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [CLOCK]}}
    sent = Request(messages=user("Hi"), tools=TOOLS, tool_choice=choice)
    request = Request(**sent.model_dump(mode="json", exclude_defaults=True))
    assert (request.offered_tools, request.callable_tools, request.must_call) == (TOOLS, [CLOCK], mode == "required")
    with pytest.raises(ValueError, match="not in tools"):
        Request(messages=user("Hi"), tools=TOOLS[:1], tool_choice=choice)


def test_the_templates_clock_shows_the_jobs_time_in_the_jobs_zone():
    template = "{% macro today() %}{{ strftime_now('%d %b %Y %H:%M%Z %s %%s') }}{% endmacro %}{{ today() }};"
    now = datetime(2001, 9, 9, 15, 46, 40, tzinfo=timezone(timedelta(hours=14)))
    assert prompts_for(template + each(TURN)).text(user("Hi"), now=now) == "09 Sep 2001 15:46 1000000000 %s;user:Hi;"


def test_a_models_calls_are_understood_even_if_its_template_prints_the_time():
    prompts = prompts_for("{{ strftime_now('%S.%f') }}" + STYLES["spelt-out"][0])
    assert "clock" in prompts.text(user("Hi"), tools=[CLOCK])


@pytest.fixture
def set_zone(monkeypatch):
    def set_zone(zone):
        monkeypatch.setenv("TZ", zone)
        time.tzset()

    yield set_zone
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize("endpoint", ["fakeredis"], indirect=True)
def test_a_worker_that_takes_over_on_another_day_continues_the_same_prompt(client, fleet, tmp_path, set_zone):
    model = save_tiny(tmp_path, chat_template="{{ strftime_now('%A %d %H:%M:%S.%f') }}" + each(TURN))
    engines, prompts = [load(model), load(model)], []
    for engine in engines:

        def add(job, arrival, engine=engine, add=engine.add):
            add(job, arrival)
            prompts.append(
                [bytes(sequence.token_ids[: job.prompt_tokens]) for sequence in engine.jobs[job.id].sequences]
            )

        engine.add = add
    set_zone("EAST-14")
    first = fleet.start(engines[0], gated=True, writes="abcdef")
    job = client.submit(messages=user("Hi"), sampling=Sampling(guidance_scale=2, negative_prompt=user("No")))
    first.gate.allow(2)
    next(job.text())
    first.hand_back()
    set_zone("WEST+12")
    fleet.start(engines[1], writes="abcdef")
    assert job.result().text == "abcdef"
    assert prompts[0] == prompts[1]
    assert prompts[0][0].startswith(f"{next(job.stream()).prompt_time:%A %d %H:%M}".encode())
