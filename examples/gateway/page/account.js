// The balance, the form that adds cash, and the banner for a Gateway that does not answer.

import { call, post } from "./api.js";
import { byId, fill } from "./dom.js";
import { action, events, loader, refresh, repeat } from "./view.js";

export let maxFileBytes = Infinity;

const money = (amount, currency) =>
  `${Number(amount).toLocaleString("en", { minimumFractionDigits: 2, maximumFractionDigits: 6 })} ${currency}`;

export const cost = (charge) => `${charge.compute_minutes} min`
  + (charge.overtime_minutes ? `, for ${money(charge.overtime_charged, charge.currency)} in cash` : "");

const showBalance = loader(async () => {
  const account = await call("balance").catch((error) => error);
  if (account instanceof Error) return () => fill(byId("offline"), `${account.message} This page keeps trying.`);
  return () => {
    maxFileBytes = account.max_file_bytes;
    fill(byId("balance"), `Plan ${account.plan}: ${account.compute_minutes_remaining} free minutes,`
      + ` and ${money(account.cash_balance, account.currency)} in cash.`);
    if (!byId("offline").textContent) return;
    for (const line of document.querySelectorAll("[role=alert]")) fill(line);
    refresh();
  };
});

// The id changes only after a success, so a payment whose answer was lost is not credited twice.
let paymentId = crypto.randomUUID();

byId("payment").onsubmit = action(async () => {
  const amount = byId("payment").amount.value.trim();
  await post("payments", { amount, payment_id: `${paymentId}/${amount}` });
  paymentId = crypto.randomUUID();
});

events.addEventListener("refresh", showBalance);
repeat(showBalance, () => 2000);
