"""Images, against transformers, on SmolVLM and on a tiny model of its family."""

import base64
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from PIL import Image, ImageDraw
from transformers import AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from genq_engine.frontend.loading.config import VISION_MODEL_TYPES
from genq_engine.vision.families import FAMILIES
from genq_engine.vision.files import read_image
from genq_protocol import JobFailed, Request, Sampling, image_part
from tests.support.engines import PATIENCE, add, drain, generate, greedy, load, prompts_of, user
from tests.support.models import SMOLVLM
from tests.support.vision import chat, noise, save_tiny_vision, saved


@pytest.fixture(scope="module", params=["llama", "olmo2"])
def model(request, tmp_path_factory):
    return save_tiny_vision(tmp_path_factory.mktemp("vision"), request.param)


def by_transformers(model, parts, count):
    settings, _ = Idefics3Processor.get_processor_dict(model)
    processor = Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(model),
        AutoTokenizer.from_pretrained(model),
        settings["image_seq_len"],
        settings["chat_template"],
    )
    content = [{"type": "text", "text": part} if isinstance(part, str) else {"type": "image"} for part in parts]
    text = processor.apply_chat_template(user(content), add_generation_prompt=True)
    images = [part for part in parts if not isinstance(part, str)] or None
    inputs = processor(text=text, images=images, return_tensors="pt", add_special_tokens=False)
    stock = AutoModelForImageTextToText.from_pretrained(model, dtype=torch.float32)
    output = stock.generate(**inputs, max_new_tokens=count, do_sample=False, eos_token_id=-1)
    return output[0, inputs["input_ids"].shape[1] :].tolist()


def count_encodes(engine):
    tower, layouts = engine.checkpoint.images.tower, []
    encode = tower.encode
    tower.encode = lambda layout: layouts.append(layout) or encode(layout)
    return layouts


@torch.inference_mode()
def embeddings_of(engine, image):
    tower = engine.checkpoint.images.tower
    return torch.cat(list(tower.encode(tower.lay_out(image))))


@pytest.fixture(scope="module", params=["gelu_pytorch_tanh", "quick_gelu"])
def ragged_model(request, tmp_path_factory):
    """Its tower is wide enough for torch to share work among threads, and no width is a whole number of vectors."""
    sizes = {"hidden_size": 180, "intermediate_size": 2003, "image_size": 40, "initializer_range": 0.05}
    return save_tiny_vision(tmp_path_factory.mktemp("ragged"), hidden_act=request.param, **sizes)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 2e-2), ("float16", 3e-3)])
def test_embeddings_equal_transformers(ragged_model, dtype, tolerance):
    inputs = Idefics3ImageProcessorPil.from_pretrained(ragged_model)(images=[noise(0)], return_tensors="pt")
    stock = AutoModelForImageTextToText.from_pretrained(ragged_model, dtype=torch.float32)
    expected = torch.cat(list(stock.get_image_features(**inputs, return_dict=True).pooler_output))
    error = embeddings_of(load(ragged_model, dtype=dtype), noise(0)) - expected
    assert error.norm() < tolerance * expected.norm()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_image_has_the_same_bits_on_any_threads_and_beside_steps_which_keep_theirs(ragged_model, dtype):
    def answer(engine):
        return generate(engine, "Hello", greedy(30, logprobs=1)).logprobs

    usual_threads = torch.get_num_threads()
    try:
        alone = embeddings_of(load(ragged_model, dtype=dtype, threads=1), noise(0))
        for threads in (2, 3, 7):
            engine = load(ragged_model, dtype=dtype, threads=threads)
            undisturbed = answer(engine)
            with ThreadPoolExecutor(1) as other_thread:
                encodings = [other_thread.submit(embeddings_of, engine, noise(0)) for _ in range(3)]
                assert answer(engine) == undisturbed
            assert all(torch.equal(encoding.result(), alone) for encoding in encodings)
    finally:
        torch.set_num_threads(usual_threads)


def test_smolvlm_says_what_transformers_says():
    picture = Image.new("RGB", (400, 100), "white")  # Wide, so that it has five tiles and not seventeen.
    ImageDraw.Draw(picture).ellipse((160, 10, 240, 90), fill="red")
    parts = [picture, "What colour is the circle?"]
    outcome = generate(load(SMOLVLM), chat(*parts), greedy(8))
    assert outcome.token_ids == by_transformers(SMOLVLM, parts, 8)
    assert "red" in outcome.text.lower()


def test_several_images_split_over_chunks_equal_transformers_even_when_preempted(model):
    engine = load(model, chunk_size=8, kv_cache_tokens=672)
    encodes, one, other = count_encodes(engine), noise(0), noise(1, (20, 70))
    jobs = [["A", one, "and", other, one, "?"], [other, "B"], ["No image"], [one]]
    for n, parts in enumerate(jobs):
        add(engine, str(n), chat(*parts), greedy(100))
    outcomes = drain(engine)
    assert len(encodes) == 2 and engine.scheduler.preemptions
    for n, parts in enumerate(jobs):
        assert outcomes[str(n)].token_ids == by_transformers(model, parts, 100)


