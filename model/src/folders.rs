//! The state folders that both programs must know. A machine is either enrolled, or deployed to with `apply`.

/// That of the machine's own agent.
pub const AGENT: &str = "/var/lib/stoker-agent";

/// That of `controller apply`.
pub const LOCAL: &str = "/var/lib/stoker-local";

/// That of the agent which `controller apply` runs.
pub const LOCAL_AGENT: &str = "/var/lib/stoker-local/agent";

/// On a node: the URL of the proxy through which the agent reaches the controller, if it has one.
pub const CONTROLLER_PROXY: &str = "/etc/stoker/controller-proxy";
