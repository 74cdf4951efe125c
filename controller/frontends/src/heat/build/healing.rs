//! Heat's pattern for self-healing: an event alarm on a server starts a workflow, which marks the server as unhealthy so
//! that Heat replaces it. Stoker's own replacement does the same, with none of those services.

use std::collections::BTreeSet;
use std::time::Duration;

use super::{Builder, Definition};
use crate::heat::python::{self, Keys};
use crate::heat::value::Value;

/// Long enough for most machines to reboot, which raises no such alarm.
const REPLACE_AFTER: Duration = Duration::from_secs(120);

/// Everything here is an id.
#[derive(Default)]
pub(super) struct Declared {
    /// Each server that an alarm watches, with a queue that the alarm signals.
    alarms: Vec<(String, String)>,
    /// Each queue with the workflow that it starts.
    triggers: Vec<(String, String)>,
    /// The workflows that mark a resource as unhealthy.
    healers: BTreeSet<String>,
}

impl Declared {
    pub fn note(&mut self, definition: &Definition, id: String) {
        let raw = |name| definition.properties.raw(name);
        let texts = |list: Value| {
            Vec::from_iter(list.list().into_iter().flatten().filter_map(|item| item.text().map(String::from)))
        };
        match definition.kind.as_str() {
            "OS::Aodh::EventAlarm" => {
                let query = raw("query");
                let of_server = query
                    .list()
                    .into_iter()
                    .flatten()
                    .filter(|term| term.get("field") == Some(&"traits.instance_id".into()));
                for server in of_server.filter_map(|term| term.get("value")?.text()) {
                    self.alarms.extend(texts(raw("alarm_queues")).into_iter().map(|queue| (server.into(), queue)));
                }
            }
            "OS::Zaqar::MistralTrigger" => {
                self.triggers.push((python::text(&raw("queue_name")), python::text(&raw("workflow_id"))))
            }
            "OS::Mistral::Workflow"
                if python::json(&raw("tasks"), Keys::AsGiven).contains("resources_mark_unhealthy") =>
            {
                self.healers.insert(id);
            }
            _ => {}
        }
    }
}

impl Builder<'_> {
    pub(super) fn turn_on_healing(&mut self) {
        let Some(options) = &self.program.cloud else { return };
        let Declared { alarms, triggers, healers } = &self.healing;
        let queues: BTreeSet<_> =
            triggers.iter().filter(|(_, workflow)| healers.contains(workflow)).map(|(queue, _)| queue).collect();
        let watched = alarms.iter().filter(|(_, queue)| queues.contains(queue));
        let healed: BTreeSet<_> = watched.filter_map(|(server, _)| self.built.server_paths.get(server)).collect();
        for (path, server) in self.built.servers.iter_mut().filter(|(_, server)| !server.machine.only_by_name) {
            server.replace_after = options.replace_after.or(healed.contains(path).then_some(REPLACE_AFTER));
        }
    }
}
