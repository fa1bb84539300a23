"""The most that one job may ask for. Each is far above real use, and a request past one is refused at submit."""

MAX_REQUEST_BYTES = 64 * 2**20  # As JSON.
MAX_PROMPT_IDS = 2**21
MAX_MESSAGES = 10_000  # Also the limit on one message's parts, and on its tool calls.
MAX_JSON_DEPTH = 64
MAX_OBJECT_VALUES = 2**18  # In a tool, a schema or a template's variables.
MAX_GRAMMAR_BYTES = 256 * 2**10  # A schema, regex or grammar, and each tool.
MAX_TOOLS = 512

# These apply to a gateway's body or a batch's row. They bound the memory that parsing takes, so they are checked first.
MAX_JSON_VALUES = 5_000_000  # Room for a prompt and a negative prompt of the most ids.
MAX_JSON_ITEMS = 400_000  # Strings, keys, objects and arrays. Room for a bias on every token of a vocabulary.
MAX_CHAT_PARTS = 50_000  # The parts and tool calls of all the messages together.
MAX_TOOL_VALUES = 500_000  # In all the tools together, and in the arguments of all a chat's calls together.

MAX_STOPS = 128
MAX_STOP_LENGTH = 1000
MAX_BREAKERS = 64
MAX_TOKEN_IDS = 2**19  # In any list of ids other than a prompt.
MAX_TOP_LOGPROBS = 20

MAX_IMAGES = 32
MAX_IMAGE_BYTES = 20 * 2**20
MAX_IMAGE_PIXELS = 64 * 2**20  # Checked by the worker, from the file's header.
