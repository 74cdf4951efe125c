//! Wait conditions. A signal is a file on the node that gave it, and the condition's steps gather those.

use std::time::Duration;

use super::{Builder, Definition, Stop, known};
use crate::heat::resources::{Attributes, Resource};
use crate::heat::script::signals;
use crate::heat::steps::{Frontier, SERVERS, SIGNALS, Step, Work};
use crate::heat::value::{Gap, Path, Value};

impl Builder<'_> {
    /// What a script needs in order to signal the handle. It is a gap at first, which shows where it goes.
    fn means_to_signal(&self, handle: &Path, text: String) -> Value {
        match self.knowledge.nodes {
            Some(_) => text.into(),
            None => Gap { handles: [handle.clone()].into(), ..Gap::word() }.into(),
        }
    }

    pub(super) fn handle(&mut self, definition: &Definition) -> Result<Resource, Stop> {
        definition.properties.only("signal_transport")?;
        let path = &definition.path;
        let id = self.id(path);
        self.built.handles.insert(id.clone(), path.clone());
        let command = self.means_to_signal(path, signals::command(&self.program.folder(path)));
        Ok(definition.resource(id, Attributes::Partial(known([("curl_cli", command)]))))
    }

    /// Its reference is the URL that `cfn-signal` or curl is given.
    pub(super) fn aws_handle(&mut self, definition: &Definition) -> Result<Resource, Stop> {
        let path = &definition.path;
        definition.properties.only("")?;
        let url = signals::url(&self.program.folder(path), &self.id(path));
        self.built.handles.insert(url.clone(), path.clone());
        self.signal_urls.insert(path.clone(), url.clone());
        Ok(definition.resource(self.means_to_signal(path, url), Attributes::Known(known([]))))
    }

    /// On every server, since any may be the one that has been given a URL.
    pub(super) fn add_signal_listener(&mut self) {
        let Some(Step { at, work: Work::Occupy(servers), .. }) = self.built.steps.get(SERVERS) else { return };
        if !self.signal_urls.is_empty() {
            let keys = Value::from(&signals::listener(self.signal_urls.values()));
            let work = Work::Native(servers.iter().map(|server| (server.clone(), keys.clone())).collect());
            self.add_step(&SIGNALS.into(), Step::new(at, Frontier::default(), work));
        }
    }

    pub(super) fn wait_condition(&mut self, definition: &Definition) -> Result<Resource, Stop> {
        self.condition(definition, ["handle", "timeout", "count", "data"])
    }

    pub(super) fn aws_wait_condition(&mut self, definition: &Definition) -> Result<Resource, Stop> {
        self.condition(definition, ["Handle", "Timeout", "Count", "Data"])
    }

    /// It takes the names of its three properties, and of its attribute.
    fn condition(
        &mut self,
        definition: &Definition,
        [handle, timeout, count, attribute]: [&str; 4],
    ) -> Result<Resource, Stop> {
        let properties =
            definition.properties.only(&[handle, timeout, count].join(" "))?.require(handle)?.require(timeout)?;
        let path = &definition.path;
        let found = match properties.raw(handle) {
            Value::Gap(gap) if !gap.handles.is_empty() => gap.handles.first().cloned(),
            _ => self.built.handles.get(&properties.text(handle, "")?).cloned(),
        };
        let work = Work::Wait {
            handle: found.ok_or_else(|| properties.problem(handle, "is no WaitConditionHandle of this stack"))?,
            count: properties.count(count, 1, 1..=u32::MAX)?,
            timeout: Duration::from_secs_f64(properties.number(timeout, 1.0, 1.0..=43_200.0)?),
        };
        let data = self.knowledge.results.get(path).and_then(|results| signals::data(results.values()));
        let data = data.map_or_else(|| Gap::reading(path).into(), Value::from);
        let done = self.add_step(path, Step::new(&definition.at, definition.after.clone(), work));
        Ok(Resource {
            done,
            ..definition.resource(definition.name.as_str(), Attributes::Known(known([(attribute, data)])))
        })
    }
}
