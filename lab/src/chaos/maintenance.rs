//! What an operator does now and then between deployments. Each command is repeated until it has succeeded.

use super::Arena;
use crate::command::until;
use crate::machine::Machine;

pub fn drain_and_resume(arena: &Arena, node: &Machine) -> anyhow::Result<()> {
    let await_services = |state: &str| {
        let are_so = || {
            node.sh("systemctl is-active web base || true")
                .ok()
                .filter(|states| *states == format!("{state}\n").repeat(2))
        };
        until(&format!("the services of {} to be {state}", node.name), are_so)
    };
    // A drain is refused while an operator's run is going on.
    let _alone = arena.restores.write();
    arena.ask(&format!("node drain {}", node.name))?;
    await_services("inactive")?;
    arena.ask(&format!("node resume {}", node.name))?;
    await_services("active").map(drop)
}

pub fn back_up(arena: &Arena) -> anyhow::Result<()> {
    arena.ask("backup saved --unencrypted").map(drop)
}

/// Takes the controller back to the last backup.
pub fn restore(arena: &Arena) -> anyhow::Result<()> {
    let mut restores = arena.restores.write();
    let controller = &arena.cluster.controller;
    let restore = || {
        let file = controller.copy(&arena.folder().join("saved"), "/root")?;
        controller.sh(&format!(
            "systemctl stop stoker-controller; controller restore {file}; systemctl start stoker-controller"
        ))
    };
    until("a restore", || restore().ok())?;
    *restores += 1;
    Ok(())
}
