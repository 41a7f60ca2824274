"""Routes for the user's balance."""

from dataclasses import asdict

from pydantic import Field
from quart import Blueprint
from quart.typing import ResponseReturnValue

from context import USER, gateway
from forms import Form, read_form

routes = Blueprint("account", __name__)


class PaymentForm(Form):
    amount: str = Field(
        pattern=r"^([1-9][0-9]{0,3}(\.[0-9]{1,2})?|0\.([1-9][0-9]?|0[1-9]))$",
        description="Enter an amount from 0.01 to 9999.99.",
    )
    payment_id: str


@routes.get("/balance")
async def balance() -> ResponseReturnValue:
    return asdict(await gateway.billing.account(USER)) | {
        "currency": gateway.billing.pricing.compute_pricing.currency,
        "max_file_bytes": gateway.settings.storage_max_file_size_bytes,
    }


@routes.post("/payments")
async def pay() -> ResponseReturnValue:
    """It takes the user's word. A real Gateway does this when its payment provider calls."""
    form = await read_form(PaymentForm)
    return asdict(await gateway.billing.top_up(USER, form.amount, idempotency_key=form.payment_id))
