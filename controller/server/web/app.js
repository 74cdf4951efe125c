// Picks the page by the address, and keeps it up to date.

import { activity } from "./activity.js";
import * as diff from "./diff.js";
import * as fleet from "./fleet.js";
import { button, h, labels, sleep } from "./parts.js";
import * as runs from "./run.js";
import * as session from "./session.js";

/** By the address's first part, and then by how many names follow it. */
const PAGES = {
  "": { 0: fleet.stacks },
  activity: { 1: activity },
  stacks: { 1: fleet.stack },
  values: { 1: fleet.values },
  diff: { 3: diff.revisions },
  drift: { 2: diff.drift },
  nodes: { 0: fleet.nodes, 1: fleet.node },
  runs: { 1: runs.run, 3: runs.task },
};

/** Holds the address that this tab was to show before it was signed in. */
const WANTED = "stoker-wanted";

/** In milliseconds. A page that no longer changes still asks so often whether it is signed in. */
const SLOW_PAUSE = 3000;
const OVERDUE = 3000;
const GIVE_UP = 20_000;
const RENEWAL = 10 * 60_000;

const [main, nav, who, stale] = ["main", "nav", "who", "stale"].map((id) => document.getElementById(id));

/** Ends all that the page on show is doing. */
let leaving = new AbortController();

function showSignIn(why) {
  nav.hidden = true;
  document.title = "Stoker";
  main.replaceChildren(h("div",
    h("h1", "Sign in"),
    why && h("p.notice", why),
    h("p", "Run ", h("code", "controller web"), " and open the link that it prints.")));
}

async function showOperator(signal) {
  const { name, select } = await session.renew(signal);
  if (!who.hasChildNodes()) who.append(name, labels(select), button("Sign out", () => session.signOut()));
}

function showStale(answeredAt) {
  stale.textContent = `The controller does not answer${answeredAt ? `; this is how things were at ${answeredAt.toLocaleTimeString()}` : ""}.`;
  stale.hidden = false;
}

/** A page's filters. They are kept in its address, so that Back and a copied link bring them along. */
class Filters extends EventTarget {
  constructor(query) {
    super();
    this.query = new URLSearchParams(query);
  }

  get(name) {
    return this.query.get(name) ?? "";
  }

  set(name, value) {
    if (value) this.query.set(name, value);
    else this.query.delete(name);
    history.replaceState(null, "", location.hash.split("?")[0] + (this.query.size ? `?${this.query}` : ""));
    this.dispatchEvent(new Event("change"));
  }
}

/**
 * A page has a `title`, the address that its answers come `from`, and its `parts`. It may have more:
 * - `top`: elements that are shown even without an answer.
 * - `isOver`: tells whether an answer is the last.
 * - `isCostly`: the controller renders the stack for an answer. So the page asks once, and waits as long as that takes.
 */
async function show(make, names, filters, signal) {
  const page = make({ filters, signal }, ...names);
  const slots = page.parts.map((part) => (part instanceof Node ? part : h("div")));
  document.title = `${page.title} · Stoker`;
  const body = h("div", h("p.dim", "Loading…"));
  main.replaceChildren(...(page.top ?? []), body);

  let answeredAt;
  let isOver = false;
  let took = 0;
  let wake = () => {};
  filters.addEventListener("change", () => {
    isOver = false;
    wake();
  });

  const refresh = async (limited) => {
    const query = filters.query.toString();
    const answer = await (await session.call(`${page.from}?${query}`, limited)).json();
    signal.throwIfAborted();
    for (const [at, part] of page.parts.entries()) {
      if (!(part instanceof Node)) redraw(slots[at], h("div", part(answer)));
    }
    if (!slots[0].isConnected) body.replaceChildren(...slots);
    isOver = query === filters.query.toString() && (page.isCostly || page.isOver?.(answer));
  };

  while (!signal.aborted) {
    const began = performance.now();
    const woken = new Promise((resolve) => { wake = () => resolve(undefined); });
    const overdue = setTimeout(() => signal.aborted || showStale(answeredAt), OVERDUE + 2 * took);
    const limited = AbortSignal.any([signal, AbortSignal.timeout(GIVE_UP)]);
    try {
      if (isOver || !who.hasChildNodes()) await showOperator(limited);
      if (page.isCostly) clearTimeout(overdue);
      if (!isOver) await refresh(page.isCostly ? signal : limited);
      took = page.isCostly ? 0 : performance.now() - began;
      answeredAt = new Date();
      stale.hidden = true;
    } catch (error) {
      if (signal.aborted) return;
      if (error instanceof session.Refusal) {
        stale.hidden = true;
        body.replaceChildren(h("p.notice", error.message));
        // What is missing may yet come. Asking again for what is forbidden would only fill the audit.
        isOver = error.status === 403 || page.isCostly;
      } else {
        showStale(answeredAt);
      }
    } finally {
      clearTimeout(overdue);
    }
    // A large fleet takes longer to describe, so the page asks for a fifth of the controller's time at most.
    await Promise.race([woken, sleep(isOver ? SLOW_PAUSE : Math.min(Math.max(700, 4 * took), 10_000))]);
  }
}

/** The focus stays with its link or button, even if that is made anew or moves to another row. */
function redraw(slot, fresh) {
  const identity = (control) => control.getAttribute("href") ?? control.getAttribute("name");
  const focused = slot.contains(document.activeElement) && identity(document.activeElement);
  const alike = () => [...slot.querySelectorAll("a, button")].filter((control) => identity(control) === focused);
  const position = focused ? alike().indexOf(document.activeElement) : -1;
  update(slot, fresh);
  if (focused) (alike()[position] ?? alike()[0])?.focus({ preventScroll: true });
}

/** Changes only what differs, so that a selection and a scrolled table stay as they are. */
function update(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  const alike = old instanceof Element && old.cloneNode().isEqualNode(fresh.cloneNode());
  if (!alike) return old.replaceWith(fresh);
  const before = [...old.childNodes];
  const after = [...fresh.childNodes];
  for (const [at, child] of after.entries()) {
    if (before[at]) update(before[at], child);
    else old.append(child);
  }
  for (const child of before.slice(after.length)) child.remove();
}

async function route(whySignedOut) {
  leaving.abort();
  leaving = new AbortController();
  const { signal } = leaving;
  stale.hidden = true;
  try {
    const [address, query] = location.hash.split("?");
    const [section = "", ...names] = address.split("/").slice(1).map(decodeURIComponent);
    if (section === "sign-in") {
      history.replaceState(null, "", sessionStorage.getItem(WANTED) || "#/");
      return await session.signIn(names[0]);
    }
    if (!session.isSignedIn()) {
      sessionStorage.setItem(WANTED, location.hash);
      return showSignIn(whySignedOut);
    }
    sessionStorage.removeItem(WANTED);
    nav.hidden = false;
    const make = PAGES[section]?.[names.length];
    if (!make) throw new Error("There is no such page.");
    await show(make, names, new Filters(query), signal);
  } catch (error) {
    main.replaceChildren(h("p.notice", error.message));
  }
}

addEventListener("hashchange", () => route());
session.changes.addEventListener("change", (event) => {
  who.replaceChildren();
  route(/** @type {CustomEvent} */ (event).detail);
});
setInterval(() => session.isSignedIn() && session.renew().catch(() => {}), RENEWAL);
route();
