//! Servers, each of which takes a node.

use std::time::Duration;

use stoker_model::digest;
use stoker_model::problem::{Location, Problem};
use stoker_plan::Machine;

use super::{Builder, Definition, Stop, known};
use crate::heat::parameter::Type;
use crate::heat::resources::{Attributes, Resource};
use crate::heat::steps::{Frontier, SERVERS, Step, Work};
use crate::heat::value::{Gap, Path, Value};

const NOVA: &str = "name image block_device_mapping block_device_mapping_v2 flavor flavor_update_policy image_update_policy key_name \
    admin_user availability_zone security_groups networks scheduler_hints metadata user_data_format user_data reservation_id \
    config_drive diskConfig personality admin_pass software_config_transport user_data_update_policy tags deployment_swift_data";
/// The others have no effect on a node.
const HEEDED: &str =
    "image flavor networks user_data user_data_format personality software_config_transport tags security_groups";
const DEPLOYED: &str = "name metadata software_config_transport deployment_swift_data";

pub struct Server {
    pub at: Location,
    pub machine: Machine,
    /// Heat would let no deployment in its own template run on it.
    pub is_raw: bool,
    /// It is a node that a deployment names, which the stack does not take.
    pub is_borrowed: bool,
    pub replace_after: Option<Duration>,
}

impl Server {
    pub(super) fn new(at: &Location, machine: Machine) -> Self {
        Self { at: at.clone(), machine, is_raw: false, is_borrowed: false, replace_after: None }
    }
}

