//! A step's settings of the running kernel. The file that sets them at boot is one of the step's files.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use async_trait::async_trait;
use stoker_io::durable;
use stoker_model::protocol::Change;
use stoker_model::step::{Kind, Step, Sysctl};

use super::applying::Applying;
use super::declared::Declared;
use super::impact::{Comparison, Impact};
use super::interface::{Inspecting, Phase, Resource, change};
use crate::attempt::Failure;
use crate::files::Written;
use crate::ledger::Ledger;

/// The step's keys whose value is not as declared, each with the value that it has if it can be read.
pub type Observed = BTreeMap<String, Option<String>>;

pub fn observe(step: &Step) -> Observed {
    let values = step.sysctls.iter().map(|sysctl| (sysctl, read(&sysctl.key).ok()));
    let differing = values.filter(|(sysctl, value)| value.as_ref() != Some(&sysctl.value));
    differing.map(|(sysctl, value)| (sysctl.key.clone(), value)).collect()
}

pub fn drift(observed: Observed) -> Vec<String> {
    observed.keys().map(|key| format!("the sysctl {} was changed", Sysctl::dotted(key))).collect()
}

fn path(key: &str) -> PathBuf {
    Path::new("/proc/sys").join(key)
}

/// The kernel puts tabs between the words of a value.
fn read(key: &str) -> anyhow::Result<String> {
    let text = durable::found(fs::read_to_string(path(key)))?;
    let text =
        text.context("the kernel has no such setting; if it belongs to a module, load that in an earlier step")?;
    Ok(text.split_whitespace().collect::<Vec<_>>().join(" "))
}

fn write(key: &str, value: &str) -> anyhow::Result<()> {
    fs::write(path(key), format!("{value}\n"))?;
    let taken = read(key)?;
    ensure!(taken == value, "the kernel has made it `{taken}`; declare it in that form");
    Ok(())
}

pub struct Sysctls {
    differing: Observed,
    left: Vec<String>,
}

impl Sysctls {
    pub fn diff(Comparison { step, record, .. }: &Comparison, differing: Observed) -> Self {
        Self { differing, left: record.names_that_left(Kind::Sysctl, step.sysctls.iter().map(|sysctl| &sysctl.key)) }
    }

    /// The kernel refuses to take some values back, such as the 0 of `vm.dirty_bytes`. That must not stop a rollback.
    fn release(&self, applying: &mut Applying) {
        let mut originals = Vec::new();
        for key in &self.left {
            if !applying.ledger.is_name_shared(Kind::Sysctl, key, applying.key) {
                originals.extend(applying.ledger.node.original_sysctls.remove_entry(key));
            }
            applying.record().drop_name(Kind::Sysctl, key);
        }
        // A key goes with its interface or its module.
        originals.retain(|(key, _)| path(key).exists());
        // One value may be refused until another is back, so each gets a second try.
        originals.iter().for_each(|(key, original)| drop(write(key, original)));
        for (key, original) in originals {
            let name = Sysctl::dotted(&key);
            applying.context.log.note(match write(&key, &original) {
                Ok(()) => format!("set {name} back to {original}"),
                Err(error) => {
                    format!("{name} keeps its value until the next boot, since the kernel refuses {original}: {error}")
                }
            });
        }
    }
}

/// Each key is read just before its turn, since setting one may change another.
fn configure(applying: &mut Applying) -> anyhow::Result<()> {
    for Sysctl { key, value } in &applying.step.sysctls {
        let cannot = || format!("cannot set {} to {value}", Sysctl::dotted(key));
        let now = read(key).with_context(cannot)?;
        let differs = now != *value;
        applying.ledger.node.original_sysctls.entry(key.clone()).or_insert(now);
        if differs {
            applying.save()?;
            write(key, value).with_context(cannot)?;
            applying.context.log.note(format_args!("set {} to {value}", Sysctl::dotted(key)));
        }
    }
    match observe(applying.step).keys().next() {
        Some(key) => anyhow::bail!("a later sysctl of the step changes {}; put that one last", Sysctl::dotted(key)),
        None => Ok(()),
    }
}

#[async_trait]
impl Resource for Sysctls {
    fn is_unchanged(&self) -> bool {
        self.differing.is_empty() && self.left.is_empty()
    }

    fn record_intent(&self, Declared { key, step, .. }: &Declared, _: &Impact, ledger: &mut Ledger) {
        ledger.step(key).add_names(Kind::Sysctl, step.sysctls.iter().map(|sysctl| &sysctl.key));
    }

    async fn apply(&self, phase: Phase, applying: &mut Applying) -> Result<(), Failure> {
        match phase {
            Phase::Remove => self.release(applying),
            Phase::Configure | Phase::AfterBoot => configure(applying)?,
            _ => {}
        }
        Ok(())
    }

    async fn describe(
        &self,
        phase: Phase,
        Inspecting { declared, ledger, .. }: &Inspecting,
        _: &Written,
    ) -> Vec<Change> {
        let set = |Sysctl { key, value }: &Sysctl| {
            let from = self.differing.get(key)?.as_deref().unwrap_or("nothing, since the kernel lacks it now,");
            Some(change(format!("set the sysctl {} from {from} to {value}", Sysctl::dotted(key))))
        };
        let set_back = |key: &String| {
            let original = ledger.node.original_sysctls.get(key)?;
            let goes = !ledger.is_name_shared(Kind::Sysctl, key, &declared.key);
            goes.then(|| change(format!("set the sysctl {} back to {original}", Sysctl::dotted(key))))
        };
        match phase {
            Phase::Remove => self.left.iter().filter_map(set_back).collect(),
            Phase::Configure => declared.step.sysctls.iter().filter_map(set).collect(),
            _ => Vec::new(),
        }
    }

    fn rehearse(&self, declared: &Declared, ledger: &mut Ledger) {
        self.left.iter().for_each(|key| ledger.step(&declared.key).drop_name(Kind::Sysctl, key));
    }
}
