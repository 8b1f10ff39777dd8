"""Use the server through one of tritonclient's four clients."""

import asyncio
import importlib
import inspect
import os
import queue
import sys

import ml_dtypes
import numpy as np
from tritonclient.utils import InferenceServerException, np_to_triton_dtype, shared_memory

KIND, ADDRESS, SAMPLES = sys.argv[1:]
IS_GRPC = KIND.startswith("grpc")
AT_ONCE = 20
triton = importlib.import_module(f"tritonclient.{KIND}")
samples = np.load(SAMPLES)


class Client:
    """Any of the four, with every call awaitable and every description as JSON."""

    def __init__(self):
        pool = {"concurrency": AT_ONCE} if KIND == "http" else {}
        self.real = triton.InferenceServerClient(ADDRESS, **pool)

    def __getattr__(self, name):
        method = getattr(self.real, name)
        as_json = {"as_json": True} if "as_json" in inspect.signature(method).parameters else {}

        async def call(*arguments, **options):
            result = method(*arguments, **options, **as_json)
            return await result if inspect.isawaitable(result) else result

        return call


def tensor(name, array, **options):
    given = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return given.set_data_from_numpy(array, **options)


async def refusal(call):
    try:
        await call
    except InferenceServerException as error:
        return error.message()
    raise AssertionError("it was not refused")


async def check_metadata(client):
    assert await client.is_server_live()
    assert await client.is_server_ready()
    assert await client.is_model_ready("digits", "1")
    assert not await client.is_model_ready("absent")
    assert "statistics" in (await client.get_server_metadata())["extensions"]
    [x] = (await client.get_model_metadata("digits"))["inputs"]
    assert (x["datatype"], list(map(int, x["shape"]))) == ("FP32", [-1, 64])
    config = await client.get_model_config("digits")
    config = config["config"] if IS_GRPC else config
    assert (config["max_batch_size"], list(map(int, config["input"][0]["dims"]))) == (8, [64])


async def check_inference(client):
    inputs = [tensor("x", samples["x"])]
    result = await client.infer("digits", inputs, "1", request_id="mine", priority=1, timeout=10**8)
    np.testing.assert_allclose(result.as_numpy("scores"), samples["scores"], atol=1e-6)
    response = result.get_response()
    assert (response.id if IS_GRPC else response["id"]) == "mine"
    [stats] = (await client.get_inference_statistics("digits"))["model_stats"]
    assert int(stats["inference_count"]) >= len(samples["x"])
    negated = (await client.infer("scalars", [tensor("k", np.float32([2]))])).as_numpy("y")
    np.testing.assert_array_equal(negated, np.float32([-2]), strict=True)


async def check_datatypes(client):
    odd = np.float32([[1.5, np.nan], [np.inf, -np.inf]])
    arrays = {
        "float": odd,
        "double": odd.astype(np.float64),
        "float16": odd.astype(np.float16),
        "bfloat16": np.float32([1.5, -3]).astype(ml_dtypes.bfloat16),
        "int64": np.int64([2**62 + 1]),
        "uint8": np.zeros((0, 3), np.uint8),
        "bool": np.array([True, False]),
        "string": np.array(["é".encode(), b""], object),
    }
    for model, array in arrays.items():
        got = (await client.infer(model, [tensor("x", array)])).as_numpy("y")
        np.testing.assert_array_equal(got, array, strict=True)
    for model in () if IS_GRPC else ("float", "int64", "bool"):
        inputs = [tensor("x", arrays[model], binary_data=False)]
        outputs = [triton.InferRequestedOutput("y", binary_data=False)]
        got = (await client.infer(model, inputs, outputs=outputs)).as_numpy("y")
        np.testing.assert_array_equal(got, arrays[model], strict=True)


async def check_large_and_compressed(client):
    x = np.arange(2 << 20, dtype=np.float32)
    sides = [""] if IS_GRPC else ["request_", "response_"]
    for algorithm in (None, "gzip", "deflate"):
        options = {f"{side}compression_algorithm": algorithm for side in sides}
        result = await client.infer("float", [tensor("x", x)], **options)
        np.testing.assert_array_equal(result.as_numpy("y"), x)


