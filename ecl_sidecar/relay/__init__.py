"""`connect`: runs as the agent, holds nothing, and imports only the standard library."""
