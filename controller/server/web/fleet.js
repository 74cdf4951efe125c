// The pages of stacks and of nodes. Each is a list of parts: a function of the latest answer, or an element that stays.

import { action, counts, h, heading, labels, link, number, path, rest, span, state, table, time, troubles } from "./parts.js";

const PAUSED = "The stack is paused. Until a deploy or a rollback succeeds, nothing is done automatically.";

const outcome = (run) => link(["runs", run.run], state(run.state));

const groups = (member) => Object.entries(member.groups).map(([group, index]) => `${group}[${index}]`).join(", ");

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
      "Last run": ({ run }) => [outcome(run), ": ", action(run), h("small", run.message || run.what)],
      Started: ({ run }) => [time(run.started_at), h("small", `by ${run.operator}`)],
    }, "No stack is deployed. `controller init` writes one to start from."),
  ]],
});

export const stack = (ask, name) => ({
  title: name,
  from: path("stacks", name),
  parts: [
    ({ run, health, drifted, paused, awaiting_promotion, notices }) => [
      h("h1", name),
      h("p", counts({ ...health, drifted })),
      run && h("p", "Last run: ", outcome(run), `: ${action(run)}`),
      paused && h("p.notice", state("paused"), " ", PAUSED),
      awaiting_promotion && h("p.notice", awaiting(awaiting_promotion), ". ", h("code", `controller promote ${name}`), " updates the other nodes."),
      notices.map((notice) => h("p.notice", notice)),
    ],
    heading("Members", ask.search("Find a node")),
    ({ members }) => [
      table(members.shown, {
        Node: (member) => link(["nodes", member.name], member.name),
        Groups: groups,
        Revision: (member) => member.revision || "",
        Health: (member) => member.health && state(member.health),
        Since: (member) => time(member.since),
        Notes: troubles,
      }, "No member."),
      rest(members),
    ],
    heading("History"),
    ({ history }) => [
      table(history.shown, {
        Run: (run) => link(["runs", run.run], h("code", run.run)),
        Action: (run) => [action(run), h("small", run.what)],
        Outcome: (run) => [outcome(run), h("small", run.message)],
        Started: (run) => [time(run.started_at), h("small", `by ${run.operator}`)],
        Took: (run) => run.took !== null && span(run.took),
      }, "No run."),
      h("p.row",
        ask.older > 0 && ask.button("Latest runs", 0),
        ask.older + history.shown.length < history.found && ask.button("Older runs", ask.older + history.shown.length)),
    ],
  ],
});

const interfaces = (facts) => Object.entries(facts.interfaces).map(([name, { mac }]) => `${name} ${mac}`);
const memory = (facts) => `${(facts.memory / 2 ** 30).toFixed(1)} GiB`;

const presence = (node) => [
  state(node.state),
  node.drained && [" ", state("drained")],
  node.copies.map((address) => h("small", `a clone of it dials from ${address}`)),
];

const place = ({ name, member }) => h("div", link(["stacks", name], name), " ", member.health && state(member.health), h("div.below", troubles(member)));

export const nodes = (ask) => ({
  title: "Nodes",
  from: "nodes",
  parts: [
    h("h1", "Nodes"),
    ({ states, drifted }) => h("p", counts({ ...states, drifted })),
    heading("", ask.search("Find by name, address or label")),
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
      Health: ({ member }) => member.health && state(member.health),
      Since: ({ member }) => time(member.since),
      Notes: ({ member }) => troubles(member),
    }, "No stack has it."),
    heading("Facts"),
    h("div.card", h("table", h("tbody",
      Object.entries({ address: node.address, ...node.facts, memory: memory(node.facts), interfaces: interfaces(node.facts) })
        .map(([name, value]) => h("tr", h("th", h("code", name)), h("td", [value].flat().join(", "))))))),
  ]],
});
