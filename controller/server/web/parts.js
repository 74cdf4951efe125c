// What the pages are made of. Text only ever becomes a text node, so nothing from a node can become markup.

/** An element. `name` is such as "td.bad"; children that are null, false or "" are left out, and lists are spliced in. */
export function h(name, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  element.append(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

export const sleep = (milliseconds) => new Promise((wake) => setTimeout(wake, milliseconds));

export const button = (text, onclick, name = text) => Object.assign(h("button", text), { name, onclick });

export const searchBox = (placeholder, oninput) =>
  Object.assign(document.createElement("input"), { type: "search", placeholder, ariaLabel: placeholder, size: placeholder.length, oninput });

/** For the page's filter `find`. */
export function finder(filters, placeholder) {
  const box = searchBox(placeholder, () => filters.set("find", box.value));
  box.value = filters.get("find");
  return box;
}

/** A command for the operator to run. */
export function command(text) {
  const copy = button("Copy", async () => {
    await navigator.clipboard.writeText(text);
    copy.textContent = "Copied";
  }, text);
  return h("span.command", h("code", text), copy);
}

export const path = (...parts) => parts.map(encodeURIComponent).join("/");

export const link = (parts, ...children) => Object.assign(h("a", ...children), { href: `#/${path(...parts)}` });

/** Each state has a sign and its word, so colour is never all that tells it. The worst come first. */
const STATES = {
  failed: ["✕", "bad"], interrupted: ["!", "bad"], timed_out: ["✕", "bad"], unhealthy: ["✕", "bad"], offline: ["○", "bad"],
  rolled_back: ["↩", "bad"], cancelled: ["–", "warn"], paused: ["‖", "warn"], drifted: ["≠", "warn"], behind: ["«", "warn"], ahead: ["»", "warn"],
  replaced: ["–", "warn"], drained: ["‖", "warn"], awaiting_promotion: ["‖", "warn"],
  running: ["►", "busy"], waiting: ["…", "quiet"], changed: ["✓", "good"],
  succeeded: ["✓", "good"], healthy: ["✓", "good"], online: ["●", "good"], unchanged: ["=", "quiet"], skipped: ["–", "quiet"],
};

export const tone = (name) => STATES[name][1];

export const words = (name) => name.replaceAll("_", " ");

export const state = (name, text = words(name)) => h(`span.state.${tone(name)}`, `${STATES[name][0]} ${text}`);

export const number = (value) => value.toLocaleString("en");

/** `wrap` may make a control of each. */
export function counts(byState, wrap = (shown, _name) => shown) {
  const present = Object.keys(STATES).filter((name) => byState[name]);
  return h("span.row", present.map((name) => wrap(state(name, `${number(byState[name])} ${words(name)}`), name)));
}

export function span(milliseconds) {
  const seconds = Math.round(milliseconds / 1000);
  if (milliseconds < 1000) return `${Math.max(milliseconds, 0)}\u00a0ms`;
  if (seconds < 60) return `${(milliseconds / 1000).toFixed(1)}\u00a0s`;
  if (seconds < 3600) return `${Math.floor(seconds / 60)}\u00a0min ${seconds % 60}\u00a0s`;
  return `${Math.floor(seconds / 3600)}\u00a0h ${Math.floor(seconds / 60) % 60}\u00a0min`;
}

const TIME = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

export const time = (text) => text && Object.assign(h("time", TIME.format(new Date(text))), { dateTime: text, title: text });

export const labels = (map) => h("span.row.labels", Object.entries(map).map(([key, value]) => h("code", `${key}=${value}`)));

export const heading = (text, ...beside) => h("div.heading", h("h2", text), ...beside);

/** `columns` maps each heading to what makes its cell from an item. */
export function table(items, columns, none) {
  if (!items.length) return h("div.card", h("p.dim", none));
  const row = (item) => h("tr", Object.entries(columns).map(([name, make]) => {
    const cell = h("td", h("div", make(item)));
    cell.dataset.name = name;
    return cell;
  }));
  return h("div.card", h("table.list", h("thead", h("tr", Object.keys(columns).map((name) => h("th", name)))), h("tbody", items.map(row))));
}

/** Says so if a list is cut short. */
export function rest({ found, shown }) {
  return found > shown.length && h("p.dim", `${number(shown.length)} of ${number(found)} nodes are shown, the worst first. Search for any other.`);
}

/** Such as "deploy, revision 3". */
export const action = (run) => words(run.cause) + (run.revision ? `, revision ${run.revision}` : "");

/** What is wrong with a stack's member, apart from its health. */
export const troubles = (stack, member) => [
  member.trouble && h("small", member.trouble),
  member.drift.map((drift) => h("div", state("drifted", "drift"), " in ", drift)),
  member.drift.length > 0 && h("small", link(["drift", stack, member.name], "Diff of the drift")),
  member.replaced && h("div", state("replaced"), " the next deploy takes the stack off it"),
  member.behind && !member.replaced && h("div", state("behind"), " it missed the last run"),
  member.ahead && h("div", state("ahead"), " it has had a run that the restored controller does not know"),
];
