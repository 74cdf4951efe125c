//! Ports and floating addresses. Each has the address of the node that it leads to.

use super::{Builder, Definition, Stop, known};
use crate::heat::resources::{Attributes, Resource, unknowable};
use crate::heat::value::{Gap, Map, Path, Value};

impl Builder<'_> {
    /// What `read` gives for the server that the resource leads to.
    fn of_server_behind(&self, definition: &Definition, read: impl Fn(&Path) -> Value) -> Value {
        match self.knowledge.attached.as_ref().map(|attached| attached.ids.get(&self.id(&definition.path))) {
            None => Gap::word().into(),
            Some(Some(server)) => read(server),
            Some(None) => {
                let what = format!("the address of {}, since it leads to no server of this stack", definition.name);
                Gap { is_word: true, ..unknowable(what, &definition.at) }.into()
            }
        }
    }

    /// That of the interface which has the node's address.
    fn mac_address(&self, server: &Path, definition: &Definition) -> Value {
        let Some(node) = self.knowledge.nodes.as_ref().and_then(|nodes| nodes.get(server)) else {
            return Gap::word().into();
        };
        let interface = node.facts.interfaces.values().find(|interface| interface.addresses.contains(&node.address));
        match interface.filter(|interface| !interface.mac.is_empty()) {
            Some(interface) => interface.mac.as_str().into(),
            None => unknowable(format!("a MAC address for {}, which reports none", node.name), &definition.at).into(),
        }
    }

    pub(super) fn port(&mut self, definition: &Definition) -> Result<Resource, Stop> {
        let properties = &definition.properties;
        let id = self.id(&definition.path);
        // A server may have it by its name. One that has it by its id replaces this link.
        self.link(&id.as_str().into(), &properties.raw("name"));
        let fixed = properties.raw("fixed_ips");
        let fixed = fixed.list().unwrap_or_default();
        let subnet = fixed.iter().flat_map(|item| ["subnet", "subnet_id"].map(|key| item.get(key))).flatten().next();
        let subnet = subnet.cloned().unwrap_or_else(|| self.id(&format!("{} subnet", definition.path)).into());
        if fixed.iter().any(|item| item.get("ip_address").is_some_and(Value::is_true)) {
            self.ignore(definition, "fixed_ips.ip_address");
        }
        self.join_security_groups(definition);
        self.ignore_all_but(
            definition,
            "network network_id fixed_ips replacement_policy port_security_enabled security_groups",
        );

        let address = self.of_server_behind(definition, |server| self.address(server));
        let mac_address = self.of_server_behind(definition, |server| self.mac_address(server, definition));
        let fixed_ips = vec![known([("ip_address", address), ("subnet_id", subnet)]).into()].into();
        Ok(definition
            .resource(id, Attributes::Partial(known([("fixed_ips", fixed_ips), ("mac_address", mac_address)]))))
    }

    pub(super) fn floating_address(&mut self, definition: &Definition) -> Resource {
        let id = self.id(&definition.path);
        self.link(&id.as_str().into(), &definition.properties.raw("port_id"));
        self.ignore_all_but(definition, "port_id floating_network floating_network_id pool");
        let address = self.of_server_behind(definition, |server| self.address(server));
        let attributes = ["floating_ip_address", "fixed_ip_address", "ip"].map(|name| (name, address.clone()));
        definition.resource(id, Attributes::Partial(known(attributes)))
    }

    /// Of either service.
    pub(super) fn association(&mut self, definition: &Definition) -> Resource {
        for (from, to) in [("floatingip_id", "port_id"), ("floating_ip", "server_id")] {
            self.link(&definition.properties.raw(from), &definition.properties.raw(to));
        }
        definition.resource(self.id(&definition.path), Attributes::Partial(Map::new()))
    }

    pub(super) fn link(&mut self, from: &Value, to: &Value) {
        if let (Some(from), Some(to)) = (from.text(), to.text())
            && !from.is_empty()
            && !to.is_empty()
        {
            self.built.links.insert(from.into(), to.into());
        }
    }
}
