//! Every map of a stack file that has fixed keys. The reader knows no other key, and the schema is made from these.

use Form::*;

pub struct Shape {
    /// Names the map in messages, as in "a step".
    pub what: &'static str,
    pub keys: &'static [&'static [Key]],
    pub required: &'static [&'static str],
}

/// Its name, its value's form, and what it is for.
pub struct Key(pub &'static str, pub Form, pub &'static str);

/// Wherever the reader takes a template, any of these may be one.
pub enum Form {
    Any,
    Text,
    Boolean,
    Number,
    Duration,
    Words(&'static [&'static str]),
    /// The name of a built-in module, or a folder.
    Module,
    /// A list of values, or a single one.
    List,
    ListOf(&'static Form),
    Fixed(&'static Shape),
    /// A map from names of the user's choosing.
    Named(&'static Form),
    Either(&'static [Form]),
}

impl Shape {
    pub fn keys(&self) -> impl Iterator<Item = &'static Key> + Clone {
        self.keys.iter().copied().flatten()
    }
}

pub fn names(keys: &[Key]) -> Vec<&'static str> {
    keys.iter().map(|key| key.0).collect()
}

const DESCRIPTION: Key = Key("description", Text, "What it is for.");
const WHEN: Key =
    Key("when", Text, "An expression, such as `node.labels.zone == 'a'`. Where it is false, this is left out.");
const EACH: Key =
    Key("each", Any, "A list or a map. There is one of these for each `item`, or each `item.key` and `item.value`.");
const VARS: Key = Key(
    "vars",
    Named(&Any),
    "Values that templates read as `vars.NAME`. They may read `params`, `node`, `groups` and earlier `vars`.",
);
const JINJA_OPTIONS: Key = Key("jinja", Fixed(&JINJA), "How its templates treat whitespace.");
const PARAMS: Key =
    Key("params", Named(&Fixed(&PARAMETER)), "The values that it can be given, which templates read as `params.NAME`.");

#[rustfmt::skip]
pub static STACK: Shape = Shape { what: "a stack", required: &["groups", "steps"], keys: &[&[
    Key("name", Text, "Up to 63 letters, digits, `-` and `_`. `--name` takes its place."),
    DESCRIPTION,
        PARAMS,
    VARS,
    JINJA_OPTIONS,

    Key("groups", Named(&Fixed(&GROUP)), "The sets of nodes that steps go to."),
    Key("steps", Named(&Fixed(&STEP)), "Each node takes its steps from top to bottom."),
    Key("stages", Named(&Fixed(&STAGE)), "Such as staging and production. `deploy --stage NAME` deploys the stack STACK-NAME."),
    Key("rollback", Boolean, "With `false`, a failed update stays in place."),
    Key("outputs", Named(&Any), "What `controller outputs` prints. As `{value: VALUE, share: LABELS}`, stacks on the nodes with those labels may read it."),
    Key("drift", Words(&["report", "repair"]), "What to do when a node no longer has what was deployed. The default is `report`."),
]] };

#[rustfmt::skip]
pub static STAGE: Shape = Shape { what: "a stage", required: &[], keys: &[&[
    Key("select", Named(&Text), "Labels that every group selects too."),
    Key("params", Named(&Any), "Values that take the place of the parameters' defaults."),
    DESCRIPTION,
]] };

#[rustfmt::skip]
pub static GENERATE: Shape = Shape { what: "`generate`", required: &[], keys: &[&[
    Key("length", Number, "How many letters and digits it has. The default is 32."),
]] };

#[rustfmt::skip]
pub static JINJA: Shape = Shape { what: "`jinja`", required: &[], keys: &[&[
    Key("trim_blocks", Boolean, "Remove the line break after a `{% %}` tag, as Ansible does."),
    Key("lstrip_blocks", Boolean, "Remove the indentation before a `{% %}` tag."),
]] };

#[rustfmt::skip]
pub static PARAMETER: Shape = Shape { what: "a parameter", required: &[], keys: &[&[
    Key("default", Any, "Without one, the parameter is required. `null` makes it optional."),
    Key("type", Words(&["string", "integer", "number", "boolean", "list", "map", "hosts"]), "The default is `string`."),
    DESCRIPTION,
    Key("secret", Boolean, "Mask its value wherever text is shown."),
    Key("yes_and_no", Boolean, "In a list or a map, an unquoted yes, no, on or off is a boolean, as in Ansible."),
    Key("generate", Either(&[Boolean, Fixed(&GENERATE)]), "The controller makes up this secret once, and keeps it with the stack."),
    Key("choices", List, "The allowed values; for a list, the allowed items."),
    Key("min", Number, "The least value, or length."),
    Key("max", Number, "The greatest value, or length."),
    Key("pattern", Text, "A regular expression that the whole string must fit."),
    Key("items", Fixed(&PARAMETER), "A declaration for each item of a list, or value of a map."),
    Key("keys", Either(&[Named(&Fixed(&PARAMETER)), Text]), "For a map with fixed keys: a declaration of each, or the path of a file of them."),
]] };

#[rustfmt::skip]
pub static GROUP: Shape = Shape { what: "a group", required: &["select"], keys: &[&[
    Key("select", Named(&Text), "The labels that a node must have; `{}` is every node."),
    Key("count", Number, "Take so many nodes, and keep them."),
    Key("optional", Boolean, "Let a group without `count` be empty."),
    Key("grow", Number, "A run adds or removes at most so many members, as a quorum needs."),
    Key("replace_after", Duration, "How long a member may be offline or unhealthy before a spare takes its place."),
]] };

static NODES: [Key; 1] = [Key("nodes", List, "A group, or a list of groups.")];

/// What only a step says.
static OWN: [Key; 7] = [
    EACH,
    DESCRIPTION,
    Key("needs", List, "Earlier steps that must have finished on all of their nodes first."),
    WHEN,
    Key("was", Text, "The step's name before it was renamed."),
    Key("use", Module, "A built-in module's name, or a folder such as `./my-module`."),
    Key("with", Named(&Any), "The module's parameters."),
];

/// What a step says, or else its module.
#[rustfmt::skip]
pub static PARTS: [Key; 18] = [
    Key("repositories", Named(&Fixed(&REPOSITORY)), "Where apt or dnf gets packages from, by names of your choosing."),
    Key("packages", Either(&[Named(&Either(&[Fixed(&PACKAGE), Text])), List]), "What apt or dnf must have installed: a list of `name` or `name=version`, or a map."),
    Key("user_groups", Either(&[Named(&Fixed(&USER_GROUP)), List]), "Local groups, by their names."),
    Key("users", Either(&[Named(&Fixed(&USER)), List]), "Local accounts, by their names."),
    Key("validate", Text, "A script that must accept the step's files. If it fails, they are put back."),
    Key("sysctl", Named(&List), "Settings of the kernel, now and at each boot."),
    Key("unless", Text, "A script without effects. If it exits with 0, the step's script is not needed."),
    Key("files", Named(&Fixed(&FILE)), "By their absolute paths."),
    Key("run", Text, "A script. It is never templated: pass values in `env`."),
    Key("script", Text, "The path of a script's file."),
    Key("services", Either(&[Named(&Fixed(&SERVICE)), List]), "systemd units to run, by their names."),
    Key("env", Named(&Text), "Variables for the step's scripts."),
    Key("user", Text, "Who runs the step's scripts. The default is root."),
    Key("outputs", Either(&[Named(&Either(&[Fixed(&OUTPUT), List])), List]), "The files that the script writes in `$STOKER_OUTPUTS`, or expressions."),
    Key("once", Boolean, "Never run the script again on a node where it has succeeded."),
    Key("once_per", Text, "Run the script on one node, once for each value of this, such as a version."),
    Key("undo", Text, "A script that runs when the step leaves a node."),
    Key("drain", Text, "A script that runs before the step's services stop or restart, or before its reboot."),
];

/// What a step can say in place of its module.
pub static LIMITS: [Key; 8] = [
    Key(
        "check",
        Either(&[Fixed(&CHECK), ListOf(&Fixed(&CHECK))]),
        "What must pass for the step to succeed. It keeps running afterwards.",
    ),
    Key("timeout", Duration, "For each attempt. The default is 30m."),
    Key("retries", Number, "Further attempts after one that failed or was interrupted."),
    Key("settle", Duration, "How long the services must stay up. The default is 3s."),
    Key("confirm", Duration, "Revert the step unless the node reaches the controller again within this."),
    Key("reboot", Boolean, "Reboot the node when the step has changed it."),
    Key("rollout", Fixed(&ROLLOUT), "How an update goes over the nodes."),
    Key("traffic", Fixed(&TRAFFIC), "How its nodes take a member of another step out of traffic, and put it back."),
];

pub static STEP: Shape = Shape { what: "a step", required: &["nodes"], keys: &[&NODES, &OWN, &PARTS, &LIMITS] };

/// It has the nodes of the step that uses the module.
pub static MODULE_STEP: Shape = Shape { what: "a module's inner step", required: &[], keys: &[&OWN, &PARTS, &LIMITS] };

#[rustfmt::skip]
pub static MODULE: Shape = Shape { what: "a module", required: &[], keys: &[&[
    PARAMS, DESCRIPTION, WHEN, VARS, JINJA_OPTIONS,
    Key("steps", Named(&Fixed(&MODULE_STEP)), "Several steps, in place of the parts of one."),
], &PARTS, &LIMITS] };

#[rustfmt::skip]
pub static REPOSITORY: Shape = Shape { what: "a repository", required: &["url"], keys: &[&[
    Key("url", Text, "Where it is."),
    Key("key", Text, "The path of a file with its public OpenPGP key. Without one, the node's own keys must verify it."),
    Key("suite", Text, "For apt. The default is the node's codename."),
    Key("components", List, "For apt. The default is main."),
    WHEN,
    EACH,
]] };

#[rustfmt::skip]
pub static PACKAGE: Shape = Shape { what: "a package", required: &[], keys: &[&[
    Key("version", Text, "It may end in `*`."),
    Key("state", Words(&["present", "absent", "latest"]), "The default is `present`."),
    WHEN,
    EACH,
]] };

#[rustfmt::skip]
pub static USER: Shape = Shape { what: "a user", required: &[], keys: &[&[
    Key("uid", Number, "Without one, the node picks it."),
    Key("group", Text, "The name of its primary group. A new account otherwise gets a group of its own name."),
    Key("groups", List, "All of its other groups."),
    Key("home", Text, "Its home folder."),
    Key("shell", Text, "A new account otherwise gets /bin/bash, or none if it is a system account."),
    Key("system", Boolean, "Make it as an account for a service."),
    Key("password_hash", Text, "As /etc/shadow has it."),
    Key("ssh_keys", List, "All of the public keys that may sign in."),
    Key("state", Words(&["present", "absent"]), "`absent` deletes the account, and keeps its home."),
    WHEN,
    EACH,
]] };

#[rustfmt::skip]
pub static USER_GROUP: Shape = Shape { what: "an entry of `user_groups`", required: &[], keys: &[&[
    Key("gid", Number, "Without one, the node picks it."),
    Key("system", Boolean, "Make it as a group for a service."),
    Key("state", Words(&["present", "absent"]), "The default is `present`."),
    WHEN,
    EACH,
]] };

#[rustfmt::skip]
pub static LINE: Shape = Shape { what: "a line", required: &[], keys: &[&[
    Key("line", Text, "The line that the file must have."),
    Key("match", Text, "A regular expression for the lines that it replaces."),
    Key("absent", Boolean, "The file must have no such line."),
    WHEN,
    EACH,
]] };

#[rustfmt::skip]
pub static UNPACK: Shape = Shape { what: "`unpack`", required: &[], keys: &[&[
    Key("strip", Number, "How many leading folders to take off each path."),
]] };

#[rustfmt::skip]
pub static OUTPUT: Shape = Shape { what: "an output", required: &[], keys: &[&[
    Key("secret", Boolean, "Mask its value wherever text is shown."),
    Key("value", Any, "An expression that gives it, in place of the script."),
    DESCRIPTION,
]] };

/// A file has exactly one of these.
pub static FILE_FORMS: [Key; 10] = [
    Key("content", Text, "That text."),
    Key("template", Text, "That Jinja file, rendered."),
    Key("source", Text, "That file or folder, byte for byte."),
    Key("env", Named(&Text), "Assignments that both sh and systemd read."),
    Key("block", Text, "A marked section of a file that others write too."),
    Key("url", Text, "What the node downloads from there. It needs `sha256`."),
    Key("lines", Either(&[ListOf(&Either(&[Fixed(&LINE), Text])), Text]), "Single lines of a file that others own."),
    Key("link", Text, "A symbolic link to this target."),
    Key("directory", Boolean, "A folder."),
    Key("absent", Boolean, "Nothing at this path."),
];

#[rustfmt::skip]
pub static FILE: Shape = Shape { what: "a file", required: &[], keys: &[&FILE_FORMS, &[
    Key("mode", Text, "Octal, such as 0644."),
    Key("owner", Text, "A user's name or number."),
    Key("group", Text, "A group's name or number."),
    WHEN,
    Key("secret", Boolean, "Mask its content, and make the file private."),
    EACH,
    Key("sha256", Text, "The digest of what `url` gives."),
    Key("unpack", Either(&[Boolean, Fixed(&UNPACK)]), "The `url` or `source` is an archive, and the path is the folder for it."),
    Key("initial", Boolean, "Write it only if it is missing, and never change or remove it."),
    Key("validate", List, "A program and its arguments, which must accept the new file. `%s` stands for it."),
    Key("on_change", Words(&["restart", "reload", "none"]), "What its change does to the step's services."),
    Key("marker", Text, "Names a `block`. The default is STACK.STEP."),
    Key("comment", Text, "What starts a `block`'s marker lines. The default is `#`."),
]] };

#[rustfmt::skip]
pub static SERVICE: Shape = Shape { what: "a service", required: &[], keys: &[&[
    Key("exec", List, "The program and its arguments. Without it or `container`, the unit must be installed."),
    Key("container", Fixed(&CONTAINER), "A container, run by Docker or podman."),
    Key("env", Named(&Text), "Its variables, which only root can read."),
    Key("user", Text, "Who runs it."),
    Key("unit", Fixed(&UNIT), "Further directives, by section."),
    Key("state", Words(&["running", "stopped"]), "`stopped` also disables it."),
    Key("on_change", Words(&["restart", "reload"]), "What a change of the step's files does to it."),
    Key("schedule", Text, "A systemd calendar expression, such as `03:30`. The service becomes a job with a timer."),
    EACH,
    WHEN,
]] };

const fn section(name: &'static str) -> Key {
    Key(name, Named(&List), "Directives in systemd's own syntax. A list repeats one.")
}

#[rustfmt::skip]
pub static UNIT: Shape = Shape { what: "`unit`", required: &[], keys: &[&[
    section("Service"), section("Unit"), section("Install"), section("Socket"), section("Timer"),
    section("Path"), section("Mount"), section("Automount"), section("Swap"),
]] };

#[rustfmt::skip]
pub static CONTAINER: Shape = Shape { what: "a container", required: &["image"], keys: &[&[
    Key("image", Text, "Its name, with a tag or a digest."),
    Key("args", List, "The arguments after the image."),
    Key("volumes", List, "Each `/PATH/ON/NODE:/PATH/IN/CONTAINER` or `VOLUME:/PATH`."),
    Key("ports", List, "Each `NODE_PORT:CONTAINER_PORT`."),
    Key("network", Text, "Such as `host`."),
    Key("privileged", Boolean, "Give it all of root's powers on the node."),
    Key("options", List, "Further options of the engine's `run`."),
    WHEN,
]] };

#[rustfmt::skip]
pub static CHECK: Shape = Shape { what: "a check", required: &[], keys: &[&[
    Key("tcp", Text, "A port, or `host:port`, that must accept a connection."),
    Key("http", Text, "A URL that must answer with success."),
    Key("run", Text, "A script that must exit with 0."),
    Key("status", List, "For `http`: the statuses that pass. The default is 200 to 399."),
    Key("body", Text, "For `http`: text that the answer must contain."),
    Key("timeout", Duration, "How long it is tried. The default is 60s."),
    Key("interval", Duration, "The time between tries after the deployment. The default is 5s."),
    Key("probe_timeout", Duration, "How long each of those tries may take. The default is `timeout`."),
    EACH,
    WHEN,
]] };

#[rustfmt::skip]
pub static ROLLOUT: Shape = Shape { what: "a rollout", required: &[], keys: &[&[
    Key("batch", Text, "How many nodes may be unavailable, or a percentage. The default is 25%."),
    Key("canary", Text, "How many nodes must succeed before the rest start."),
    Key("pause", Duration, "How long a node keeps its slot in the batch after it is healthy again."),
    Key("max_failures", Text, "How many tasks may fail before the run stops."),
    Key("promote", Words(&["automatic", "manual"]), "With `manual`, only the canaries are updated until `controller promote`."),
    Key("first", Boolean, "First installs wait for a slot in the batch too."),
]] };

#[rustfmt::skip]
pub static TRAFFIC: Shape = Shape { what: "`traffic`", required: &[], keys: &[&[
    Key("for", List, "The steps whose members it balances. The default is the steps that this one reads."),
    Key("drain", Text, "A script that stops new requests to the member, and waits for those in flight."),
    Key("resume", Text, "A script that puts the member back."),
    Key("timeout", Duration, "How long each script may take. The default is 30s."),
]] };
