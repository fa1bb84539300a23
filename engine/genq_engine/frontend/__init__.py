"""From a request to token ids, and from token ids to text, reasoning and tool calls. It needs no torch and no weights.

Start at `metadata.load_metadata`, `inputs.InputProcessor` and `outputs.OutputFactory`.
"""
