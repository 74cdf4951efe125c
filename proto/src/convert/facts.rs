//! A node's facts.

use stoker_model::facts as model;

use crate::Facts;

macro_rules! facts {
    ($($fact:ident),*) => {
        impl From<model::ReportedFacts> for Facts {
            fn from(model::ReportedFacts { address, machine, facts }: model::ReportedFacts) -> Self {
                Self { address, machine, $($fact: facts.$fact),* }
            }
        }

        impl From<Facts> for model::ReportedFacts {
            fn from(Facts { address, machine, $($fact),* }: Facts) -> Self {
                Self { address, machine, facts: model::Facts { $($fact),* } }
            }
        }
    };
}

facts!(
    addresses,
    hostname,
    os,
    os_version,
    architecture,
    cpus,
    memory,
    boot_id,
    agent_version,
    package_manager,
    abilities
);
