// The pages of stacks and of nodes. Each is a list of parts: a function of the latest answer, or an element that stays.

import { action, button, command, counts, finder, h, heading, labels, link, number, path, rest, span, state, table, time, troubles, words } from "./parts.js";

const PAUSED = "The stack is paused. Until a deploy or a rollback succeeds, nothing is done automatically.";

const outcome = (run) => link(["runs", run.run], state(run.state));

/** An automatic rollback that has succeeded is no good news, so it leads to the failure. */
function lastRun(run) {
  if (!run.rolls_back) return [outcome(run), `: ${action(run)}`];
  const rollback = (text) => link(["runs", run.run], `${text} revision ${run.revision}`);
  if (run.state === "succeeded") return [link(["runs", run.rolls_back], state("rolled_back")), " ", rollback("to")];
  return [link(["runs", run.rolls_back], state("failed")), ", and ", rollback("the rollback to"), ": ", state(run.state)];
}

const groups = (member) => Object.entries(member.groups).map(([group, index]) => `${group}[${index}]`).join(", ");

const resume = (node) => h("div", command(`controller node resume ${node.name}`));

const awaiting = (revision) => state("awaiting_promotion", `revision ${revision} awaits promotion`);

function health({ members, failing, drained, drifted, behind, paused, awaiting_promotion }) {
  return h("span.row",
    failing > 0 && state("unhealthy", `${number(failing)} of ${number(members)} not healthy`),
    failing === 0 && members > drained && state("healthy", `${number(members - drained)} healthy`),
    members === 0 && h("span.dim", "not known yet"),
    counts({ drained, drifted, behind }),
    awaiting_promotion && awaiting(awaiting_promotion),
    paused && state("paused"));
}

export const stacks = () => ({
  title: "Stacks",
  from: "stacks",
  parts: [({ stacks, nodes }) => [
    h("h1", "Stacks"),
    h("p", link(["nodes"], "Nodes"), ": ", nodes.all ? counts({ online: nodes.all - nodes.offline, offline: nodes.offline }) : "none is enrolled"),
    heading(""),
    table(stacks, {
      Stack: ({ run }) => link(["stacks", run.stack], h("strong", run.stack)),
      Members: health,
      "Live revision": ({ live_revision }) => live_revision || h("span.dim", "none"),
      "Last run": ({ run }) => [lastRun(run), h("small", run.message || run.what)],
      Started: ({ run }) => [time(run.started_at), h("small", `by ${run.operator}`)],
    }, "No stack is deployed. `controller init` writes one to start from."),
  ]],
});

/** The members are counted only if some have another revision than the live one. */
function liveRevision(live_revision, revisions) {
  const onNodes = Object.entries(revisions).reverse().map(([revision, nodes]) => `${number(nodes)} ${nodes === 1 ? "node has" : "nodes have"} revision ${revision}`);
  const differ = Object.keys(revisions).some((revision) => Number(revision) !== live_revision);
  return h("p", live_revision ? `Revision ${live_revision} is live.` : "No revision is live.", differ && ` ${onNodes.join(", and ")}.`);
}

const changes = (stack, from, to) => link(["diff", stack, from, to], `Diff from revision ${from}`);

/** After an operator's rollback has failed, the live revision is the one that it was to leave. */
function wayBack(history, live_revision) {
  const last = history.shown.find((run) => ["deploy", "promote", "rollback"].includes(run.cause));
  return last?.cause === "rollback" ? last.revision : live_revision;
}

function historyPages(filters, history) {
  const older = Number(filters.get("older"));
  const next = older + history.shown.length;
  return h("p.row",
    older > 0 && button("Latest runs", () => filters.set("older", "")),
    next < history.found && button("Older runs", () => filters.set("older", next), `older than ${next}`));
}

export const stack = ({ filters }, name) => ({
  title: name,
  from: path("stacks", name),
  parts: [
    ({ run, health, drifted, paused, awaiting_promotion, notices, live_revision, revisions, history }) => [
      h("h1", name),
      h("p", counts({ ...health, drifted })),
      liveRevision(live_revision, revisions),
      run && h("p", "Last run: ", lastRun(run)),
      h("p", link(["values", name], "Parameters and outputs")),
      paused && h("p.notice", state("paused"), " ", PAUSED, live_revision > 0 && [" ", command(`controller rollback ${name} ${wayBack(history, live_revision)}`)]),
      awaiting_promotion && h("p.notice", awaiting(awaiting_promotion), ". To update the other nodes, run ", command(`controller promote ${name} ${awaiting_promotion}`),
        live_revision && h("small", changes(name, live_revision, awaiting_promotion))),
      notices.map((notice) => h("p.notice", notice)),
    ],
    heading("Members", finder(filters, "Find a node")),
    ({ members }) => [
      table(members.shown, {
        Node: (member) => link(["nodes", member.name], member.name),
        Groups: groups,
        Revision: (member) => member.revision || "",
        Health: (member) => [member.health && state(member.health), member.health === "drained" && resume(member)],
        Since: (member) => time(member.since),
        Notes: (member) => troubles(name, member),
      }, "No member."),
      rest(members),
    ],
    heading("History"),
    ({ history }) => [
      table(history.shown, {
        Run: (run) => link(["runs", run.run], h("code", run.run)),
        Action: (run) => [action(run), h("small", run.what), run.replaces && h("small", changes(name, run.replaces, run.revision))],
        Outcome: (run) => [outcome(run), h("small", run.message)],
        Started: (run) => [time(run.started_at), h("small", `by ${run.operator}`)],
        Took: (run) => run.took !== null && span(run.took),
      }, "No run."),
      historyPages(filters, history),
    ],
  ],
});

