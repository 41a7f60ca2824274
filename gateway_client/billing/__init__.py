"""Plans, free minutes, cash, and one charge for each environment. Its extra is `billing`.

It may import `database` and `contract`, and never calls the service.
"""

from gateway_client.billing.accounts import Account
from gateway_client.billing.holds import BudgetSnapshot, ComputeQuotaResult
from gateway_client.billing.pricing import Pricing
from gateway_client.billing.service import Billing
from gateway_client.billing.settlement import Charge

__all__ = ["Account", "Billing", "BudgetSnapshot", "Charge", "ComputeQuotaResult", "Pricing"]
