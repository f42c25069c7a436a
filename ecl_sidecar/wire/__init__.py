"""JSON-RPC messages, and the lines that carry them."""
