"""A program that uses the front end where torch and numba cannot be imported.

It reads a model's folder, a request and the ids of a reply as JSON, and prints what the front end makes of them.
"""

import json
import sys
from datetime import datetime


def main():
    sys.modules["torch"] = sys.modules["numba"] = None  # Importing either now raises ImportError.

    from genq_engine.frontend.inputs import InputProcessor
    from genq_engine.frontend.metadata import load_metadata
    from genq_engine.frontend.outputs import OutputFactory
    from genq_engine.interface import Text
    from genq_engine.sampling.defaults import resolve_sampling
    from genq_protocol import Request

    given = json.load(sys.stdin)
    request = Request.model_validate(given["request"])
    model = load_metadata(given["model"])

    inputs = InputProcessor(model)
    prompt = inputs.encode_prompt(request, datetime.now().astimezone())
    inputs.check_token_ids(request, prompt)

    sampling = resolve_sampling(request.sampling, model.sampling_defaults, request.sampling.max_tokens)
    output = OutputFactory(model).output_processor(request, prompt, sampling)
    pieces = []
    for token_id in given["reply_ids"]:
        if token_id in model.stop_ids(sampling):
            output.end_at(token_id)
            break
        pieces += output.push(token_id, may_stop=True, role="marked")
    pieces += output.finish(is_whole=True)

    found = {
        "prompt_ids": prompt.token_ids,
        "sampling": sampling.model_dump(mode="json"),
        "pieces": [piece if isinstance(piece, Text) else piece.function.model_dump() for piece in pieces],
    }
    json.dump(found, sys.stdout)


if __name__ == "__main__":
    main()
