//! The file that names the proxy through which the node reaches the controller.
//!
//! `https_proxy` does not count. It is there for the internet, which the controller usually is not on.

use std::fs;

use anyhow::{Context, ensure};
use stoker_io::durable;
use stoker_io::proxy::Proxy;
use stoker_model::folders::CONTROLLER_PROXY as FILE;
use stoker_node::state::StateDir;

/// The file is for the machine's own agent, and not for one that somebody runs on another folder.
pub fn configured(state: &StateDir) -> anyhow::Result<Option<Proxy>> {
    if !state.is_default() {
        return Ok(None);
    }
    let read = || in_file(&durable::found(fs::read_to_string(FILE))?.unwrap_or_default());
    read().with_context(|| format!("cannot use {FILE}"))
}

fn in_file(text: &str) -> anyhow::Result<Option<Proxy>> {
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    let mut urls = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
    let first = urls.next();
    ensure!(urls.next().is_none(), "it names more than one proxy");
    first.map(Proxy::new).transpose()
}

/// Has the agent use it from its next dial on.
pub fn keep(proxy: &Proxy) -> anyhow::Result<()> {
    let write = || {
        fs::create_dir_all(durable::parent(FILE.as_ref()))?;
        durable::write(FILE.as_ref(), format!("{}\n", proxy.url()).as_bytes())
    };
    write().with_context(|| format!("cannot write {FILE}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxy_is_read_however_it_was_saved_and_a_wrong_one_is_refused() {
        for text in ["proxy:3128", "\u{feff}# the office's\r\n http://u:p%40@proxy:3128/ \r\n\r\n"] {
            assert_eq!(in_file(text).unwrap().unwrap().address(), "proxy:3128");
        }
        assert!(in_file("\n# http://proxy:3128").unwrap().is_none());
        for text in
            ["socks5://proxy:1080", "https://proxy:3128", "http://proxy", "a:1\nb:1", "proxy = http://proxy:3128"]
        {
            assert!(in_file(text).is_err(), "{text}");
        }
    }
}
