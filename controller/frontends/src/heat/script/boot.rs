//! A server's user data, in the order in which cloud-init would carry it out.

use std::collections::BTreeMap;

use serde_json::Value as Json;
use stoker_model::facts::Facts;

use super::cloud_config::{self, CloudConfig};
use super::{Folders, Scripts, quote, settings, signals, start};
use crate::heat::mime::{self, Part};
use crate::heat::python;
use crate::heat::value::{UNKNOWN, Value};

#[derive(Default)]
struct UserData {
    boothooks: Vec<String>,
    config: CloudConfig,
    /// By name, which is their order.
    scripts: BTreeMap<String, String>,
    ignored: Vec<String>,
    /// Some of it cannot be read until its gaps are filled.
    is_partial: bool,
}

/// With `is_sketch`, the text is not the real one yet, so only what cannot depend on that is an error.
fn read(text: &str, is_sketch: bool) -> Result<UserData, String> {
    let mut data = UserData::default();
    for (Part { subtype, filename, text }, number) in mime::parts(text)?.into_iter().zip(1..) {
        let name = if filename.is_empty() { format!("part-{number:03}") } else { filename };
        let first = text.trim_start().lines().next().unwrap_or_default().trim_end().to_lowercase();
        let is = |kind: &str, mark: &str| subtype == kind || first.starts_with(mark);
        let unsupported = ["#include", "#cloud-config-", "#part-handler", "#upstart-job", "## template:"]
            .into_iter()
            .find(|mark| first.starts_with(mark));
        match unsupported {
            // The rest of the line may hold a secret, which masking would miss in lower case.
            Some(mark) => return Err(format!("user data that starts with `{mark}` is not supported")),
            None if is("cloud-boothook", "#cloud-boothook") => data
                .boothooks
                .push(text.trim_start().strip_prefix("#cloud-boothook").map_or(text.as_str(), str::trim_start).into()),
            None if is("x-shellscript", "#!") => {
                data.scripts.insert(name, text.trim_start().into());
            }
            None if is("cloud-config", "#cloud-config") => match cloud_config::parse(&name, &text) {
                Err(_) if is_sketch => data.is_partial = true,
                parsed => data.config.merge(parsed?)?,
            },
            None if is_sketch && first.starts_with(UNKNOWN) => data.is_partial = true,
            None => data.ignored.extend((!first.is_empty()).then_some(name)),
        }
    }
    data.config.refuse_unsupported()?;
    Ok(data)
}

/// Whether it has keys for [`settings`], or may turn out to.
pub fn may_have_settings(user_data: &Value) -> bool {
    let read = user_data.sketch().map(|text| read(text, true));
    read.is_none_or(|data| data.is_ok_and(|data| data.is_partial || settings::are_in(&data.config)))
}

/// The keys of the step that makes the accounts and the files which cloud-config asks for, if it asks for any.
pub fn settings(user_data: &Value, facts: &Facts) -> Result<Option<Json>, String> {
    settings::step(&read(user_data.text().ok_or("user data must be text")?, false)?.config, facts)
}

/// Finds what is wrong with user data, as far as it is known.
pub fn check(user_data: &Value) -> Result<(), String> {
    match user_data.text() {
        Some(_) => scripts(user_data, &Value::Null, &Folders::default())
            .and_then(|_| settings(user_data, &Facts::default()))
            .map(drop),
        None => read(user_data.sketch().unwrap_or_default(), true).map(drop),
    }
}

pub fn scripts(user_data: &Value, files: &Value, folders: &Folders) -> Result<Scripts, String> {
    let UserData { boothooks, config, mut scripts, ignored, .. } =
        read(user_data.text().ok_or("user data must be text")?, false)?;
    let run_part =
        |name: &str, text: &str| Ok::<_, String>(format!("noting {} run_part {}\n", quote(name)?, quote(text)?));
    let mut lines = vec![start(folders), signals::definitions(&folders.handles)?, include_str!("boot.sh").into()];
    for name in ignored {
        lines.push(format!(
            "echo {}\n",
            quote(&format!("{name} of the user data is ignored, since it starts with neither #! nor #cloud-config"))?
        ));
    }
    for (path, content) in files.map().into_iter().flatten() {
        lines.push(cloud_config::write_file(
            &[("path", path.clone()), ("content", python::text(content).into())].into_iter().collect(),
        )?);
    }
    for text in boothooks {
        lines.push(run_part("a boothook", &text)?);
    }
    lines.extend(config.commands("bootcmd")?.map(|text| run_part("bootcmd", &text)).transpose()?);
    lines.extend([config.files(false)?, config.packages()?, config.files(true)?]);
    scripts.extend(config.commands("runcmd")?.map(|text| ("runcmd".into(), text)));
    for (name, text) in &scripts {
        lines.push(run_part(name, text)?);
    }
    lines.extend([config.final_message()?, "finish\n".into()]);
    Ok(Scripts { run: lines.concat(), undo: start(folders) + "forget\n", ..Scripts::default() })
}
