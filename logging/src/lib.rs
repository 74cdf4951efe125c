//! Where the logs of Stoker's programs go.

use std::io::stderr;

use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::util::SubscriberInitExt;

/// To the journal if standard error leads there, with each field as `STOKER_NAME`. Otherwise to standard error.
pub fn init() {
    // A child inherits the variable, wherever its own output goes.
    let own = nix::sys::stat::fstat(stderr()).map(|stream| format!("{}:{}", stream.st_dev, stream.st_ino));
    let is_journal = own.is_ok_and(|own| std::env::var("JOURNAL_STREAM") == Ok(own));
    let journal = is_journal
        .then(tracing_journald::layer)
        .and_then(Result::ok)
        .map(|layer| layer.with_field_prefix(Some("STOKER".into())));
    let plain = journal
        .is_none()
        .then(|| tracing_subscriber::fmt::layer().with_writer(stderr).without_time().with_target(false));
    // What sqlx has to say comes back as errors too, which are logged with what they mean.
    let filter = Targets::new().with_default(LevelFilter::INFO).with_target("sqlx", LevelFilter::ERROR);
    tracing_subscriber::registry().with(filter).with(journal).with(plain).init();
}
