// The sign-in, which all of a browser's tabs share, and the calls that carry it.
//
// The pass is kept in localStorage and not in a cookie, which every other port of the host would be sent too.

const PASS = "stoker-pass";

/** It changes with each sign-in and sign-out, and not when the pass is renewed. */
const SIGNED_IN_AT = "stoker-signed-in-at";

/** An answer from a controller that works. */
export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** It fires "change" when any tab signs in or out. The event's `detail` may say why the pass was refused. */
export const changes = new EventTarget();

const announce = (detail) => changes.dispatchEvent(new CustomEvent("change", { detail }));

addEventListener("storage", ({ key }) => (key === SIGNED_IN_AT || key === null) && announce());

export const isSignedIn = () => localStorage.getItem(PASS) !== null;

export async function signIn(code) {
  const response = await fetch("sign-in", { method: "POST", body: code }).catch(() => null);
  if (!response) return announce("The controller did not answer. Open the link again.");
  if (response.ok) {
    localStorage.setItem(PASS, (await response.json()).pass);
    localStorage.setItem(SIGNED_IN_AT, String(Date.now()));
  }
  announce(response.ok ? undefined : (await response.text()).trim());
}

export function signOut(why) {
  localStorage.removeItem(PASS);
  localStorage.removeItem(SIGNED_IN_AT);
  announce(why);
}

export async function call(address, signal) {
  const pass = localStorage.getItem(PASS);
  const response = await fetch(`api/${address}`, { headers: { authorization: `Bearer ${pass}` }, signal });
  if (response.ok) return response;
  const message = (await response.text()).trim();
  if (response.status === 401 && localStorage.getItem(PASS) === pass) signOut(message);
  throw response.status < 500 ? new Refusal(response.status, message) : new Error(message);
}

/** Gives the operator. */
export async function renew(signal) {
  const pass = localStorage.getItem(PASS);
  const operator = await (await call("session", signal)).json();
  if (localStorage.getItem(PASS) === pass) localStorage.setItem(PASS, operator.pass);
  return operator;
}
