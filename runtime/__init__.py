"""Where user code runs: the backends, the agent inside each sandbox, and the channel to it.

It may import `gateway_client.contract` and nothing else of the project.
"""
