//! The types that belong to the cloud. Stoker stands in for some, and lists the others as unmanaged.

use stoker_plan::Unmanaged;

use super::{Builder, Definition, Stop};
use crate::heat::resources::{Attributes, Resource};
use crate::heat::value::Value;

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
    ("OS::Heat", "AccessPolicy"),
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

fn is_switched_off(Definition { properties, .. }: &Definition) -> Result<bool, Stop> {
    Ok(!properties.raw("admin_state_up").is_null() && !properties.boolean("admin_state_up")?)
}

impl Builder<'_> {
    pub(super) fn cloud(&mut self, definition: &Definition) -> Result<Resource, Stop> {
        let Definition { kind, at, name, .. } = definition;
        if types().all(|known| known != *kind) {
            let near =
                types().chain(["OS::Nova::Server".into()]).find(|known| strsim::damerau_levenshtein(known, kind) <= 2);
            let hint = match (kind.as_str(), near) {
                ("OS::Heat::InstanceGroup", _) => "; use OS::Heat::AutoScalingGroup".into(),
                (_, Some(near)) => format!("; did you mean {near}?"),
                _ => "; an environment's resource_registry can map it to a template, or to OS::Heat::None".into(),
            };
            return Err(at.problem(format!("Stoker does not know the type {kind} of {name}{hint}")).into());
        }
        let cloud = self.program.cloud.as_ref();
        let filters = cloud.is_some_and(|options| !options.leaves_security_groups);
        let balances = cloud.is_some_and(|options| !options.leaves_balancers);
        let of_balancer = if balances {
            kind.strip_prefix("OS::Octavia::").or(kind.strip_prefix("OS::Neutron::LBaaS::"))
        } else {
            None
        };
        match (kind.as_str(), of_balancer) {
            ("OS::Neutron::Port", _) => self.port(definition),
            ("OS::Neutron::FloatingIP" | "OS::Nova::FloatingIP", _) => Ok(self.floating_address(definition)),
            ("OS::Neutron::FloatingIPAssociation" | "OS::Nova::FloatingIPAssociation", _) => {
                Ok(self.association(definition))
            }
            ("OS::Neutron::SecurityGroup", _) if filters => self.security_group(definition),
            ("OS::Neutron::SecurityGroupRule", _) if filters => self.security_group_rule(definition),
            ("AWS::EC2::SecurityGroup", _) if filters => self.aws_security_group(definition),
            (_, Some(_)) if is_switched_off(definition)? => Ok(self.unmanaged(definition)),
            (_, Some("LoadBalancer")) => self.load_balancer(definition),
            (_, Some("Listener")) => self.listener(definition),
            (_, Some("Pool")) => self.pool(definition),
            (_, Some("PoolMember")) => self.pool_member(definition),
            (_, Some("HealthMonitor")) => self.health_monitor(definition),
            (other, _) => {
                match other {
                    "OS::Neutron::Subnet" => self.note_subnet(definition),
                    "OS::Cinder::VolumeAttachment" => self.attach_volume(definition, "instance_uuid", "mountpoint")?,
                    "AWS::EC2::VolumeAttachment" => self.attach_volume(definition, "InstanceId", "Device")?,
                    _ => self.healing.note(definition, self.id(&definition.path)),
                }
                Ok(self.unmanaged(definition))
            }
        }
    }

    /// Its id is a stand-in, which can be passed along and leads to nothing.
    pub(super) fn unmanaged(&mut self, definition: &Definition) -> Resource {
        let Definition { path, kind, properties, .. } = definition;
        self.built.unmanaged.push(Unmanaged { name: path.to_string(), kind: kind.clone(), property: None });
        let reference = match (&definition.external_id, properties.raw("name")) {
            (Some(id), _) => id.as_str().into(),
            (_, name @ Value::Text(_)) if kind == "OS::Nova::KeyPair" => name,
            _ => self.id(path).into(),
        };
        let given = ["name", "cidr"].into_iter().map(|key| (key.into(), properties.raw(key)));
        definition.resource(reference, Attributes::Partial(given.filter(|(_, value)| value.is_true()).collect()))
    }
}
