"""From a chat's messages to a prompt, through the model's template."""
