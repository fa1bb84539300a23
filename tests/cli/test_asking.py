"""What `genq submit` puts on the queue. `genq run` has the same flags."""

import base64
import json
import zlib

import pytest

from genq import Sampling
from tests.support.commands import genq
from tests.support.engines import user
from tests.support.fleet import MODEL

SCHEMA = {"type": "integer"}
TOOL = {"type": "function", "function": {"name": "now"}}
NOT_NUMBERS = {
    "negative_prompt": "[1, 2]",
    "allowed_token_ids": [4, 5],
    "logit_bias": [[7, -1.5], [8, False]],
    "penalize_prompt": False,
    "dry_sequence_breakers": [" ", "a b"],
    "stop": ["x, y", "\n"],
    "stop_token_ids": [9, 10],
    "ignore_eos": True,
}
CONSTRAINTS = {"json_schema": SCHEMA, "regex": "[a-z]+", "grammar": 'start: "a"'}


@pytest.fixture
def queued(redis):
    """Submits, and returns the request as Redis holds it."""

    def submit(*arguments, **options):
        status, out, err = genq("submit", *arguments, **options)
        assert status == 0, err
        return json.loads(zlib.decompress(redis.hget(f"rq:job:{out.strip()}", "data")))[3]

    return submit


def as_flags(name, value):
    flag = name.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{flag}" if value else f"--no-{flag}"]
    if name in ("json_schema", "logit_bias"):
        return [f"--{flag}", json.dumps(value)]
    return [f"--{flag}={each}" for each in (value if isinstance(value, list) else [value])]


@pytest.mark.parametrize("constraint", CONSTRAINTS)
def test_every_sampling_field_is_a_flag(queued, constraint):
    numbers = dict.fromkeys(Sampling.model_fields.keys() - CONSTRAINTS.keys(), 1)
    settings = numbers | NOT_NUMBERS | {"dynatemp_exponent": 2.5, constraint: CONSTRAINTS[constraint]}
    flags = [flag for name, value in settings.items() for flag in as_flags(name, value)]
    assert queued("Hi", *flags)["sampling"] == settings


def test_a_flag_beats_its_variable_and_zero_is_not_unset(queued, monkeypatch):
    for name, value in {"TEMPERATURE": "0.5", "STOP_TOKEN_IDS": "3 4", "IGNORE_EOS": "1", "CHAT": "0"}.items():
        monkeypatch.setenv(f"GENQ_{name}", value)
    sampling = {"temperature": 0, "stop_token_ids": [3, 4]}
    assert queued("Hi", "--temperature=0", "--no-ignore-eos") == {"prompt": "Hi", "sampling": sampling, "model": MODEL}


def test_the_chat_and_queue_flags_reach_the_request(queued, tmp_path, client):
    (tmp_path / "photo").write_bytes(b"pixels")
    chat = ["--system=Be brief.", "--no-think", "--image", tmp_path / "photo", "--tools", json.dumps([TOOL])]
    fields = {"priority": "low", "group": "g", "timeout": 5, "queue_timeout": 60, "result_ttl": 7, "cache_scope": "me"}
    request = queued("Hi", *chat, "--id=mine", *(as_flags(*field)[0] for field in fields.items()))
    image = {"type": "image_url", "image_url": {"url": f"data:image/*;base64,{base64.b64encode(b'pixels').decode()}"}}
    messages = [{"role": "system", "content": "Be brief."}, *user([image, {"type": "text", "text": "Hi"}])]
    assert request == {"messages": messages, "think": False, "tools": [TOOL], "model": MODEL, **fields}
    assert [job.id for job in client.jobs("g")] == ["mine"]


def test_the_templates_variables_reach_the_request(queued):
    request = queued("Hi", "--reasoning-effort=low", '--chat-template-kwargs={"a": [1]}')
    assert (request["reasoning_effort"], request["chat_template_kwargs"]) == ("low", {"a": [1]})


@pytest.mark.parametrize("argument", [[], ["-"]])
def test_standard_input_is_the_prompt_less_its_byte_order_mark(queued, argument):
    assert queued(*argument, stdin="\ufeffné\r\n".encode()) == {"messages": user("né\r\n"), "model": MODEL}


def test_a_wrong_argument_gives_status_2_names_the_cause_and_queues_nothing(redis):
    for arguments, stdin, cause in [
        ([], b"", "prompt is empty"),
        ([], b"caf\xe9", "not UTF-8"),
        (["Hi", "--top-p=2"], b"", "top_p"),
        (["Hi", "--logit-bias={"], b"", "--logit-bias"),
        (["Hi", "--priority=soon"], b"", "--priority"),
        (["Hi", "--id=a b"], b"", "job_id"),
        (["Hi", "--raw", "--no-think"], b"", "--raw"),
        (["Hi", "--raw", "--reasoning-effort=low"], b"", "--raw cannot go with --reasoning-effort"),
        (["Hi", "--reasoning-effort=lots"], b"", "--reasoning-effort"),
        (["Hi", '--chat-template-kwargs={"messages": []}'], b"", "messages is set by genq"),
        (["Hi", "--image=/no/such/file"], b"", "/no/such/file: No such file"),
        (["Hi", "--image=/dev/zero"], b"", "/dev/zero: an image has between"),
        (["Hi", "--redis-url=localhost"], b"", "--redis-url"),
    ]:
        status, out, err = genq("submit", *arguments, stdin=stdin)
        assert (status, out, cause in err) == (2, "", True), err
    assert redis.keys() == []


def test_an_id_makes_a_submit_safe_to_repeat_and_refuses_another_request(client):
    assert genq("submit", "Hi", "--id=a") == (0, "a\n", "")
    assert genq("submit", "Hi", "--id=a", "--json").objects == [{"id": "a"}]
    assert genq("submit", "Ho", "--id=a", "--stream").status == 8
    assert [queue.queued for queue in client.queues()] == [1]


@pytest.mark.filterwarnings("always::genq.NoWorkerWarning")
def test_a_warning_is_one_plain_line(endpoint):
    warning = "No worker serves the model 'tiny', so its jobs wait until one does. No worker is running."
    assert genq("submit", "Hi", "--id=a") == (0, "a\n", f"genq: warning: {warning}\n")
