"""Translates between OpenAI's bodies and genq's requests, results and errors. It knows no HTTP framework."""

from genq.openai_api.calls import CHAT, COMPLETIONS, Call, parse_call
from genq.openai_api.errors import ApiError, error_response
from genq.openai_api.responses import response_body

__all__ = ["CHAT", "COMPLETIONS", "ApiError", "Call", "error_response", "parse_call", "response_body"]
