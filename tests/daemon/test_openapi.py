from openapi_spec_validator import validate

from daemon.http.openapi import openapi_document
from gateway_client.contract.admin.routes import ROUTES
from gateway_client.contract.tools import STREAMS, TOOLS


def test_the_document_is_valid_and_has_every_route():
    document = openapi_document()
    validate(document)
    assert {each.path for each in (*TOOLS, *STREAMS, *ROUTES)} < document["paths"].keys()