def test_the_same_image_shares_cache_and_another_under_the_same_text_never_does(model):
    engine, lead = load(model), "x" * 59  # With the role, two blocks of 32.
    encodes = count_encodes(engine)

    def run(image, **fields):
        job = add(engine, "job", chat(lead, image, "?"), greedy(10), **fields)
        return drain(engine)["job"].token_ids, job.cached_tokens

    (first, _), (other, shared), (again, reused) = run(noise(0)), run(noise(1)), run(noise(0))
    assert (shared, again, len(encodes)) == (64, first, 2) and reused > 200
    assert first != other == by_transformers(model, [lead, noise(1), "?"], 10)
    assert run(noise(0), cache_scope="other") == (first, 0) and len(encodes) == 3


def test_nothing_is_encoded_for_a_job_that_is_too_long_or_given_up(model):
    engine, request = load(model), Request(messages=chat(noise(0)))
    with pytest.raises(JobFailed):
        engine.prepare("job", request, abandoned=lambda: True)
    encodes = count_encodes(engine)
    with pytest.raises(JobFailed, match="too long"):
        engine.prepare("job", Request(messages=chat(*map(noise, range(9)))))
    assert not encodes
    assert generate(engine, request.model_dump()["messages"], greedy(5)).token_ids == by_transformers(
        model, [noise(0)], 5
    )


def test_an_image_token_in_the_text_stays_text(model):
    engine, image = load(model), image_part(saved(noise(0)))
    image["image_url"]["detail"] = "original"

    def prompt(*texts):
        parts = [*({"type": "text", "text": text} for text in texts), image]
        return prompts_of(engine, Request(messages=user(parts)))[0]

    assert prompt("<image>") == prompt("<im", "age>") == [*b"user:<image>", *prompt()[len("user:") :]]
    assert prompts_of(engine, Request(messages=user("<image>")))[0][:12] == list(b"user:<image>")


def test_a_template_that_drops_an_image_or_a_model_without_eyes_fails_the_job(model, tiny):
    engine = load(model)
    engine.checkpoint.tokenizer.chat_template = "{% for p in messages[0].content %}{{ p.text }}{% endfor %}"
    with pytest.raises(JobFailed, match="places for 0 images, and it was given 1"):
        engine.prepare("job", Request(messages=chat("Hi", noise(0))))
    with pytest.raises(JobFailed, match="cannot show images"):
        load(tiny).prepare("job", Request(messages=chat(noise(0)), sampling=Sampling()))


def test_files_as_people_save_them_read_as_they_look():
    picture, turned = noise(0), Image.Exif()
    turned[0x0112] = 6
    assert read_image(saved(picture.rotate(90, expand=True), exif=turned), 1).tobytes() == picture.tobytes()
    for image, kind, colour in [
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "WEBP", (255, 255, 255)),
        (Image.new("LA", (8, 8), (0, 0)), "PNG", (255, 255, 255)),
        (Image.new("I;16", (8, 8), 128 * 257), "PNG", (128, 128, 128)),
        (Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG", (0, 255, 255)),
        (Image.new("RGB", (8, 8), "red"), "GIF", (255, 0, 0)),
    ]:
        assert read_image(saved(image, kind), 1).getpixel((4, 4)) == pytest.approx(colour, abs=2)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"not an image", "not a PNG"),
        (saved(noise(0), "EPS"), "not a PNG"),
        (saved(noise(0))[:500], "truncated"),
        (saved(Image.new("1", (9000, 9000))), "9000 by 9000"),
    ],
    ids=["junk", "eps", "truncated", "huge"],
)
def test_a_bad_file_fails_with_the_cause(data, cause):
    with pytest.raises(JobFailed, match=f"Image 2.*{cause}"):
        read_image(data, 2)


@pytest.mark.parametrize("url", ["cat.png", "file:///cat.png", "https://example.invalid/cat.png", "data:;base64,a"])
def test_paths_and_urls_are_refused_at_submit(url):
    with pytest.raises(ValueError, match="data: URL"):
        Request(messages=user([{"type": "image_url", "image_url": {"url": url}}]))


def test_too_many_or_too_large_images_are_refused_at_submit():
    url = "data:image/png;base64," + base64.b64encode(bytes(20 * 2**20 + 1)).decode()
    with pytest.raises(ValueError, match="bytes"):
        Request(messages=user([{"type": "image_url", "image_url": {"url": url}}]))
    with pytest.raises(ValueError, match="up to 32 images"):
        Request(messages=user([image_part(b"x")] * 33))


def test_jobs_waiting_for_the_encoder_hold_up_neither_text_nor_a_cached_image(client, fleet, model):
    engine, released = load(model), threading.Event()
    generate(engine, chat(noise(0)), greedy(1))
    encode = engine.checkpoint.images.tower.encode
    engine.checkpoint.images.tower.encode = lambda layout: released.wait(PATIENCE) and encode(layout)
    waiting = client.submit_many(Request(messages=chat(noise(n)), sampling=greedy(1)) for n in range(1, 6))
    fleet.start(engine)
    try:
        assert client.submit("Hi", sampling=greedy(1)).result(PATIENCE).token_ids
        assert client.submit(messages=chat(noise(0)), sampling=greedy(1), priority="high").result(PATIENCE).token_ids
        assert [job.status() for job in waiting] == ["running"] * 2 + ["queued"] * 3
    finally:
        released.set()
    assert all(job.result(PATIENCE).token_ids for job in waiting)


def test_the_front_end_knows_every_family_that_has_a_tower():
    assert FAMILIES.keys() == VISION_MODEL_TYPES
