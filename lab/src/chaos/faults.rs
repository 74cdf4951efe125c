//! The faults.

use std::process::Child;
use std::time::{Duration, Instant, SystemTime};

use anyhow::ensure;
use fastrand::Rng;

use super::{Arena, Counts};
use crate::command::until;
use crate::machine::Machine;

#[derive(Clone, Copy)]
enum Fault {
    KillAgent,
    KillController,
    KillClient,
    CutLink,
    DropPackets,
    Reexec,
    RestartBus,
    Reboot,
    PowerCut,
    Freeze,
    RestartDatabase,
    CrashDatabase,
}

const FAULTS: [(Fault, &str); 9] = [
    (Fault::KillAgent, "agent kills"),
    (Fault::KillController, "controller kills"),
    (Fault::KillClient, "client kills"),
    (Fault::CutLink, "cut links"),
    (Fault::DropPackets, "packet losses"),
    (Fault::Reexec, "daemon-reexecs"),
    (Fault::RestartBus, "D-Bus restarts"),
    (Fault::Reboot, "reboots"),
    (Fault::PowerCut, "power cuts"),
];

const WITH_DATABASE: [(Fault, &str); 3] = [
    (Fault::Freeze, "frozen controllers"),
    (Fault::RestartDatabase, "database restarts"),
    (Fault::CrashDatabase, "database crashes"),
];

/// How long a controller stays frozen, in milliseconds: within its lease, or past it.
const FREEZE: std::ops::Range<u64> = 2000..20_000;

/// The time between faults, and how long the network stays broken, in milliseconds. Now and then that is long enough
/// for both ends to give the connection up.
const BETWEEN: std::ops::Range<u64> = 200..2500;
const OUTAGE: std::ops::Range<u64> = 500..4000;
const LONG_OUTAGE: u64 = 25_000;

/// How long after an outage requests may still fail: a node boots, and haproxy notices.
const RECOVERY: Duration = Duration::from_secs(10);

/// In every other stretch of so many faults, the nodes keep their power and their network. No request may fail then.
const STRETCH: usize = 45;

