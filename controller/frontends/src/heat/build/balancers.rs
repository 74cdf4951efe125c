//! The load balancers of Octavia and of LBaaS v2. Each becomes the `haproxy` module on a node.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::{IndexMap, IndexSet};
use stoker_model::problem::Location;
use stoker_plan::Machine;

use super::{Builder, Definition, Server, Stop, known};
use crate::heat::parameter::Type;
use crate::heat::resources::{Attributes, Resource};
use crate::heat::steps::{Frontier, Step, Work};
use crate::heat::value::{Map, Path, Value};

const LEAVE_THEM: &str = "pass `--unmanaged balancers` to go on without the template's balancers";

/// All keys are ids. The maps hold parameters of the module.
#[derive(Default)]
pub(super) struct Declared {
    /// The server that runs each balancer.
    hosts: BTreeMap<String, Path>,
    listeners: IndexMap<String, DeclaredListener>,
    pools: BTreeMap<String, Pool>,
}

impl Declared {
    pub(super) fn has_balancer(&self, id: &str) -> bool {
        self.hosts.contains_key(id)
    }
}

struct DeclaredListener {
    at: Location,
    host: Path,
    port: usize,
    settings: Map,
    /// A list of ranges, or a gap.
    clients: Value,
    pool: Option<String>,
}

#[derive(Default)]
struct Pool {
    /// The server that runs its balancer.
    host: Path,
    settings: Map,
    members: Vec<PoolMember>,
}

struct PoolMember {
    /// It may be a gap.
    address: Value,
    port: usize,
    server: Option<Path>,
}

pub(super) struct Listener {
    pub port: usize,
    /// The members that are servers of the stack, each with its port.
    pub servers: Vec<(Path, usize)>,
    at: Location,
    settings: Map,
}

/// By the server that runs them.
pub(super) type Balancers = IndexMap<Path, Vec<Listener>>;

fn number(number: usize) -> Value {
    Value::Int(number as i128)
}

