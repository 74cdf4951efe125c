//! The keys of cloud-config that describe accounts and files. They become a step with Stoker's own resources, so they
//! follow later revisions, and are taken back when the server leaves.

use serde_json::{Map, Value as Json, json};
use stoker_model::facts::Facts;

use super::cloud_config::{CloudConfig, unknown_keys};
use super::quote;
use crate::heat::python;
use crate::heat::value::Value;

pub const KEYS: [&str; 9] = [
    "users",
    "groups",
    "ssh_authorized_keys",
    "hostname",
    "fqdn",
    "preserve_hostname",
    "manage_etc_hosts",
    "apt",
    "ca_certs",
];

const USER_KEYS: [&str; 13] = [
    "name",
    "gecos",
    "shell",
    "homedir",
    "uid",
    "system",
    "primary_group",
    "groups",
    "sudo",
    "passwd",
    "hashed_passwd",
    "lock_passwd",
    "ssh_authorized_keys",
];
const APT_KEYS: [&str; 6] = ["sources", "conf", "proxy", "http_proxy", "https_proxy", "preserve_sources_list"];
const SOURCE_KEYS: [&str; 3] = ["source", "key", "filename"];

/// A file of `sudoers.d` that does not parse would lock everybody out of sudo.
const CHECK_SUDOERS: &str = r#"! command -v visudo >/dev/null || visudo --check --quiet --file "$0""#;

pub fn are_in(config: &CloudConfig) -> bool {
    KEYS.iter().any(|key| config.get(key).is_true())
}

/// The keys within [`KEYS`] that Stoker cannot carry out.
pub fn unsupported(config: &CloudConfig) -> Vec<String> {
    let apt = config.get("apt");
    let mut keys =
        Vec::from_iter(items(config.get("users")).iter().flat_map(|user| unknown_keys(user, "users.", &USER_KEYS)));
    keys.extend(unknown_keys(apt, "apt.", &APT_KEYS));
    keys.extend(
        entries(&field(apt, "sources")).flat_map(|(_, source)| unknown_keys(source, "apt.sources.", &SOURCE_KEYS)),
    );
    keys.extend(unknown_keys(config.get("ca_certs"), "ca_certs.", &["trusted", "remove_defaults"]));
    if field(config.get("ca_certs"), "remove_defaults").is_true() {
        keys.push("ca_certs.remove_defaults".into());
    }
    keys
}

fn field(map: &Value, key: &str) -> Value {
    map.get(key).or_else(|| map.get(&key.replace('_', "-"))).cloned().unwrap_or_default()
}

fn entries(map: &Value) -> impl Iterator<Item = (String, &Value)> {
    map.map().into_iter().flatten().map(|(key, value)| (python::text(key), value))
}

/// A list, or one item in its place.
fn items(value: &Value) -> Vec<Value> {
    let all = value.list().map_or_else(|| vec![value.clone()], <[_]>::to_vec);
    all.into_iter().filter(Value::is_true).collect()
}

fn texts(value: &Value) -> Vec<String> {
    items(value).iter().map(python::text).collect()
}

/// A list of names, which may also be text with commas.
fn names(value: &Value) -> Vec<String> {
    texts(value)
        .iter()
        .flat_map(|text| text.split(','))
        .map(|name| name.trim().to_owned())
        .filter(|name| !name.is_empty())
        .collect()
}

/// The account that a distribution's cloud image has.
fn default_user(facts: &Facts) -> &str {
    match facts.os.as_str() {
        "rhel" | "centos" | "" => "cloud-user",
        "amzn" => "ec2-user",
        other => other,
    }
}

#[derive(Default)]
struct Step {
    user_groups: Map<String, Json>,
    users: Map<String, Json>,
    files: Map<String, Json>,
    run: String,
    undo: String,
}

