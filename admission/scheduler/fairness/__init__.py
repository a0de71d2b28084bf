"""Who is next? Flows, virtual time, shares, output lengths and sessions."""
