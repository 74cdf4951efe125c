//! Puts a run into words, or into JSON.

use console::style;
use serde_json::{Value as Json, json};
use stoker_client::shown::{self, alike, gather, is_failure, is_held_up, member_json, summary_json, task_json, word};
use stoker_proto::stack_node_list::Node;
use stoker_proto::{Cause, RunState, RunSummary, StackNodeList, Task, TaskState, stack_node_list};

use super::run::Run;
use super::text;

/// How many different failures are shown in full.
const FAILURES_SHOWN: usize = 10;

const MEMBERS_SHOWN: usize = 30;

/// Such as "2 changed, 1 running".
pub fn counts(tasks: &[&Task]) -> String {
    use TaskState::*;
    let count = |state| {
        Some(tasks.iter().filter(|task| task.state() == state).count())
            .filter(|count| *count > 0)
            .map(|count| format!("{count} {}", word(state)))
    };
    [Changed, Unchanged, Skipped, Failed, Interrupted, Cancelled, Running, Waiting]
        .into_iter()
        .filter_map(count)
        .collect::<Vec<_>>()
        .join(", ")
}

/// Names the run as the subject of a sentence.
fn subject(summary: &RunSummary) -> String {
    let RunSummary { stack, revision, .. } = summary;
    match summary.cause() {
        Cause::Command => "the command".into(),
        Cause::Deploy | Cause::Unspecified => format!("{stack} revision {revision}"),
        Cause::Rollback | Cause::AutomaticRollback => format!("the rollback of {stack} to revision {revision}"),
        Cause::Destroy => format!("the removal of {stack}"),
        Cause::CatchUp => format!("the catch-up of {stack}"),
        Cause::Repair => format!("the repair of {stack}"),
        Cause::Scale => format!("the scaling of {stack}"),
        Cause::Replace => format!("the replacement in {stack}"),
        Cause::Feed => format!("the update of {stack} from its feeds"),
        Cause::SharedOutputs => format!("the update of {stack} from the outputs that it reads"),
        Cause::Promote => format!("the promotion of {stack} revision {revision}"),
        Cause::Restart => format!("the restart of {stack}"),
        Cause::Drain => format!("the drain in {stack}"),
        Cause::Resume => format!("the resumption in {stack}"),
        Cause::Job => format!("the job {stack}"),
    }
}

pub fn title(run: &Run) -> String {
    use Cause::*;
    let has_reason =
        matches!(run.summary.cause(), CatchUp | Repair | Scale | Replace | Feed | SharedOutputs | Drain | Resume);
    let why = if has_reason { format!(": {}", text::harmless(&run.summary.what)) } else { String::new() };
    format!("{} (run {}){why}", subject(&run.summary), run.summary.id)
}

/// Which revision each node has each step from. Nodes that are alike share a line.
pub fn node_states(nodes: &[Node]) -> String {
    let state = |node: &Node| {
        let stretch = |steps: &[stack_node_list::Step]| {
            let names: Vec<_> = steps.iter().map(|step| step.name.as_str()).collect();
            format!(
                "{} {} revision {}",
                text::some_of(&names),
                if steps[0].succeeded { "at" } else { "left unfinished at" },
                steps[0].revision
            )
        };
        let stretches: Vec<_> =
            node.steps.chunk_by(|a, b| (a.revision, a.succeeded) == (b.revision, b.succeeded)).map(stretch).collect();
        format!(
            "{}{}",
            if node.online { "" } else { "offline; " },
            if stretches.is_empty() { "nothing yet".into() } else { stretches.join("; ") }
        )
    };
    node_lines(nodes.iter().map(|node| (node, state(node))))
}

