"""What tenants and users have used: the record, its store, and the budgets that it counts for."""
