"""The OpenAI API over HTTP, with the additions of vLLM, as a thin layer over the gateway."""
