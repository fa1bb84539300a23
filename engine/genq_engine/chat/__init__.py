"""The two ends of a chat: messages into the template, and the reply into reasoning, answer and tool calls."""
