"""`did serve`: a model behind OpenAI's API, with continuous batching."""
