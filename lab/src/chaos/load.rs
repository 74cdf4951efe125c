//! The balancer's clients. A request may fail only while a node lacks its power or its network.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use anyhow::bail;

use super::Arena;

/// Enough that each member nearly always has a request in flight.
const CLIENTS: usize = 6;

const TIMEOUT: Duration = Duration::from_secs(10);

pub struct Request {
    span: Range<Instant>,
    failure: Option<String>,
}

pub fn request_until_calm(arena: &Arena) -> anyhow::Result<Vec<Request>> {
    arena.cluster.site.enter()?;
    let balancer = SocketAddr::new(arena.balancer().address.parse()?, 80);
    let client = || {
        let mut requests = Vec::new();
        while !arena.is_calm() {
            let started = Instant::now();
            let failure = post(balancer)
                .err()
                .map(|error| format!("{error}, at {}", humantime::format_rfc3339_millis(SystemTime::now())));
            requests.push(Request { span: started..Instant::now(), failure });
            thread::sleep(Duration::from_millis(100));
        }
        Ok(requests)
    };
    let answers = thread::scope(|scope| [(); CLIENTS].map(|()| scope.spawn(client)).map(super::join));
    Ok(answers.into_iter().collect::<anyhow::Result<Vec<_>>>()?.into_iter().flatten().collect())
}

fn post(balancer: SocketAddr) -> anyhow::Result<()> {
    let mut connection = TcpStream::connect_timeout(&balancer, TIMEOUT)?;
    connection.set_read_timeout(Some(TIMEOUT))?;
    connection.write_all(b"POST / HTTP/1.0\r\nContent-Length: 0\r\n\r\n")?;
    let mut answer = String::new();
    connection.read_to_string(&mut answer)?;
    anyhow::ensure!(answer.contains(" 200 OK"), "{:?}", answer.lines().next().unwrap_or_default());
    Ok(())
}

/// Says how the requests went, or names one that failed with no outage to explain it.
pub fn judge(requests: &[Request], outages: &[Range<Instant>]) -> anyhow::Result<String> {
    let meets_outage = |request: &&Request| {
        outages.iter().any(|outage| outage.start <= request.span.end && request.span.start <= outage.end)
    };
    let (during, outside): (Vec<_>, Vec<_>) = requests.iter().partition(meets_outage);
    let lost: Vec<_> = outside.iter().filter_map(|request| request.failure.as_deref()).collect();
    if !lost.is_empty() {
        bail!("of {} requests, these failed while every node was up:\n{}", outside.len(), lost.join("\n"));
    }
    let failed = during.iter().filter(|request| request.failure.is_some()).count();
    Ok(format!(
        "none of {} failed while every node was up, and {failed} of {} near an outage",
        outside.len(),
        during.len()
    ))
}
