"""The whole configuration.

client -> outer hop -> inner hop -> engine
                           '-> guard
"""

from admission.envoy import inner, outer
from admission.envoy.clusters import clusters
from admission.envoy.options import EnvoyOptions
from admission.envoy.parts import REPLY_BYTES, Config, extension

HEAP_BYTES = 3 << 30


def configuration(options: EnvoyOptions) -> Config:
    """Raises SetupError if an address is malformed."""
    # Whoever reaches the admin interface can stop Envoy and read its keys.
    admin = {"address": {"pipe": {"path": options.admin_socket, "mode": 0o600}}}
    internal_listeners = extension(
        "envoy.bootstrap.internal_listener",
        "bootstrap.internal_listener.v3.InternalListener",
        buffer_size_kb=REPLY_BYTES >> 10,
    )
    return {
        # Envoy loads no secret from a file without these names.
        "node": {"id": "admission", "cluster": "admission-gateway"},
        **({"admin": admin} if options.admin_socket else {}),
        "bootstrap_extensions": [internal_listeners],
        "overload_manager": _overload_manager(),
        "static_resources": {
            "listeners": [outer.listener(options), inner.listener(options)],
            "clusters": clusters(options),
        },
    }


def _overload_manager() -> Config:
    """Short of memory, new requests get 503 and running replies go on.

    Before that, the HTTP/2 streams that hold most are reset. Nothing else frees the last piece of a
    reply that was cut, while its client keeps the connection and reads nothing.
    """
    steps = {"reset_high_memory_stream": 0.7, "shrink_heap": 0.8, "stop_accepting_requests": 0.9}
    heap, kind = "envoy.resource_monitors.fixed_heap", "resource_monitors.fixed_heap.v3"
    actions = [
        {
            "name": f"envoy.overload_actions.{action}",
            "triggers": [{"name": heap, "threshold": {"value": share}}],
        }
        for action, share in steps.items()
    ]
    monitor = extension(heap, f"{kind}.FixedHeapConfig", max_heap_size_bytes=HEAP_BYTES)
    return {
        "refresh_interval": "0.1s",
        "resource_monitors": [monitor],
        "actions": actions,
        "buffer_factory_config": {
            "minimum_account_to_track_power_of_two": REPLY_BYTES.bit_length()
        },
    }