impl Builder<'_> {
    fn made(&self, definition: &Definition, attributes: Map) -> Resource {
        definition.resource(self.id(&definition.path), Attributes::Partial(attributes))
    }

    pub(super) fn load_balancer(&mut self, definition: &Definition) -> Result<Resource, Stop> {
        let Definition { path, at, .. } = definition;
        let host = match self.program.cloud.as_ref().and_then(|options| options.balancer.as_ref()) {
            Some(node) => self.server_named(node, at)?,
            None => {
                let machine = Machine { name: definition.name.parse().ok(), ..Machine::default() };
                self.built.servers.insert(path.clone(), Server::new(at, machine));
                path.clone()
            }
        };
        let id = self.id(path);
        let port = Value::from(self.id(&format!("{path} port")));
        self.link(&port, &id.as_str().into());
        self.built.server_paths.insert(id.clone(), host.clone());
        self.ignore_all_but(definition, "vip_subnet vip_network");
        let attributes = known([
            ("vip_address", self.address(&host)),
            ("vip_port_id", port),
            ("vip_subnet_id", definition.properties.raw("vip_subnet")),
        ]);
        self.balancing.hosts.insert(id, host);
        Ok(self.made(definition, attributes))
    }

    /// A part of a balancer that the stack does not have is left to the cloud, with all that is attached to it.
    pub(super) fn listener(&mut self, definition: &Definition) -> Result<Resource, Stop> {
        let properties = &definition.properties;
        let pool = properties.text("default_pool", "")?;
        let of_pool = self.balancing.pools.get(&pool).map(|pool| &pool.host);
        let Some(host) = self.balancing.hosts.get(&properties.text("loadbalancer", "")?).or(of_pool).cloned() else {
            return Ok(self.unmanaged(definition));
        };
        let mode = match properties.require("protocol")?.text("protocol", "")?.as_str() {
            "HTTP" => "http",
            "TCP" | "HTTPS" => "tcp",
            _ => {
                return Err(properties
                    .problem("protocol", format_args!("must be HTTP, HTTPS or TCP; {LEAVE_THEM}"))
                    .into());
            }
        };
        let port = properties.require("protocol_port")?.count("protocol_port", 0, 1..=65_535)?;

        let listener = DeclaredListener {
            at: definition.at.clone(),
            host,
            port,
            settings: known([("port", number(port)), ("mode", mode.into())]),
            clients: properties.typed("allowed_cidrs", Type::List)?,
            pool: Some(pool).filter(|pool| !pool.is_empty()),
        };
        self.balancing.listeners.insert(self.id(&definition.path), listener);
        self.ignore_all_but(definition, "loadbalancer protocol protocol_port allowed_cidrs default_pool");
        Ok(self.made(definition, Map::new()))
    }

    pub(super) fn pool(&mut self, definition: &Definition) -> Result<Resource, Stop> {
        let properties = &definition.properties;
        let id = self.id(&definition.path);
        let host = match self.balancing.listeners.get_mut(&properties.text("listener", "")?) {
            Some(listener) => {
                listener.pool = Some(id.clone());
                Some(&listener.host)
            }
            None => self.balancing.hosts.get(&properties.text("loadbalancer", "")?),
        };
        let Some(host) = host.cloned() else { return Ok(self.unmanaged(definition)) };
        if properties.text("protocol", "")?.starts_with("PROXY") || properties.boolean("tls_enabled")? {
            return Err(properties
                .at
                .problem(format!("a pool's members must speak its listener's own protocol; {LEAVE_THEM}"))
                .into());
        }
        // A client that keeps its address keeps its member, which is what each kind of persistence is for.
        let persists = properties.raw("session_persistence").is_true();
        let balance = match properties
            .choice("lb_algorithm", &["ROUND_ROBIN", "LEAST_CONNECTIONS", "SOURCE_IP", "SOURCE_IP_PORT"])?
            .as_str()
        {
            "ROUND_ROBIN" if !persists => "roundrobin",
            "LEAST_CONNECTIONS" if !persists => "leastconn",
            _ => "source",
        };
        self.balancing
            .pools
            .insert(id, Pool { host, settings: known([("balance", balance.into())]), members: Vec::new() });
        self.ignore_all_but(definition, "listener loadbalancer protocol lb_algorithm session_persistence");
        Ok(self.made(definition, Map::new()))
    }

    pub(super) fn pool_member(&mut self, definition: &Definition) -> Result<Resource, Stop> {
        let properties = definition.properties.require("address")?.require("protocol_port")?;
        let address = properties.typed("address", Type::String)?;
        let member = PoolMember {
            server: self.server_at(&address),
            address,
            port: properties.count("protocol_port", 0, 1..=65_535)?,
        };

        let Some(pool) = self.balancing.pools.get_mut(&properties.text("pool", "")?) else {
            return Ok(self.unmanaged(definition));
        };
        if properties.number("weight", 1.0, 0.0..=256.0)? > 0.0 {
            pool.members.push(member);
        }
        self.ignore_all_but(definition, "pool address protocol_port subnet admin_state_up");
        Ok(self.made(definition, Map::new()))
    }

    pub(super) fn health_monitor(&mut self, definition: &Definition) -> Result<Resource, Stop> {
        let properties = &definition.properties;
        let Some(pool) = self.balancing.pools.get_mut(&properties.text("pool", "")?) else {
            return Ok(self.unmanaged(definition));
        };
        let seconds = |name| Ok::<_, Stop>(Value::from(format!("{}s", properties.count(name, 5, 0..=86_400)?.max(1))));
        let is_http = properties.text("type", "")? == "HTTP";
        pool.settings.extend(known([
            ("monitor", if is_http { "http" } else { "tcp" }.into()),
            ("monitor_path", properties.text("url_path", "/")?.into()),
            ("monitor_interval", seconds("delay")?),
            ("monitor_timeout", seconds("timeout")?),
            ("monitor_retries", number(properties.count("max_retries", 3, 1..=10)?)),
        ]));
        self.ignore_all_but(
            definition,
            &format!("pool type delay timeout max_retries {}", if is_http { "url_path" } else { "" }),
        );
        Ok(self.made(definition, Map::new()))
    }

    pub(super) fn balancers(&self) -> Result<Balancers, Stop> {
        let mut balancers = Balancers::new();
        let no_pool = Pool::default();
        for DeclaredListener { at, host, port, settings, clients, pool } in self.balancing.listeners.values() {
            let pool = pool.as_ref().and_then(|pool| self.balancing.pools.get(pool)).unwrap_or(&no_pool);
            let servers =
                Vec::from_iter(pool.members.iter().filter_map(|member| Some((member.server.clone()?, member.port))));
            let ports: IndexSet<_> = pool.members.iter().map(|member| member.port).collect();
            let on_port = |port: usize| pool.members.iter().filter(move |member| member.port == port);
            let who_has = |port: &usize| {
                BTreeSet::from_iter(on_port(*port).map(|member| (&member.server, member.address.text())))
            };
            let on_first_port = Vec::from_iter(ports.first().into_iter().flat_map(|first| on_port(*first)));
            let listeners = balancers.entry(host.clone()).or_default();
            let conflict = if ports.iter().map(who_has).collect::<BTreeSet<_>>().len() > 1 {
                Some("every member of its pool must have the same ports".into())
            } else if listeners.iter().any(|other| other.port == *port) || servers.contains(&(host.clone(), *port)) {
                Some(format!("the port {port} is taken on the balancer's node"))
            } else {
                None
            };
            if let Some(conflict) = conflict {
                return Err(at.problem(format!("{conflict}; {LEAVE_THEM}")).into());
            }
            let mut settings = Map::from_iter(settings.clone().into_iter().chain(pool.settings.clone()));
            let admitted = |ranges: &[Value]| {
                ranges.iter().filter(|range| range.is_true()).flat_map(|range| self.admitted_by(range)).collect()
            };
            settings.insert("clients".into(), clients.list().map_or(clients.clone(), admitted));
            settings.insert("backends".into(), on_first_port.iter().map(|member| member.address.clone()).collect());
            if !ports.is_empty() {
                settings.insert("backend_port".into(), ports.into_iter().map(number).collect());
            }
            listeners.push(Listener { port: *port, servers, at: at.clone(), settings });
        }
        Ok(balancers)
    }

    /// A balancer waits for no member, since a member's scripts may need it. Its monitor keeps a member out until that is up.
    pub(super) fn add_balancers(&mut self, balancers: &Balancers) {
        for (host, listeners) in balancers {
            let Some((first, others)) = listeners.split_first() else { continue };
            let mut with = first.settings.clone();
            with.insert(
                "listeners".into(),
                others.iter().map(|listener| Value::from(listener.settings.clone())).collect(),
            );
            let keys = known([("use", "haproxy".into()), ("with", with.into())]);
            let path = Path::from(format!("{host}.haproxy"));
            let members: BTreeSet<_> =
                listeners.iter().flat_map(|listener| &listener.servers).map(|(server, _)| server.clone()).collect();
            self.built.balanced.insert(path.clone(), members);
            self.add_step(
                &path,
                Step::new(&first.at, Frontier::default(), Work::Native([(host.clone(), keys.into())].into())),
            );
        }
    }
}
