"""Embeddings and reranking from text, beside other servers: `python -m benchmarks.text`."""
