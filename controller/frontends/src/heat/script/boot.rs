//! A server's user data, in the order in which cloud-init would carry it out.

use std::collections::BTreeMap;

use super::cloud_config::{self, CloudConfig};
use super::{Scripts, quote, signals, start};
use crate::heat::mime::{self, Part};
use crate::heat::python;
use crate::heat::value::Value;

#[derive(Default)]
struct UserData {
    boothooks: Vec<String>,
    config: CloudConfig,
    /// By name, which is their order.
    scripts: BTreeMap<String, String>,
    ignored: Vec<String>,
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
            Some(_) => return Err(format!("user data that starts with `{first}` is not supported")),
            None if is("cloud-boothook", "#cloud-boothook") => data
                .boothooks
                .push(text.trim_start().strip_prefix("#cloud-boothook").map_or(text.as_str(), str::trim_start).into()),
            None if is("x-shellscript", "#!") => {
                data.scripts.insert(name, text.trim_start().into());
            }
            None if is("cloud-config", "#cloud-config") => match cloud_config::parse(&name, &text) {
                Err(_) if is_sketch => {}
                parsed => data.config.merge(parsed?)?,
            },
            None => data.ignored.extend((!first.is_empty()).then_some(name)),
        }
    }
    Ok(data)
}

/// Finds what is wrong with user data, as far as it is known.
pub fn check(user_data: &Value) -> Result<(), String> {
    match user_data.text() {
        Some(_) => scripts(user_data, &Value::Null, "", &[]).map(drop),
        None => read(user_data.sketch().unwrap_or_default(), true).map(drop),
    }
}

pub fn scripts(user_data: &Value, files: &Value, state: &str, handles: &[String]) -> Result<Scripts, String> {
    let UserData { boothooks, config, mut scripts, ignored } =
        read(user_data.text().ok_or("user data must be text")?, false)?;
    let run_part =
        |name: &str, text: &str| Ok::<_, String>(format!("noting {} run_part {}\n", quote(name)?, quote(text)?));
    let mut lines = vec![start(state, handles), signals::definitions(handles)?, include_str!("boot.sh").into()];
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
    Ok(Scripts { run: lines.concat(), undo: start(state, handles) + "forget\n", deletes: false })
}
