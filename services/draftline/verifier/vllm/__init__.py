"""The vLLM engine. Only `options` and `loading` can be imported without vLLM."""
