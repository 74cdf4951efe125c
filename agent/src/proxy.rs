//! The HTTP proxy through which a node may reach the controller. It sees only TLS, inside a CONNECT tunnel.
//!
//! `https_proxy` does not count. It is there for the internet, which the controller usually is not on.

use std::fs;

use anyhow::{Context, ensure};
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use stoker_io::durable;
use stoker_model::folders::CONTROLLER_PROXY as FILE;
use stoker_node::state::StateDir;
use tonic::transport::Uri;

pub struct Proxy {
    url: String,
    parsed: Intercept,
}

impl Proxy {
    /// The file is for the machine's own agent, and not for one that somebody runs on another folder.
    pub fn configured(state: &StateDir) -> anyhow::Result<Option<Self>> {
        if !state.is_default() {
            return Ok(None);
        }
        let read = || Self::in_file(&durable::found(fs::read_to_string(FILE))?.unwrap_or_default());
        read().with_context(|| format!("cannot use {FILE}"))
    }

    fn in_file(text: &str) -> anyhow::Result<Option<Self>> {
        let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
        let mut urls = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
        let first = urls.next();
        ensure!(urls.next().is_none(), "it names more than one proxy");
        first.map(Self::new).transpose()
    }

    /// No error shows the URL, which may hold a password.
    pub fn new(url: &str) -> anyhow::Result<Self> {
        let matcher = Matcher::builder().all(url).build_strict().ok();
        let parsed = matcher.and_then(|matcher| matcher.intercept(&Uri::from_static("https://controller")));
        let is_whole = |proxy: &Intercept| proxy.uri().scheme_str() == Some("http") && proxy.uri().port().is_some();
        let usage = "a proxy is written http://[USER:PASSWORD@]HOST:PORT, with the password percent-encoded";
        Ok(Self { url: url.into(), parsed: parsed.filter(is_whole).context(usage)? })
    }

    /// Has the agent use it from its next dial on.
    pub fn keep(&self) -> anyhow::Result<()> {
        let write = || {
            fs::create_dir_all(durable::parent(FILE.as_ref()))?;
            durable::write(FILE.as_ref(), format!("{}\n", self.url).as_bytes())
        };
        write().with_context(|| format!("cannot write {FILE}"))
    }

    /// As `host:port`.
    pub fn address(&self) -> &str {
        self.parsed.uri().authority().map_or("", |authority| authority.as_str())
    }

    pub fn connector(&self) -> Tunnel<HttpConnector> {
        let mut direct = HttpConnector::new();
        direct.set_nodelay(true);
        let tunnel = Tunnel::new(self.parsed.uri().clone(), direct);
        match self.parsed.basic_auth() {
            Some(credentials) => tunnel.with_auth(credentials.clone()),
            None => tunnel,
        }
    }

    /// `cause` is why a dial through it has failed.
    pub fn explain(&self, cause: &str) -> String {
        let cause = match cause {
            "tunnel error: unsuccessful" => {
                "it refused the tunnel, or cannot reach the controller; many proxies allow CONNECT only to port 443"
            }
            "tunnel error: proxy authorization required" => "it wants a user and a password that it knows",
            other => other,
        };
        format!("through the proxy {}: {cause}", self.address())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxy_is_read_however_it_was_saved_and_a_wrong_one_is_refused() {
        for text in ["proxy:3128", "\u{feff}# the office's\r\n http://u:p%40@proxy:3128/ \r\n\r\n"] {
            assert_eq!(Proxy::in_file(text).unwrap().unwrap().address(), "proxy:3128");
        }
        assert!(Proxy::in_file("\n# http://proxy:3128").unwrap().is_none());
        for text in
            ["socks5://proxy:1080", "https://proxy:3128", "http://proxy", "a:1\nb:1", "proxy = http://proxy:3128"]
        {
            assert!(Proxy::in_file(text).is_err(), "{text}");
        }
    }
}
