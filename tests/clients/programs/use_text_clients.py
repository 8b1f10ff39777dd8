"""Other services' clients, unchanged, against the server at the URL. Prints what each got."""

import json
import sys

import cohere
import openai
from huggingface_hub import InferenceClient
from langchain_openai import OpenAIEmbeddings
from llama_index.core.schema import NodeWithScore, TextNode
from llama_index.embeddings.openai import OpenAIEmbedding
from llama_index.embeddings.text_embeddings_inference import TextEmbeddingsInference
from llama_index.postprocessor.tei_rerank import TextEmbeddingInference

url, query, *texts = sys.argv[1:]
v1, named = f"{url}/v1", {"model": "embedder"}
client = openai.OpenAI(base_url=v1, api_key="key")
hub = InferenceClient(base_url=url, token="key")


def refused(call, kind):
    try:
        call()
    except kind as error:
        return error
    raise AssertionError("it was not refused")


assert [model.id for model in client.models.list()] == ["embedder", "mood", "reranker"]
assert client.models.retrieve("embedder").id == "embedder"
error = refused(lambda: client.embeddings.create(input=[[1, 2]], **named), openai.BadRequestError)
assert (error.code, error.type) == ("invalid_request", "invalid_request_error")
assert "check_embedding_ctx_length=False" in error.body["message"]
refused(lambda: client.embeddings.create(input="w1", model="other"), openai.NotFoundError)
stranger = client.with_options(api_key="wrong")
refused(lambda: stranger.embeddings.create(input="w1", **named), openai.AuthenticationError)

langchain = OpenAIEmbeddings(base_url=v1, api_key="key", check_embedding_ctx_length=False, **named)
llama = OpenAIEmbedding(api_base=v1, api_key="key", model_name="embedder")
llama_tei = TextEmbeddingsInference("embedder", base_url=url, auth_token="key")
vectors = {
    "openai": [item.embedding for item in client.embeddings.create(input=texts, **named).data],
    "langchain": langchain.embed_documents(texts),
    "langchain's query": [*map(langchain.embed_query, texts)],
    "llama-index": llama.get_text_embedding_batch(texts),
    "llama-index for TEI": llama_tei.get_text_embedding_batch(texts),
    "hub": hub.feature_extraction(texts, truncate=True, truncation_direction="left").tolist(),
    "hub at /embed": hub.feature_extraction(texts, model=f"{url}/embed").tolist(),
}

asked = {"model": "reranker", "query": query, "documents": texts}
first, second = cohere.Client("key", base_url=url), cohere.ClientV2("key", base_url=url)
error = refused(lambda: second.rerank(**asked | {"documents": []}), cohere.BadRequestError)
assert "0 texts" in error.body["message"]
assert first.rerank(**asked, return_documents=True).results[0].document.text in texts
reranker = TextEmbeddingInference(top_n=len(texts), base_url=url, auth_token="Bearer key")
nodes = [NodeWithScore(node=TextNode(text=text)) for text in texts]
ranks = {
    "cohere v1": [(r.index, r.relevance_score) for r in first.rerank(**asked).results],
    "cohere v2": [(r.index, r.relevance_score) for r in second.rerank(**asked).results],
    "llama-index": [
        (texts.index(node.text), node.score)
        for node in reranker.postprocess_nodes(nodes, query_str=query)
    ],
}

labels = {each.label: each.score for each in hub.text_classification(query)}
similarities = hub.sentence_similarity(texts[0], texts)
print(json.dumps([vectors, ranks, labels, similarities]))
