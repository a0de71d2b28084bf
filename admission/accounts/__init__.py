"""Who calls, and what they may use and have used: keys, quotas, budgets, bills and the record."""