async def check_classification(client):
    outputs = [triton.InferRequestedOutput("scores", class_count=2)]
    result = await client.infer("digits", [tensor("x", samples["x"])], outputs=outputs)
    assert result.as_numpy("scores").shape == (3, 2)
    for (best, _), scores in zip(result.as_numpy("scores"), samples["scores"], strict=True):
        value, index, label = best.decode().split(":")
        assert (int(index), label) == (scores.argmax(), f"digit {index}")
        assert abs(float(value) - scores.max()) < 1e-5


async def check_refusals(client):
    narrow, forever = [tensor("x", samples["x"][:, :63])], [tensor("steps", np.array(10**12))]
    assert "expected 64, got 63" in await refusal(client.infer("digits", narrow))
    assert "unknown model" in await refusal(client.infer("absent", narrow))
    assert "keeps no state" in await refusal(client.infer("float", narrow, sequence_id=1))
    assert "not answered within" in await refusal(client.infer("slow", forever, timeout=50_000))


async def check_repository(client):
    files = {"file:1/model.onnx": samples["tripler"].tobytes()}
    await client.load_model(KIND, config='{"backend": "onnxruntime"}', files=files)
    assert (await client.infer(KIND, [tensor("x", np.float32([[2]]))])).as_numpy("y") == 6
    await client.unload_model(KIND)
    assert not await client.is_model_ready(KIND)
    index = await client.get_model_repository_index()
    states = {each["name"]: each["state"] for each in (index["models"] if IS_GRPC else index)}
    assert (states[KIND], states["digits"]) == ("UNAVAILABLE", "READY")
    await client.load_model(KIND)
    assert await client.is_model_ready(KIND)


async def check_shared_memory(client):
    key, a, b = f"/shapeserve-test-{os.getpid()}", np.float32([[1, 2]]), np.float32([[10, 20]])
    await client.unregister_system_shared_memory()
    await client.unregister_cuda_shared_memory()
    region = shared_memory.create_shared_memory_region("r", key, 16)
    try:
        shared_memory.set_shared_memory_region(region, [a])
        await client.register_system_shared_memory("r", key, 16)
        assert key in str(await client.get_system_shared_memory_status())
        shared, output = triton.InferInput("a", [1, 2], "FP32"), triton.InferRequestedOutput("y")
        shared.set_shared_memory("r", 8)
        output.set_shared_memory("r", 8, offset=8)
        await client.infer("add", [shared, tensor("b", b)], outputs=[output])
        got = shared_memory.get_contents_as_numpy(region, np.float32, [4]).tolist()
        assert got == [1, 2, 11, 22]
        await client.unregister_system_shared_memory("r")
    finally:
        shared_memory.destroy_shared_memory_region(region)


async def check_many_at_once(client):
    values = [np.float32([number]) for number in range(AT_ONCE)]
    requests = [{"model_name": "float", "inputs": [tensor("x", value)]} for value in values]
    if KIND == "http":
        results = [call.get_result() for call in [client.real.async_infer(**r) for r in requests]]
    elif KIND == "http.aio":
        results = await asyncio.gather(*(client.infer(**request) for request in requests))
    elif KIND == "grpc":
        answers = queue.Queue()
        client.real.start_stream(lambda result, error: answers.put(result or error))
        for request in [*requests, requests[0] | {"model_name": "absent"}]:
            client.real.async_stream_infer(**request)
        client.real.stop_stream()
        results = [answers.get(timeout=60) for _ in requests]
        assert "unknown model" in answers.get(timeout=60).message()
    else:

        async def sent():
            for request in requests:
                yield request

        results = [result async for result, _ in client.real.stream_infer(sent())]
    assert [result.as_numpy("y") for result in results] == values


async def main():
    client = Client()
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            await check(client)
    await client.close()
    print("passed")


asyncio.run(main())
