"""The enforcement point: agents' connections, and the pipeline that each call goes through."""
