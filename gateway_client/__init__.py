"""The Gateway's side: the client, and the contract that it shares with the service.

It imports nothing else of the project, and works under asyncio, under Trio and in blocking code.
"""

from gateway_client.client.blocking import SyncComputeClient
from gateway_client.client.compute import ComputeClient
from gateway_client.client.handles import Environment, EnvironmentRef, Job
from gateway_client.contract import errors
from gateway_client.contract.admin import routes
from gateway_client.contract.environments import Artifact, InputObject, State
from gateway_client.contract.errors import ComputeUnavailable, ExecServiceError
from gateway_client.objects.directory import DirectoryObjects
from gateway_client.objects.s3 import S3Objects

__all__ = [
    "Artifact",
    "ComputeClient",
    "ComputeUnavailable",
    "DirectoryObjects",
    "Environment",
    "EnvironmentRef",
    "ExecServiceError",
    "InputObject",
    "Job",
    "S3Objects",
    "State",
    "SyncComputeClient",
    "errors",
    "routes",
]
