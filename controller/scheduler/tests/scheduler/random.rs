//! Random stacks, deployed one after another on model nodes, while connections break and the controller crashes.

use std::collections::BTreeSet;
use std::time::Duration;

use fastrand::Rng;
use stoker_model::names::RunId;
use stoker_scheduler::RunRequest;
use stoker_scheduler::records::{AttemptKey, Record, Subject, Verdict};

use crate::bench::Bench;
use crate::model::Model;

const NODES: usize = 6;

struct Step {
    name: String,
    nodes: Vec<String>,
    needs: Vec<usize>,
    batch: Option<usize>,
    script: String,
}

fn random_steps(rng: &mut Rng) -> Vec<Step> {
    let mut steps = Vec::new();
    for name in ["a", "b", "c", "d"] {
        let nodes: Vec<_> = (1..=NODES).filter(|_| rng.u8(..5) > 0).map(|node| format!("n{node}")).collect();
        if rng.u8(..4) > 0 && !nodes.is_empty() {
            let needs = (0..steps.len()).filter(|_| rng.u8(..3) == 0).collect();
            let script = if rng.u8(..12) == 0 { "bad".into() } else { format!("v{}", rng.u8(..3)) };
            steps.push(Step { name: name.into(), nodes, needs, batch: rng.bool().then(|| rng.usize(1..4)), script });
        }
    }
    steps
}

fn stack(steps: &[Step]) -> String {
    let groups: Vec<_> = (1..=NODES).map(|node| format!("n{node}: {{select: {{is: n{node}}}}}")).collect();
    let step = |Step { name, nodes, needs, batch, script }: &Step| {
        let needs: Vec<_> = needs.iter().map(|need| &steps[*need].name).collect();
        let rollout = batch.map(|batch| format!(", rollout: {{batch: {batch}}}")).unwrap_or_default();
        format!("{name}: {{nodes: {nodes:?}, needs: {needs:?}, run: {script}, services: [{name}]{rollout}}}")
    };
    format!("groups: {{{}}}\nsteps: {{{}}}", groups.join(", "), steps.iter().map(step).collect::<Vec<_>>().join(", "))
}

struct Schedule {
    seed: u64,
    rng: Rng,
    model: Model,
    /// By revision, from 1.
    revisions: Vec<Vec<Step>>,
    /// How many records have been judged.
    judged: usize,
    /// The attempts that have been started on a service that was up, and have not ended.
    disrupting: BTreeSet<AttemptKey>,
    started: BTreeSet<AttemptKey>,
    /// How many attempts were held to the batch.
    gated: usize,
}

impl Schedule {
    /// Holds each attempt, at the moment that it is stored, against what is really so on the nodes.
    fn judge(&mut self) {
        for position in self.judged..self.model.bench.stored.len() {
            match self.model.bench.stored[position].clone() {
                Record::Attempt { key, step_name, .. } => self.judge_start(key, &step_name),
                Record::Ended { key, .. } => drop(self.disrupting.remove(&key)),
                _ => {}
            }
        }
        self.judged = self.model.bench.stored.len();
    }

    fn judge_start(&mut self, key: AttemptKey, step_name: &str) {
        let seed = self.seed;
        let bench = &self.model.bench;
        assert!(self.started.insert(key.clone()), "seed {seed}: an attempt was started twice");
        let is_up = |node: &str| {
            self.model.nodes[node].steps.get(step_name.trim_start_matches("remove ")).is_some_and(|step| step.up)
        };
        let Subject::Stack { revision, .. } = bench.run(&key.run).subject else { panic!("not a stack's run") };
        let steps = &self.revisions[revision as usize - 1];
        let tasks = bench.tasks(&key.run);
        let has_finished = |step: usize, node: &String| {
            tasks
                .get(&(step as u32, node.parse().unwrap()))
                .is_some_and(|task| task.state.succeeded() || task.state.is_missed())
        };

        // A removal needs every step that stays.
        let position = key.step as usize;
        let needs = steps.get(position).map_or_else(|| (0..steps.len()).collect(), |step| step.needs.clone());
        assert!(
            needs.iter().all(|need| steps[*need].nodes.iter().all(|node| has_finished(*need, node))),
            "seed {seed}: started before what it needs"
        );
        let mut earlier = steps
            .iter()
            .take(position)
            .enumerate()
            .filter(|(_, step)| step.nodes.iter().any(|node| **node == *key.node));
        assert!(
            earlier.all(|(step, _)| has_finished(step, &key.node.to_string())),
            "seed {seed}: started out of order"
        );

        if let Some(step) = steps.get(position).filter(|_| is_up(&key.node)) {
            // A rollback leaves offline nodes out, and so may count them out too.
            let rolling_back = bench.run(&key.run).operator == "stoker";
            let is_offline = |node: &str| !bench.scheduler.fleet().is_online(node);
            let left_out = |node: &str| {
                rolling_back
                    && (is_offline(node)
                        || tasks.iter().any(|((_, missed), task)| **missed == *node && task.state.is_missed()))
            };
            let disrupted = |node: &str| self.disrupting.iter().any(|other| *other.node == *node);
            let unavailable = step
                .nodes
                .iter()
                .filter(|node| disrupted(node) || (!left_out(node) && (!is_up(node) || is_offline(node))))
                .count();
            let batch = step.batch.unwrap_or(step.nodes.len() / 4).max(1);
            assert!(
                unavailable < batch,
                "seed {seed}: {key:?} started while {unavailable} were unavailable, with a batch of {batch}"
            );
            self.gated += 1;
        }
        if is_up(&key.node) {
            self.disrupting.insert(key);
        }
    }

