//! All that a commit covers, and how a command changes it. It does no I/O.

use std::sync::Arc;

use stoker_model::names::NodeName;
use stoker_model::protocol::{ToNode, Welcome};
use stoker_plan::RenderRequest;
use stoker_scheduler::records::{AttemptKey, Record as SchedulerRecord};
use stoker_scheduler::{self as scheduler, Consequences, Now, Refusal, Scheduler, Ticket};

use super::command::Command;
use super::events::{AuditEntry, EventCounter};
use super::logs::Logs;
use super::secrets::{OpenLog, SecretOutputs, SecretSets};
use super::store::{Record, Snapshot};
use super::team::{Operator, Team};
use super::webhooks::{Webhook, Webhooks};

pub struct State {
    pub scheduler: Scheduler,
    /// It is another `Arc` after each change.
    pub team: Arc<Team>,
    pub webhooks: Webhooks,
    pub events: EventCounter,
    pub secrets: SecretSets,
    logs: Logs,
    /// Why the last commit failed, until the store takes writes again.
    pub stalled: Option<Arc<anyhow::Error>>,
}

/// What some commands have led to.
#[derive(Default)]
pub(crate) struct Effects {
    pub records: Vec<Record>,
    pub messages: Vec<(NodeName, ToNode)>,
    pub renders: Vec<(Ticket, RenderRequest)>,
    pub warnings: Vec<String>,
}

impl State {
    pub(crate) fn restore(snapshot: Snapshot, now: Now, effects: &mut Effects) -> Self {
        let (scheduler, resumed) = Scheduler::restore(snapshot.scheduler, now);
        let mut state = Self {
            scheduler,
            team: Arc::new(Team::new(snapshot.operators)),
            webhooks: Webhooks::new(snapshot.webhooks),
            events: EventCounter::new(snapshot.last_event),
            secrets: SecretSets::new(snapshot.secrets),
            logs: Logs::new(snapshot.logs),
            stalled: None,
        };
        state.take_in(resumed, effects);
        state
    }

    pub(crate) fn handle(
        &mut self,
        command: Command,
        now: Now,
        effects: &mut Effects,
    ) -> Result<Consequences, Refusal> {
        match command {
            Command::Schedule(command) => return self.schedule(command, now, effects),
            Command::AppendLog(log) => effects.records.extend(self.logs.append(log).into_iter().map(Record::Log)),

            Command::AddOperator(operator) => {
                let operator = Operator { since: self.events.last(), ..operator };
                self.change_team(operator.name.clone(), effects, |team| team.add(operator))?
            }
            Command::RevokeOperator { name, fresh_id } => {
                self.change_team(name.clone(), effects, |team| team.revoke(&name, fresh_id))?
            }
            Command::OperatorRenewed(operator) => {
                self.change_team(operator.name.clone(), effects, |team| team.renew(operator))?
            }
            Command::ReplaceAuthorities(keys) => effects.records.push(Record::Authorities(keys)),

            Command::AddWebhook(webhook) => {
                let added = self.webhooks.add(Webhook { cursor: self.events.last(), ..webhook })?;
                effects.records.push(Record::Webhook(added.name.clone(), Some(added)));
            }
            Command::UpdateWebhook(webhook) => {
                if let Some(updated) = self.webhooks.update(webhook) {
                    effects.records.push(Record::Webhook(updated.name.clone(), Some(updated)));
                }
            }
            Command::RemoveWebhook(name) => effects.records.push(Record::Webhook(self.webhooks.remove(&name)?, None)),

            Command::Audit(entry) => self.audit(entry, now, effects),
            Command::Audited { operator, change, entry } => {
                self.team.recognise(&operator.name, &operator.id)?;
                let consequences = self.handle(*change, now, effects)?;
                self.audit(entry, now, effects);
                return Ok(consequences);
            }
        }
        Ok(Consequences::default())
    }

    fn audit(&mut self, entry: AuditEntry, now: Now, effects: &mut Effects) {
        effects.records.push(Record::Event(self.events.number_entry(entry, now.wall)));
    }

    fn change_team(
        &mut self,
        operator: String,
        effects: &mut Effects,
        change: impl FnOnce(&mut Team) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        let mut team = Team::clone(&self.team);
        change(&mut team)?;
        let record = team.get(&operator).cloned();
        effects.records.push(Record::Operator(operator, record));
        self.team = Arc::new(team);
        Ok(())
    }

    fn schedule(
        &mut self,
        command: scheduler::Command,
        now: Now,
        effects: &mut Effects,
    ) -> Result<Consequences, Refusal> {
        let welcome = match &command {
            scheduler::Command::Connect { node, hello, .. } => {
                let resume = self.logs.resume(node, &hello.held);
                Some((node.clone(), Welcome { resume, spread: self.scheduler.fleet().spread(), ..Welcome::default() }))
            }
            _ => None,
        };
        let (answer, caused) = self.scheduler.handle(command, now);
        // It comes before all else that the node is sent.
        if let (Ok(_), Some((node, welcome))) = (&answer, welcome) {
            effects.messages.push((node, ToNode::Welcome(welcome)));
        }
        self.take_in(caused, effects);
        answer
    }

    fn take_in(&mut self, caused: scheduler::Effects, effects: &mut Effects) {
        for set in caused.secret_sets {
            if self.secrets.keep(&set) {
                effects.records.push(Record::Secrets(set.id().into(), Some(set)));
            }
        }
        let mut may_have_freed_secrets = false;
        for record in caused.records {
            self.logs.observe(&record);
            may_have_freed_secrets |= match &record {
                SchedulerRecord::Run(run) => run.ended_at.is_some(),
                other => matches!(other, SchedulerRecord::NodeRemoved(_)),
            };
            effects.records.push(match record {
                SchedulerRecord::Event(event) => Record::Event(self.events.number(event)),
                other => Record::Scheduler(other),
            });
        }
        if may_have_freed_secrets {
            let forgotten = self.secrets.forget_unused(&self.scheduler);
            effects.records.extend(forgotten.into_iter().map(|id| Record::Secrets(id, None)));
        }
        effects.messages.extend(caused.messages);
        effects.renders.extend(caused.renders);
        effects.warnings.extend(caused.warnings);
    }

    /// Gives `None` unless the attempt is open.
    pub fn open_log(&self, key: &AttemptKey) -> Option<OpenLog> {
        let position = self.logs.position(key)?;
        let secret_outputs = match self.scheduler.run(&key.run).and_then(|run| run.secret_outputs(key)) {
            _ if !position.is_withheld => SecretOutputs::None,
            Some(names) => SecretOutputs::Named(names),
            None => SecretOutputs::All,
        };
        let secrets = self.secrets.in_run(&key.node, &key.run, &self.scheduler);
        Some(OpenLog { secrets, received: position.received, secret_outputs })
    }
}
