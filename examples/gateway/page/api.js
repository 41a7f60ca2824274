// Calls to the Gateway. Each error has a message that is fit to show.

export class NoAnswer extends Error {
  message = "The Gateway does not answer. Check that it is running.";
}

export async function call(url, options) {
  let response, answer;
  try {
    response = await fetch(url, options);
    answer = await response.json();
  } catch {
    throw new NoAnswer();
  }
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

export const post = (url, body = {}) =>
  call(url, { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) });

export const remove = (url) => call(url, { method: "DELETE" });
