//! Wait conditions. A signal is a file on the node that gave it, and the condition's steps gather those.

use std::time::Duration;

use super::{Builder, Definition, Stop, known};
use crate::heat::resources::{Attributes, Resource};
use crate::heat::script::signals;
use crate::heat::steps::{Step, Work};
use crate::heat::value::{Gap, Value};

impl Builder<'_> {
    pub(super) fn handle(&mut self, definition: &Definition) -> Result<Resource, Stop> {
        definition.properties.only("signal_transport")?;
        let path = &definition.path;
        let id = self.id(&definition.path);
        self.built.handles.insert(id.clone(), path.clone());
        // A gap at first, which shows where it goes.
        let command = match self.knowledge.nodes {
            Some(_) => signals::command(&self.program.folder(path)).into(),
            None => Value::from(Gap { handles: [path.clone()].into(), ..Gap::word() }),
        };
        Ok(definition.resource(id, Attributes::Partial(known([("curl_cli", command)]))))
    }

    pub(super) fn wait_condition(&mut self, definition: &Definition) -> Result<Resource, Stop> {
        let properties = definition.properties.only("handle timeout count")?.require("handle")?.require("timeout")?;
        let path = &definition.path;
        let handle = self.built.handles.get(&properties.text("handle", "")?).cloned();
        let work = Work::Wait {
            handle: handle.ok_or_else(|| properties.problem("handle", "is no WaitConditionHandle of this stack"))?,
            count: properties.count("count", 1, 1..=u32::MAX)?,
            timeout: Duration::from_secs_f64(properties.number("timeout", 1.0, 1.0..=43_200.0)?),
        };
        let data = self.knowledge.results.get(path).and_then(|results| signals::data(results.values()));
        let data = data.map_or_else(|| Gap::reading(path).into(), Value::from);
        let done = self.add_step(path, Step::new(&definition.at, definition.after.clone(), work));
        Ok(Resource {
            done,
            ..definition.resource(definition.name.as_str(), Attributes::Known(known([("data", data)])))
        })
    }
}