/// Which node has which revision, and how to go on. It is empty unless a revision awaits promotion.
pub fn promotion(stack: &str, list: &StackNodeList) -> String {
    let Some(awaiting) = list.awaiting_promotion else { return String::new() };
    let revision = |node: &Node| match node.revision {
        0 => "nothing yet".into(),
        revision if revision == awaiting => format!("revision {revision}, which awaits promotion"),
        revision => format!("revision {revision}"),
    };
    let nodes = node_lines(list.nodes.iter().map(|node| (node, revision(node))));
    format!(
        "{nodes}\nTo update the other nodes, run `controller promote {stack} {awaiting}`. To abandon revision {awaiting}, run `controller rollback {stack}`."
    )
}

/// The nodes that have drifted, have yet to catch up, are ahead, or are out of traffic.
pub fn node_troubles(nodes: &[Node]) -> String {
    let troubles = nodes.iter().flat_map(|node| {
        let awaited = if node.health == "drained" { "resumed" } else { "online" };
        let behind = (node.behind && !node.replaced)
            .then(|| format!("missed the last run, and catches up when it is {awaited}"));
        let ahead = node.ahead.then(|| "has had a later run, which the restored controller does not know".to_owned());
        behind
            .into_iter()
            .chain(ahead)
            .chain((!node.traffic.is_empty()).then(|| text::harmless(&node.traffic)))
            .chain(node.drift.iter().map(|drift| format!("drift in {}", text::harmless(drift))))
            .map(move |line| (node, line))
    });
    node_lines(troubles)
}

fn node_lines<'a>(lines: impl Iterator<Item = (&'a Node, String)>) -> String {
    let kinds = gather(lines.map(|(node, line)| (line.clone(), line, node.name.as_str())));
    kinds.iter().map(|(line, nodes)| format!("{}: {line}", text::some_of(nodes))).collect::<Vec<_>>().join("\n")
}

/// A node's groups, its health and since when, separated by tabs.
pub fn member_cells(node: &Node) -> String {
    let groups: Vec<_> = node.groups.iter().map(|(group, index)| format!("{group}[{index}]")).collect();
    let health = match node.health.as_str() {
        _ if node.replaced => "replaced\t\tthe next deploy takes the stack off it".into(),
        "" => String::new(),
        health => format!(
            "{health}\tsince {}\t{}",
            shown::time(node.since),
            text::harmless(&node.trouble).replace(['\n', '\t'], " ")
        ),
    };
    format!("{}\t{health}", groups.join(","))
}

/// The first line of `status`. It is empty if no member is unhealthy or offline.
pub fn unhealthy(stack: &str, nodes: &[Node]) -> String {
    let part = |health: &str| {
        let names: Vec<_> = nodes
            .iter()
            .filter(|node| node.health == health && !node.replaced)
            .map(|node| node.name.as_str())
            .collect();
        let verb = if names.len() == 1 { "is" } else { "are" };
        (!names.is_empty()).then(|| format!("{} {verb} {health}", text::some_of(&names)))
    };
    let parts: Vec<_> = ["unhealthy", "offline"].into_iter().filter_map(part).collect();
    if parts.is_empty() {
        return String::new();
    }
    style(format!("{stack} is not healthy: {}", parts.join("; "))).red().bold().to_string()
}

/// Of a large stack, only the members that are not healthy have a line.
pub fn members(nodes: &[Node]) -> String {
    let members = nodes.iter().filter(|node| node.replaced || !node.health.is_empty());
    let (shown, healthy): (Vec<_>, Vec<_>) =
        members.partition(|node| nodes.len() <= MEMBERS_SHOWN || node.health != "healthy");
    let rest =
        (!healthy.is_empty()).then(|| format!("{} healthy; --json lists them", text::count(healthy.len(), "member")));
    let table = text::table(shown.iter().map(|node| format!("{}\t{}", node.name, member_cells(node))));
    [table].into_iter().chain(rest).filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n")
}

pub fn nodes_json(nodes: &[Node]) -> Json {
    nodes.iter().map(member_json).collect()
}

