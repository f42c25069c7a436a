"""`wrap` and `unwrap`: finding the servers in agents' configs, and moving them behind the gateway.

The agent can write those configs, so they are read, parsed and edited only through `AgentUser`.
"""
