"""Run an ensemble and sequences through tritonclient, as its own examples do."""

import queue
import sys

import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

KIND, ADDRESS = sys.argv[1:]
triton = getattr(tritonclient, KIND)
client = triton.InferenceServerClient(ADDRESS)


def tensor(name, rows):
    array = np.float32(rows)
    return [triton.InferInput(name, list(array.shape), "FP32").set_data_from_numpy(array)]


def flags(id, at, count):
    return {"sequence_id": id, "sequence_start": at == 0, "sequence_end": at == count - 1}


scaled = client.infer("head", tensor("x", [[2, 4, 6, 8]])).as_numpy("y")
scores = client.infer("ensemble", tensor("RAW", [[1, 2, 3, 4]]), model_version="3")
assert np.array_equal(scores.as_numpy("SCORES"), scaled)

for at in range(3):
    for id, x in (1001, 1), (f"{KIND}-text", 10):
        total = client.infer("sum", tensor("x", [[x]]), **flags(id, at, 3)).as_numpy("total")
        assert total == 100 + (at + 1) * x
    told = client.infer("controlled", tensor("x", [[1]]), **flags(7, at, 3)).as_numpy("told")
    assert told.tolist() == [[at == 0, 7 if at == 2 else 5, 1, 7]]

refusal = ""
try:
    client.infer("sum", tensor("x", [[1]]), sequence_id=1001)
except InferenceServerException as error:
    refusal = error.message()
assert "no sequence '1001'" in refusal

if KIND == "grpc":
    results = queue.Queue()
    client.start_stream(lambda result, error: results.put(error or result))
    for at in range(50):
        for id in 1, 2:
            client.async_stream_infer("over_state", tensor("x", [[id]]), **flags(id, at, 50))
    totals = [results.get(timeout=60).as_numpy("total").item() for _ in range(100)]
    client.stop_stream()
    assert totals == [100 + 3 * id * at for at in range(1, 51) for id in (1, 2)]

client.close()
print("passed")