/// Each step with its counts, and what its tasks wait for.
pub fn steps(run: &Run) -> String {
    let waits = run.waits.iter().map(|wait| format!("waiting: {wait}"));
    if run.tasks.is_empty() {
        return waits.collect::<Vec<_>>().join("\n");
    }
    let rows = run.by_step().into_iter().flat_map(|(name, tasks)| {
        let held_up = alike(
            tasks
                .iter()
                .copied()
                .filter(|task| is_held_up(task) || (task.state() == TaskState::Skipped && !task.message.is_empty())),
            |task| task.message.clone(),
        );
        let held_up = held_up
            .into_iter()
            .map(|(task, nodes)| format!("\t{}: {}", text::some_of(&nodes), text::harmless(&task.message)));
        [format!("{name}\t{}", if tasks.is_empty() { "no nodes".into() } else { counts(&tasks) })]
            .into_iter()
            .chain(held_up)
            .collect::<Vec<_>>()
    });
    text::table(waits.chain(rows))
}

/// Each kind of failure: where, why, and the last lines.
pub fn failures(run: &Run, for_stderr: bool) -> Vec<String> {
    let kinds = alike(run.tasks.iter().filter(|task| is_failure(task)), |task| {
        (task.step, task.message.clone(), task.tail.clone())
    });
    let mut shown = Vec::new();
    for (task, nodes) in kinds.iter().take(FAILURES_SHOWN) {
        let tries = if task.attempt > 1 { format!(" after {} attempts", task.attempt) } else { String::new() };
        let verb = if task.state() == TaskState::Failed { "failed" } else { "was interrupted" };
        let headline =
            style(format!("{} {verb} on {}{tries}:", run.step_name(task), text::some_of(nodes))).red().bold();
        let mut lines = vec![format!(
            "{} {}",
            if for_stderr { headline.for_stderr() } else { headline },
            text::harmless(&task.message)
        )];
        lines.extend(text::harmless(&task.tail).lines().map(|line| format!("  | {line}")));
        if task.attempt > 0 && !run.summary.stack.is_empty() {
            // After a rollback the stack's logs are the rollback's, so this run is named.
            let of = if run.summary.rolled_back_by.is_empty() { &run.summary.stack } else { &run.summary.id };
            let step = Some(run.step_name(task))
                .filter(|step| !step.contains(' '))
                .map_or_else(|| format!("'{}'", run.step_name(task)), Into::into);
            lines.push(format!("  whole log: {} logs {of} --step {step} --node {}", text::program(), task.node));
        }
        shown.push(lines.join("\n"));
    }
    shown.extend(
        (kinds.len() > FAILURES_SHOWN)
            .then(|| format!("and {} more; --json lists them all", kinds.len() - FAILURES_SHOWN)),
    );
    shown
}

/// The last line: how the run ended, or that it has not.
pub fn verdict(run: &Run) -> String {
    let summary = &run.summary;
    let took = text::span(summary.ended_at.unwrap_or_else(text::now) - summary.started_at);
    let state = match summary.state() {
        RunState::Succeeded => style(format!("succeeded in {took}")).green(),
        RunState::Running => style(format!("has been running for {took}")),
        RunState::AwaitingPromotion => style(format!("awaits promotion after {took}")).yellow(),
        RunState::Cancelled => style(format!("was cancelled after {took}")).yellow(),
        RunState::TimedOut => style(format!("timed out after {took}")).red(),
        RunState::Failed | RunState::Unspecified => style(format!("failed after {took}")).red(),
    };
    let name = subject(summary);
    let detail = if summary.message.is_empty() {
        counts(&run.tasks.iter().collect::<Vec<_>>())
    } else {
        text::harmless(&summary.message)
    };
    format!("{name} {}{}{detail}", state.bold(), if detail.is_empty() { "" } else { ": " })
}

pub fn json(run: &Run) -> Json {
    let mut json = summary_json(&run.summary);
    json["waits"] = run.waits.clone().into();
    json["steps"] = run
        .by_step()
        .into_iter()
        .map(|(name, tasks)| json!({"name": name, "tasks": tasks.into_iter().map(task_json).collect::<Json>()}))
        .collect();
    json
}
