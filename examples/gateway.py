"""A gateway's two calls: Check an OpenAI body, and Generate from a native request.

Run it beside `make serve`:  .venv/bin/python examples/gateway.py
"""

import json
import sys

import grpc

from admission.client import refusal_of
from admission.v1.admission_pb2 import CheckRequest, GenerateRequest, OpenAiRequest
from admission.v1.admission_pb2_grpc import AdmissionServiceStub
from admission.v1.generation_pb2 import GenerationRequest, Prompt, SamplingParams
from admission.v1.verdict_pb2 import Bound

# The gateway says who is calling. Never copy this from a client's own header.
METADATA = (("x-tenant", "search"),)

# With several replicas: call each in turn, pass over one that drains, and retry where told to.
SERVICE_CONFIG = {
    "loadBalancingConfig": [{"round_robin": {}}],
    "healthCheckConfig": {"serviceName": ""},
    "methodConfig": [
        {
            "name": [{"service": "admission.v1.AdmissionService"}],
            "retryPolicy": {
                "maxAttempts": 3,
                "initialBackoff": "0.1s",
                "maxBackoff": "5s",
                "backoffMultiplier": 2,
                "retryableStatusCodes": ["RESOURCE_EXHAUSTED", "UNAVAILABLE"],
            },
        }
    ],
}


def check(service: AdmissionServiceStub, body: bytes) -> bytes | None:
    """The body to send on to an engine, or None. Here a refusal is data."""
    answer = service.Check(CheckRequest(openai=OpenAiRequest(completions=body)), metadata=METADATA)
    if answer.HasField("refusal"):
        print("Check refused:", answer.refusal.violations[0].message)
        return None
    return answer.adjusted_openai_body or body


def generate(service: AdmissionServiceStub, prompt: str, params: SamplingParams) -> None:
    """Print the output. Here a refusal is an error status, before any message."""
    request = GenerationRequest(prompts=[Prompt(text=prompt)], params=params)
    try:
        for response in service.Generate(GenerateRequest(request=request), metadata=METADATA):
            print("".join(delta.text for delta in response.choices), end="", flush=True)
        print()
    except grpc.RpcError as error:
        refusal = refusal_of(error)
        if refusal is None:
            raise
        bounds = [Bound.Name(violation.bound) for violation in refusal.violations]
        print("Generate refused:", bounds, "retryable:", refusal.HasField("retry_after"))


if __name__ == "__main__":
    address = sys.argv[1] if sys.argv[1:] else "127.0.0.1:50051"
    options = [("grpc.service_config", json.dumps(SERVICE_CONFIG))]
    with grpc.insecure_channel(address, options) as channel:
        stub = AdmissionServiceStub(channel)
        print("Send on:", check(stub, json.dumps({"prompt": "Hi", "stop": ["a", "a"]}).encode()))
        check(stub, json.dumps({"prompt": "Hi", "temperature": 9}).encode())
        generate(stub, "The capital of France is", SamplingParams(max_tokens=2, temperature=0))
        generate(stub, "The capital of France is", SamplingParams(beam_width=64))