/// Gives `None` if there is nothing to do.
pub fn step(config: &CloudConfig, facts: &Facts) -> Result<Option<Json>, String> {
    let mut step = Step::default();
    step.accounts(config, facts)?;
    step.host_name(config, facts)?;
    step.certificates(&field(config.get("ca_certs"), "trusted"), facts);
    if facts.package_manager != "dnf" {
        step.apt(config.get("apt"), facts)?;
    }
    let Step { user_groups, users, files, run, undo } = step;
    let mut keys = json!({"user_groups": user_groups, "users": users, "files": files, "run": run, "undo": undo});
    let keys = keys.as_object_mut().map(std::mem::take).unwrap_or_default();
    let keys: Map<_, _> = keys.into_iter().filter(|(_, value)| Value::from(value).is_true()).collect();
    Ok((!keys.is_empty()).then(|| keys.into()))
}

impl Step {
    fn write(&mut self, path: String, content: impl Into<String>) {
        self.files.insert(path, json!({"content": content.into()}));
    }

    fn accounts(&mut self, config: &CloudConfig, facts: &Facts) -> Result<(), String> {
        let given = config.get("users");
        let mut has_default = given.is_null();
        for item in items(given) {
            if item.map().is_some() {
                self.user(&item)?;
                continue;
            }
            for name in names(&item) {
                match name.as_str() {
                    "default" => has_default = true,
                    _ => self.user(&Value::from(&json!({"name": name})))?,
                }
            }
        }
        // Without keys nobody could use it, since the server's key pair is the cloud's.
        let keys = config.get("ssh_authorized_keys");
        if has_default && keys.is_true() {
            let user = json!({"name": default_user(facts), "sudo": "ALL=(ALL) NOPASSWD:ALL", "ssh_authorized_keys": keys.to_json()});
            self.user(&Value::from(&user))?;
        }
        for item in items(config.get("groups")) {
            let without_members = if item.map().is_some() { Vec::new() } else { names(&item) };
            self.user_groups.extend(without_members.into_iter().map(|group| (group, json!({}))));
            for (group, members) in entries(&item) {
                self.user_groups.insert(group.clone(), json!({}));
                names(members).iter().try_for_each(|member| self.join(member, &group))?;
            }
        }
        Ok(())
    }

    /// An account that the node had before keeps its other groups.
    fn join(&mut self, user: &str, group: &str) -> Result<(), String> {
        self.user_groups.insert(group.into(), json!({}));
        self.run += &format!("usermod --append --groups {} -- {}\n", quote(group)?, quote(user)?);
        Ok(())
    }

    fn user(&mut self, given: &Value) -> Result<(), String> {
        let name = field(given, "name").text().map(String::from).ok_or("an item of `users` needs a `name`")?;
        let mut user = Map::new();
        for (key, from) in
            [("shell", "shell"), ("home", "homedir"), ("uid", "uid"), ("system", "system"), ("group", "primary_group")]
        {
            user.extend(Some(field(given, from)).filter(Value::is_true).map(|value| (key.into(), value.to_json())));
        }
        if field(given, "lock_passwd") == Value::Bool(false) {
            let hash = ["hashed_passwd", "passwd"].into_iter().map(|key| field(given, key)).find(Value::is_true);
            user.extend(hash.map(|hash| ("password_hash".into(), hash.to_json())));
        }
        self.user_groups.extend(texts(&field(given, "primary_group")).into_iter().map(|group| (group, json!({}))));
        names(&field(given, "groups")).iter().try_for_each(|group| self.join(&name, group))?;

        let rules = String::from_iter(texts(&field(given, "sudo")).iter().map(|rule| format!("{name} {rule}\n")));
        if !rules.is_empty() {
            // sudo passes over a file that has a dot in its name.
            let path = format!("/etc/sudoers.d/stoker-heat-{}", name.replace('.', "_"));
            self.files.insert(
                path,
                json!({"content": rules, "mode": "0440", "validate": ["/bin/sh", "-c", CHECK_SUDOERS, "%s"]}),
            );
        }
        // In a block, so that whoever could sign in to an account that the node had before still can.
        let keys = texts(&field(given, "ssh_authorized_keys"));
        if !keys.is_empty() {
            let usual = if name == "root" { "/root".into() } else { format!("/home/{name}") };
            let home = user.get("home").and_then(Json::as_str).map_or(usual, String::from);
            self.files.insert(format!("{home}/.ssh"), json!({"directory": true, "owner": name, "mode": "0700"}));
            self.files.insert(
                format!("{home}/.ssh/authorized_keys"),
                json!({"block": keys.join("\n"), "owner": name, "mode": "0600"}),
            );
        }
        self.users.insert(name, user.into());
        Ok(())
    }

