//! Reaches whichever of a controller's addresses answers first.

use std::error::Error;
use std::time::Duration;

use anyhow::bail;
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;

/// The head start of each address over the next, unless it fails sooner.
const STAGGER: Duration = Duration::from_millis(250);

/// Gives the first connection that is made, with the position of its address. `connect` must give up by itself, and
/// says why it has failed.
pub async fn first<'a, T, F: Future<Output = Result<T, String>>>(
    addresses: &'a [String],
    connect: impl Fn(&'a str) -> F,
) -> anyhow::Result<(usize, T)> {
    let mut untried = addresses.iter().enumerate();
    let mut tries = FuturesUnordered::new();
    let mut failures = Vec::new();
    loop {
        if let Some((position, address)) = untried.next() {
            let connecting = connect(address);
            tries.push(async move { (position, connecting.await) });
        }
        let Ok(ended) = tokio::time::timeout(STAGGER, tries.next()).await else { continue };
        match ended {
            Some((position, Ok(connection))) => return Ok((position, connection)),
            Some((position, Err(cause))) => failures.push(format!("{}: {cause}", addresses[position])),
            None => bail!("cannot reach the controller at {}", failures.join("; ")),
        }
    }
}

/// Why the connection of a failed call has broken. Gives `None` if the other side has answered.
pub fn transport_failure(status: &impl Error) -> Option<String> {
    let root = std::iter::successors(status.source(), |error| (*error).source()).last()?.to_string();
    // The TLS library explains a closed connection at length.
    Some(if root.contains("close_notify") {
        "the connection was closed".into()
    } else {
        format!("the connection failed: {root}")
    })
}

#[cfg(test)]
mod tests {
    use tokio::time::Instant;

    use super::*;

    /// Each address says how its try ends. Gives the outcome, and how long it took.
    async fn dial(addresses: &[&str]) -> (Result<usize, String>, Duration) {
        let addresses: Vec<_> = addresses.iter().map(ToString::to_string).collect();
        let connect = async |address: &str| match address {
            "answers" => Ok(()),
            "refuses" => Err("refused".into()),
            _ => {
                tokio::time::sleep(Duration::from_secs(5)).await;
                Err("timed out".into())
            }
        };
        let start = Instant::now();
        let outcome = first(&addresses, connect).await;
        (outcome.map(|(position, ())| position).map_err(|error| error.to_string()), start.elapsed())
    }

    #[tokio::test(start_paused = true)]
    async fn a_silent_address_delays_the_next_and_a_refusing_one_does_not() {
        assert_eq!(dial(&["silent", "answers"]).await, (Ok(1), STAGGER));
        assert_eq!(dial(&["refuses", "answers"]).await, (Ok(1), Duration::ZERO));
    }

    #[tokio::test(start_paused = true)]
    async fn a_failure_names_every_address() {
        let (outcome, _) = dial(&["silent", "refuses"]).await;
        assert_eq!(outcome.unwrap_err(), "cannot reach the controller at refuses: refused; silent: timed out");
    }
}
