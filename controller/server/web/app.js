// Signs in, picks the page by the address, and keeps it up to date.
//
// The pass is kept in localStorage and not in a cookie, which every other port of the host would be sent too.

import * as fleet from "./fleet.js";
import { h, labels } from "./parts.js";
import * as runs from "./run.js";

const PAGES = { "": [fleet.stacks], stacks: [, fleet.stack], nodes: [fleet.nodes, fleet.node], runs: [, runs.run, , runs.task] };
const PASS = "stoker-pass";
const [main, nav, who, stale] = ["main", "nav", "#who", "#stale"].map((selector) => document.querySelector(selector));

/** Ends all that the page on show is doing. */
let leaving = new AbortController();

/** An answer that asking again would not change. */
class Refusal extends Error {}

const sleep = (milliseconds) => new Promise((wake) => setTimeout(wake, milliseconds));

async function call(address, options) {
  const response = await fetch(address, { headers: { authorization: `Bearer ${localStorage.getItem(PASS)}` }, ...options });
  if (response.ok) return response;
  const message = (await response.text()).trim();
  if (response.status === 401) signOut(message);
  throw response.status < 500 ? new Refusal(message) : new Error(message);
}

const patiently = (signal) => ({ signal: AbortSignal.any([signal, AbortSignal.timeout(20_000)]) });

function signOut(why) {
  localStorage.removeItem(PASS);
  leaving.abort();
  [nav.hidden, stale.hidden, document.title] = [true, true, "Stoker"];
  who.replaceChildren();
  main.replaceChildren(h("div", h("h1", "Sign in"), why && h("p.notice", why), h("p", "Run ", h("code", "controller web"), " and open the link that it prints.")));
}

async function renewPass() {
  if (!localStorage.getItem(PASS)) return;
  const session = await (await call("api/session")).json();
  localStorage.setItem(PASS, session.pass);
  who.replaceChildren(session.name, labels(session.select), Object.assign(h("button", "Sign out"), { onclick: () => signOut() }));
}

/** Gives each line of JSON to `take`. If the connection breaks, it calls `restart` and reads from the first again. */
async function lines(from, signal, restart, take) {
  while (!signal.aborted) {
    try {
      const reader = (await call(`api/${from}`, { signal })).body.pipeThrough(new TextDecoderStream()).getReader();
      restart();
      for (let rest = "", read; !(read = await reader.read()).done;) {
        const whole = (rest + read.value).split("\n");
        rest = whole.pop();
        for (const part of whole.map((line) => JSON.parse(line))) {
          if (part === null) return;
          take(part);
        }
      }
    } catch (error) {
      if (error instanceof Refusal) return;
    }
    await sleep(1000);
  }
}

async function show(make, names, signal) {
  let find = "", again;
  const ask = {
    older: 0,
    search: (placeholder) => Object.assign(h("input"), {
      type: "search", placeholder, ariaLabel: placeholder, size: placeholder.length, oninput: ({ target }) => { find = target.value; again?.(); },
    }),
    button: (text, older) => Object.assign(h("button", text), { value: older, onclick: () => { ask.older = older; again?.(); } }),
    lines: (from, restart, take) => lines(from, signal, restart, take),
  };
  const page = make(ask, ...names);
  const slots = page.parts.map((part) => (part instanceof Node ? part : h("div")));
  document.title = `${page.title} · Stoker`;
  main.replaceChildren(h("p.dim", "Loading…"));
  let answered;
  while (!signal.aborted) {
    const [began, asked] = [performance.now(), new Promise((wake) => { again = wake; })];
    let over = false;
    try {
      const answer = await (await call(`api/${page.from}?${new URLSearchParams({ find, older: ask.older })}`, patiently(signal))).json();
      if (signal.aborted) return;
      page.parts.forEach((part, at) => part instanceof Node || update(slots[at], h("div", part(answer))));
      if (!slots[0].isConnected) main.replaceChildren(...slots);
      [stale.hidden, answered, over] = [true, new Date(), page.isOver?.(answer)];
      if (!who.hasChildNodes()) await renewPass();
    } catch (error) {
      if (signal.aborted) return;
      if (error instanceof Refusal) return main.replaceChildren(h("p.notice", error.message));
      stale.textContent = `The controller does not answer${answered ? `; this is how things were at ${answered.toLocaleTimeString()}` : ""}.`;
      stale.hidden = false;
    }
    // A large fleet takes longer to describe, so the page asks for a fifth of the controller's time at most.
    await Promise.race([asked, ...(over ? [] : [sleep(Math.min(Math.max(700, 4 * (performance.now() - began)), 10_000))])]);
  }
}

/** Changes only what differs, so that a selection, the focus and a scrolled table stay as they are. */
function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  const alike = old instanceof Element && old.cloneNode().isEqualNode(fresh.cloneNode());
  if (!alike) return old.replaceWith(fresh);
  const [before, after] = [[...old.childNodes], [...fresh.childNodes]];
  after.forEach((child, at) => (before[at] ? update(before[at], child) : old.append(child)));
  before.slice(after.length).forEach((child) => child.remove());
}

async function route() {
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  try {
    const [section = "", ...names] = location.hash.split("/").slice(1).map(decodeURIComponent);
    if (section === "sign-in") {
      history.replaceState(null, "", "#/");
      const response = await fetch("sign-in", { method: "POST", body: names[0] });
      if (response.ok) localStorage.setItem(PASS, (await response.json()).pass);
      // A link that is opened again does not sign the browser out.
      else if (!localStorage.getItem(PASS)) return signOut((await response.text()).trim());
      who.replaceChildren();
      return route();
    }
    if (!localStorage.getItem(PASS)) return signOut();
    nav.hidden = false;
    const make = PAGES[section]?.[names.length];
    if (!make) throw new Error("There is no such page.");
    await show(make, names, signal);
  } catch (error) {
    main.replaceChildren(h("p.notice", error.message));
  }
}

addEventListener("hashchange", route);
setInterval(() => renewPass().catch(() => {}), 10 * 60_000);
route();