impl Builder<'_> {
    pub(super) fn server(&mut self, definition: &Definition) -> Result<Resource, Stop> {
        let Definition { path, at, .. } = definition;
        let is_nova = definition.kind == "OS::Nova::Server";
        let properties = definition.properties.only(if is_nova { NOVA } else { DEPLOYED })?;
        let id = self.id(path);
        let name = properties.typed("name", Type::String)?;
        let address = self.address(path);
        let node = definition
            .external_id
            .as_deref()
            .or(name.text())
            .filter(|name| !name.is_empty())
            .unwrap_or(&definition.name);
        let likes = ["flavor", "image"].into_iter().map(|key| Ok((key, properties.typed(key, Type::String)?)));
        let likes = likes.collect::<Result<Vec<_>, Problem>>()?;
        let likes = likes
            .iter()
            .filter(|(_, value)| value.is_true())
            .filter_map(|(key, value)| Some((key.to_string(), value.text()?.into())));
        let machine =
            Machine { name: node.parse().ok(), only_by_name: definition.external_id.is_some(), likes: likes.collect() };
        if machine.only_by_name && machine.name.is_none() {
            return Err(at.problem("a server's `external_id` must be a node's name").into());
        }
        let format = properties.choice("user_data_format", &["HEAT_CFNTOOLS", "RAW", "SOFTWARE_CONFIG"])?;
        let is_raw = is_nova && format != "SOFTWARE_CONFIG" && !machine.only_by_name;
        self.built.servers.insert(path.clone(), Server { is_raw, ..Server::new(at, machine) });
        self.built.server_paths.insert(id.clone(), path.clone());

        if is_nova {
            self.join_security_groups(definition);
        }
        self.ignore_all_but(definition, HEEDED);
        self.map_block_devices(definition)?;

        let own_port = Value::from(self.id(&format!("{path} port")));
        let mut ports = Vec::new();
        let mut networks = Vec::new();
        for network in properties.each("networks")? {
            ports.extend(Some(network.raw("port")).filter(Value::is_true));
            for key in ["fixed_ip", "port_extra_properties", "tag"].into_iter().filter(|key| network.raw(key).is_true())
            {
                self.ignore(definition, &format!("networks.{key}"));
            }
            self.link(&network.raw("floating_ip"), &id.as_str().into());
            networks
                .extend(["network", "uuid"].map(|key| network.raw(key)).into_iter().find(|name| name.text().is_some()));
        }
        ports.push(own_port);
        ports.iter().for_each(|port| self.link(port, &id.as_str().into()));
        networks.extend(networks.is_empty().then(|| "private".into()));

        let taken = self
            .knowledge
            .nodes
            .as_ref()
            .and_then(|nodes| nodes.get(path))
            .map_or(Gap::word().into(), |node| Value::from(&*node.name));
        let known = known([
            ("name", if name.is_true() { name } else { taken }),
            ("first_address", address.clone()),
            ("accessIPv4", address.clone()),
            ("accessIPv6", "".into()),
            ("tags", properties.typed("tags", Type::List)?),
        ]);
        let mut resource =
            definition.resource(id, Attributes::Server { known, networks, address, port: ports.swap_remove(0) });
        let user_data = self.text_of(properties.typed("user_data", Type::String)?);
        if self.program.cloud.is_some() && user_data.sketch().is_some_and(|text| text.trim_start().starts_with("#ps1"))
        {
            return Err(properties.problem("user_data", "is for Windows, which Stoker does not support").into());
        }
        let files = properties.typed("personality", Type::Json)?;
        if (user_data.is_true() || files.is_true()) && definition.external_id.is_none() {
            self.note_user_data(definition, &user_data);
            let work = Work::Boot { server: path.clone(), user_data, files };
            resource.done = self.add_step(path, Step::new(at, definition.after.clone(), work));
        }
        Ok(resource)
    }

    pub(super) fn address(&self, server: &Path) -> Value {
        let node = self.knowledge.nodes.as_ref().and_then(|nodes| nodes.get(server));
        node.map_or_else(
            || Gap { address_of: Some(server.clone()), ..Gap::word() }.into(),
            |node| node.address.as_str().into(),
        )
    }

    /// The server that has the address, if that is one of the stack's.
    pub(super) fn server_at(&self, address: &Value) -> Option<Path> {
        match address {
            Value::Gap(gap) => gap.address_of.clone(),
            _ => self
                .knowledge
                .nodes
                .as_ref()?
                .iter()
                .find(|(_, node)| address.text() == Some(&node.address))
                .map(|(path, _)| path.clone()),
        }
    }

    /// Heat would replace a server whose user data has changed. Its node stays, so the operator must know.
    fn note_user_data(&mut self, definition: &Definition, user_data: &Value) {
        let digest = digest::of(user_data.sketch().unwrap_or_default())[..16].to_owned();
        let first = self.program.memory.user_data.get(&definition.path).cloned().unwrap_or(digest.clone());
        if first != digest {
            self.ignore(definition, "user_data, which has changed since it ran");
        }
        self.built.user_data.insert(definition.path.clone(), first);
    }

    /// A server without scripts has the step too. Otherwise it would leave when an update drops its last one.
    pub(super) fn add_occupation(&mut self) {
        // One that is only named goes on as it was when the stack has gone.
        let is_taken = |(path, server): &(&Path, &Server)| {
            !server.machine.only_by_name && !self.balancing.has_balancer(&self.id(path))
        };
        let servers = Vec::from_iter(self.built.servers.iter().filter(is_taken).map(|(path, _)| path.clone()));
        if self.program.cloud.is_some()
            && let Some(first) = servers.first()
        {
            let step = Step::new(&self.built.servers[first].at, Frontier::default(), Work::Occupy(servers));
            self.add_step(&SERVERS.into(), step);
        }
    }

    /// The server that a deployment names: by its id, or else as the name of a node.
    pub(super) fn server_named(&mut self, given: &str, at: &Location) -> Result<Path, Problem> {
        if let Some(path) = self.built.server_paths.get(given) {
            return Ok(path.clone());
        }
        let name = given
            .parse()
            .map_err(|_| at.problem("a deployment's server must be a server of the stack, or a node's name"))?;
        let own = self.knowledge.attached.as_ref().and_then(|attached| attached.names.get(&name)).cloned();
        let machine = Machine { name: Some(name), only_by_name: true, ..Machine::default() };
        let path = own.unwrap_or_else(|| format!("node..{given}").into());
        self.built.servers.entry(path.clone()).or_insert(Server { is_borrowed: true, ..Server::new(at, machine) });
        Ok(path)
    }
}
