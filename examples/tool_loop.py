"""Lets a model call a Python function until it can answer a question.

It needs a model that can call tools, such as Qwen/Qwen3-0.6B. Start a worker, set GENQ_REDIS_URL and GENQ_MODEL,
and run:

    python examples/tool_loop.py "How many kettles and lamps are in stock?"
"""

import sys

from pydantic import BaseModel, ValidationError

from genq import Client, JobFailed, Sampling, ToolCall

MAX_ROUNDS = 5
STOCK = {"kettle": 12, "headphones": 0, "lamp": 7}


class CountStock(BaseModel):
    """Count how many of a product are in stock."""

    product: str

    def run(self) -> str:
        if self.product not in STOCK:
            return f"There is no such product. The products are: {', '.join(STOCK)}."
        return f"{STOCK[self.product]} in stock"


# A tool is a pydantic model: its docstring describes it, its fields are the arguments, and `run` does the work.
TOOLS = {"count_stock": CountStock}
DEFINITIONS = [
    {
        "type": "function",
        "function": {"name": name, "description": tool.__doc__, "parameters": tool.model_json_schema()},
    }
    for name, tool in TOOLS.items()
]


def run_call(call: ToolCall) -> str:
    """genq only reports calls to tools that were offered, but their arguments may still be wrong."""
    try:
        tool = TOOLS[call.function.name].model_validate_json(call.function.arguments)
    except ValidationError as error:
        return f"Wrong arguments: {error.json(include_url=False)}"  # The model reads this, and can try again.
    return tool.run()


def answer(client: Client, question: str) -> str:
    messages = [{"role": "user", "content": question}]
    for _ in range(MAX_ROUNDS):
        result = client.submit(messages=messages, tools=DEFINITIONS, sampling=Sampling(max_tokens=2000)).result()
        if result.finish_reason == "stop" and not result.failed_tool_calls:
            return result.text
        if not result.tool_calls:
            sys.exit(f"The model wrote neither a whole answer nor a usable call: {result.text!r}")
        messages.append(result.message)
        for call in result.tool_calls:
            output = run_call(call)
            print(f"{call.function.name}({call.function.arguments}) -> {output}", file=sys.stderr)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": output})
    sys.exit(f"The model was still calling tools after {MAX_ROUNDS} rounds.")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    with Client() as client:
        try:
            print(answer(client, sys.argv[1]))
        except JobFailed as failure:
            sys.exit(failure.message)
