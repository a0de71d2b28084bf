"""The policy file: what it may say, the limits that it gives each tenant, and its reloading."""
