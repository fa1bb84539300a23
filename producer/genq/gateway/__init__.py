"""An HTTP server for OpenAI's API. Only `settings` can be imported without the gateway extra."""
