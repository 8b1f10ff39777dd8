"""Use the server through one of KServe's three clients."""

import asyncio
import sys

import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig
from kserve.protocol.infer_type import RequestedOutput
from kserve.utils.numpy_codec import from_np_dtype

KIND, ADDRESS, SAMPLES = sys.argv[1:]
URL = f"http://{ADDRESS}"
samples = np.load(SAMPLES)


def request(model, array, binary, **options):
    x = InferInput("x", list(array.shape), from_np_dtype(array.dtype))
    x.set_data_from_numpy(array, binary_data=binary)
    return InferRequest(model, [x], request_id="mine", **options)


async def refusal(call):
    try:
        await call
    except Exception as error:
        return str(error)
    raise AssertionError("it was not refused")


async def check_tensors(infer):
    for binary in (False, True):
        outputs = [RequestedOutput("scores", {"binary_data": binary})]
        response = await infer(request("digits", samples["x"], binary, request_outputs=outputs))
        assert (response.id, response.model_name) == ("mine", "digits")
        np.testing.assert_allclose(response.outputs[0].as_numpy(), samples["scores"], atol=1e-6)
        for model, array in ("int64", np.int64([2**62 + 1])), ("bool", np.array([True, False])):
            [y] = (await infer(request(model, array, binary))).outputs
            np.testing.assert_array_equal(y.as_numpy(), array, strict=True)
        [y] = (await infer(request("string", np.array(["é".encode()], object), binary))).outputs
        assert y.as_numpy().tolist() in (["é"], ["é".encode()])
    odd = np.float32([np.nan, np.inf, -np.inf])
    [y] = (await infer(request("float", odd, True))).outputs
    np.testing.assert_array_equal(y.as_numpy(), odd)
    assert "expected 64, got 2" in await refusal(infer(request("digits", odd[None, :2], True)))


async def use_v1():
    client = InferenceRESTClient(RESTConfig(protocol="v1"))
    assert await client.is_server_live(URL)
    assert await client.is_model_ready(URL, "digits")
    for sent, received in ("instances", "predictions"), ("inputs", "outputs"):
        reply = await client.infer(URL, {sent: samples["x"].tolist()}, "digits")
        np.testing.assert_allclose(reply[received], samples["scores"], atol=1e-6)
    assert "expected 64, got 1" in await refusal(client.infer(URL, {"instances": [[1]]}, "digits"))
    await client.close()


async def use_v2():
    client = InferenceRESTClient(RESTConfig(protocol="v2"))
    assert await client.is_server_live(URL)
    assert await client.is_server_ready(URL)
    assert await client.is_model_ready(URL, "digits")
    await check_tensors(lambda sent: client.infer(URL, sent, sent.model_name))
    await client.close()


async def use_grpc():
    client = InferenceGRPCClient(ADDRESS)
    assert await client.is_server_live()
    assert await client.is_server_ready()
    assert await client.is_model_ready("digits")
    await check_tensors(client.infer)
    await client.close()


asyncio.run({"v1": use_v1, "v2": use_v2, "grpc": use_grpc}[KIND]())
print("passed")
