//! Shows a run as it goes: a live display on a terminal, and plain lines anywhere else.

use std::time::Duration;

use console::{Term, style};
use indicatif::{ProgressBar, ProgressStyle};
use stoker_client::shown;
use stoker_proto::{Task, TaskState};

use super::run::Run;
use super::{report, text};

const BAR: usize = 20;

pub enum Progress {
    Live(ProgressBar),
    /// With what the run as a whole was last said to wait for, once the run has been introduced.
    Plain(Option<Vec<String>>),
    /// Only what tasks wait for.
    Waits,
}

impl Progress {
    pub fn for_stderr() -> Self {
        let bar = ProgressBar::new_spinner();
        if bar.is_hidden() {
            return Self::Plain(None);
        }
        bar.set_style(
            ProgressStyle::with_template("{spinner} {prefix} {elapsed}\n{msg}")
                .unwrap_or_else(|_| ProgressStyle::default_spinner()),
        );
        bar.enable_steady_tick(Duration::from_millis(120));
        Self::Live(bar.with_finish(indicatif::ProgressFinish::AndClear))
    }

    pub fn say(&self, line: String) {
        match self {
            Self::Live(bar) => bar.println(line),
            _ => text::say(line),
        }
    }

    pub fn show(&mut self, run: &Run, changed: &[Task]) {
        match self {
            Self::Live(bar) => {
                let (height, width) = Term::stderr().size();
                let lines = picture(run, usize::from(height).saturating_sub(3).max(1));
                let fitted: Vec<_> = lines
                    .iter()
                    .map(|line| console::truncate_str(line, usize::from(width).saturating_sub(1), "…"))
                    .collect();
                bar.set_prefix(report::title(run));
                bar.set_message(fitted.join("\n"));
            }
            Self::Plain(waits) => {
                if waits.is_none() {
                    text::say(report::title(run));
                }
                let new = run.waits.iter().filter(|wait| !waits.as_ref().is_some_and(|known| known.contains(wait)));
                new.for_each(|wait| text::say(format!("waiting: {wait}")));
                *waits = Some(run.waits.clone());
                news(
                    run,
                    changed.iter().filter(|task| {
                        shown::is_held_up(task) || !matches!(task.state(), TaskState::Waiting | TaskState::Cancelled)
                    }),
                );
            }
            Self::Waits => news(run, changed.iter().filter(|task| shown::is_held_up(task))),
        }
    }
}

fn news<'a>(run: &Run, tasks: impl Iterator<Item = &'a Task>) {
    for (task, nodes) in shown::alike(tasks, |task| (task.step, task.state, task.message.clone())) {
        let message =
            if task.message.is_empty() { String::new() } else { format!(": {}", text::harmless(&task.message)) };
        text::say(format!(
            "{} on {}: {}{message}",
            run.step_name(task),
            text::some_of(&nodes),
            shown::word(task.state())
        ));
    }
}

/// A line for each step, and under it what its tasks wait for. If that is too long, the steps that have finished go first.
fn picture(run: &Run, height: usize) -> Vec<String> {
    let width = run.steps.iter().map(String::len).max().unwrap_or(0);
    let mut lines: Vec<_> =
        run.waits.iter().map(|wait| (false, format!("  {} {wait}", style("waiting:").for_stderr().yellow()))).collect();
    for (name, tasks) in run.by_step() {
        let over = tasks.iter().filter(|task| !matches!(task.state(), TaskState::Waiting | TaskState::Running)).count();
        let failed = tasks.iter().any(|task| shown::is_failure(task));
        let has_finished = over == tasks.len() && run.waits.is_empty();
        let filled = if has_finished { BAR } else { over * BAR / tasks.len().max(1) };
        let bar = style("━".repeat(filled)).for_stderr();
        let bar = if failed { bar.red() } else { bar.green() };
        let rest = style("─".repeat(BAR - filled)).for_stderr().dim();
        lines.push((
            has_finished && !failed,
            format!("  {name:width$}  {bar}{rest}  {over}/{}  {}", tasks.len(), report::counts(&tasks)),
        ));
        let noteworthy = tasks.iter().copied().filter(|task| shown::is_held_up(task) || shown::is_failure(task));
        for (task, nodes) in shown::alike(noteworthy, |task| task.message.clone()).into_iter().take(3) {
            let message = text::harmless(&task.message).replace('\n', " ");
            lines.push((false, format!("    {}: {message}", style(text::some_of(&nodes)).for_stderr().yellow())));
        }
    }
    let mut excess = lines.len().saturating_sub(height);
    lines.retain(|(has_finished, _)| {
        let dropped = *has_finished && excess > 0;
        excess -= usize::from(dropped);
        !dropped
    });
    lines.into_iter().map(|(_, line)| line).take(height).collect()
}
