"""Whether there is room for a valid request now: quotas, the fair queue and the ledger."""