    fn host_name(&mut self, config: &CloudConfig, facts: &Facts) -> Result<(), String> {
        let [hostname, fqdn] = ["hostname", "fqdn"].map(|key| texts(config.get(key)).pop());
        let given = if config.get("preserve_hostname").is_true() { None } else { hostname.as_ref().or(fqdn.as_ref()) };
        let whole = given.unwrap_or(&facts.hostname);
        let short = whole.split('.').next().unwrap_or_default();
        if given.is_some() {
            if short.is_empty()
                || !short.chars().all(|character| character.is_ascii_alphanumeric() || "-_".contains(character))
            {
                return Err("the `hostname` of cloud-config may have only letters, digits, `-`, `_` and dots".into());
            }
            const EARLIER: &str = "/var/lib/stoker-heat/hostname";
            self.write("/etc/hostname".into(), format!("{short}\n"));
            self.run += &format!(
                "mkdir -p /var/lib/stoker-heat; [ -e {EARLIER} ] || hostname >{EARLIER}\nhostname -F /etc/hostname\n"
            );
            self.undo += &format!("[ ! -e {EARLIER} ] || hostname -F {EARLIER}\nrm -f {EARLIER}\n");
        }
        if config.get("manage_etc_hosts").is_true() {
            let long = fqdn.as_ref().unwrap_or(whole);
            let line = if long == short { format!("127.0.1.1 {short}") } else { format!("127.0.1.1 {long} {short}") };
            self.files.insert("/etc/hosts".into(), json!({"block": line}));
        }
        Ok(())
    }

    fn certificates(&mut self, trusted: &Value, facts: &Facts) {
        let (folder, update) = match facts.package_manager.as_str() {
            "dnf" => ("/etc/pki/ca-trust/source/anchors", "update-ca-trust"),
            _ => ("/usr/local/share/ca-certificates", "update-ca-certificates --fresh"),
        };
        let certificates = texts(trusted);
        for (number, certificate) in (1..).zip(&certificates) {
            self.write(format!("{folder}/stoker-heat-{number}.crt"), format!("{}\n", certificate.trim()));
        }
        if !certificates.is_empty() {
            self.run += &format!("{update}\n");
            self.undo += &format!("rm -f {folder}/stoker-heat-*.crt\n{update}\n");
        }
    }

    fn apt(&mut self, apt: &Value, facts: &Facts) -> Result<(), String> {
        let mut settings = texts(&field(apt, "conf"));
        for (key, scheme) in [("proxy", "http"), ("http_proxy", "http"), ("https_proxy", "https")] {
            settings.extend(texts(&field(apt, key)).iter().map(|url| format!("Acquire::{scheme}::Proxy \"{url}\";")));
        }
        if !settings.is_empty() {
            self.write("/etc/apt/apt.conf.d/90stoker-heat".into(), settings.join("\n") + "\n");
        }
        let sources = field(apt, "sources");
        for (name, source) in entries(&sources) {
            let name = texts(&field(source, "filename")).pop().unwrap_or(name);
            let name = name.rsplit('/').next().unwrap_or_default().trim_end_matches(".list");
            let line = texts(&field(source, "source")).join("\n");
            if !line.is_empty() && !line.trim_start().starts_with("deb") {
                return Err(format!("the apt source {name} must be a line that starts with `deb`"));
            }
            // A key that the line does not name must be trusted for every repository.
            let key_file = format!(
                "/etc/apt/{}/{name}.asc",
                if line.contains("$KEY_FILE") { "keyrings" } else { "trusted.gpg.d" }
            );
            if !line.is_empty() {
                let line = line.replace("$RELEASE", &facts.os_codename).replace("$KEY_FILE", &key_file);
                self.write(format!("/etc/apt/sources.list.d/{name}.list"), format!("{}\n", line.trim()));
            }
            if let Some(key) = texts(&field(source, "key")).pop() {
                self.write(key_file, key);
            }
        }
        if sources.is_true() {
            self.run += "apt-get --quiet update\n";
        }
        Ok(())
    }
}
