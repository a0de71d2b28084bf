# docs/policy.md lists the keys. A change takes effect without a restart.
profile: vllm
# Name a headless Service, so that the guard sees each pod as a replica.
engine: {url: "http://vllm.default.svc.cluster.local:8000"}
# Each further model, under the name that its engine serves it by:
# models:
#   coder: {engine: {url: "http://coder.default.svc.cluster.local:8000"}}
# List the tenant of each key in the Secret admission-api-keys. Any other key is refused.
tenants: {}
