"""The text front end works with no torch and no weights, and gives what the engine gives."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

from genq_engine.frontend.metadata import load_metadata
from genq_engine.interface import Text
from genq_engine.sampling.generation_config import read_generation_config
from genq_protocol import ModelError, Request, Sampling
from tests.support.chats import TOOLS, save_chat_model
from tests.support.engines import PATIENCE, generate, load, prompts_of, script, user
from tests.support.models import END_OF_TURN, EOS
from tests.support.vision import TEMPLATE, save_tiny_vision

REPLY = (
    "<think>\nKöln, then.\n</think>\n\nLet me look.\n"
    '<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>'
)


def without_weights(model, folder):
    return str(shutil.copytree(model, folder, ignore=shutil.ignore_patterns("*.safetensors*")))


def run_front_end_alone(**given):
    command = [sys.executable, "-m", "tests.support.front_end_alone"]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, input=json.dumps(given), cwd=root, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_a_chat_with_tools_needs_no_torch_and_no_weights(tmp_path):
    model = save_chat_model(tmp_path / "model", "qwen3")
    engine = script(load(model), REPLY)
    reply_ids = [*engine.checkpoint.tokenizer.encode(REPLY, add_special_tokens=False), END_OF_TURN]
    messages, sampling = user("Is it <eot> raining in Köln?"), Sampling(max_tokens=200, seed=1)
    request = Request(messages=messages, tools=TOOLS, sampling=sampling)

    alone = run_front_end_alone(
        model=without_weights(model, tmp_path / "bare"), request=request.model_dump(mode="json"), reply_ids=reply_ids
    )

    outcome = generate(engine, messages, sampling, tools=TOOLS)
    assert (outcome.reasoning, outcome.text) == ("Köln, then.", "Let me look.")
    assert outcome.calls == [("weather", {"city": "Köln"})]
    pieces = [list(piece) if isinstance(piece, Text) else piece.function.model_dump() for piece in outcome.pieces]
    assert alone["pieces"] == pieces
    assert [alone["prompt_ids"]] == prompts_of(engine, request)
    assert alone["sampling"] == engine.prepare("job", request).sampling.model_dump(mode="json")


def test_a_vision_model_gets_its_processors_template_without_its_weights(tmp_path):
    model = load_metadata(without_weights(save_tiny_vision(tmp_path / "model"), tmp_path / "bare"))
    assert model.template.source() == TEMPLATE
    assert model.image_placeholder_id == model.tokenizer.convert_tokens_to_ids("<image>")


def test_an_old_checkpoint_gets_the_generation_settings_that_transformers_reads_from_its_config(tiny, tmp_path):
    folder = Path(shutil.copytree(tiny, tmp_path / "model"))
    (folder / "generation_config.json").unlink()
    settings = {"do_sample": True, "temperature": 0.5, "no_repeat_ngram_size": 3, "eos_token_id": [EOS, END_OF_TURN]}
    config_file = folder / "config.json"
    config_file.write_text(json.dumps(json.loads(config_file.read_text()) | settings))

    model = load_metadata(str(folder))

    truth = AutoModelForCausalLM.from_pretrained(folder).generation_config.to_dict()
    assert (model.sampling_defaults, model.generation_rules) == read_generation_config(truth, model.vocabulary.size)
    assert (model.sampling_defaults.temperature, model.eos_ids) == (0.5, {EOS, END_OF_TURN})


def test_a_folder_that_is_no_checkpoint_is_refused_by_name(tmp_path):
    with pytest.raises(ModelError, match=f"Cannot load the model {tmp_path}: it has no config"):
        load_metadata(str(tmp_path))
