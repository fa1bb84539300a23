"""Prompts in and text out, with a scripted model so that each test chooses what is written."""

import random

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from genq_engine import Progress
from genq_engine.frontend.text.detokenizer import Detokenizer, special_tokens
from genq_engine.frontend.text.stop_strings import StopStrings
from genq_protocol import Request, Sampling
from tests.support.engines import add, drain, generate, load, prompts_of, script
from tests.support.models import BOS, END_OF_TURN, EOS, SMOL, byte_tokenizer, save_tiny

HARD_TEXT = "the cat  sat 👩‍👩‍👧 on 日本語のマット,\n the é� end 🎉"


def sentencepiece():
    pieces = ["▁", "▁the", "▁cat", "▁sat", "▁on", "▁end", *"thecasond,", *(f"<0x{b:02X}>" for b in range(256))]
    tokenizer = Tokenizer(models.Unigram([("<unk>", 0), *((piece, -1.0) for piece in pieces)], 0, byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    tokenizer.add_special_tokens(["<mark>"])
    return tokenizer


TOKENIZERS = {
    "sentencepiece": sentencepiece,
    "bytes": lambda: byte_tokenizer().backend_tokenizer,
    "smollm2": lambda: PreTrainedTokenizerFast.from_pretrained(SMOL).backend_tokenizer,
}


def stream(tokenizer, token_ids, continues=()):
    detokenizer = Detokenizer(tokenizer, frozenset(special_tokens(tokenizer)), continues)
    return [*map(detokenizer.push, token_ids), detokenizer.unreleased_text()]


@pytest.mark.parametrize("make", TOKENIZERS.values(), ids=TOKENIZERS)
def test_pieces_join_to_the_whole_decode_wherever_the_prompt_ends(make):
    tokenizer = make()
    token_ids = tokenizer.encode(HARD_TEXT, add_special_tokens=False).ids
    for cut in range(len(token_ids)):
        prompt = tokenizer.decode(token_ids[:cut])
        if HARD_TEXT.startswith(prompt) and not prompt.endswith("�"):
            assert prompt + "".join(stream(tokenizer, token_ids[cut:], token_ids[:cut])) == HARD_TEXT


def test_a_skipped_special_token_does_not_swallow_the_next_space():
    tokenizer = sentencepiece()
    token_ids = [tokenizer.token_to_id(piece) for piece in ["▁the", "<mark>", "▁cat"]]
    assert "".join(stream(tokenizer, token_ids)) == "the cat"
    assert "".join(stream(tokenizer, token_ids[2:], token_ids[:1] + token_ids[1:2] * 20)) == " cat"


def test_invalid_bytes_join_to_the_whole_decode():
    tokenizer, rng = byte_tokenizer().backend_tokenizer, random.Random(0)
    for _ in range(300):
        token_ids = rng.choices([*"aé€🎉".encode(), 0xFF, END_OF_TURN], k=12)
        assert "".join(stream(tokenizer, token_ids)) == tokenizer.decode(token_ids)


def test_a_prompt_that_ends_mid_character_is_not_repeated():
    token_ids = list("abc€def".encode())
    assert "".join(stream(byte_tokenizer().backend_tokenizer, token_ids[4:], token_ids[:4])) == "��def"


def test_stop_strings_release_exactly_the_text_before_the_first_stop():
    rng = random.Random(0)
    for _ in range(2000):
        stops = ["".join(rng.choices("ab", k=rng.randint(1, 5))) for _ in range(rng.randint(1, 3))]
        matcher, written, released = StopStrings(stops), "", ""
        while len(written) < 12 and not matcher.matched:
            piece = "".join(rng.choices("abc", k=rng.randint(0, 3)))
            written, released = written + piece, released + matcher.push(piece)
        starts = [written.find(stop) for stop in stops if stop in written]
        assert matcher.matched == bool(starts)
        assert released + matcher.flush() == written[: min(starts, default=None)]


@pytest.fixture
def engine(tiny):
    return load(tiny)


def test_no_part_of_a_stop_is_streamed(engine):
    outcome = generate(script(engine, "ABCDEFGHIJKL"), "x", Sampling(stop="DEFGHIJ"))
    assert (outcome.text, outcome.ending, len(outcome.token_ids)) == ("ABC", "stop", 10)


@pytest.mark.parametrize(
    ("written", "sampling", "text", "ending"),
    [
        (" Alice!", {}, " Alice!", "stop"),
        (" Alice", {}, " Alice", "stop"),
        (" Alice:", {"max_tokens": 4}, " Ali", "length"),
        (" Alice:", {"max_tokens": 7}, " ", "stop"),
        (" Alice:", {"stop_token_ids": [ord("c")]}, " Ali", "stop"),
        ("Al🎉", {"max_tokens": 4}, "Al�", "length"),
    ],
)
def test_held_text_comes_out_once_at_any_ending(engine, written, sampling, text, ending):
    outcome = generate(script(engine, written), "x", Sampling(stop=["Alice:"], **sampling))
    assert (outcome.text, outcome.ending) == (text, ending)


def test_held_text_comes_out_once_on_a_cancel(engine):
    add(script(engine, " Alice:"), "job", "x", Sampling(stop=["Alice:"]))
    for _ in range(4):
        engine.step()
    engine.cancel("job")
    assert [update.text for update in drain(engine)["job"].updates] == [" ", "", "", "", "Ali"]


def test_a_resumed_job_rebuilds_what_was_held_back(engine):
    request = Request(prompt="x", sampling=Sampling(stop=["ozzy"]))
    script(engine, "ho€!").add(engine.prepare("job", request, Progress(list("ho€".encode()[:3]))))
    assert drain(engine)["job"].text == "o€!"


def test_a_chat_and_its_templated_text_give_the_same_ids_with_one_bos(engine):
    def ids(**fields):
        return prompts_of(engine, Request(**fields))[0]

    expected = [BOS, *b"user: Hi", END_OF_TURN, *b"assistant:"]
    assert ids(messages=[{"role": "user", "content": "Hi"}]) == expected
    assert ids(prompt="<s>user: Hi<eot>assistant:") == expected
    assert ids(prompt="user: Hi<eot>assistant:") == expected


@pytest.mark.parametrize("eos", [EOS, END_OF_TURN])
def test_either_eos_id_stops_unless_ignored_and_user_stop_ids_always_count(tmp_path, eos):
    engine = load(save_tiny(tmp_path, generation={"eos_token_id": [EOS, END_OF_TURN]}))
    script(engine, [*b"a", eos, *b"bcd"])
    assert generate(engine, "x", Sampling()).token_ids == [*b"a", eos]
    outcome = generate(engine, "x", Sampling(ignore_eos=True, stop_token_ids=[ord("c")]))
    assert (outcome.text, outcome.token_ids, outcome.ending) == ("ab", [*b"a", eos, *b"bc"], "stop")


def test_settings_come_from_the_job_then_the_model_then_neutral(tmp_path):
    engine = load(save_tiny(tmp_path, generation={"do_sample": True, "temperature": 0.6, "top_k": 20}))

    def used(**asked):
        sampling = engine.prepare("job", Request(prompt=[1, 2], sampling=Sampling(**asked))).sampling
        return sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p, sampling.max_tokens

    assert used() == (0.6, 20, 1, 0, 510)
    assert used(temperature=0, top_k=0, top_p=0.5, max_tokens=9999) == (0, 0, 0.5, 0, 510)
