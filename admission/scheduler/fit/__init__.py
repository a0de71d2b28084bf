"""May this request start there? Capacity and SLOs, for dispatch and for preemption."""
