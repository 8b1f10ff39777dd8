"""Text models: embeddings, reranking and classification, as their own libraries compute them."""