const valueTable = (values, none) => table(Object.entries(values), {
  Name: ([name]) => h("code", name),
  Value: ([, value]) => h("pre.value", typeof value === "string" ? value : JSON.stringify(value, null, 2)),
}, none);

export const values = (_, name) => ({
  title: `Parameters and outputs of ${name}`,
  from: path("stacks", name, "values"),
  isCostly: true,
  parts: [({ params, outputs }) => [
    h("h1", link(["stacks", name], name)),
    heading("Parameters that were given, apart from secrets"),
    valueTable(params ?? {}, params ? "None." : "These need the role planner."),
    heading("Outputs"),
    valueTable(outputs ?? {}, outputs ? "None." : "No run has succeeded yet."),
  ]],
});

const interfaces = (facts) => Object.entries(facts.interfaces).map(([name, { mac }]) => `${name} ${mac}`);
const memory = (facts) => `${(facts.memory / 2 ** 30).toFixed(1)} GiB`;

const presence = (node) => [
  state(node.state),
  node.drained && [" ", state("drained"), resume(node)],
  node.copies.map((address) => h("small", `a clone of it dials from ${address}`)),
];

const place = ({ name, member }) => h("div", link(["stacks", name], name), " ", member.health && state(member.health), h("div.below", troubles(name, member)));

/** A button that turns a filter on and off. */
function toggle(filters, filter, value, shown) {
  const isOn = filters.get(filter) === value;
  return Object.assign(button(shown, () => filters.set(filter, isOn ? "" : value), `${filter} ${value}`), { ariaPressed: String(isOn) });
}

function nodeFilters(filters, { states, stacks }) {
  const picked = filters.get("state");
  return [
    h("p",
      counts(states, (shown, name) => toggle(filters, "state", name, shown)),
      picked && !states[picked] && [" ", toggle(filters, "state", picked, `0 ${words(picked)}`)]),
    stacks.length > 1 && h("p.row", "In the stack", stacks.map((stack) => toggle(filters, "stack", stack, stack))),
  ];
}

export const nodes = ({ filters }) => ({
  title: "Nodes",
  from: "nodes",
  parts: [
    h("h1", "Nodes"),
    (answer) => nodeFilters(filters, answer),
    heading("", finder(filters, "Find by name, address or label")),
    ({ nodes }) => [
      table(nodes.shown, {
        Node: (node) => [link(["nodes", node.name], h("strong", node.name)), h("small", node.address)],
        State: presence,
        Labels: (node) => labels(node.labels),
        System: ({ facts }) => [`${facts.os} ${facts.os_version}`, h("small", `${facts.cpus} CPUs, ${memory(facts)}`)],
        Stacks: (node) => node.stacks.map(place),
      }, "No node."),
      rest(nodes),
    ],
  ],
});

/** After a partial update, a node's steps are of several revisions. */
function stepRevisions({ revision, steps }) {
  const others = steps.filter((step) => step.revision !== revision || !step.succeeded);
  return [revision || "", others.map((step) => h("small", `${step.name}: ${step.succeeded ? "" : "unfinished at "}${step.revision}`))];
}

export const node = (_, name) => ({
  title: name,
  from: path("nodes", name),
  parts: [(node) => [
    h("h1", name),
    h("p", presence(node)),
    h("p", labels(node.labels)),
    heading("Stacks"),
    table(node.stacks, {
      Stack: ({ name }) => link(["stacks", name], name),
      Groups: ({ member }) => groups(member),
      Revision: ({ member }) => stepRevisions(member),
      Health: ({ member }) => member.health && state(member.health),
      Since: ({ member }) => time(member.since),
      Notes: ({ name, member }) => troubles(name, member),
    }, "No stack has it."),
    heading("Facts"),
    h("div.card", h("table", h("tbody",
      Object.entries({ address: node.address, ...node.facts, memory: memory(node.facts), interfaces: interfaces(node.facts) })
        .map(([name, value]) => h("tr", h("th", h("code", name)), h("td", [value].flat().join(", "))))))),
  ]],
});
