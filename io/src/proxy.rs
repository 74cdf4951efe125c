//! An HTTP proxy on the way to the controller. It sees only TLS, inside a CONNECT tunnel.

use anyhow::Context;
use http::Uri;
use hyper_util::client::legacy::connect::HttpConnector;
use hyper_util::client::legacy::connect::proxy::Tunnel;
use hyper_util::client::proxy::matcher::{Intercept, Matcher};

pub struct Proxy {
    url: String,
    parsed: Intercept,
}

impl Proxy {
    /// No error shows the URL, which may hold a password.
    pub fn new(url: &str) -> anyhow::Result<Self> {
        let matcher = Matcher::builder().all(url).build_strict().ok();
        let parsed = matcher.and_then(|matcher| matcher.intercept(&Uri::from_static("https://controller")));
        let is_whole = |proxy: &Intercept| proxy.uri().scheme_str() == Some("http") && proxy.uri().port().is_some();
        let usage = "a proxy is written http://[USER:PASSWORD@]HOST:PORT, with the password percent-encoded";
        Ok(Self { url: url.into(), parsed: parsed.filter(is_whole).context(usage)? })
    }

    pub fn url(&self) -> &str {
        &self.url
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
