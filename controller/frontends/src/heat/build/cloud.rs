//! What belongs to the cloud. Stoker makes none of it, but a port or a floating address has its server's address.

use super::{Builder, Definition, Stop, known};
use crate::heat::resources::{Attributes, Resource, unknowable};
use crate::heat::value::{Gap, Map, Value};

/// Each service with its types.
const TYPES: [(&str, &str); 18] = [
    (
        "AWS::EC2",
        "InternetGateway RouteTable SecurityGroup Subnet SubnetRouteTableAssociation VPC VPCGatewayAttachment Volume VolumeAttachment",
    ),
    ("OS::Blazar", "Host Lease"),
    (
        "OS::Aodh",
        "Alarm CombinationAlarm CompositeAlarm EventAlarm GnocchiAggregationByMetricsAlarm GnocchiAggregationByResourcesAlarm \
              GnocchiResourcesAlarm LBMemberHealthAlarm PrometheusAlarm",
    ),
    ("OS::Barbican", "CertificateContainer GenericContainer Order RSAContainer Secret"),
    (
        "OS::Ceilometer",
        "Alarm CombinationAlarm GnocchiAggregationByMetricsAlarm GnocchiAggregationByResourcesAlarm GnocchiResourcesAlarm",
    ),
    ("OS::Cinder", "EncryptedVolumeType QoSAssociation QoSSpecs Quota Volume VolumeAttachment VolumeType"),
    ("OS::Designate", "Domain Record RecordSet Zone"),
    ("OS::Glance", "Image WebImage"),
    ("OS::Heat", "AccessPolicy ScalingPolicy"),
    ("OS::Keystone", "Domain Endpoint Group GroupRoleAssignment Project Region Role Service User UserRoleAssignment"),
    ("OS::Manila", "SecurityService Share ShareNetwork ShareType"),
    ("OS::Mistral", "CronTrigger ExternalResource Workflow"),
    ("OS::Monasca", "AlarmDefinition Notification"),
    (
        "OS::Neutron",
        "AddressScope ExtraRoute ExtraRouteSet Firewall FirewallPolicy FirewallRule FloatingIP FloatingIPAssociation \
                 FloatingIPPortForward FlowClassifier HealthMonitor IKEPolicy IPsecPolicy IPsecSiteConnection L2Gateway \
                 L2GatewayConnection LBaaS::HealthMonitor LBaaS::L7Policy LBaaS::L7Rule LBaaS::Listener LBaaS::LoadBalancer \
                 LBaaS::Pool LBaaS::PoolMember LoadBalancer MeteringLabel MeteringRule Net NetworkGateway Pool PoolMember Port \
                 PortChain PortPair PortPairGroup ProviderNet QoSBandwidthLimitRule QoSDscpMarkingRule QoSMinimumBandwidthRule \
                 QoSMinimumPacketRateRule QoSPolicy Quota RBACPolicy Router RouterGateway RouterInterface SecurityGroup \
                 SecurityGroupRule Segment Subnet SubnetPool TaaS::TapFlow TaaS::TapService Trunk VPNService",
    ),
    ("OS::Nova", "Flavor FloatingIP FloatingIPAssociation HostAggregate KeyPair Quota ServerGroup"),
    (
        "OS::Octavia",
        "AvailabilityZone AvailabilityZoneProfile Flavor FlavorProfile HealthMonitor L7Policy L7Rule Listener LoadBalancer \
                 Pool PoolMember Quota",
    ),
    ("OS::Swift", "Container"),
    ("OS::Zaqar", "MistralTrigger Queue SignedQueueURL Subscription"),
];

fn types() -> impl Iterator<Item = String> {
    TYPES.iter().flat_map(|(service, types)| types.split(' ').map(move |kind| format!("{service}::{kind}")))
}

impl Builder<'_> {
    pub(super) fn cloud(&mut self, definition: &Definition) -> Result<Resource, Stop> {
        let Definition { kind, properties, at, name, .. } = definition;
        let id = self.id(&definition.path);
        if types().all(|known| known != *kind) {
            let near =
                types().chain(["OS::Nova::Server".into()]).find(|known| strsim::damerau_levenshtein(known, kind) <= 2);
            let hint = match (kind.as_str(), near) {
                ("OS::Heat::AutoScalingGroup" | "OS::Heat::InstanceGroup", _) => "; use OS::Heat::ResourceGroup".into(),
                (_, Some(near)) => format!("; did you mean {near}?"),
                _ => "; an environment's resource_registry can map it to a template, or to OS::Heat::None".into(),
            };
            return Err(at.problem(format!("Stoker does not know the type {kind} of {name}{hint}")).into());
        }
        let address = match self.knowledge.attached.as_ref().map(|attached| attached.ids.get(&id)) {
            None => Gap::word().into(),
            Some(Some(server)) => self.address(server),
            Some(None) => Gap {
                is_word: true,
                ..unknowable(format!("the address of {name}, since it leads to no server of this stack"), at)
            }
            .into(),
        };
        let mut link = |from: Value, to: &str| self.link(&from, &properties.raw(to));
        let attributes = match kind.as_str() {
            "OS::Neutron::Port" => {
                let subnet = unknowable(format!("the subnet of {name}"), at).into();
                known([("fixed_ips", vec![known([("ip_address", address), ("subnet_id", subnet)]).into()].into())])
            }
            "OS::Neutron::FloatingIP" => {
                link(id.as_str().into(), "port_id");
                known([("floating_ip_address", address.clone()), ("fixed_ip_address", address)])
            }
            "OS::Nova::FloatingIP" => known([("ip", address)]),
            "OS::Neutron::FloatingIPAssociation" => {
                link(properties.raw("floatingip_id"), "port_id");
                Map::new()
            }
            "OS::Nova::FloatingIPAssociation" => {
                link(properties.raw("floating_ip"), "server_id");
                Map::new()
            }
            _ => return Ok(self.unmanaged(definition)),
        };
        Ok(definition.resource(id, Attributes::Partial(attributes)))
    }

    pub(super) fn unmanaged(&mut self, definition: &Definition) -> Resource {
        self.built.unmanaged.push((definition.path.to_string(), definition.kind.clone()));
        let reference = match (&definition.external_id, definition.properties.raw("name")) {
            (Some(id), _) => id.as_str().into(),
            (_, name @ Value::Text(_)) if definition.kind == "OS::Nova::KeyPair" => name,
            _ => Gap { is_word: true, ..unknowable(format!("the id of {}", definition.name), &definition.at) }.into(),
        };
        definition.resource(reference, Attributes::Partial(Map::new()))
    }

    pub(super) fn link(&mut self, from: &Value, to: &Value) {
        self.built.links.extend(
            from.text()
                .zip(to.text())
                .filter(|(from, to)| !from.is_empty() && !to.is_empty())
                .map(|(from, to)| (from.into(), to.into())),
        );
    }
}