    fn last_run(&self) -> RunId {
        self.model.bench.scheduler.stack("s").unwrap().record.last_run.clone()
    }

    /// Until the run has ended, and whatever follows it.
    fn play(&mut self) {
        for _ in 0..200_000 {
            self.judge();
            let node = format!("n{}", self.rng.usize(1..=NODES));
            let online = self.model.bench.scheduler.fleet().is_online(&node);
            let stack = &self.model.bench.scheduler.stack("s").unwrap();
            match self.rng.u16(..400) {
                _ if self.model.bench.scheduler.run(&stack.record.last_run).is_none()
                    && (stack.members.behind().next().is_none() || !stack.record.allows_automatic_runs) =>
                {
                    return;
                }
                0 => self.model.bench.crash(),
                1..8 => self.model.bench.disconnect(&node),
                8..24 => self.model.bench.pass(Duration::from_secs(1)),
                _ if !online => self.model.reconnect(&node),
                24..120 => drop(self.model.finish(&node)),
                _ => drop(self.model.deliver(&node)),
            }
        }
        panic!("seed {}: the run never ended", self.seed);
    }
}

pub struct Played {
    pub bench: Bench,
    /// How many attempts were held to a batch.
    gated: usize,
    rolled_back: usize,
}

pub fn one_schedule(seed: u64) -> Played {
    let disrupting = Default::default();
    let started = Default::default();
    let mut schedule = Schedule {
        seed,
        rng: Rng::with_seed(seed),
        model: Model::new(NODES),
        revisions: Vec::new(),
        judged: 0,
        disrupting,
        started,
        gated: 0,
    };
    let mut rolled_back = 0;
    for _ in 0..3 {
        let steps = random_steps(&mut schedule.rng);
        // The comment makes each a new revision.
        let text = format!("{}\n# {}", stack(&steps), schedule.revisions.len());
        let good = steps.iter().all(|step| step.script != "bad");
        schedule.revisions.push(steps);
        let request = RunRequest { allow_removal: true, ..schedule.model.bench.request() };
        let run = schedule.model.bench.try_deploy(request, &text).unwrap();
        schedule.play();

        let verdict = schedule.model.bench.verdict(&run);
        assert_eq!(
            verdict,
            Some(if good { Verdict::Succeeded } else { Verdict::Failed }),
            "seed {seed}: {}",
            schedule.model.bench.run(&run).message
        );
        rolled_back += usize::from(schedule.model.bench.run(&run).rolled_back_by.is_some());
        if schedule.model.bench.verdict(&schedule.last_run()) == Some(Verdict::Succeeded) {
            let current = schedule.model.bench.scheduler.stack("s").unwrap().record.current as usize;
            let left_by_a_first_failure =
                !good && schedule.revisions[..current].iter().flatten().any(|step| step.script == "bad");
            assert!(
                left_by_a_first_failure || schedule.model.plan_is_empty(&stack(&schedule.revisions[current - 1])),
                "seed {seed}: a second plan is not empty"
            );
        }
        for step in schedule.model.nodes.values_mut().flat_map(|node| node.steps.values_mut()) {
            step.up &= schedule.rng.u8(..8) > 0;
        }
    }
    Played { bench: schedule.model.bench, gated: schedule.gated, rolled_back }
}

#[test]
fn no_batch_is_exceeded_nothing_starts_early_or_twice_and_a_second_plan_is_empty() {
    let mut gated = 0;
    let mut rolled_back = 0;
    for played in (0..200).map(one_schedule) {
        gated += played.gated;
        rolled_back += played.rolled_back;
    }
    assert!(
        gated > 1000 && rolled_back > 20,
        "the schedules must reach rollouts and rollbacks: {gated}, {rolled_back}"
    );
}