/// Each kind comes once in every round. It leaves the network whole and nothing frozen, however it ends.
pub fn strike(arena: &Arena, mut rng: Rng, count: usize, give_up: impl Fn() -> bool) -> anyhow::Result<Counts> {
    let cluster = &arena.cluster;
    let database = cluster.database.iter().map(|database| &database.machine);
    let machines: Vec<_> = cluster.nodes.iter().chain(cluster.controllers()).chain(database).collect();
    let nodes = 0..cluster.nodes.len();
    let controllers = cluster.nodes.len()..cluster.nodes.len() + cluster.controllers().count();
    let mut deck = Vec::from(FAULTS);
    if cluster.database.is_some() {
        deck.extend(WITH_DATABASE);
    }
    let mut counts = Counts::new();
    let mut repair_at = vec![None; machines.len()];
    let repair = |machine: &Machine| {
        // Most machines have no controller, and this one may be off.
        drop(machine.sh("pkill -CONT -x controller"));
        machine.set_link(true).and(machine.set_silenced(false))
    };
    let struck = (0..count).take_while(|_| !give_up()).try_for_each(|number| {
        let next = Instant::now() + Duration::from_millis(rng.u64(BETWEEN));
        while Instant::now() < next {
            std::thread::sleep(Duration::from_millis(50));
            for (machine, due) in machines.iter().zip(&mut repair_at) {
                due.take_if(|due: &mut Instant| *due <= Instant::now()).map_or(Ok(()), |_| repair(machine))?;
            }
        }
        if number % deck.len() == 0 {
            rng.shuffle(&mut deck);
        }
        let (fault, name) = deck[number % deck.len()];
        let target = match fault {
            Fault::KillController | Fault::Freeze => rng.usize(controllers.clone()),
            Fault::RestartDatabase | Fault::CrashDatabase => machines.len() - 1,
            Fault::KillAgent | Fault::Reexec | Fault::RestartBus => rng.usize(nodes.clone()),
            _ if number / STRETCH % 2 == 1 => rng.usize(nodes.end..machines.len()),
            _ => rng.usize(..machines.len()),
        };
        let outage = match fault {
            Fault::CutLink | Fault::DropPackets => Some(if rng.u8(..12) == 0 { LONG_OUTAGE } else { rng.u64(OUTAGE) }),
            Fault::Freeze => Some(rng.u64(FREEZE)),
            _ => None,
        };
        repair_at[target] = repair_at[target].max(outage.map(|outage| Instant::now() + Duration::from_millis(outage)));
        let struck_at = Instant::now();
        // A controller's machine does not finish booting until it can reach the database.
        if cluster.database.is_some() && controllers.contains(&target) && !machines[target].is_up() {
            machines.iter().try_for_each(|machine| repair(machine))?;
        }
        // A machine may be on its way down for a step's reboot. The operator may be between two commands, and then
        // wait for the very network that is broken.
        until(&format!("one of the {name}"), || {
            let done = inflict(arena, fault, machines[target]);
            if done.is_err() && matches!(fault, Fault::KillClient) {
                machines.iter().try_for_each(|machine| repair(machine)).ok()?;
            }
            (done.is_ok() || give_up()).then_some(())
        })?;
        let is_outage = matches!(fault, Fault::CutLink | Fault::DropPackets | Fault::Reboot | Fault::PowerCut);
        if is_outage && nodes.contains(&target) {
            arena.outages.lock().push(struck_at..repair_at[target].unwrap_or(struck_at).max(Instant::now()) + RECOVERY);
        }
        *counts.entry(name.into()).or_default() += 1;
        anyhow::Ok(())
    });
    machines.into_iter().try_for_each(repair).and(struck).map(|()| counts)
}

fn inflict(arena: &Arena, fault: Fault, machine: &Machine) -> anyhow::Result<()> {
    let on_machine = |script: &str| machine.await_boot().and_then(|()| machine.sh(script).map(drop));
    let signal = |signal: &str, unit: &str| {
        on_machine(&format!(
            "pid=$(systemctl show --value --property MainPID {unit}); [ $pid != 0 ]; kill -{signal} $pid"
        ))
    };
    let database = |verb| {
        machine
            .await_boot()
            .and_then(|()| arena.cluster.database.iter().try_for_each(|database| database.systemctl(verb)))
    };
    let going_down =
        || machine.await_boot().map(|()| arena.downs.lock().push((machine.name.clone(), SystemTime::now())));
    match fault {
        Fault::KillAgent => signal("KILL", "stoker-agent"),
        Fault::KillController => signal("KILL", "stoker-controller"),
        Fault::Freeze => signal("STOP", "stoker-controller"),
        Fault::RestartDatabase => database("restart"),
        // PostgreSQL then ends all of its sessions, and recovers from its log.
        Fault::CrashDatabase => on_machine("pkill -KILL -f '^postgres: .*checkpointer'"),
        Fault::KillClient => {
            let mut clients = arena.clients.lock();
            ensure!(!clients.is_empty(), "no command runs");
            Ok(clients.values_mut().try_for_each(Child::kill)?)
        }
        Fault::CutLink => machine.set_link(false),
        Fault::DropPackets => machine.set_silenced(true),
        Fault::Reexec => on_machine("systemctl daemon-reexec"),
        Fault::RestartBus => on_machine("systemctl reset-failed; systemctl restart dbus"),
        // The shell may be ended before it can say that it has succeeded.
        Fault::Reboot => {
            going_down().and_then(|()| Ok(machine.command(&["systemctl", "reboot"])?.output().map(drop)?))
        }
        Fault::PowerCut => going_down().and_then(|()| machine.cut_power()).and_then(|()| machine.power_on()),
    }
}
