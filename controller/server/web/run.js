// The pages of a run and of one of its tasks.

import { liveLog } from "./log.js";
import { action, command, counts, finder, h, heading, link, number, path, rest, span, state, table, time, tone } from "./parts.js";

/** A job leaves no stack to link to. */
const stackLink = (run) => run.stack && [run.cause === "job" ? run.stack : link(["stacks", run.stack], run.stack), ": "];

const taskLink = (id, step, node, ...children) => link(["runs", id, step, node], ...children);

function about({ run, elapsed, waits }) {
  return [
    h("h1", stackLink(run), action(run)),
    h("p", state(run.state), run.ended_at ? " after " : " for ", span(elapsed), run.message && `: ${run.message}`),
    h("p.dim", "Run ", h("code", run.run), `, started by ${run.operator} on `, time(run.started_at), run.what && `: ${run.what}`),
    run.rolls_back && h("p.notice", "It rolls back ", link(["runs", run.rolls_back], `the run ${run.rolls_back}`), ", which has failed."),
    run.state === "awaiting_promotion" && !run.continued_by && h("p.notice", "To update the other nodes, run ", command(`controller promote ${run.stack} ${run.revision}`)),
    run.rolled_back_by && h("p.notice", "It is rolled back by ", link(["runs", run.rolled_back_by], `the run ${run.rolled_back_by}`)),
    run.continued_by && h("p.notice", "It goes on in ", link(["runs", run.continued_by], `the run ${run.continued_by}`)),
    waits.map((wait) => h("p.notice", state("waiting"), " ", wait)),
  ];
}

function notes(id, step) {
  const note = ({ state: name, message, nodes, count }) => h("div",
    state(name), " on ",
    nodes.map((node, at) => [at > 0 && ", ", taskLink(id, step.name, node, node)]),
    count > nodes.length && ` and ${number(count - nodes.length)} more`, `: ${message}`);
  return [step.notes.map(note), step.more_notes > 0 && h("small", `and ${number(step.more_notes)} other messages`)];
}

const PRUNED = "The tasks of this run are no longer kept.";

function grid(id, { steps, grid, is_pruned }) {
  if (!grid.shown.length) return h("div.card", h("p.dim", is_pruned ? PRUNED : "No task."));
  const cell = (node, task, step) => (!task ? h("td") : h(`td.${tone(task.state)}`,
    taskLink(id, step.name, node, state(task.state), task.took !== null && h("span.dim", ` ${span(task.took)}`)),
    task.message && h("small", task.message)));
  const row = ({ node, cells }) => h("tr", h("th", link(["nodes", node], node)), steps.map((step, at) => cell(node, cells[at], step)));
  const head = h("tr", h("th", "Node"), steps.map((step) => h("th", step.name)));
  return [h("div.card", h("table.grid", h("thead", head), h("tbody", grid.shown.map(row)))), rest(grid)];
}

function timeline(id, { steps, elapsed, is_pruned }) {
  const whole = Math.max(elapsed, 1);
  const piece = (kind, from, to) => {
    const bar = h(`i.${kind}`);
    Object.assign(bar.style, { left: `${Math.min(from / whole, 1) * 100}%`, width: `${(Math.min(to, whole) - from) / whole * 100}%` });
    return to > from && bar;
  };
  const track = (classes, { turn, start, end }) => h(`div.track.${classes}`, piece("wait", turn, start ?? end), piece("work", start ?? end, end));
  const task = (step, bar) => [
    h("span.task", taskLink(id, step.name, bar.node, bar.node)),
    track(tone(bar.state), bar),
    h("small", state(bar.state), `${bar.state === "waiting" ? " for" : ": waited"} ${span(bar.start - bar.turn)}`, bar.end > bar.start && `, ran ${span(bar.end - bar.start)}`),
  ];
  const rows = (step) => [
    h("strong", step.name),
    track("whole", step),
    h("small", step.start === null ? "no task started" : `${span(step.end - step.start)}; the median task ${span(step.median)}`),
    step.slowest.map((bar) => task(step, bar)),
  ];
  const begun = steps.filter((step) => step.turn !== null);
  if (!begun.length) return h("div.card", h("p.dim", is_pruned ? PRUNED : "No task has had its turn."));
  const axis = [h("span"), h("div.axis", [0, whole / 2, whole].map((at) => h("span", at ? span(Math.round(at)) : "0"))), h("span")];
  return h("div.card", h("div.timeline", axis, begun.map(rows)));
}

export const run = ({ filters }, id) => ({
  title: `Run ${id}`,
  from: path("runs", id),
  isOver: ({ run }) => run.ended_at,
  parts: [
    about,
    heading("Steps"),
    ({ steps }) => table(steps, { Step: (step) => h("strong", step.name), Tasks: (step) => counts(step.counts), Notes: (step) => notes(id, step) }, "No step."),
    heading("Tasks", finder(filters, "Find a node")),
    (answer) => grid(id, answer),
    heading("Timeline, with each step's slowest tasks", h("span.row.key.dim", h("span", h("i.wait"), "waiting or inspected"), h("span", h("i.work"), "running"))),
    (answer) => timeline(id, answer),
  ],
});

export function task({ signal }, id, step, node) {
  const log = liveLog(path("runs", id, step, node, "log"), signal, `${step}-${node}-${id}.log`);
  const pruned = Object.assign(h("p.dim", "This log is no longer kept."), { hidden: true });
  const about = ({ run, task }) => {
    if (run.ended_at) log.isEmpty.then((isEmpty) => { pruned.hidden = !isEmpty || task.attempts === 0; });
    return [
      h("h1", `${step} on `, link(["nodes", node], node)),
      h("p", state(task.state), task.took !== null && ` after ${span(task.took)}`, task.message && `: ${task.message}`),
      h("p.dim", stackLink(run), link(["runs", id], `${action(run)} (run ${id})`), task.started_at && [", started on ", time(task.started_at)]),
      heading("Log"),
      task.attempts === 0 && h("p.dim", "Nothing has been started for this task, so it has no log."),
    ];
  };
  return { title: `${step} on ${node}`, from: path("runs", id, step, node), isOver: ({ run }) => run.ended_at, parts: [about, pruned, log.element] };
}
