//! Deployments, alone and in groups. Each resource is one step.

use std::sync::Arc;

use indexmap::IndexMap;
use stoker_plan::{Amount, Order, Rollout};

use super::configs::{ACTIONS, UNGROUPED};
use super::groups::Batching;
use super::{Builder, Definition, Place, Stop};
use crate::heat::deployment::{Config, Deployment, Entry, InputMarker};
use crate::heat::parameter::Type;
use crate::heat::resources::{Attributes, Resource};
use crate::heat::steps::{Step, Work};
use crate::heat::value::{Gap, Value};
use crate::heat::{python, script};

const TRANSPORTS: [&str; 5] = ["CFN_SIGNAL", "TEMP_URL_SIGNAL", "HEAT_SIGNAL", "NO_SIGNAL", "ZAQAR_SIGNAL"];

impl Builder<'_> {
    pub(super) fn deployment(&mut self, definition: &Definition, place: &Place) -> Result<Resource, Stop> {
        let server = definition.properties.require("server")?.text("server", "")?;
        let deployment = self.one_deployment(definition, "server", &definition.name, &server, place)?;
        let resource = self.deployed(definition, &deployment);
        let work = Work::Deploy { members: vec![deployment], rollout: Rollout::default(), install_rollout: None };
        Ok(Resource {
            done: self.add_step(&definition.path, Step::new(&definition.at, definition.after.clone(), work)),
            ..resource
        })
    }

    pub(super) fn deployments(&mut self, definition: &Definition, place: &Place) -> Result<Resource, Stop> {
        let properties = definition.properties.require("servers")?;
        let inside = self.inside(definition, place)?;
        let mut members = IndexMap::new();
        let mut resources = IndexMap::new();
        for (key, server) in properties.whole("servers", Type::Json)?.map().into_iter().flatten() {
            let deployment =
                self.one_deployment(definition, "servers", &python::text(key), &python::text(server), &inside)?;
            resources.insert(deployment.key.clone(), self.deployed(definition, &deployment));
            if members.insert(deployment.server.clone(), deployment).is_some() {
                return Err(properties.problem("servers", "has one server twice").into());
            }
        }
        let rollout = |name, first: bool| {
            let batched = |Batching { size, pause, .. }| Rollout {
                every_change: true,
                batch: Amount::Count(size as u32),
                pause,
                first,
                order: if first { Order::Ascending } else { Order::Descending },
                ..Rollout::default()
            };
            Ok::<_, Stop>(
                Batching::read(&definition.update_policy, name, "max_batch_size pause_time")?
                    .map(batched)
                    .unwrap_or_default(),
            )
        };
        let is_empty = members.is_empty();
        let members = members.into_values().collect();
        let work = Work::Deploy {
            members,
            rollout: rollout("rolling_update", false)?,
            install_rollout: Some(rollout("batch_create", true)?),
        };
        let mut resource = definition.resource(inside.id, Attributes::Deployments(resources));
        if !is_empty {
            resource.done = self.add_step(&definition.path, Step::new(&definition.at, definition.after.clone(), work));
        }
        Ok(resource)
    }

    /// `property` is the one that has named its server.
    fn one_deployment(
        &mut self,
        definition: &Definition,
        property: &str,
        key: &str,
        server: &str,
        place: &Place,
    ) -> Result<Deployment, Stop> {
        let structured = definition.kind.contains("Structured");
        let further = if structured { " input_key input_values_validate" } else { "" };
        let properties = definition
            .properties
            .only(&format!("{property} config input_values actions name signal_transport{further}"))?;
        let config = match properties.text("config", "")?.as_str() {
            "" => {
                let entry = Entry { actions: None, group: UNGROUPED.into(), body: "".into() };
                Arc::new(Config { entries: vec![entry], ..Config::default() })
            }
            id => self.built.configs.get(id).cloned().ok_or_else(|| {
                properties.problem("config", "is no software config of this stack; give it with `get_resource`")
            })?,
        };
        let path = self.server_named(server, &properties.at)?;
        let is_beside = path.strip_prefix(&place.prefix).is_some_and(|name| !name.contains('.'));
        if is_beside && self.built.servers.get(&path).is_some_and(|server| server.is_raw) {
            return Err(properties
                .problem(property, "names a server whose `user_data_format` is not SOFTWARE_CONFIG")
                .into());
        }
        let is_strict = properties.choice("input_values_validate", &["LAX", "STRICT"])? == "STRICT";
        Ok(Deployment {
            server: path,
            server_id: server.into(),
            key: key.into(),
            stack: format!("{}/{}", place.name, place.id),
            config,
            input_values: properties.typed("input_values", Type::Json)?,
            name: properties.typed("name", Type::String)?,
            actions: properties.choices("actions", &ACTIONS, &ACTIONS[..2])?,
            transport: properties.choice("signal_transport", &TRANSPORTS)?,
            marker: structured.then_some(InputMarker { key: properties.text("input_key", "get_input")?, is_strict }),
            retained: definition.retained,
        })
    }

    fn deployed(&self, definition: &Definition, deployment: &Deployment) -> Resource {
        let results = self.knowledge.results.get(&definition.path).map(|results| results.get(&deployment.server));
        let result = match results {
            _ if deployment.is_unheard() => Some(Value::Null),
            Some(Some(outputs)) => script::deployment::result(outputs, &deployment.config),
            Some(None) => Some(Value::Null),
            None => None,
        };
        let declared = deployment.config.outputs.iter().map(|output| output.name.as_str());
        let attribute = |name: &str| {
            let value = result.as_ref().map(|result| result.get(name).cloned().unwrap_or_default());
            (name.into(), value.unwrap_or_else(|| Gap::reading(&definition.path).into()))
        };
        let attributes = ["deploy_stdout", "deploy_stderr", "deploy_status_code"]
            .into_iter()
            .chain(declared)
            .map(attribute)
            .collect();
        definition.resource(self.id(&format!("{} {}", definition.path, deployment.key)), Attributes::Known(attributes))
    }
}
