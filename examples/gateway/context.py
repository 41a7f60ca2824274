"""What every part of the example shares."""

from gateway_client.gateway import Gateway

USER = "demo"  # Take it from your login.

gateway = Gateway.from_env()
