# docs/policy.md lists the keys. A change takes effect without a restart.
profile: default
limits: {}
tenants: {}
