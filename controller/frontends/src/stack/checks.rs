//! Reads a step's `check`, which is one check or a list of them.

use std::time::Duration;

use stoker_model::problem::Problem;
use stoker_model::step::{Check, HttpProbe, Probe};
use stoker_plan::yaml::{Node, Value};

use super::fields::{Fields, one_or_many};
use super::reader::Reader;
use super::scalar::{self, Expected};
use super::{each, keys, scripts};

const TIMEOUT: Duration = Duration::from_secs(60);
const SHORTEST_INTERVAL: Duration = Duration::from_secs(1);

/// `check: null` switches a module's checks off.
pub fn read(reader: &mut Reader, node: &Node) -> Result<Vec<Check>, Problem> {
    let mut checks = Vec::new();
    for item in reader.items(node)? {
        if let Some(fields) = reader.fields(&item, &keys::CHECK)? {
            checks.extend(each::expand(reader, &fields, |reader, instance| one(reader, &fields, instance).map(Some))?);
        }
    }
    Ok(checks)
}

/// Without rendering anything. A check that is a template may turn out to be a script.
pub fn may_have_script(node: &Node) -> bool {
    let has_run = |entries: &[(Node, Node)]| entries.iter().any(|(key, _)| key.text() == Some("run"));
    one_or_many(node).iter().any(|check| check.entries().map_or(true, has_run))
}

fn one(reader: &mut Reader, fields: &Fields, instance: &str) -> Result<Check, Problem> {
    let (kind, node) = fields.one(&["tcp", "http", "run"])?;
    if kind != "http" {
        fields.refuse(&["status", "body"], "belongs to an `http` check")?;
    }
    if let Some(node @ Node { value: Value::List(statuses), .. }) = fields.get("status")
        && statuses.is_empty()
    {
        return Err(node.expected("at least one status"));
    }
    let probe = match kind {
        "tcp" => Probe::Tcp(reader.known(node, scalar::socket_address)?.unwrap_or_default()),
        "http" => Probe::Http(HttpProbe {
            url: reader.known(node, scalar::url)?.unwrap_or_default(),
            statuses: reader.list(fields.get("status"), &status)?,
            body: reader.field(fields, "body", body)?.unwrap_or_default(),
        }),
        _ => Probe::Run(scripts::inline(reader, node)?),
    };
    Ok(Check {
        probe,
        instance: instance.into(),
        timeout: reader.field(fields, "timeout", scalar::duration)?.unwrap_or(TIMEOUT),
        interval: reader.field(fields, "interval", interval)?,
        probe_timeout: reader.field(fields, "probe_timeout", scalar::positive_duration)?,
    })
}

fn status(text: &str) -> Result<u32, Expected> {
    text.parse().ok().filter(|status| (100..600).contains(status)).ok_or("an HTTP status, such as 200")
}

/// Every answer contains the empty text, so that would prove nothing. The line break that ends a YAML block is dropped.
fn body(text: &str) -> Result<String, Expected> {
    let text = scalar::text(text.trim_end_matches('\n'))?;
    if text.is_empty() { Err("text that the answer must contain") } else { Ok(text) }
}

fn interval(text: &str) -> Result<Duration, Expected> {
    Some(scalar::duration(text)?).filter(|interval| *interval >= SHORTEST_INTERVAL).ok_or("a time of at least 1s")
}
